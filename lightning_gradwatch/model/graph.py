"""Walks over an autograd graph."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor], boundary: Collection[Any] = ()) -> Iterator[Any]:
    """Each node that the tensors depend on, once. The nodes of ``boundary`` are neither given nor passed."""
    stack, seen = [tensor.grad_fn for tensor in tensors], {None, *boundary}
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]  # type: ignore[union-attr]
            yield node


def leaves_of(tensor: Tensor) -> list[Tensor]:
    """The tensors into which its backward would put gradients."""
    return [node.variable for node in nodes_behind([tensor]) if hasattr(node, "variable")]
