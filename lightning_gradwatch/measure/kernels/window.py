"""Bins of magnitude that add up over calls and ranks. They give the share of values above any threshold.

A magnitude's *level* is the exponent and the first two mantissa bits of its float, so there are four to an octave. A
row keeps the 128 levels from its peak's down, each in the bin ``level % 128``. What lies lower is under 1% of the RMS
of any tensor that fits in memory. When the peak rises, nothing moves: the bins that fall out are emptied for reuse.

A value's *position* runs from 0 at its bin's lower edge to 1 at the upper. A bin holds three sums over its values: of
1, of their positions, and of the squares of those.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

BINS = 128
SUMS = 3
POSITION_BITS = 50
"""The bits of a float64 that are below its level."""

_BIN_NUMBERS = np.arange(BINS, dtype=np.uint8)
_LAYOUTS = {torch.float64: (torch.int64, POSITION_BITS), torch.float32: (torch.int32, 21)}


def empty(rows: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, SUMS, BINS, dtype=torch.float32, device=device)


def levels(magnitudes: Tensor) -> Tensor:
    integer, shift = _LAYOUTS[magnitudes.dtype]
    return magnitudes.view(integer) >> shift


def positions(magnitudes: Tensor) -> Tensor:
    integer, shift = _LAYOUTS[magnitudes.dtype]
    return (magnitudes.view(integer) & (2**shift - 1)).float().mul_(2.0**-shift)


def slid(window: Tensor, old_peaks: Tensor, new_peaks: Tensor) -> Tensor:
    """A copy without the bins that fall out when the peaks rise."""
    old, new = levels(old_peaks)[:, None], levels(new_peaks)[:, None]
    below_old = (old - torch.arange(BINS, dtype=old.dtype, device=old.device)) & (BINS - 1)
    return window * (below_old < BINS - (new - old))[:, None]


def count_above(windows: Sequence[np.ndarray], peaks: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many values of each row have a magnitude above the row's threshold. The arrays are tables by rows.

    Only the threshold's own bin is estimated. The mean and the deviation of its positions say exactly where one or two
    values are. More are taken to be spread evenly, with that mean and deviation.
    """
    bits, rows = thresholds.view(np.int64), np.arange(peaks.shape[1])
    top, level = peaks.view(np.int64) >> POSITION_BITS, bits >> POSITION_BITS
    depth = top - level  # how many bins lie above the threshold's own
    # In bytes, which keeps the mask small. They wrap around as the bins do.
    below_top = (top.astype(np.uint8)[..., None] - _BIN_NUMBERS) & (BINS - 1)
    is_higher = below_top < np.minimum(np.maximum(depth, 0), BINS).astype(np.uint8)[..., None]
    higher = np.add.reduce(np.array([window[:, 0] for window in windows]) * is_higher, -1, float)
    own_bins = [window[rows, :, at] for window, at in zip(windows, level % BINS, strict=True)]
    count, positions, squares = np.array(own_bins, float).transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        mean = positions / count
        deviation = np.sqrt(np.fmax(squares / count - mean**2, 0))
        lead = mean - (bits & (2**POSITION_BITS - 1)) / 2**POSITION_BITS
        of_few = (lead > deviation) / 2 + (lead > -deviation) / 2
        of_many = np.minimum(np.maximum(0.5 + lead / deviation / 12**0.5, 0), 1)
        share = np.where((count < 2.5) | (deviation == 0), of_few, of_many)
        return np.where((depth >= 0) & (depth < BINS), higher + count * share, higher)
