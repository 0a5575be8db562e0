"""The statistics that samples estimate well enough: mean magnitude, shares of values, and histograms."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import arrays
from lightning_gradwatch.measure.arrays import Array, to_device
from lightning_gradwatch.measure.bundle import Block, Scratch, as_real
from lightning_gradwatch.measure.moments import usable_unit
from lightning_gradwatch.records import bins

NEAR_ZERO = 0.01  # of the layer's RMS

# Columns of a tally: the values that were seen and two sums over them, then those that could saturate and that did.
COLUMNS = 5
SEEN, MAGNITUDE, ZEROS, BOUNDED, SATURATED = range(COLUMNS)

FlatEnds = tuple[float, float]
"""A value at or below the first, or at or above the second, is saturated."""


class Tally:
    """Weighted sums over samples, for each slot. Tallies of several ranks simply add."""

    def __init__(self, slots: int, device: torch.device, histograms: bool) -> None:
        self.sums = arrays.zeros((slots, COLUMNS), device)
        self.counts: Array = arrays.zeros((slots, bins.BIN_COUNT), device) if histograms else None

    def add(
        self, blocks: Iterable[Block], owners: Sequence[int], rms: Array, flat_ends: Mapping[int, FlatEnds]
    ) -> None:
        """Takes one block at a time, and leaves it as it is. ``owners`` joins theirs, to go to the device at once."""
        sums, index, scratch = self.sums, arrays.indices(owners, self.sums), Scratch()
        units = usable_unit(arrays.beside(rms, sums))[index]
        magnitudes, zeros = [], []
        sizes_and_weights: list[tuple[int, float]] = []
        for block in blocks:
            matrix, start = as_real(block.matrix), len(sizes_and_weights)
            rows = slice(start, start + len(block.owners))
            if flat_ends:
                self._count_saturated(block._replace(matrix=matrix), flat_ends)
            if self.counts is not None:
                arrays.add_rows(self.counts, index[rows], arrays.beside(_histograms(matrix), sums) * block.weight)
            # In units of the RMS, the sum of magnitudes cannot overflow.
            unit = to_device(units[rows, None], matrix.device, matrix.dtype)
            relative = torch.div(matrix, unit, out=scratch.out(matrix)).abs_()
            magnitudes.append(arrays.beside(relative.sum(1), sums))
            zeros.append(arrays.beside(relative.le_(NEAR_ZERO).sum(1), sums))
            sizes_and_weights += [(matrix.shape[1], block.weight)] * len(block.owners)
        join = arrays.library(sums).concatenate
        sizes, weights = arrays.beside(sizes_and_weights, sums).T
        with np.errstate(all="ignore"):
            for column, values in ((SEEN, sizes), (MAGNITUDE, join(magnitudes) * units), (ZEROS, join(zeros))):
                arrays.add_rows(sums[:, column], index, values * weights)

    def _count_saturated(self, block: Block, flat_ends: Mapping[int, FlatEnds]) -> None:
        rows = [row for row, owner in enumerate(block.owners) if owner in flat_ends]
        if rows:
            matrix, sums = block.matrix, self.sums
            owners = [block.owners[row] for row in rows]
            values = matrix.index_select(0, to_device(rows, matrix.device, torch.int64))
            ends = to_device([end for owner in owners for end in flat_ends[owner]], matrix.device, matrix.dtype)
            flat = arrays.beside(((values <= ends[0::2, None]) | (values >= ends[1::2, None])).sum(1), sums)
            where, seen = arrays.indices(owners, sums), arrays.library(flat).full_like(flat, matrix.shape[1])
            arrays.add_rows(sums[:, SATURATED], where, flat * block.weight)
            arrays.add_rows(sums[:, BOUNDED], where, seen * block.weight)


def _histograms(matrix: Tensor) -> Tensor:
    level = matrix.abs().log2_().sub_(bins.LOWEST_EXPONENT).mul_(bins.PER_OCTAVE).floor_().add_(1)
    index = level.clamp_(0, bins.PER_SIGN).copysign_(matrix).add_(bins.ZERO_BIN)
    index = torch.where(matrix.isfinite(), index, bins.NONFINITE_BIN).long()
    return matrix.new_zeros(len(matrix), bins.BIN_COUNT).scatter_add_(1, index, matrix.new_ones(()).expand_as(index))
