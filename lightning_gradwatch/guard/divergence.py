"""Tells from the losses when a run that had learnt blows up and stays up, although every value is finite."""

import math
import statistics
from collections import deque
from typing import Literal, NamedTuple

# The level of the loss is the median of this many steps, which a few odd batches do not move.
_LEVEL_STEPS = 9
_NOISE_STEPS = 64
# A blow-up counts once it has lasted this long. A healthy spike is over in a few steps.
_STAYS_STEPS = 20
# The loss has fallen once it is lower than at first by this share, and by this many of its deviations.
_FALL, _FALL_IN_DEVIATIONS = 0.05, 3
# How far the level has risen above its lowest, as a share of its fall: raised, up, and back where it began.
_RAISED, _UP, _BLOWN = 0.25, 0.5, 0.9
# A loss that has hardly fallen, as in fine-tuning, must rise by this share of itself, and by this many deviations.
_LEAST_RISE, _LEAST_RISE_IN_DEVIATIONS = 0.5, 8
# Where networks compete, a loss that returns to its start is healthy, so it must rise this many times as far.
_ADVERSARIAL = 6
# A rise that takes longer than this without blowing up is a schedule's doing, and becomes the new normal.
_PATIENCE_STEPS = 200
# A loss that has lost this share of its rise within ten steps is recovering by itself.
_RECOVERING = 0.3
# A run that went back to before it had learnt gets this many times the steps that learning took, as its rate is lower.
_RELEARNING = 2
# A new low is remembered if it adds this share to the fall, so a long run has few.
_MILESTONE = 0.02

Course = Literal["normal", "raised", "diverged"]


class Rise(NamedTuple):
    """How a loss rose from its lowest level."""

    lowest: float
    latest: float
    steps: int


class LossMonitor:
    """Follows the finite losses of a run.

    Args:
        adversarial: Whether the run has several optimizers.
        start: The level at which the loss began, if an earlier run knows it.
    """

    def __init__(self, adversarial: bool, start: float | None = None) -> None:
        self.start, self._factor = start, _ADVERSARIAL if adversarial else 1
        self._recent: deque[float] = deque(maxlen=_LEVEL_STEPS)
        self._raised: list[float] = []
        """The levels since the loss was last normal."""
        self._changes: deque[float] = deque(maxlen=_NOISE_STEPS)
        """From one loss to the next, while it was normal. Their median is its deviation, however fast it falls."""
        self._lowest, self._halfway, self._blown = math.inf, math.inf, _BLOWN
        self._milestones: list[tuple[int, float]] = []
        """The step at which each level was first reached."""
        self._steps_to_relearn = 0

    @property
    def is_normal(self) -> bool:
        return not self._raised

    @property
    def rise(self) -> Rise:
        return Rise(self._lowest, self._raised[-1], len(self._raised))

    def note(self, step: int, loss: float) -> Course:
        self._steps_to_relearn -= 1
        if self._recent and not self._raised:
            self._changes.append(abs(loss - self._recent[-1]))
        self._recent.append(loss)
        if self.start is None and len(self._recent) == 3:
            self.start = statistics.median(self._recent)
        if self.start is None or len(self._recent) < _LEVEL_STEPS:
            return "normal"
        level = statistics.median(self._recent)
        if level < self._lowest or len(self._raised) > _PATIENCE_STEPS:
            self._lowest = level
        fall, deviation = self.start - self._lowest, statistics.median(self._changes)
        if not self._milestones or self._milestones[-1][1] - level > _MILESTONE * abs(fall):
            self._milestones.append((step, level))
        height = self._factor * max(fall, _LEAST_RISE * abs(self._lowest), _LEAST_RISE_IN_DEVIATIONS * deviation)
        self._halfway = self._lowest + _UP * height
        if height == 0 or level <= self._lowest + _RAISED * height:  # a loss that has only been 0 has no scale yet
            self._raised.clear()
            return "normal"
        self._raised.append(level)
        has_fallen = fall > max(_FALL * abs(self.start), _FALL_IN_DEVIATIONS * deviation)
        rises = [(raised - self._lowest) / height for raised in self._raised]
        stays_up = len(rises) >= _STAYS_STEPS and min(rises[-_STAYS_STEPS:]) > _UP and max(rises) > self._blown
        if not (has_fallen and stays_up):
            return "raised"
        is_recovering = self._steps_to_relearn > 0 or rises[-1] < (1 - _RECOVERING) * rises[-_STAYS_STEPS // 2]
        return "raised" if is_recovering and rises[-1] < 2 else "diverged"

    def go_back(self, step: int) -> None:
        """The run is back at the start of this step. It is known to be unstable now, so staying up is enough."""
        learnt = next((at for at, level in self._milestones if level <= self._halfway), step)
        self._steps_to_relearn = _RELEARNING * (learnt - step)
        self._blown = _UP
        self._recent.clear()
        self._raised.clear()

    def accept_rise(self) -> None:
        """The run goes on from here, so this level is the normal one."""
        self._lowest = self._raised[-1]
        self._raised.clear()
