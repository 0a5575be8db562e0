"""The fixed sample of a large tensor, from which some statistics are estimated. A small tensor is its own."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lightning_gradwatch.measure.bundle import SMALL, Block, Group, Scratch, in_memory_order, pieces, stacked
from lightning_gradwatch.model.layout import Shard

SAMPLE_SIZE = 2**14


class Samples:
    """The samples of what was reduced. Those beyond ``room`` values are taken only when they are asked for."""

    def __init__(self, room: float = math.inf) -> None:
        self._room = room
        self._parts: deque[Block | Group] = deque()

    @property
    def has_room(self) -> bool:
        return self._room > 0

    def keep(self, block: Block) -> None:
        self._parts.append(block)
        self._room -= block.matrix.numel()

    def take_later(self, piece: Group) -> None:
        self._parts.append(piece)

    def hand_over(self, labels: Sequence[int] | None = None, unwanted: int = -1) -> Iterator[Block]:
        """Copies, in the order of ``sample_blocks``, which are then kept no longer.

        Args:
            labels: What to replace each owner by.
            unwanted: A block with no other label than this is left out.
        """
        while self._parts:
            part = self._parts.popleft()
            if labels is not None:
                part = part._replace(owners=[labels[owner] for owner in part.owners])
            if any(owner != unwanted for owner in part.owners):
                yield from [part] if isinstance(part, Block) else sample_blocks([part])


def sample_of(tensor: Tensor, weight: float) -> Shard:
    """Evenly spaced values of a large tensor, with what each stands for. The result may be a view."""
    size = tensor.numel()
    if size <= SMALL:
        return tensor, weight
    stride, count = _spacing(size)
    if (dense := in_memory_order(tensor)) is not None:
        sample = dense.as_strided((count,), (stride,))
    else:
        sample = tensor.take(torch.arange(0, size, stride, device=tensor.device))
    return sample, weight * size / count


def sample_pieces(group: Group) -> list[Group]:
    """The group in parts whose samples fit one block."""
    size = group.tensors[0].numel()
    return pieces(group, size if size <= SMALL else _spacing(size)[1])


def sample_blocks(groups: Iterable[Group], scratch: Scratch | None = None) -> Iterator[Block]:
    """Copies of the samples of all these tensors."""
    for group in groups:
        for piece in sample_pieces(group):
            if not piece.is_small:
                samples = [sample_of(tensor, piece.weight) for tensor in piece.tensors]
                piece = Group([sample for sample, _ in samples], piece.owners, samples[0][1])
            yield stacked(piece, scratch)


@lru_cache(maxsize=1024)
def _spacing(size: int) -> tuple[int, int]:
    """The longest stride that shares no factor with any dimension, so that it meets every channel, and its count."""
    stride = next(stride for stride in range(size // SAMPLE_SIZE, 0, -1) if math.gcd(stride, size) == 1)
    return stride, len(range(0, size, stride))
