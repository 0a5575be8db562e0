"""Whether a loss still falls, and where and when a warning sign began."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.diagnosis.context import RuleContext
from lightning_gradwatch.diagnosis.rule import Detection
from lightning_gradwatch.history.stats import shown_name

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

    def __init__(self, seen: RuleContext) -> None:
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
    mean = sum(values) / len(values)
    return mean, math.dist(values, [mean] * len(values)) / math.sqrt(len(values) * (len(values) - 1))


class Onset:
    """Remembers for each layer the measured step since which a condition has held without a break."""

    def __init__(self, seen: RuleContext) -> None:
        self._seen, self._steps, self._rates = seen, seen.per_layer(), seen.per_layer()

    @property
    def steps(self) -> np.ndarray:
        """NaN where the condition does not hold."""
        return self._steps.values

    def note(self, holds: np.ndarray) -> None:
        for memory, now in ((self._steps, self._seen.step), (self._rates, self._seen.rate)):
            memory.keep_first(np.full(len(holds), now))
            memory.values[~holds] = np.nan

    def earliest(self, chosen: np.ndarray) -> int:
        """The place of the chosen layer in which it began. Of several, it is the one that runs first."""
        return int(self._in_order(chosen)[0])

    def sign(self, chosen: np.ndarray, evidence: str, remedy: str | None = None) -> Detection:
        """The layers are in the order in which it reached them."""
        seen, places = self._seen, self._in_order(chosen)
        names, step = tuple(seen.layers[place].name for place in places), np.fmin(self.steps[places[0]], seen.step)
        where = (f" in {shown_name(names[0])!r}" if names[1:] else "") + at_rate(self._rates.values[places[0]])
        return Detection(names, int(step), f"It began{where}. {evidence}" if where else evidence, remedy=remedy)

    def _in_order(self, chosen: np.ndarray) -> np.ndarray:
        places = np.flatnonzero(chosen)
        return places[np.argsort(self.steps[places], kind="stable")]


def at_rate(rate: float) -> str:
    return "" if math.isnan(rate) else f" at a learning rate of {rate:.2g}"
