"""Which modules are compiled or scripted, so that hooks cannot see into them."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from lightning_gradwatch.model import private

# A class that is defined in a function keeps that function's data alive, so it is held weakly.
_has_compiled: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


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
    """Whether a hook on this module itself runs eagerly.

    ``module.compile()`` compiles the call with its hooks, and ``torch.compile(module)`` leaves the wrapper's outside.
    """
    compiled_in_place = private.is_compiled_module(module) and "_orig_mod" not in private.own_children(module)
    return not (compiled_in_place or isinstance(module, torch.jit.ScriptModule))


def _has_compiled_method(module: nn.Module) -> bool:
    cls: Any = type(module)
    overriding = (value for name, value in vars(module).items() if callable(value) and hasattr(cls, name))
    return _class_has_compiled_method(cls) or any(map(private.is_compiled_function, overriding))


def _class_has_compiled_method(cls: type) -> bool:
    if cls not in _has_compiled:
        methods = (value for base in cls.__mro__ for value in vars(base).values() if callable(value))
        _has_compiled[cls] = any(map(private.is_compiled_function, methods))
    return _has_compiled[cls]
