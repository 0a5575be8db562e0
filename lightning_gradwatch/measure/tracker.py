"""Full copies of every module's output and its gradient."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_gradwatch.history.errors import import_extra, warn
from lightning_gradwatch.history.options import Patterns, check_flag, clean_patterns, is_selected, matches, wrong
from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.measure.activations import as_view, gradient_carrier, view_geometry
from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.hooks import Hooks, are_muted, opaque_kind, takes_hooks
from lightning_gradwatch.runtime.modules import ancestors, called_modules, require_module
from lightning_gradwatch.runtime.nested import map_tensors, tensors_in

if TYPE_CHECKING:
    import pandas


@pickled_by_name
@dataclass
class Stash:
    """One module's output, or the gradient of it.

    Attributes:
        name: The module's name; ``""`` for the root.
        type: The module's class.
        grad: Whether this is a gradient.
        value: The output in its own structure, or a tuple with the gradient (or ``None``) of each tensor in it.
    """

    name: str
    type: type
    grad: bool
    value: Any

    @property
    def first_value(self) -> Any:
        """The first tensor in ``value``; if ``stash_value`` left none, the first thing that it gave."""
        if tensors := tensors_in(self.value):
            return tensors[0]
        value = self.value
        while isinstance(value, tuple | list | dict) or hasattr(value, "__dataclass_fields__"):
            items = (
                value
                if isinstance(value, tuple | list)
                else (value if isinstance(value, dict) else vars(value)).values()
            )
            value = next((item for item in items if item is not None), None)
        return value


@pickled_by_name
@dataclass(frozen=True)
class TrackOptions:
    grad: bool
    include: tuple[Any, ...]
    exclude: tuple[Any, ...]
    stash_value: Callable[[Tensor], Any] | None

    @classmethod
    def checked(cls, grad: object, include: object, exclude: object, stash_value: Any) -> "TrackOptions":
        if stash_value is not None and not callable(stash_value):
            raise wrong("stash_value", stash_value, "None or a function of one tensor")
        patterns = clean_patterns("include", include), clean_patterns("exclude", exclude)
        return cls(check_flag("grad", grad), *patterns, stash_value)


@pickled_by_name
class Tracker(Sequence[Stash]):
    """The stashes that ``track`` collected, in the order in which things happened."""

    def __init__(self, module: nn.Module | None, options: TrackOptions) -> None:
        self.stashes: list[Stash] = []
        self._module, self._options = module, options
        self._hooks = Hooks()
        self._undo = ExitStack()

    def __enter__(self) -> "Tracker":
        if self._module is None:
            raise RuntimeError("A Tracker is entered once. Call `track` again for another.")
        root, self._module = self._module, None  # the stashes must not keep the model alive
        with ExitStack() as undo:
            undo.callback(self._hooks.close)
            chains = _trackable(root, self._options)
            labels = {id(chain[0]): (name, type(chain[-1])) for name, chain in chains.items()}
            self._hooks.after((chain[0] for chain in chains.values()), partial(self._on_output, labels))
            self._hooks.keep_fast_paths(list(root.modules()))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"stashes": self.stashes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Tracker.__init__(self, None, TrackOptions(True, (), (), None))
        self.stashes = state["stashes"]

    @overload
    def __getitem__(self, index: int) -> Stash: ...
    @overload
    def __getitem__(self, index: slice) -> list[Stash]: ...
    def __getitem__(self, index: int | slice) -> Stash | list[Stash]:
        return self.stashes[index]

    def __len__(self) -> int:
        return len(self.stashes)

    def __iter__(self) -> Iterator[Stash]:
        return iter(self.stashes)

    def __repr__(self) -> str:
        return f"Tracker(stashes={len(self)}, tracking={len(self._hooks)})"

    def clear(self) -> None:
        self.stashes.clear()

    def to_frame(self, stat: Callable[[Any], Any] = torch.std, stat_name: str | None = None) -> "pandas.DataFrame":
        """A row for each stash: ``name``, ``type``, ``grad``, and ``stat`` of its first tensor."""
        pandas = import_extra("pandas", "pandas")
        column = stat_name or getattr(stat, "__name__", "value")
        rows = [
            (s.name, f"{s.type.__module__}.{s.type.__qualname__}", s.grad, _apply(stat, s.first_value)) for s in self
        ]
        return pandas.DataFrame(rows, columns=["name", "type", "grad", column])

    def _on_output(
        self, labels: dict[int, tuple[str, type]], module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        if private.in_function_transform() or id(module) not in labels:
            return
        name, kind = labels[id(module)]
        with private.outside_modes():
            if not private.in_backward():  # checkpointing runs a forward twice
                self.stashes.append(Stash(name, kind, False, map_tensors(self._keep, output)))
        if self._options.grad:
            outputs = tensors_in(output)
            gradients = _GradientStash(self, Stash(name, kind, True, ()), len(outputs))
            for place, tensor in enumerate(outputs):
                if tensor.requires_grad:
                    carrier = gradient_carrier(tensor, outputs, (args, kwargs))
                    hook = partial(gradients.take, place, view_geometry(tensor, carrier))
                    self._undo.enter_context(_register_first(carrier, hook))

    def _keep(self, tensor: Tensor) -> Any:
        tensor = tensor.detach()
        if self._options.stash_value is None:
            return tensor.to("cpu", copy=True)
        kept = self._options.stash_value(tensor)
        # A slice would be changed by a later in-place operator, and would keep the whole tensor alive.
        return kept.clone() if isinstance(kept, Tensor) else kept


class _GradientStash:
    """Collects the gradients of one call's outputs, which arrive one by one. A second backward gets its own stash."""

    def __init__(self, tracker: Tracker, blank: Stash, count: int) -> None:
        self._tracker, self._stash, self._count = tracker, blank, count
        self._taken: dict[int, Any] = {}

    def take(self, place: int, geometry: Any, gradient: Tensor | None) -> None:
        if gradient is None or are_muted():
            return
        if not self._taken or place in self._taken:
            self._taken, self._stash = {}, Stash(self._stash.name, self._stash.type, True, ())
            self._tracker.stashes.append(self._stash)
        self._taken[place] = self._tracker._keep(as_view(gradient, geometry))
        self._stash.value = tuple(self._taken.get(at) for at in range(self._count))


