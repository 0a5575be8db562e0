"""Where a forward hook can go without changing the run, and how it is attached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_gradwatch.model import private
from lightning_gradwatch.model.nested import tensors_in


class _Hook:
    """A hook that stays behind when its module is copied or saved."""

    muted = False

    def __init__(self, function: Callable[..., None] | None = None, *bound: object) -> None:
        self._function = function
        self._bound = bound

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self._function is not None and not _Hook.muted:
            self._function(*self._bound, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Hooks:
    """Forward hooks that leave a run's results and its compiled graphs as they are. ``close`` takes them off.

    Attributes:
        saw_compile: Whether ``torch.compile`` traced something while they were attached.
    """

    def __init__(self) -> None:
        self.saw_compile = False
        self._handles: dict[int, list[RemovableHandle]] = {}
        self._uncompiled: dict[Callable[..., None], Callable[..., None]] = {}
        self._hidden: list[tuple[dict[int, Any], int, Any]] = []
        self._undo = ExitStack()

    def __len__(self) -> int:
        return sum(map(len, self._handles.values()))

    def after(self, module: nn.Module, function: Callable[..., None], *bound: object) -> None:
        """Calls ``function(*bound, module, args, kwargs, output)``."""
        self._keep(module, module.register_forward_hook(self._hook(function, bound), with_kwargs=True))

    def before(self, module: nn.Module, function: Callable[..., None], *bound: object) -> None:
        """Calls ``function(*bound, module, args, kwargs)``."""
        self._keep(module, module.register_forward_pre_hook(self._hook(function, bound), with_kwargs=True))

    def keep_fast_paths(self, modules: Sequence[nn.Module]) -> None:
        """Step aside when an encoder layer is about to run in eval mode without gradients.

        There torch uses a fused kernel, but only if the layer has no hooks, and that kernel rounds differently.
        """
        for layer in modules:
            if isinstance(layer, nn.TransformerEncoderLayer) and any(id(m) in self._handles for m in layer.modules()):
                self.before(layer, self._step_aside)

    def close(self) -> None:
        self._undo.close()
        self._remove(list(self._handles))
        self._uncompiled.clear()

    def _hook(self, function: Callable[..., None], bound: tuple[object, ...]) -> _Hook:
        if not self._uncompiled:
            self._undo.enter_context(private.around_compiles(self._hide, self._show))
        if function not in self._uncompiled:  # between two graphs a hook does run, and must not become a third
            self._uncompiled[function] = torch.compiler.disable(function)
        return _Hook(self._uncompiled[function], *bound)

    def _keep(self, module: nn.Module, handle: RemovableHandle) -> None:
        self._handles.setdefault(id(module), []).append(handle)

    def _remove(self, module_ids: list[int]) -> None:
        for module_id in module_ids:
            for handle in self._handles.pop(module_id, ()):
                handle.remove()

    def _step_aside(self, layer: Any, args: Any, kwargs: Any) -> None:
        if not layer.training and layer.self_attn.batch_first:
            inputs = (*tensors_in((args, kwargs)), *layer.parameters())
            if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
                self._remove([id(module) for module in layer.modules()])

    def _hide(self, *_: object) -> None:
        """Nothing on a module shows that a compiled function calls it. A graph traced with our hooks would be guarded
        on them, and compiled again when they are gone."""
        self.saw_compile = True
        for handle in (handle for handles in self._handles.values() for handle in handles):
            for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref):
                if (table := reference()) is not None and handle.id in table:
                    self._hidden.append((table, handle.id, table.pop(handle.id)))

    def _show(self, *_: object) -> None:
        for table, key, hook in self._hidden:
            table[key] = hook
        self._hidden.clear()


@contextmanager
def hooks_muted() -> Iterator[None]:
    """For a replay, which must not be measured."""
    before, _Hook.muted = _Hook.muted, True
    try:
        yield
    finally:
        _Hook.muted = before


def opaque_kind(chain: Sequence[nn.Module]) -> str | None:
    """Why hooks cannot see beneath this module, if they cannot.

    A hook in compiled code either never fires or changes the generated kernels, and with them the results.
    """
    for module in chain:
        if isinstance(module, torch.jit.ScriptModule):
            return "scripted"
        if private.is_compiled_module(module) or _has_compiled_method(module):
            return "compiled"
    return None


def takes_hooks(module: nn.Module) -> bool:
    """``module.compile()`` compiles the call with its hooks; ``torch.compile(module)`` leaves the wrapper's outside."""
    compiled_in_place = private.is_compiled_module(module) and "_orig_mod" not in private.own_children(module)
    return not (compiled_in_place or isinstance(module, torch.jit.ScriptModule))


def _has_compiled_method(module: nn.Module) -> bool:
    cls: Any = type(module)
    overriding = (value for name, value in vars(module).items() if callable(value) and hasattr(cls, name))
    return _class_has_compiled_method(cls) or any(map(private.is_compiled_function, overriding))


@cache
def _class_has_compiled_method(cls: type) -> bool:
    return any(private.is_compiled_function(v) for base in cls.__mro__ for v in vars(base).values() if callable(v))
