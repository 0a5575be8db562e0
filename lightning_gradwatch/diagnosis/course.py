"""What a run has done since its first step, and the one remedy which that supports for a symptom that came later.

Units die and outputs collapse both under a rate that is too high and on targets that cannot be learnt.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

CONFLICTS = "label_conflicts"
"""The topic of a note that ``count`` of the first ``samples`` share their input with one that has another target."""
LOWER_THE_RATE = "lower the learning rate tenfold or more."
LOOK_AT_THE_DATA = "look at a few samples with their targets, and check that they belong together."

# The share of its norm by which one step changes the middle matrix. Adam at 1e-2 gives up to 0.13 on small models.
_LARGE_UPDATE = 0.2
# The growth of the middle matrix. Targets that cannot be learnt give up to 1.3, and SGD at a ruinous rate 8 or more.
_GROWN = 3
# The loss has lost ground if it has risen by this share of itself, and by this many of its deviations.
_RISE, _DEVIATIONS = 0.25, 4
# A single loss has spiked if it was this many times the first one.
_SPIKE = 1.5
_AT_CHANCE = 0.1
_KEPT_LOSSES, _SMOOTHING = 32, 0.4


class Advice(NamedTuple):
    """Full sentences, and the words that follow "Try: "."""

    evidence: str
    remedy: str


class Course:
    """A few numbers that are remembered of the whole run.

    Attributes:
        lowest_loss: The lowest of a mean over a few steps. ``highest_level`` is the highest.
        first_skill: That of the first measured step, or NaN.
        largest_update: The highest share of its norm by which a measured step has changed the middle matrix.
        epochs_at_chance: How many whole epochs the outputs are known to have stayed at chance.
        conflicts: The facts of the note on ``CONFLICTS``, if there was one.
    """

    def __init__(self) -> None:
        self.first_loss = self.first_norm = self.first_skill = self._best_skill = self._smoothed = math.nan
        self.lowest_loss, self.highest_level, self._highest_loss = math.inf, -math.inf, -math.inf
        self.largest_update, self._growth, self.epochs_at_chance = 0.0, 1.0, 0
        self.conflicts: Mapping[str, int] = {}
        self._losses: deque[float] = deque(maxlen=_KEPT_LOSSES)

    @property
    def level(self) -> float:
        """The median of the last losses."""
        return statistics.median(self._losses or [math.nan])

    @property
    def has_stayed_at_chance(self) -> bool:
        return self._best_skill < _AT_CHANCE

    def note_loss(self, loss: float, norm: float) -> None:
        """A finite one, with the total gradient norm. It runs on every step."""
        if not self._losses:
            self.first_loss = self._smoothed = loss
            self.first_norm = norm
        self._losses.append(loss)
        self._smoothed += _SMOOTHING * (loss - self._smoothed)
        self.lowest_loss = min(self.lowest_loss, self._smoothed)
        self.highest_level, self._highest_loss = max(self.highest_level, self._smoothed), max(self._highest_loss, loss)

    def note_measured(self, is_first: bool, epochs: int, skill: float, updates: np.ndarray, growth: np.ndarray) -> None:
        """``updates`` are those of the matrices, and ``growth`` is their norm over their first."""
        self.first_skill = skill if is_first else self.first_skill
        self._best_skill = float(np.fmax(self._best_skill, skill))
        self.epochs_at_chance = epochs if self.has_stayed_at_chance else self.epochs_at_chance
        self.largest_update = max(self.largest_update, _middle(updates[updates > 0]))
        self._growth = _middle(growth[(updates > 0) & np.isfinite(growth)]) or self._growth

    def advice(self) -> Advice | None:
        """For a symptom that the run did not begin with. ``None`` if nothing points to the rate or to the data."""
        if self.conflicts and self.has_stayed_at_chance:
            count, samples = self.conflicts["count"], self.conflicts["samples"]
            evidence = f"Of the first {samples} samples, {count} have the same input as one with another target."
            return Advice(evidence, "look at how the data set makes its inputs and its targets.")
        if sign := self._sign_of_large_steps():
            return Advice(sign, LOWER_THE_RATE)
        if self.has_stayed_at_chance:
            return Advice("The outputs never fitted their own targets better than those of others.", LOOK_AT_THE_DATA)
        return None

    def _sign_of_large_steps(self) -> str | None:
        if self.largest_update >= _LARGE_UPDATE:
            return f"One step changed the weights by {self.largest_update:.2g} of their norm."
        if self._growth >= _GROWN:
            return f"The weights have grown by a factor of {self._growth:,.0f}."
        if len(self._losses) < 2:
            return None
        noise, level = _DEVIATIONS * statistics.pstdev(self._losses), self.level
        if level - self.lowest_loss > max(noise, _RISE * abs(level)):
            return f"The loss had fallen to {self.lowest_loss:.3g}, and is back at {level:.3g}."
        if self._highest_loss > max(_SPIKE * abs(self.first_loss), level + 2 * noise):
            return f"The loss began at {self.first_loss:.3g}, and shot up to {self._highest_loss:.3g}."
        return None


def _middle(values: np.ndarray) -> float:
    return float(np.sort(values)[len(values) // 2]) if values.size else 0.0
