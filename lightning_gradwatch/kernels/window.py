"""Bins of magnitude that add up over calls and ranks. They give the share of values above any threshold.

A magnitude's *level* is the exponent and the first two mantissa bits of its float, so there are four to an octave. A
row keeps the 128 levels from its peak's down, each in the bin ``level % 128``. What lies lower is under 1% of the RMS
of any tensor that fits in memory. When the peak rises, nothing moves: the bins that fall out are emptied for reuse.

A value's *position* runs from 0 at its bin's lower edge to 1 at the upper. A bin holds three sums over its values: of
1, of their positions, and of the squares of those.
"""

import numpy as np
import torch
from torch import Tensor

BINS = 128
SUMS = 3
POSITION_BITS = 50
"""The bits of a float64 that are below its level."""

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


def count_above(window: np.ndarray, peaks: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many values of each row have a magnitude above the row's threshold.

    Only the threshold's own bin is estimated. The mean and the deviation of its positions say exactly where one or two
    values are. More are taken to be spread evenly, with that mean and deviation.
    """
    bits, rows = thresholds.view(np.int64), np.arange(len(window))
    top, level = peaks.view(np.int64) >> POSITION_BITS, bits >> POSITION_BITS
    running = window[:, 0].cumsum(1, dtype=float)
    higher = running[rows, top % BINS] - running[rows, level % BINS] + running[:, -1] * (top % BINS < level % BINS)
    count, positions, squares = window[rows, :, level % BINS].astype(float).T
    with np.errstate(all="ignore"):
        deviation = np.sqrt(np.fmax(squares / count - (positions / count) ** 2, 0))
        lead = positions / count - bits % 2**POSITION_BITS / 2**POSITION_BITS
        of_few = np.mean([lead - deviation > 0, lead + deviation > 0], axis=0)
        share = np.where((count < 2.5) | (deviation == 0), of_few, np.clip(0.5 + lead / deviation / 12**0.5, 0, 1))
        return np.select([level > top, level <= top - BINS], [0, running[:, -1]], higher + count * share)
