"""Walks over an autograd graph."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from operator import itemgetter
from typing import Any

from torch import Tensor

from lightning_gradwatch.model.private import node_number

VIEWS = frozenset({"View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "ToCopy", "Clone"})
"""The operators that pass values on as they are, and in their order."""
_parent = itemgetter(0)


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
