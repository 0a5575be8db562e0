"""The fixed sample of a large tensor, from which some statistics are estimated. A small tensor is its own."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lightning_gradwatch.measure.bundle import SMALL, Block, Group, flat_view, pieces, stacked
from lightning_gradwatch.model.layout import Shard

SAMPLE_SIZE = 2**14


class Samples:
    """The samples of what was reduced. Those beyond ``room`` values are taken when they are asked for."""

    def __init__(self, room: float = math.inf) -> None:
        self._room = room
        self._kept: list[Block] = []
        self._later: list[Group] = []

    @property
    def has_room(self) -> bool:
        return self._room > 0

    def keep(self, block: Block) -> None:
        self._kept.append(block)
        self._room -= block.matrix.numel()

    def take_later(self, piece: Group) -> None:
        self._later.append(piece)

    def relabel(self, slots: Sequence[int], unwanted: int) -> None:
        """Replace each owner by its slot. Tensors whose slot is ``unwanted`` are not sampled any more."""
        self._kept = [block._replace(owners=[slots[at] for at in block.owners]) for block in self._kept]
        later, self._later = self._later, []
        for tensors, owners, weight in later:
            if kept := [place for place, owner in enumerate(owners) if slots[owner] != unwanted]:
                self._later.append(Group([tensors[at] for at in kept], [slots[owners[at]] for at in kept], weight))

    def hand_over(self) -> Iterator[Block]:
        """Copies, in the order of ``sample_blocks``. They are not kept any longer."""
        while self._kept:
            yield self._kept.pop(0)
        later, self._later = self._later, []
        yield from sample_blocks(later)


def sample_of(tensor: Tensor, weight: float) -> Shard:
    """Evenly spaced values of a large tensor, with what each stands for. The result may be a view."""
    size = tensor.numel()
    if size <= SMALL:
        return tensor, weight
    stride = _stride(size)
    if (flat := flat_view(tensor)) is not None:
        sample = flat[::stride]
    else:
        sample = tensor.take(torch.arange(0, size, stride, device=tensor.device))
    return sample, weight * size / sample.numel()


def sample_pieces(group: Group) -> list[Group]:
    """The group in parts whose samples fit one block."""
    size = group.tensors[0].numel()
    return pieces(group, size if size <= SMALL else math.ceil(size / _stride(size)))


def sample_blocks(groups: Iterable[Group]) -> Iterator[Block]:
    """Copies of the samples of all these tensors."""
    for group in groups:
        for piece in sample_pieces(group):
            if not piece.is_small:
                samples = [sample_of(tensor, piece.weight) for tensor in piece.tensors]
                piece = Group([sample for sample, _ in samples], piece.owners, samples[0][1])
            yield stacked(piece)


@lru_cache(maxsize=1024)
def _stride(size: int) -> int:
    """The longest one that shares no factor with any dimension, so that it comes round to every channel."""
    return next(stride for stride in range(size // SAMPLE_SIZE, 0, -1) if math.gcd(stride, size) == 1)
