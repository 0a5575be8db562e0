"""A loss that never left chance, and one that was learnt and lost.

A flat loss is healthy at a noise floor, and a rising one where the targets move. What tells these from failure is the
skill: how much better the outputs fit their own targets than those of other samples.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from lightning_gradwatch.diagnosis.onset import at_rate
from lightning_gradwatch.diagnosis.recollection import Recollection, has
from lightning_gradwatch.diagnosis.rule import SETUP, Needs, Rule, Sign
from lightning_gradwatch.records import stats
from lightning_gradwatch.records.events import Incident
from lightning_gradwatch.records.row import Flag, Row

# The mean skill, with its standard error added, is under this at chance. It must also be within two errors of zero,
CHANCE = 0.03
# or under this.
_NO_SKILL = 0.003
_FEWEST_SKILLS = 4
# A run that once had this much skill over three measured steps, and twice their error, has learnt.
_LEARNT = 0.15
# A fall of the loss over 100 steps counts from this share of it, and from two standard errors.
_LEAST_FALL = 1e-3

# A loss is high once it has given back this share of its fall, and has risen by this share of its lowest level.
GIVEN_BACK = 0.75
RISEN = 0.5
# The rise must also be this many times the usual change from one step to the next.
OVER_NOISE = 3
# A high loss has been lost if the skill is under this,
LOST_SKILL = 0.2
# or under this while the loss is three times what it was at first.
_POOR_SKILL, _FAR_OVER_START = 0.5, 3
# Without a skill, it must have halved before it rose, or be this many times its size at first.
BLOWN = 100
# It must also have come up from the lowest quarter of its fall within this many steps, since targets move slowly.
SUDDEN = 50
# A loss that has lost this share of its rise within 30 steps is recovering by itself.
_RECOVERING = 0.3


class Stretch(NamedTuple):
    """Some neighbouring steps."""

    step: int
    rate: float
    losses: list[float]


class _OnTheLoss(Rule):
    """Follows the finite losses of a run in stretches of steps, and keeps the last few."""

    stretch_steps: ClassVar[int]
    kept_stretches: ClassVar[int] = 5

    def __init__(self, seen: Recollection) -> None:
        super().__init__(seen)
        self._stretches: deque[Stretch] = deque(maxlen=self.kept_stretches)
        self._open: Stretch | None = None
        self._skills: deque[tuple[int, float]] = deque(maxlen=64)
        self._name: str | None = None
        self._has_several = False

    def on_curves(self, step: int, curves: Mapping[str, float]) -> bool:
        if stats.SKILL in curves:
            self._skills.append((step, curves[stats.SKILL]))
        for name in curves:
            if name.partition("/")[0] == "loss":
                self._name = self._name or name
                self._has_several |= name != self._name
        if self._has_several or not math.isfinite(loss := curves.get(self._name or "", math.nan)):
            return False
        stretch = self._open = self._open or Stretch(step, self.seen.rate, [])
        stretch.losses.append(loss)
        if len(stretch.losses) < self.stretch_steps:
            return False
        self._open = None
        self._stretches.append(stretch)
        return self.on_stretch(stretch)

    def on_stretch(self, stretch: Stretch) -> bool:
        """Returns whether ``check`` is due."""
        return True

    def why_unchecked(self) -> str | None:
        if self._has_several:
            return "the optimizers have losses of their own, which need not fall when networks compete"
        if reason := super().why_unchecked():
            return reason
        if len(self._stretches) < self.kept_stretches:
            return f"too few steps: it needs {self.kept_stretches * self.stretch_steps}"
        return None


class LossStalled(_OnTheLoss):
    kind = "loss_stalled"
    title = "A loss that stays at chance"
    remedy = (
        "check that inputs and targets belong together, then overfit a single batch, "
        "and then try a tenth and ten times the learning rate."
    )
    needs = Needs(sources=("act",), stats=(stats.FLAGS,), curves=("loss",))
    caused_by = (*SETUP, "activations_growing", "attention_collapsed", "outputs_collapsed")
    follows_from = (
        *("not_in_optimizer", "exploding_gradients", "update_too_large", "dead_units", "saturated_units"),
        *("no_gradient", "vanishing_gradients", "update_too_small", "loss_diverged"),
    )
    stretch_steps = 50

    def __init__(self, seen: Recollection) -> None:
        super().__init__(seen)
        self._has_learnt = self._rate_has_moved = False
        self._first_rate = math.nan

    def on_row(self, row: Row) -> None:
        latest = [skill for _, skill in self._skills][-3:]
        if len(latest) == 3:
            mean, error = _mean_and_error(latest)
            self._has_learnt |= min(latest) >= _LEARNT and mean > 2 * error
        if math.isnan(self._first_rate):
            self._first_rate = self.seen.rate
        self._rate_has_moved |= self.seen.rate != self._first_rate

    def check(self) -> Sign | None:
        if self._has_learnt or self.why_unchecked() or self._beats_chance():
            return None
        evidence = (
            f"Up to step {self.seen.step} the outputs fit their own targets no better than those of other samples, "
            f"and the loss has settled at {statistics.fmean(self._stretches[-1].losses):.3g}{at_rate(self.seen.rate)}."
        )
        return Sign((), self.seen.curve_spans["loss"][0], evidence)

    def why_unchecked(self) -> str | None:
        if self._has_learnt and not self._has_several:
            return None
        if reason := super().why_unchecked():
            return reason
        if not self._skills:
            return "chance is known only for a sum of torch's own loss functions, with targets that differ in a batch"
        if len(self._later_skills()) < _FEWEST_SKILLS:
            return f"too few steps: it needs {_FEWEST_SKILLS} measured steps after the first {self.stretch_steps} steps"
        if self._beats_chance():
            return None
        if sum(_mean_and_error(self._later_skills())) >= CHANCE:
            return "the measured steps differ too much to tell the outputs from chance"
        if self._may_be_warming_up():
            return "the outputs are at chance, but the learning rate may still be warming up"
        return "the outputs are at chance, but the loss is still falling" if self._is_falling() else None

    def _beats_chance(self) -> bool:
        skill, error = _mean_and_error(self._later_skills())
        return skill >= max(2 * error, _NO_SKILL)

    def _is_falling(self) -> bool:
        _, *stretches = self._stretches
        (earlier, one), (later, other) = (
            _mean_and_error(a.losses + b.losses) for a, b in (stretches[:2], stretches[2:])
        )
        return earlier - later > max(2 * math.hypot(one, other), _LEAST_FALL * abs(later))

    def _later_skills(self) -> list[float]:
        """Even a run that learns is at chance at first."""
        return [skill for step, skill in self._skills if step - self.seen.first_step >= self.stretch_steps - 1]

    def _may_be_warming_up(self) -> bool:
        seen, rates = self.seen, [stretch.rate for stretch in self._stretches]
        # A schedule that moves once an epoch has not shown its direction in the first.
        is_unknown = seen.epoch == seen.first_epoch and not self._rate_has_moved
        return seen.rate > rates[-2] or bool(is_unknown and has(seen.latest(stats.FLAGS), Flag.RATE_LOWERED).any())


class LossDiverged(_OnTheLoss):
    kind = "loss_diverged"
    title = "A loss that has diverged"
    remedy = (
        "go back to a checkpoint from before that step, with a lower learning rate. "
        'rollback=True with on_nonfinite="skip" does so by itself.'
    )
    needs = Needs(curves=("loss",))
    caused_by = (
        *("gradients_not_cleared", "schedule_misfit", "batches_sorted"),
        *("exploding_gradients", "update_too_large"),
    )
    is_warning_sign = True
    stretch_steps = 10

    def __init__(self, seen: Recollection) -> None:
        super().__init__(seen)
        self._start = self._lowest = math.nan
        self._levels: deque[float] = deque(maxlen=self.kept_stretches)
        self._high_since: Stretch | None = None
        self._high_stretches = self._last_low = 0

    def on_stretch(self, stretch: Stretch) -> bool:
        if math.isnan(self._start):
            self._start = self._lowest = stretch.losses[0]
        self._levels.append(level := statistics.median(stretch.losses))
        self._lowest = lowest = min(self._lowest, statistics.median(list(self._levels)[-3:]))
        if level - lowest > max(GIVEN_BACK * (self._start - lowest), RISEN * abs(lowest)):
            self._high_since, self._high_stretches = self._high_since or stretch, self._high_stretches + 1
        else:
            self._high_since, self._high_stretches = None, 0
            if level - lowest <= (self._start - lowest) / 4:
                self._last_low = stretch.step + self.stretch_steps
        return self._high_stretches >= self.kept_stretches

    def on_incident(self, incident: Incident) -> None:
        if incident.action == "rolled_back":
            self._open, self._high_since, self._high_stretches = None, None, 0

    def check(self) -> Sign | None:
        """At the end of a run there is no waiting for a recovery, so two stretches are enough."""
        count = min(self._high_stretches, self.kept_stretches)
        if self._high_since is None or self._has_several or count < (2 if self.seen.is_over else self.kept_stretches):
            return None
        start, lowest, level = self._start, self._lowest, self._levels[-1]
        if level - lowest < (1 - _RECOVERING) * (self._levels[-min(count, 4)] - lowest):
            return None
        losses = [loss for stretch in list(self._stretches)[-count:] for loss in stretch.losses]
        is_clear = level - lowest > OVER_NOISE * statistics.median(abs(b - a) for a, b in pairwise(losses))
        is_blown = level - start > BLOWN * max(abs(start), abs(lowest)) > 0
        if self._skills:
            since = [skill for step, skill in self._skills if step >= self._high_since.step] or [self._skills[-1][1]]
            bound = _POOR_SKILL if level > _FAR_OVER_START * start else LOST_SKILL
            is_lost = (is_clear or is_blown) and statistics.fmean(since[-8:]) < bound
        else:
            is_sudden = self._high_since.step - self._last_low <= SUDDEN
            is_lost = is_blown or (is_clear and is_sudden and 0 <= lowest < start / 2)
        if not is_lost:
            return None
        fall = f", fell to {lowest:.3g}" if lowest < start else ""
        evidence = (
            f"It began at {start:.3g}{fall}, and rose{at_rate(self._high_since.rate)}. "
            f"After {self._high_stretches * self.stretch_steps} steps it is at {level:.3g}."
        )
        return Sign((), self._high_since.step, evidence)

    def why_unchecked(self) -> str | None:
        if reason := super().why_unchecked():
            return reason
        if self._high_stretches >= self.kept_stretches and not self._skills:
            return "the loss has risen, and it is not known whether the outputs still fit their targets"
        if self._lowest >= 0:
            return None
        return "the loss takes negative values, and such a loss can return to its start in a healthy run"


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1) / math.sqrt(len(values)))
