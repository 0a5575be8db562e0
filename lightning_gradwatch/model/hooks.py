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


class Hook:
    """A hook that stays behind when its module is copied or saved, and that ``torch.compile`` traces as nothing."""

    muted = False
    """Set during a replay, which must not be measured."""

    def __init__(self, function: Callable[..., None] | None = None, *bound: object) -> None:
        self._function = function
        self._bound = bound

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self._function is not None and not Hook.muted:
            self._function(*self._bound, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


@contextmanager
def hooks_muted() -> Iterator[None]:
    before, Hook.muted = Hook.muted, True
    try:
        yield
    finally:
        Hook.muted = before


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


def keep_fast_paths(modules: Sequence[nn.Module], handles: dict[int, list[RemovableHandle]], undo: ExitStack) -> None:
    """Take our hooks off an encoder layer that is about to run without gradients in eval mode.

    There torch uses a fused kernel, but only if the layer has no hooks, and that kernel rounds differently.

    Args:
        modules: All modules of the model.
        handles: Our hooks, by the ``id`` of their module.
        undo: Takes the hooks that this adds.
    """

    def step_aside(layer: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = (*tensors_in((args, kwargs)), *layer.parameters())
        if not layer.training and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
            for module in layer.modules():
                for handle in handles.get(id(module), ()):
                    handle.remove()

    for layer in modules:
        if isinstance(layer, nn.TransformerEncoderLayer) and any(id(module) in handles for module in layer.modules()):
            handle = undo.enter_context(layer.register_forward_pre_hook(Hook(step_aside), with_kwargs=True))
            handles.setdefault(id(layer), []).append(handle)


def _has_compiled_method(module: nn.Module) -> bool:
    originals = (private.compiled_original(value) for value in vars(module).values() if callable(value))
    return _class_has_compiled_method(type(module)) or any(  # type: ignore[arg-type]
        getattr(original, "__self__", None) is module for original in originals
    )


@cache
def _class_has_compiled_method(cls: type) -> bool:
    functions = (value for base in cls.__mro__ for value in vars(base).values() if callable(value))
    return any(private.compiled_original(function) is not None for function in functions)