def track(
    module: nn.Module,
    grad: bool = True,
    include: Patterns = None,
    exclude: Patterns = None,
    stash_value: Callable[[Tensor], Any] | None = None,
) -> Tracker:
    """Keep a CPU copy of every module's output, and of its gradient, inside a ``with`` block.

    Args:
        module: The model. It is tracked too, under the name ``""``.
        grad: Whether to keep gradients.
        include: Regular expressions searched in module names. Only those that match are tracked.
        exclude: Regular expressions for the modules to leave out.
        stash_value: Is applied to each tensor in place of the copy, to save memory.

    Example::

        with track(model) as tracker:
            model(x).sum().backward()
        tracker.to_frame()
    """
    return Tracker(require_module(module), TrackOptions.checked(grad, include, exclude, stash_value))


def _trackable(root: nn.Module, options: TrackOptions) -> dict[str, list[nn.Module]]:
    chains = called_modules(root)
    for pattern in options.include:
        if not any(matches([pattern], name) for name in chains):
            warn(f"`include` has {pattern!r}, which matches no module. The modules are {listing(chains, 8)}.")
    opaque = {name for name, chain in chains.items() if opaque_kind(chain)}
    chosen = {name: chain for name, chain in chains.items() if is_selected(name, options.include, options.exclude)}
    hidden = [
        name for name, chain in chosen.items() if opaque.intersection(ancestors(name)) or not takes_hooks(chain[0])
    ]
    if hidden:
        warn(f"Hooks cannot see inside compiled or scripted modules, so these are not tracked: {listing(hidden)}.")
    return {name: chain for name, chain in chosen.items() if name not in hidden}


def _register_first(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """A parent that returns its last child's output gets its gradient first, as if the two tensors were separate."""
    handle = tensor.register_hook(hook)
    hooks: Any = handle.hooks_dict_ref()
    for key in [key for key in hooks if key != handle.id]:  # autograd follows the order of insertion, not `move_to_end`
        if isinstance(getattr(getattr(hooks[key], "func", None), "__self__", None), _GradientStash):
            hooks[key] = hooks.pop(key)
    return handle


def _apply(stat: Callable[[Any], Any], value: Any) -> Any:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        value = torch.as_tensor(value)
    if not (value.is_floating_point() or value.is_complex()):
        value = value.double()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(std|var).*degrees of freedom")  # a loss is one value, and NaN says enough
        result = stat(value)
    return result.item() if isinstance(result, Tensor) and result.numel() == 1 else result
