"""Finds a lasting jump in one run's loss that the other run does not have."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_gradwatch.history.curves import Curve

# A level is the median of a tenth of the steps, within these bounds.
_FEWEST_STEPS, _MOST_STEPS = 10, 50
# A jump exceeds this many deviations from step to step, this share of the loss's whole range, and this many times
# the usual change in the gap between the runs.
_DEVIATIONS, _SHARE_OF_RANGE, _USUAL_CHANGES = 2, 0.05, 6
# It lasts for two levels, or for this share of the run if that is more.
_LASTING_SHARE = 0.05
# Any seed may learn something all at once, so a fall counts only if most of it comes within a few steps.
_FEW_STEPS, _MOST_OF_IT = 4, 0.7


class Jump(NamedTuple):
    """``run`` is 0 or 1, and ``other`` is the other run's level after the jump."""

    step: int
    run: int
    before: float
    after: float
    other: float


def first_jump(a: Curve, b: Curve) -> Jump | None:
    steps, in_a, in_b = np.intersect1d(a.steps, b.steps, return_indices=True)
    losses = np.stack([a.values[in_a], b.values[in_b]])
    finite = np.isfinite(losses).all(axis=0)
    steps, losses = steps[finite], losses[:, finite].clip(-1e100, 1e100)
    width = int(np.clip(len(steps) // 10, _FEWEST_STEPS, _MOST_STEPS))
    if len(steps) < 3 * width:
        return None
    cuts = np.arange(width, len(steps) - width + 1, width // 5)
    windows = sliding_window_view(losses, width, axis=1)
    before, after = (np.median(windows[:, starts], axis=2) for starts in (cuts - width, cuts))
    changes = after - before
    noise = 1.4826 * np.median(np.abs(windows[:, cuts - width] - before[..., None]), axis=2)
    usual = _USUAL_CHANGES * np.median(np.abs(changes[1] - changes[0]))
    jumps = []
    for run, other in ((0, 1), (1, 0)):
        whole_range = max(np.ptp(after[other]), abs(losses[other, 0] - after[other].min()), abs(before[other]).min())
        least = np.maximum(_DEVIATIONS * noise.max(axis=0), max(_SHARE_OF_RANGE * whole_range, usual))
        # The run must move, by more than the other does, and away from it.
        moves = np.sign(changes[run]) * [changes[run], changes[run] - changes[other], after[run] - after[other]]
        for at in np.flatnonzero((moves > least).all(axis=0)):
            if (start := _start(losses[run], losses[other], cuts[at], width, least[at])) is not None:
                old = float(np.median(losses[run, max(start - width, 0) : start]))
                new = np.median(losses[:, start : start + width], axis=1).tolist()
                jumps.append(Jump(int(steps[start]), run, old, new[run], new[other]))
                break
    return min(jumps, default=None)


def _start(own: np.ndarray, other: np.ndarray, cut: int, width: int, least: float) -> int | None:
    """Where the change around ``cut`` began, if it is a jump and lasts."""
    old, new = np.median(own[cut - width : cut]), np.median(own[cut : cut + width])
    progress = (own[cut - width : cut + width] - old) / (new - old)
    # Of all ways to split these steps, this one leaves the fewest on the wrong side of half way.
    start = cut - width + 1 + int(np.cumsum(progress.clip(0, 1) - 0.5)[:-1].argmin())
    end = min(start + max(2 * width, int(_LASTING_SHARE * len(own))), len(own))
    late = slice(max(end - width, start), end)
    if min(np.sign(new - old) * (np.median(own[late]) - level) for level in (old, np.median(other[late]))) < least / 2:
        return None
    at_once = np.median(own[start : start + _FEW_STEPS]) - np.median(own[max(start - _FEW_STEPS, 0) : start])
    return start if new > old or at_once / (new - old) >= _MOST_OF_IT else None
