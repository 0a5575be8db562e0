"""Walks over an autograd graph, and reads what its nodes have saved. The names for that are private to torch."""

import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradwatch.runtime.patching import replaced
from lightning_gradwatch.runtime.private import node_number

VIEWS = frozenset({"View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "ToCopy", "Clone"})
"""The operators that pass values on as they are, and in their order."""
_parent = itemgetter(0)

_NODES_SHOW_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
_push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
_reader = threading.local()


def operator_of(node: Any) -> str:
    """``"Mul"`` for ``MulBackward0``, and ``""`` for ``None``."""
    return "" if node is None else _operator(node.name())


@cache
def _operator(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name.rpartition("::")[2])


def parents_of(node: Any) -> list[Any]:
    """The node of each argument, or ``None`` for one that needs no gradient."""
    return list(map(_parent, node.next_functions))


def nodes_behind(tensors: Iterable[Tensor], boundary: Collection[Any] = (), since: int = 0) -> Iterator[Any]:
    """Each node that the tensors depend on, once.

    The nodes of ``boundary``, and those with a number below ``since``, are neither given nor passed.
    """
    stack: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None, *boundary}
    while stack:
        if (node := stack.pop()) not in seen and (not since or node_number(node) >= since):
            seen.add(node)
            stack += map(_parent, node.next_functions)
            yield node


def leaves_of(tensor: Tensor) -> list[Tensor]:
    """The tensors into which its backward would put gradients."""
    return [node.variable for node in nodes_behind([tensor]) if hasattr(node, "variable")]


class Unreadable(Exception):
    """A node has not saved this value, or not where it can be read without harm."""


def saved(node: Any, name: str, default: Any = Unreadable) -> Any:
    """An argument or the result of a node's operator. ``default`` is for an operator that has none of this name.

    No hook is run to get it: checkpointing's would run the user's code again, and an offloading one would copy it.
    """
    if not hasattr(type(node), f"_saved_{name}"):
        if default is Unreadable:
            raise Unreadable
        return default
    if (packed := getattr(node, f"_raw_saved_{name}", None)) is None:
        value = getattr(node, f"_saved_{name}")
        return _signed(value) if type(value) in (int, tuple) else value
    if not (_is_harmless(packed.unpack_hook) if _NODES_SHOW_HOOKS else _hooks_are_guarded()):
        raise Unreadable
    _reader.is_reading = True
    try:
        tensor = getattr(node, f"_saved_{name}")
    finally:
        _reader.is_reading = False
    if tensor is None and default is not Unreadable:
        return default
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or not tensor.untyped_storage().nbytes():  # FSDP frees the storage of a parameter
        raise Unreadable
    return tensor.detach()


def saved_tensors_readable() -> AbstractContextManager[None]:
    """Lets ``saved`` read tensors in older versions of torch too, whose nodes do not show their unpack hooks.

    There, the hooks that are set inside this context refuse to run for ``saved``.
    """
    if _NODES_SHOW_HOOKS:
        return nullcontext()
    return replaced(torch._C._autograd, "torch._C._autograd._push_saved_tensors_default_hooks", _push_guarded_hooks)


def _hooks_are_guarded() -> bool:
    return getattr(torch._C._autograd, _push_hooks.__name__) is _push_guarded_hooks


def _push_guarded_hooks(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
    def guarded(packed: Any) -> Tensor:
        if getattr(_reader, "is_reading", False):
            raise Unreadable
        return unpack(packed)

    _push_hooks(pack, unpack if _is_harmless(unpack) else guarded)


def _is_harmless(unpack: object) -> bool:
    """Checkpointing's second run saves tensors as they are."""
    return unpack is None or getattr(unpack, "__qualname__", "").startswith("_recomputation_hook")


def _signed(value: Any) -> Any:
    """Nodes give their integers without a sign."""
    return tuple(map(_signed, value)) if isinstance(value, tuple) else value - 2**64 * (value >= 2**63)
