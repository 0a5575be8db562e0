"""Many tensors of any kind, handed out as a few dense real matrices.

An operator costs microseconds however small its tensor, so small tensors of one shape are stacked. Large ones are cut
into chunks, so that no temporary is large and repeated passes hit the cache.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.model.layout import Shard, Shards

# Up to this size a tensor is stacked with its like, and is its own sample.
SMALL = 3 * 2**14
# Two megabytes in float32. Smaller stacks and chunks cost more in calls than they gain from the cache.
CPU_STACK = 2**19
CPU_CHUNK = 2**20
# An accelerator pays for each launch, so its chunks and stacks are larger: 16 MB in float64.
ACCELERATOR_CHUNK = 2**21


class Group(NamedTuple):
    """Dense tensors of one shape, dtype and device."""

    tensors: Sequence[Tensor]
    owners: Sequence[int]
    weight: float
    """How many values of the owner each value stands for."""

    @property
    def is_small(self) -> bool:
        return self.tensors[0].numel() <= SMALL


class Block(NamedTuple):
    matrix: Tensor
    """One row for each owner."""
    owners: Sequence[int]
    weight: float


class Scratch:
    """One piece of memory for a run of temporary blocks, each of which is gone when the next is made.

    On the CPU each would otherwise get fresh memory, since small tensors soon take up the holes that the others left.
    """

    def __init__(self) -> None:
        self._memory: dict[torch.dtype, Tensor] = {}

    def out(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
        """The ``out`` argument for a result like this tensor, with no more than ``CPU_STACK`` values."""
        if not like.is_cpu:
            return None
        if (dtype := dtype or like.dtype) not in self._memory:
            self._memory[dtype] = torch.empty(CPU_STACK, dtype=dtype, device=like.device)
        return self._memory[dtype].resize_(0)


def grouped(owners: Iterable[int], shards: Shards) -> list[Group]:
    """The tensors that have floating-point values, sorted into groups."""
    places: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for owner, tensor, weight in zip(owners, *shards, strict=True):
        if tensor is not None:
            try:
                places[tensor.shape, tensor.dtype, tensor.get_device(), tensor.layout, weight] += tensor, owner
            except RuntimeError:  # a strided nested tensor has no shape
                places[torch.jagged, weight] += tensor, owner
    groups = []
    for (*_, layout, weight), found in places.items():
        group = Group(found[0::2], found[1::2], weight)
        if layout is not torch.strided:
            parts = [(owner, part) for t, owner in zip(*group[:2], strict=True) for part in dense_parts(t, weight)]
            groups += grouped([owner for owner, _ in parts], Shards.of([part for _, part in parts]))
        elif has_values(found[0]):
            groups.append(group)
    return groups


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


def pieces(group: Group, size: int) -> list[Group]:
    """The group in parts whose tensors fit one block, if each gives it ``size`` values."""
    tensors, owners, weight = group
    rows = max((CPU_STACK if tensors[0].is_cpu else ACCELERATOR_CHUNK) // size, 1)
    return [Group(tensors[at : at + rows], owners[at : at + rows], weight) for at in range(0, len(tensors), rows)]


def stacked(piece: Group, scratch: Scratch | None = None) -> Block:
    """A copy of the tensors, as the rows of a matrix."""
    copy = torch.stack(list(piece.tensors), out=scratch.out(piece.tensors[0]) if scratch else None)
    return Block(copy.reshape(len(piece.tensors), -1), piece.owners, piece.weight)


def stacks(group: Group, scratch: Scratch | None = None) -> Iterator[Block]:
    return (stacked(piece, scratch) for piece in pieces(group, group.tensors[0].numel()))


def in_memory_order(tensor: Tensor) -> Tensor | None:
    """A contiguous view, unless the values have gaps or overlap."""
    if tensor.is_contiguous():
        return tensor
    strides = tensor.stride()
    tensor = tensor.permute(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))
    return tensor if tensor.is_contiguous() else None


def chunks(tensor: Tensor, size: int) -> Iterable[Tensor]:
    """Contiguous pieces of at most this size. They are views where they can be."""
    if (dense := in_memory_order(tensor)) is not None:
        return (dense,) if dense.numel() <= size else dense.view(-1).split(size)
    if tensor.numel() <= size:
        return (tensor.contiguous(),)
    outermost = max((dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1), key=tensor.stride)
    return (chunk for half in tensor.chunk(2, outermost) for chunk in chunks(half, size))


def as_real(tensor: Tensor) -> Tensor:
    """Float32 or float64. Complex values count by their modulus."""
    if tensor.dtype is torch.float32 or tensor.dtype is torch.float64:
        return tensor
    return tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.float()
