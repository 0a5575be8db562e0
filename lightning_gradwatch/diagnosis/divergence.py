"""Tells a run that has diverged from one whose loss rose for a healthy reason, for the rollback and for the finding.

A loss also rises when a term joins it, a reward is found, its targets grow or the data get noisier. Even the skill may
be lost then. So a rise counts only with a second sign, which shows that the model itself has changed for the worse.
"""

import math
import statistics
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from lightning_gradwatch.diagnosis.checkup import Checkup, Growth

# The loss is looked at every few steps. Its level is the median of the last two such stretches, which a few odd batches
# do not move.
STRETCH_STEPS = 5
_LEVEL_STEPS = 2 * STRETCH_STEPS
# A healthy spike is over in a few steps, so no rise counts before it has lasted this long.
SHORTEST_RISE = 20
# A rise is measured against the loss's fall so far. For a loss that has hardly fallen, as in fine-tuning, it is
# measured against this share of the loss, or this many of its deviations.
LEAST_RISE, LEAST_RISE_IN_DEVIATIONS = 0.5, 8
# The deviations count up to this many times the loss, since a fine-tune that is wrecked at once is erratic throughout.
_MOST_NOISE = 20
# By that measure the loss is high from here on. It is normal up to half of this.
HIGH = 0.5
# Where networks compete, a loss that returns to its start is healthy, so it must rise this many times as far.
_COMPETING = 6
# A loss that has lost this share of its rise in the later half of the wait is recovering by itself.
_RECOVERING = 0.3
# A rise that has lasted this long becomes the new normal, unless it has grown by this factor in the meantime.
_PATIENCE_STEPS, _STILL_CLIMBING = 200, 1.5
# The model is compared with itself at least this many steps before the rise, since the harm comes before it shows.
_LEAD_STEPS = 20

# Outputs with this much skill still fit their targets.
_FITS = 0.5
# A skill is lost once it is under this, and under half of what it was.
LOST_SKILL = 0.2
# New data can take the skill too. Steps that did it have grown the weights by this factor,
MOVED_WEIGHTS = 1.5
# or were this many times as large as any before, beyond the growth of the gradients.
LARGER_UPDATES = 4
# Growth by these factors, beyond what larger outputs and a larger loss explain, is a blow-up.
BLOWN_WEIGHTS, BLOWN_ACTIVATIONS, BLOWN_GRADIENTS = 4, 10, 100
# The same for the largest activations, where only a part of the model blows up.
BLOWN_PART = 100
# Outputs dwarf their targets if they have grown by this factor, and their overshoot is near 1 or 2, and steady to this
# share. That of outputs which fit passes through the same values, and swings from one step to the next.
BLOWN_OUTPUTS = 4
_LEAST_OVERSHOOT, _MOST_OVERSHOOT, _STEADY = 0.7, 2.5, 0.1
# Learning itself may have grown a model by this factor since its first step, once its loss has fallen by this share.
_LEARNING_GROWTH, _LEARNT = 5, 0.2
_KEPT_CHECKUPS = 8


class Divergence(NamedTuple):
    """A loss that has risen and stayed up, and the second sign.

    Attributes:
        step: Where the loss became high.
        steps: How long it has been so.
        sign: A full sentence.
    """

    step: int
    steps: int
    start: float
    lowest: float
    latest: float
    sign: str


class _Level(NamedTuple):
    """The medians of the loss and of the total gradient norm, over the steps from ``step`` on."""

    step: int
    loss: float
    norm: float


