"""One call of a plain loop's loss function, apart from its batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradwatch.runtime.modules import called_modules, inner_modules
from lightning_gradwatch.runtime.nested import Sealed, attributes_of, tensors_in

Key = int | str
"""An argument's position, or its keyword."""

# A saved reproduction may choose among these methods of the module, and nothing else: its folder runs no code.
_STANDARD_METHODS = ("training_step", "forward")


class Invocation(Sealed):
    """The function, the arguments that are no part of the batch, and the autocast that it ran under."""

    __slots__ = ("autocast", "batch_keys", "function", "name", "others")

    def __init__(
        self,
        function: Callable[..., Any] | None,
        name: str,
        others: dict[Key, Any],
        batch_keys: tuple[Key, ...],
        autocast: dict[str, torch.dtype | None],
    ) -> None:
        self.function, self.name, self.others = function, name, others
        self.batch_keys, self.autocast = batch_keys, autocast

    @classmethod
    def split(
        cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> tuple[Any, "Invocation"]:
        """The batch is the one argument that holds data, or else a tuple or dict of all that do."""
        others: dict[Key, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        parts = {key: others.pop(key) for key in list(others) if _is_data(others[key])}
        batch: Any = parts
        if all(isinstance(key, int) for key in parts):
            batch = next(iter(parts.values())) if len(parts) == 1 else tuple(parts.values())
        return batch, cls.of(function, others, tuple(parts), device)

    @classmethod
    def of(
        cls, function: Callable[..., Any], others: dict[Key, Any], batch_keys: tuple[Key, ...], device: torch.device
    ) -> "Invocation":
        """Under the present autocast."""
        autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in filter(torch.amp.is_autocast_available, {"cpu", device.type})
        }
        return cls(function, name_of(function), others, batch_keys, autocast)

    def __call__(self, batch: Any) -> Any:
        assert self.function is not None
        if all(isinstance(key, int) for key in self.batch_keys):
            batch = dict(zip(self.batch_keys, [batch] if len(self.batch_keys) == 1 else batch, strict=True))
        given = self.others | batch
        args = [given.pop(at) for at in range(sum(isinstance(key, int) for key in given))]
        with self._under_autocast():
            return self.function(*args, **given)

    def stored(self, root: nn.Module) -> dict[str, Any]:
        """As plain values. A part of the model is stored by its name, and any other object only by its class."""
        names = {id(module): name for name, chain in called_modules(root).items() for module in chain}

        def module_name(value: Any) -> str | None:
            parts = value.modules() if isinstance(value, nn.Module) else ()
            return names.get(id(value), "" if any(part is root for part in parts) else None)

        owner = getattr(self.function, "__self__", self.function)
        method = "forward" if owner is self.function else getattr(self.function, "__name__", None)
        numbers = {key: value.item() for key, value in self.others.items() if type(value) is Tensor and not value.ndim}
        plain = {key: value for key, value in self.others.items() if _is_literal(value)} | numbers
        modules = {key: name for key, value in self.others.items() if (name := module_name(value)) is not None}
        return {
            "name": self.name,
            "method": method if module_name(owner) == "" and method in _STANDARD_METHODS else None,
            "batch_keys": self.batch_keys,
            "plain": plain,
            "modules": modules,
            "unsaved": {key: type(value).__name__ for key, value in self.others.items() if key not in plain | modules},
            "autocast": self.autocast,
        }

    @classmethod
    def restored(cls, stored: Mapping[str, Any], root: nn.Module, wrapper: nn.Module | None = None) -> "Invocation":
        """Its function is ``None`` unless that is a standard method of the module. It is given the root's wrapper."""
        called = root if wrapper is None else wrapper
        function = None
        if stored["method"] in _STANDARD_METHODS:
            function = called if stored["method"] == "forward" else getattr(called, stored["method"], None)
        known = inner_modules(root) | {"": called}
        modules = {key: known.get(name) for key, name in stored["modules"].items()}
        others = dict.fromkeys(stored["unsaved"]) | stored["plain"] | modules
        return cls(function, stored["name"], others, tuple(stored["batch_keys"]), dict(stored["autocast"]))

    @contextmanager
    def _under_autocast(self) -> Iterator[None]:
        with ExitStack() as undo:
            for kind, dtype in self.autocast.items():
                # The loop's own autocast may still be open, and its forward must not be given our casts of the weights.
                undo.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
            yield


def used_by(arguments: tuple[Any, ...]) -> list[Any]:
    """The function that a loop's step calls, and its arguments that are no part of the batch. A Trainer's has none."""
    calls = [argument for argument in arguments if type(argument) is Invocation]
    return [used for call in calls for used in (call.function, *call.others.values())]


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def loss_in(result: Any) -> Tensor:
    """The loss in what ``compute_loss`` returned: that itself, its first item, or its key or attribute ``loss``."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if isinstance(loss, tuple | list) and loss:
        loss = loss[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(result).__name__}"
        raise TypeError(
            f"`compute_loss` must return the loss as a tensor with one value, but returned {got}. "
            'The loss may also be the first item of a tuple, or under the key "loss".'
        )
    return loss


def _is_data(value: Any) -> bool:
    """An optimizer, or a trainer object, holds tensors too."""
    machinery = nn.Module | torch.optim.Optimizer
    if any(issubclass(type(part), machinery) for part in (value, *attributes_of(value).values())):
        return False
    return any(not isinstance(tensor, nn.Parameter) for tensor in tensors_in(value, objects=True))


def _is_literal(value: Any) -> bool:
    """A string is none, unless it is a key: a configuration may hold an access token."""
    if type(value) is dict:
        return all(type(key) in (str, int) for key in value) and _is_literal(list(value.values()))
    return all(map(_is_literal, value)) if type(value) in (tuple, list) else type(value) in _LITERALS


_LITERALS = (bool, int, float, type(None), torch.dtype, torch.device)
