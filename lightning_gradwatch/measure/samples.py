"""Statistics that a fixed sample of a large tensor estimates well enough."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure.bundle import SMALL, Block, Group, flat_view, stacks
from lightning_gradwatch.measure.moments import to_device, usable_unit, wide_dtype
from lightning_gradwatch.model.layout import Shard
from lightning_gradwatch.records import bins

SAMPLE_SIZE = 2**14
NEAR_ZERO = 0.01  # of the layer's RMS

# Columns of a tally: the values that were seen and two sums over them, then those that could saturate and that did.
SEEN, MAGNITUDE, ZEROS, BOUNDED, SATURATED = range(5)

FlatEnds = tuple[float, float]
"""A value at or below the first, or at or above the second, is saturated."""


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


def sample_blocks(groups: Iterable[Group]) -> Iterator[Block]:
    """Copies of the samples of all these tensors."""
    for group in groups:
        if not group.is_small:
            samples = [sample_of(tensor, group.weight) for tensor in group.tensors]
            group = Group([sample for sample, _ in samples], group.owners, samples[0][1])
        yield from stacks(group)


@lru_cache(maxsize=1024)
def _stride(size: int) -> int:
    """The longest one that shares no factor with any dimension, so that it comes round to every channel."""
    return next(stride for stride in range(size // SAMPLE_SIZE, 0, -1) if math.gcd(stride, size) == 1)


class Tally:
    """Weighted sums over samples, for each slot. Tallies of several ranks simply add."""

    def __init__(self, slots: int, device: torch.device, histograms: bool) -> None:
        self.sums = torch.zeros(slots, 5, dtype=wide_dtype(device), device=device)
        self.counts = self.sums.new_zeros(slots, bins.BIN_COUNT) if histograms else None

    def add(self, blocks: Sequence[Block], rms: Tensor, flat_ends: Mapping[int, FlatEnds]) -> None:
        """Uses up the blocks, which must be copies."""
        if not blocks:
            return
        device = self.sums.device
        owners = to_device([owner for block in blocks for owner in block.owners], device, torch.int64)
        unit = usable_unit(rms)[owners]
        heights = [len(block.owners) for block in blocks]
        sums = []
        for block, block_unit, block_owners in zip(blocks, unit.split(heights), owners.split(heights), strict=True):
            matrix = block.matrix
            self._count_saturated(block, flat_ends)
            if self.counts is not None:
                self.counts.index_add_(0, block_owners, to_device(_histograms(matrix), device) * block.weight)
            # In units of the RMS, the sum of magnitudes cannot overflow.
            relative = matrix.abs_().div_(to_device(block_unit, matrix.device, matrix.dtype).unsqueeze(1))
            sums.append(to_device(torch.stack([relative.sum(1), relative.le_(NEAR_ZERO).sum(1)], 1), device))
        sizes, weights = to_device(
            np.repeat([(b.matrix.shape[1], b.weight) for b in blocks], heights, 0), device
        ).unbind(1)
        magnitudes, zeros = torch.cat(sums).unbind(1)
        self.sums[:, : ZEROS + 1].index_add_(
            0, owners, torch.stack([sizes, magnitudes * unit, zeros], 1) * weights[:, None]
        )

    def _count_saturated(self, block: Block, flat_ends: Mapping[int, FlatEnds]) -> None:
        rows = [row for row, owner in enumerate(block.owners) if owner in flat_ends] if flat_ends else []
        if rows:
            matrix, device = block.matrix, self.sums.device
            owners = [block.owners[row] for row in rows]
            values = matrix[to_device(rows, matrix.device, torch.int64)]
            ends = to_device([end for owner in owners for end in flat_ends[owner]], matrix.device, matrix.dtype)
            flat = to_device(((values <= ends[0::2, None]) | (values >= ends[1::2, None])).sum(1), device)
            where = to_device(owners, device, torch.int64)
            self.sums[:, SATURATED].index_add_(0, where, flat * block.weight)
            self.sums[:, BOUNDED].index_add_(0, where, torch.full_like(flat, matrix.shape[1] * block.weight))


def _histograms(matrix: Tensor) -> Tensor:
    level = matrix.abs().log2_().sub_(bins.LOWEST_EXPONENT).mul_(bins.PER_OCTAVE).floor_().add_(1)
    index = level.clamp_(0, bins.PER_SIGN).copysign_(matrix).add_(bins.ZERO_BIN)
    index = torch.where(matrix.isfinite(), index, bins.NONFINITE_BIN).long()
    return matrix.new_zeros(len(matrix), bins.BIN_COUNT).scatter_add_(1, index, matrix.new_ones(()).expand_as(index))