class DivergenceDetector:
    """Follows the finite losses of a run, and the checkups of its model. Its state does not grow with the run.

    Whether the loss is normal or high depends on the losses alone, so all ranks agree on it.

    Args:
        competing: Whether the run has several optimizers.
        start: The loss with which the run began, if an earlier run knows it.

    Attributes:
        high_steps: For how many steps the loss has been high without a break.
        high_since: The step at which it first became high since it was last normal.
    """

    def __init__(self, competing: bool = False, start: float | None = None) -> None:
        self.start, self._factor = start, _COMPETING if competing else 1
        self.high_steps = 0
        self.high_since: int | None = None
        self._stretch: list[tuple[int, float, float]] = []
        self._last_stretch: list[tuple[int, float, float]] = []
        self._lowest, self._normal_up_to = math.nan, math.inf
        self._changes: deque[float] = deque(maxlen=4 * _LEVEL_STEPS)
        """From one loss to the next. Their median is its deviation, however fast it falls."""
        self._normal_deviation = math.inf
        self._first_level: _Level | None = None
        self._normal_level: _Level | None = None
        self._raised: deque[_Level] = deque(maxlen=_PATIENCE_STEPS // STRETCH_STEPS)
        """The levels since the loss was last normal."""
        self._checkups: deque[Checkup] = deque(maxlen=_KEPT_CHECKUPS)
        """Those that are not yet known to be of a healthy model."""
        self._healthy: Checkup | None = None
        self._largest_update = self._largest_recent_update = 0.0

    @property
    def is_raised(self) -> bool:
        """Whether the level of the loss is above normal."""
        return bool(self._raised)

    @property
    def is_normal(self) -> bool:
        """Whether the level and the latest loss both are."""
        latest = (self._stretch or self._last_stretch)[-1:]
        return not self._raised and not (latest and latest[0][1] > self._normal_up_to)

    @property
    def still_fits(self) -> bool:
        """Whether the outputs are known to fit their targets although the loss is high."""
        return self._skill() >= _FITS

    def note_step(self, step: int, loss: float, norm: float) -> bool:
        """``norm`` is the total gradient norm, or NaN. Returns whether the loss has been looked at anew."""
        self._stretch.append((step, loss, norm))
        if len(self._stretch) < STRETCH_STEPS:
            return False
        self._close_stretch()
        return True

    def wants_checkup(self, step: int) -> bool:
        """Neighbouring steps say the same, so at most one checkup is kept for each stretch."""
        return self._healthy is None or step - (self._checkups or [self._healthy])[-1].step >= STRETCH_STEPS

    def note_checkup(self, checkup: Checkup) -> None:
        if self._healthy is None:
            self._trust(checkup)
        elif self.wants_checkup(checkup.step):
            self._checkups.append(checkup)
            self._largest_recent_update = max(self._largest_recent_update, checkup.update)

    def stays_high(self, steps: int) -> bool:
        """Whether the loss has been high for so many steps, and is not recovering."""
        if self.high_steps < steps:
            return False
        earlier, latest = self._raised[-1 - steps // 2 // STRETCH_STEPS], self._raised[-1]
        return latest.loss - self._lowest >= (1 - _RECOVERING) * (earlier.loss - self._lowest)

    def divergence(self, steps: int) -> Divergence | None:
        """The divergence, if the loss stays high for so many steps and there is a second sign."""
        if self.start is None or self.high_since is None or not self.stays_high(steps):
            return None
        sign = self._sign_in_the_outputs()
        if not self.still_fits:
            sign = self._sign_in_the_skill() or self._sign_in_the_layers() or sign or self._sign_in_the_gradients()
        if sign is None:
            return None
        lasted = self._last_stretch[-1][0] + 1 - self.high_since
        return Divergence(self.high_since, lasted, self.start, self._lowest, self._raised[-1].loss, sign)

    def go_back(self) -> None:
        """The run is back at an earlier state, so all that was seen of the rise is void."""
        self._stretch, self._last_stretch = [], []
        self._checkups.clear()
        self._largest_recent_update = 0.0
        self._end_rise()

    def accept_rise(self) -> None:
        """The run goes on from here, so this level and this model are the normal ones."""
        self._normal_level = self._raised[-1]
        self._lowest, self._normal_up_to = self._normal_level.loss, math.inf
        while self._checkups:
            self._trust(self._checkups.popleft())
        self._end_rise()

    def _close_stretch(self) -> None:
        steps, losses, norms = zip(*self._last_stretch, *self._stretch, strict=True)
        self._last_stretch, self._stretch = self._stretch, []
        self._changes.extend(abs(after - before) for before, after in pairwise(losses[-STRETCH_STEPS - 1 :]))
        if self._first_level is None:  # a fine-tune can be wrecked by its first step
            self._first_level = self._normal_level = _Level(steps[0], losses[0], norms[0])
            self._lowest = losses[0]
        if self.start is None:
            self.start = losses[0]
        if len(losses) < _LEVEL_STEPS:
            return
        known_norms = [norm for norm in norms if math.isfinite(norm)]
        level = _Level(steps[0], statistics.median(losses), statistics.median(known_norms or [math.nan]))
        self._lowest = min(self._lowest, level.loss)
        deviation = statistics.median(self._changes)
        noise = LEAST_RISE_IN_DEVIATIONS * min(deviation, self._normal_deviation)  # a blown-up loss is erratic too
        noise = min(noise, _MOST_NOISE * self._usual_loss() or math.inf)
        height = HIGH * self._factor * max(self.start - self._lowest, LEAST_RISE * abs(self._lowest), noise)
        self._normal_up_to = self._lowest + height / 2
        if level.loss <= self._normal_up_to or height == 0:  # a loss that has only been 0 has no scale yet
            self._normal_level, self._normal_deviation = level, deviation
            while self._checkups and self._checkups[0].step <= steps[-1] - _LEAD_STEPS:
                self._trust(self._checkups.popleft())
            self._end_rise()
            return
        self._raised.append(level)
        if level.loss <= self._lowest + height:
            self.high_steps = 0
        else:
            if self.high_since is None:
                high = (step for step, loss in zip(steps, losses, strict=True) if loss > self._lowest + height)
                self.high_since = next(high)
            self.high_steps += STRETCH_STEPS
        has_lasted = len(self._raised) == self._raised.maxlen
        if has_lasted and level.loss - self._lowest < _STILL_CLIMBING * (self._raised[0].loss - self._lowest):
            self.accept_rise()

    def _trust(self, checkup: Checkup) -> None:
        self._healthy = checkup
        self._largest_update = max(self._largest_update, checkup.update)

    def _end_rise(self) -> None:
        self._raised.clear()
        self.high_steps, self.high_since = 0, None

    def _usual_loss(self) -> float:
        return max(abs(self.start or 0), abs(self._lowest))

    def _of_the_rise(self) -> list[Checkup]:
        return [checkup for checkup in self._checkups if checkup.step >= (self.high_since or 0)]

    def _skill(self) -> float:
        skills = [checkup.skill for checkup in self._of_the_rise()[-3:] if not math.isnan(checkup.skill)]
        return statistics.fmean(skills) if skills else math.nan

    def _growth(self) -> Growth:
        """Every comparison with what was not measured is false."""
        checkups = self._of_the_rise()
        if self._healthy is None or not checkups:
            return Growth(0)
        return Growth.between(self._healthy, checkups[-1])

    def _explained_growth(self) -> float:
        """Larger targets need larger outputs, and so larger weights. A squared error grows with their square."""
        of_loss = math.sqrt(_ratio(self._raised[-1].loss, self._usual_loss()))
        return max(self._growth_by_learning(), self._growth().outputs, of_loss)

    def _growth_by_learning(self) -> float:
        """After an early rise, the only checkup to compare with may be that of the untrained model."""
        first = self._first_level
        if first is None or self._healthy is None or self._healthy.step > first.step:
            return 1
        return _LEARNING_GROWTH if first.loss - self._lowest > _LEARNT * abs(first.loss) else 1

    def _may_chase_targets(self) -> bool:
        """Older histories have no overshoot. There it takes a loss that has stopped climbing."""
        overshoot = self._of_the_rise()[-1].overshoot
        if math.isnan(overshoot):
            return self._raised[-1].loss <= self._raised[len(self._raised) // 2].loss
        return overshoot < _LEAST_OVERSHOOT

    def _sign_in_the_skill(self) -> str | None:
        before = self._healthy.skill if self._healthy else math.nan
        if not (before >= LOST_SKILL and self._skill() < min(LOST_SKILL, before / 2)):
            return None
        growth, lost = self._growth(), "The outputs no longer fit their targets"
        if growth.weights >= MOVED_WEIGHTS * (self._explained_growth() if self._may_chase_targets() else 1):
            return f"{lost}, and the weights have grown {_times(growth.weights)} since step {growth.since}."
        usual_norm = self._normal_level.norm if self._normal_level else math.nan
        gradients = _ratio(max(level.norm for level in self._raised), usual_norm)
        updates = _ratio(self._largest_recent_update, self._largest_update)
        if self._largest_update and updates >= LARGER_UPDATES * max(1, gradients):
            return f"{lost}, and the updates have grown {_times(updates)}."
        return None

    def _sign_in_the_layers(self) -> str | None:
        growth, explained = self._growth(), self._explained_growth()
        if growth.weights >= BLOWN_WEIGHTS * explained:
            return f"The weights have grown {_times(growth.weights)} since step {growth.since}."
        # Larger inputs give larger activations too, and leave the weights alone.
        if growth.activations >= BLOWN_ACTIVATIONS * explained and not growth.weights < MOVED_WEIGHTS:
            return f"The activations have grown {_times(growth.activations)} since step {growth.since}."
        if growth.largest_activations >= BLOWN_PART * explained and not growth.fastest_weights < BLOWN_WEIGHTS:
            return f"The largest activations have grown {_times(growth.largest_activations)} since step {growth.since}."
        return None

    def _sign_in_the_outputs(self) -> str | None:
        """It counts whatever the skill is, since a classifier keeps its skill while its logits blow up."""
        growth, checkups = self._growth(), self._of_the_rise()
        if not _overshoots_steadily(checkups):
            return None
        # Larger inputs give outputs that are too large too, but those leave the weights alone and do not go on growing.
        keeps_growing = Growth.between(checkups[0], checkups[-1]).outputs >= BLOWN_OUTPUTS
        if growth.weights < MOVED_WEIGHTS * self._growth_by_learning() and not keeps_growing:
            return None
        too_large = f"since step {growth.since}, and smaller outputs would have a lower loss"
        if growth.outputs >= BLOWN_OUTPUTS:
            return f"The outputs have grown {_times(growth.outputs)} {too_large}."
        if math.isnan(growth.outputs) and growth.weights >= BLOWN_WEIGHTS:  # compiled code hides the outputs
            return f"The weights have grown {_times(growth.weights)} {too_large}."
        return None

    def _sign_in_the_gradients(self) -> str | None:
        """A gradient may grow in step with its loss, from where the run began or from where it was last normal."""
        latest = self._raised[-1]
        levels = [level for level in (self._first_level, self._normal_level) if level and level.norm > 0]
        explained = [level.norm * max(1, _ratio(latest.loss, level.loss)) for level in levels]
        if not (explained and latest.norm >= BLOWN_GRADIENTS * max(explained)):
            return None
        return f"The total gradient norm has grown from {levels[-1].norm:.3g} to {latest.norm:.3g}."


def _overshoots_steadily(checkups: list[Checkup]) -> bool:
    """Outputs that chase their targets or fit them have been too small in some of the checkups."""
    overshoots = [checkup.overshoot for checkup in checkups if not math.isnan(checkup.overshoot)]
    if len(overshoots) < 2 or min(overshoots) <= 0:
        return False
    latest = overshoots[-3:]
    return min(latest) >= max(_LEAST_OVERSHOOT, (1 - _STEADY) * max(latest)) and max(latest) <= _MOST_OVERSHOOT


def _ratio(value: float, usual: float) -> float:
    return abs(value / usual) if usual else math.inf


def _times(factor: float) -> str:
    return f"by a factor of {factor:.2g}" if factor < 10 or factor >= 1e6 else f"by a factor of {factor:,.0f}"
