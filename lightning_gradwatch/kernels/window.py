"""Bins of magnitude that add up over calls and ranks. They give the share of values above any threshold.

A magnitude's *level* is the exponent and the first two mantissa bits of its float, so there are four to an octave. A
row keeps the 128 levels from its peak's down, each in the bin ``level % 128``. What lies lower is under 1% of the RMS
of any tensor that fits in memory. When the peak rises, nothing moves: the bins that fall out are emptied for reuse.

A bin holds a count, and the sum of its values' positions between its edges, from 0 to 1.
"""

import numpy as np
import torch
from torch import Tensor

BINS = 128
COUNTS, POSITIONS = range(2)
POSITION_BITS = 50
"""The bits of a float64 that are below its level."""

_LAYOUTS = {torch.float64: (torch.int64, POSITION_BITS), torch.float32: (torch.int32, 21)}


def empty(rows: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, 2, BINS, dtype=torch.float32, device=device)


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

    Only the threshold's own bin is estimated. A lone value is where its position says. Several are taken to be spread
    evenly, as widely as their mean position allows.
    """
    bits, rows = thresholds.view(np.int64), np.arange(len(window))
    top, level = peaks.view(np.int64) >> POSITION_BITS, bits >> POSITION_BITS
    running = window[:, COUNTS].cumsum(1, dtype=float)
    higher = running[rows, top % BINS] - running[rows, level % BINS] + running[:, -1] * (top % BINS < level % BINS)
    count, position_sum = window[rows, :, level % BINS].astype(float).T
    with np.errstate(all="ignore"):
        middle, place = position_sum / count, bits % 2**POSITION_BITS / 2**POSITION_BITS
        reach = np.where(count < 1.5, 0, np.minimum(middle, 1 - middle))
        share = np.where(reach > 0, np.clip((middle + reach - place) / (2 * reach), 0, 1), middle > place)
        return np.select([level > top, level <= top - BINS], [0, running[:, -1]], higher + count * share)
