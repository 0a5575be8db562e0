"""Sorts tensors by shape, and remembers how. On the CPU, one more look at each costs as much as reducing it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.measure.bundle import CPU_STACK

# Up to this size, copying a tensor into a stack costs less than the operator that it saves.
_CHEAPER_STACKED = 2**13


class Batch(NamedTuple):
    """One tensor, or small ones of one shape that fit a stack."""

    places: list[int]
    shape: torch.Size | None
    """``None`` for nested tensors."""
    size: int


class Sorter:
    """For a list that is alike from step to step. It keeps no tensor.

    Only the first tensor of each batch is looked at again. So whoever relies on the shape of the others must check it,
    as ``torch.stack`` does, and call ``forget`` if one differs or is ``None``.
    """

    def __init__(self) -> None:
        self._length: int | None = None
        self._batches: list[Batch] = []
        self._absent: list[int] = []

    def batches(self, tensors: Sequence[Any]) -> Iterator[tuple[Batch, list[Tensor]]]:
        """Every tensor is in exactly one."""
        if not self._still_holds(tensors):
            self._sort(tensors)
        return ((batch, [tensors[at] for at in batch.places]) for batch in self._batches)

    def forget(self) -> None:
        self._length = None

    def _still_holds(self, tensors: Sequence[Tensor | None]) -> bool:
        if len(tensors) != self._length or any(tensors[at] is not None for at in self._absent):
            return False
        firsts = ((tensors[batch.places[0]], batch.shape) for batch in self._batches)
        return all(first is not None and _shape(first) == shape for first, shape in firsts)

    def _sort(self, tensors: Sequence[Tensor | None]) -> None:
        by_shape: dict[torch.Size | None, list[int]] = defaultdict(list)
        self._length, self._batches, self._absent = None, [], []
        for at, tensor in enumerate(tensors):
            (self._absent if tensor is None else by_shape[_shape(tensor)]).append(at)
        for shape, places in by_shape.items():
            size = 0 if shape is None else shape.numel()
            rows = CPU_STACK // size if 0 < size <= _CHEAPER_STACKED else 1
            self._batches += [Batch(places[at : at + rows], shape, size) for at in range(0, len(places), rows)]
        self._length = len(tensors)


def _shape(tensor: Tensor) -> torch.Size | None:
    return None if tensor.is_nested else tensor.shape
