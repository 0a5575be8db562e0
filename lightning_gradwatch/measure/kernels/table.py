"""The table that tensors are added into, and how two rows of it merge.

A row's moments are averages and not sums, and none is squared. So a finite value never overflows, and a row can be
given any multiplicity by changing its count alone.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.history.bins import BIN_COUNT
from lightning_gradwatch.measure.kernels import window
from lightning_gradwatch.runtime.devices import to_device, wide_dtype
from lightning_gradwatch.runtime.private import inference_mode

# The columns of the moments. MAGNITUDE is the mean magnitude, and BEYOND the share of values at or past the limits.
COUNT, RMS, PEAK, MEAN, STD, MAGNITUDE, BEYOND = range(7)


class Depth(IntEnum):
    """How much is computed. The value is the number of columns."""

    NORM = 3
    FULL = 7


class Addresses(NamedTuple):
    """Where a fused kernel finds the parts of a table. An absent part is at 0."""

    moments: int
    window: int
    histograms: int
    scale: int
    limits: int
    found_inf: int


class Table:
    """What is known of the values that were added to each row. All of it lives on one device.

    Args:
        rows: The number of rows.
        depth: ``FULL`` also keeps the bins of ``window``.
        device: Where the table and its tensors are.
        histograms: Whether to count values into the stored histogram bins. It needs ``FULL``.
        scale: A tensor of one value, by which everything that is added is divided.
        limits: A low and a high limit for each row, or two NaNs. Only ``FULL`` looks at them.
        found_inf: How many tensors of a call to keep a flag for, which becomes non-zero if that one is not finite.
    """

    def __init__(
        self,
        rows: int,
        depth: Depth,
        device: torch.device,
        histograms: bool = False,
        scale: Tensor | None = None,
        limits: Tensor | None = None,
        found_inf: int = 0,
    ) -> None:
        self.depth, self.device, wide = depth, device, wide_dtype(device)
        with inference_mode(False):  # a hook may be the first to need the table, under any mode
            self.moments = torch.zeros(rows, depth, dtype=wide, device=device)
            self.window = window.empty(rows, device) if depth is Depth.FULL else None
            self.histograms = torch.zeros(rows, BIN_COUNT, dtype=wide, device=device) if histograms else None
            self.found_inf = torch.zeros(found_inf, dtype=torch.float32, device=device) if found_inf else None
            self.scale = None if scale is None else to_device(scale, device, torch.float32)
            self.limits = None if limits is None else to_device(limits, device, torch.float32)
        parts = self.moments, self.window, self.histograms, self.scale, self.limits, self.found_inf
        self.addresses = Addresses(*[0 if part is None else part.data_ptr() for part in parts])

    def add_rows(self, other: "Table", rows: Tensor | None = None) -> None:
        """Merge each row of ``other`` into the row that ``rows`` names, once each, or else into its namesake."""
        where = slice(None) if rows is None else rows
        parts = self.moments[where], to_device(other.moments, self.device)
        count = len(other.moments)
        merged = merge(torch.cat(parts), torch.arange(count, device=self.device).repeat(2), count)
        if self.window is not None and other.window is not None:
            windows = self.window[where], to_device(other.window, self.device, torch.float32)
            own, theirs = (window.slid(w, p[:, PEAK], merged[:, PEAK]) for w, p in zip(windows, parts, strict=True))
            self.window[where] = own.add_(theirs)
        if self.histograms is not None and other.histograms is not None:
            self.histograms[where] += to_device(other.histograms, self.device)
        self.moments[where] = merged


def merge(moments: Tensor, owners: Tensor, count: int) -> Tensor:
    """Merge the rows that have the same owner, into ``count`` rows. One that owns none is all zeros."""

    def totals(values: Tensor) -> Tensor:
        return values.new_zeros(count, *values.shape[1:]).index_add_(0, owners, values)

    counts, peaks = totals(moments[:, COUNT]), moments[:, PEAK]
    share = (moments[:, COUNT] / _usable(counts)[owners])[:, None]
    peak = peaks.new_zeros(count).scatter_reduce_(0, owners, peaks, "amax")
    divisor = _usable(peak)[:, None]
    relative = moments / divisor[owners]
    squares = relative[:, RMS, None].square()
    if is_full := moments.shape[1] == Depth.FULL:
        averages = totals(moments * share)
        offsets = relative[:, MEAN, None] - (averages[:, MEAN, None] / divisor)[owners]
        squares = torch.cat([squares, offsets.square_().add_(relative[:, STD, None].square())], 1)
    roots = totals(squares * share).sqrt_().mul_(divisor).T
    columns = [counts, roots[0], torch.where(roots[0].isnan(), roots[0], peak)]
    if is_full:
        columns += averages[:, MEAN], roots[1], averages[:, MAGNITUDE], averages[:, BEYOND]
    return torch.stack(columns, 1)


def _usable(divisor: Tensor) -> Tensor:
    """Replace zeros, infinities and NaN by 1."""
    return torch.where((divisor > 0) & (divisor < math.inf), divisor, 1.0)
