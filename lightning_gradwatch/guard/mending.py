"""Tells code that mends bad gradients on purpose from clipping, which only hides an infinity."""

import sys
from collections.abc import Sequence
from traceback import walk_stack
from typing import Any

import numpy as np

from lightning_gradwatch.measure.gradients import GradNormResult
from lightning_gradwatch.runtime.snapshots.reachable import StepCode

_REPLACING = frozenset({"nan_to_num", "nan_to_num_"})
_TESTING = frozenset({"isfinite", "isnan", "isinf"})
# The methods of a module or a callback that run between a backward and the update.
_HOOKS = ("training_step", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


def is_clipping(reading: GradNormResult, owners: Sequence[Any]) -> bool:
    """For gradients that were bad and are finite now. ``owners`` are the module and the callbacks.

    Clipping removes no NaN. It leaves every infinity at one bound, which is a short number such as 0.5.
    """
    assert reading.applied is not None
    before = (reading.raw or reading).peaks
    bound = reading.applied.peak
    is_at_bound = np.isclose(reading.applied.peaks[np.isinf(before)], bound, rtol=1e-6).all()
    is_short = bound > 0 and np.isclose(bound, float(f"{bound:.2g}"), rtol=1e-6)
    return bool(not np.isnan(before).any() and is_at_bound and is_short and _REPLACING.isdisjoint(_names(owners)))


def may_mend(owners: Sequence[Any]) -> bool:
    """Whether the code that is still to see the gradients names a way to mend them."""
    return not (_REPLACING | _TESTING).isdisjoint(_names(owners))


def _names(owners: Sequence[Any]) -> set[str]:
    """What the hooks mention, and the user's functions that are running, such as a plain loop."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    running = (frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("lightning_gradwatch"))
    loops = (frame.f_code for frame in running if "step" in frame.f_code.co_names)
    return StepCode(owners, entries=_HOOKS).names.union(*(code.co_names for code in loops))
