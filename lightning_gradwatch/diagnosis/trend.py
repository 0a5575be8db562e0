"""Whether a loss still falls."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.diagnosis.recollection import Recollection

STRETCH_STEPS = 50
_FEWEST_STRETCHES, _KEPT_STRETCHES = 5, 10
TREND_STEPS = _FEWEST_STRETCHES * STRETCH_STEPS
"""How many steps it takes to know the trend. Every loss falls at first, so the first stretch is never compared."""
# A fall of the loss counts from this share of it, and from two standard errors.
_LEAST_FALL = 1e-3


class Stretch(NamedTuple):
    """The mean loss of some neighbouring steps, its standard error, and the learning rate at the first of them."""

    loss: float
    error: float
    rate: float


class Trend:
    """Follows finite losses in stretches of steps, and keeps the last few."""

    def __init__(self, seen: Recollection) -> None:
        self.stretches: deque[Stretch] = deque(maxlen=_KEPT_STRETCHES)
        self._seen, self._rate = seen, math.nan
        self._losses: list[float] = []

    @property
    def is_known(self) -> bool:
        return len(self.stretches) >= _FEWEST_STRETCHES

    def note(self, loss: float) -> bool:
        """Returns whether a stretch is complete."""
        if not self._losses:
            self._rate = self._seen.rate
        self._losses.append(loss)
        if len(self._losses) < STRETCH_STEPS:
            return False
        self.stretches.append(Stretch(*mean_and_error(self._losses), self._rate))
        self._losses = []
        return True

    def is_lower_than(self, stretches_ago: int, width: int) -> bool:
        """Whether the last ``width`` stretches have a lower loss than as many had that long ago."""
        stretches = list(self.stretches)
        earlier, later = stretches[:-stretches_ago][-width:], stretches[-width:]
        before, now = (sum(stretch.loss for stretch in part) / width for part in (earlier, later))
        error = math.hypot(*(stretch.error for stretch in earlier + later)) / width
        return before - now > max(2 * error, _LEAST_FALL * abs(now))


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1) / math.sqrt(len(values)))
