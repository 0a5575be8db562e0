"""Many tensors of any kind, handed out as a few dense real matrices.

An operator costs microseconds however small its tensor, so small tensors of one shape are stacked. Large ones are cut
into chunks, so that no temporary is large and repeated passes hit the cache.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.model.layout import Shard

# Up to this size a tensor is stacked with its like, and is its own sample.
SMALL = 2**15
# One megabyte in float32, which fits a core's own cache.
CPU_CHUNK = 2**18
# An accelerator pays for each launch, so its chunks are larger: 16 MB in float64.
ACCELERATOR_CHUNK = 2**21


class Group(NamedTuple):
    """Tensors of one shape, dtype and device."""

    tensors: list[Tensor]
    owners: list[int]
    weight: float
    """How many values of the owner each value stands for."""


class Block(NamedTuple):
    matrix: Tensor
    """One row for each owner, in float32 or float64."""
    owners: list[int]
    weight: float


class Bundle:
    def __init__(self) -> None:
        self._groups: dict[tuple[object, ...], Group] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, owner: int, tensor: Tensor, weight: float = 1.0) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            for part, part_weight in dense_parts(tensor, weight):
                self.add(owner, part, part_weight)
            return
        key = (tensor.shape, tensor.dtype, tensor.device, weight)
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = Group([], [], weight)
        group.tensors.append(tensor)
        group.owners.append(owner)

    def extend(self, owners: Iterable[int], shards: Iterable[Shard | None]) -> "Bundle":
        for owner, shard in zip(owners, shards, strict=True):
            if shard is not None:
                self.add(owner, shard[0], shard[1])
        return self

    def groups(self) -> list[Group]:
        return [group for group in self._groups.values() if has_values(group.tensors[0])]

    def blocks(self) -> Iterator[Block]:
        for group in self.groups():
            yield from blocks_of(group)


def has_values(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0


def dense_parts(tensor: Tensor, weight: float) -> list[Shard]:
    """The stored values of a nested or sparse tensor, and one zero that stands for all that are not stored."""
    if tensor.is_nested:
        return [(part, weight) for part in tensor.unbind()]
    if tensor.layout is torch.strided:
        return [(tensor, weight)]
    values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    zeros = tensor.numel() - values.numel()
    return [(values, weight), (values.new_zeros(1), weight * zeros)] if zeros else [(values, weight)]


def blocks_of(group: Group) -> Iterator[Block]:
    """A block of small tensors is a copy. One of a large tensor may be a view."""
    tensors, owners, weight = group
    size = tensors[0].numel()
    chunk = CPU_CHUNK if tensors[0].is_cpu else ACCELERATOR_CHUNK
    if size <= SMALL:
        rows = chunk // size
        for start in range(0, len(tensors), rows):
            matrix = torch.stack(tensors[start : start + rows]).reshape(-1, size)
            yield Block(as_real(matrix), owners[start : start + rows], weight)
    else:
        for owner, tensor in zip(owners, tensors, strict=True):
            for part in _chunks(tensor, chunk):
                yield Block(as_real(part), [owner], weight)


def as_real(tensor: Tensor) -> Tensor:
    """Complex values count by their modulus, and narrow floats are widened."""
    if tensor.dtype is torch.float32 or tensor.dtype is torch.float64:
        return tensor
    return tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.float()


def _chunks(tensor: Tensor, size: int) -> Iterable[Tensor]:
    if tensor.numel() <= size:
        return [tensor.reshape(1, -1)]
    if tensor.is_contiguous():
        return tensor.view(1, -1).split(size, 1)
    outermost = max((dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1), key=tensor.stride)
    return (chunk for half in tensor.chunk(2, outermost) for chunk in _chunks(half, size))
