"""A loss that never left chance, and one that was learnt and lost.

A flat loss is healthy at a noise floor, and a rising one where the targets move. What tells these from failure is the
skill: how much better the outputs fit their own targets than those of other samples.
"""

import math
from collections import deque
from collections.abc import Mapping

from lightning_gradwatch.diagnosis.checkup import CHECKUP_STATS, Checkup
from lightning_gradwatch.diagnosis.context import SHORTEST_SPAN, RuleContext, has
from lightning_gradwatch.diagnosis.course import LOOK_AT_THE_DATA, Advice
from lightning_gradwatch.diagnosis.divergence import SHORTEST_RISE, DivergenceDetector
from lightning_gradwatch.diagnosis.rule import SETUP, Detection, Needs, Rule
from lightning_gradwatch.diagnosis.trend import STRETCH_STEPS, TREND_STEPS, Trend, at_rate, mean_and_error
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.events import Incident
from lightning_gradwatch.history.row import Flag, Row

# The mean skill, with its standard error added, is under this at chance. It must also be within two errors of zero,
CHANCE = 0.03
# or under this.
_NO_SKILL = 0.003
_FEWEST_SKILLS = 4
# A run that once had this much skill over three measured steps, and twice their error, has learnt.
_LEARNT = 0.15

# The middle matrix's largest update. Healthy fine-tuning has 1e-4 or more.
_SMALL_UPDATE = 5e-5

# A model began well with this much skill. Whether it has lost that is judged once, after so many steps.
SKILLED, _FINE_TUNING_STEPS = 0.3, 100
# Steps of this size have harmed it if the loss shot up to this many times its first value, and came down again.
_HARMFUL_UPDATE, SHOT_UP = 5e-3, 2
# It has not recovered while the loss is this many times its first value, and has gone this share of the way to chance.
STILL_WORSE, _TOWARDS_CHANCE = 1.2, 0.05

# A warning can wait longer than a rollback, for a loss that recovers by itself.
_LASTS_STEPS = 50
_START_AGAIN = "start again with a tenth of the learning rate."
_OWN_LOSSES = "the optimizers have losses of their own, which need not fall when networks compete"


class LossStalled(Rule):
    kind = "loss_stalled"
    title = "A loss that stays at chance"
    remedy = LOOK_AT_THE_DATA
    needs = Needs(sources=("act",), stats=(stats.FLAGS,), curves=("loss",))
    caused_by = (*SETUP, "activations_growing", "attention_collapsed", "outputs_collapsed")
    follows_from = (
        *("not_in_optimizer", "exploding_gradients", "update_too_large", "dead_units", "saturated_units"),
        *("no_gradient", "vanishing_gradients", "update_too_small", "loss_diverged"),
    )

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._has_learnt = self._rate_has_moved = False
        self._first_rate = math.nan
        self._trend = Trend(seen)
        self._skills: deque[tuple[int, float]] = deque(maxlen=64)

    def on_curves(self, step: int, curves: Mapping[str, float]) -> bool:
        if stats.SKILL in curves:
            self._skills.append((step, curves[stats.SKILL]))
        loss = curves.get("loss", math.nan)
        return math.isfinite(loss) and self._trend.note(loss)

    def on_row(self, row: Row) -> None:
        self._has_learnt |= self._is_skilled_now()
        if math.isnan(self._first_rate):
            self._first_rate = self.seen.rate
        self._rate_has_moved |= self.seen.rate != self._first_rate

    def check(self) -> Detection | None:
        if self._has_learnt or self.why_unchecked() or self._beats_chance():
            return None
        level = self._trend.stretches[-1].loss
        evidence = (
            f"Up to step {self.seen.step} the outputs fit their own targets no better than those of other samples, "
            f"and the loss is flat at {level:.3g}{at_rate(self.seen.rate)}. A few runs still leave such a plateau, "
            "and this finding is then withdrawn."
        )
        found, course = Detection((), self.seen.curve_spans["loss"][0], evidence), self.seen.course
        if (advice := course.advice()) and advice.remedy != self.remedy:
            return found.advised(advice)
        if 0 < course.largest_update < _SMALL_UPDATE:
            slow = f"No step has changed the weights by more than {course.largest_update:.2g} of their norm."
            return found.advised(Advice(slow, "raise the learning rate tenfold."))
        return found

    def is_disproved(self) -> bool:
        self._skills.append((self.seen.step, self.seen.skill))
        return self._is_skilled_now()

    def why_unchecked(self) -> str | None:
        if self.seen.has_several_optimizers:
            return _OWN_LOSSES
        if self._has_learnt:
            return None
        if reason := super().why_unchecked():
            return reason
        if not self._trend.is_known:
            return f"too few steps: it needs {TREND_STEPS}"
        if not self._skills:
            return "chance is known only for a sum of torch's own loss functions, with targets that differ in a batch"
        if len(self._later_skills()) < _FEWEST_SKILLS:
            return f"too few steps: it needs {_FEWEST_SKILLS} measured steps after the first {STRETCH_STEPS} steps"
        if self._beats_chance():
            return None
        if sum(mean_and_error(self._later_skills())) >= CHANCE:
            return "the measured steps differ too much to tell the outputs from chance"
        if self._may_be_warming_up():
            return "the outputs are at chance, but the learning rate may still be warming up"
        is_falling = self._trend.is_lower_than(stretches_ago=2, width=2)
        return "the outputs are at chance, but the loss is still falling" if is_falling else None

    def _is_skilled_now(self) -> bool:
        latest = [skill for _, skill in self._skills][-3:]
        if len(latest) < 3:
            return False
        mean, error = mean_and_error(latest)
        return min(latest) >= _LEARNT and mean > 2 * error

    def _beats_chance(self) -> bool:
        skill, error = mean_and_error(self._later_skills())
        return skill >= max(2 * error, _NO_SKILL)

    def _later_skills(self) -> list[float]:
        """Even a run that learns is at chance at first."""
        return [skill for step, skill in self._skills if step - self.seen.first_step >= STRETCH_STEPS - 1]

    def _may_be_warming_up(self) -> bool:
        seen, rates = self.seen, [stretch.rate for stretch in self._trend.stretches]
        # A schedule that moves once an epoch has not shown its direction in the first.
        is_unknown = seen.epoch == seen.first_epoch and not self._rate_has_moved
        return seen.rate > rates[-2] or bool(is_unknown and has(seen.latest(stats.FLAGS), Flag.RATE_LOWERED).any())


class LossDiverged(Rule):
    kind = "loss_diverged"
    title = "A loss that has diverged"
    remedy = (
        "go back to a checkpoint from before that step, with a lower learning rate. "
        'rollback=True with on_nonfinite="skip" does so by itself.'
    )
    needs = Needs(stats=CHECKUP_STATS, curves=("loss",), steps=_LASTS_STEPS)
    caused_by = (
        *("resume_changed", "gradients_not_cleared", "schedule_misfit", "batches_sorted"),
        *("exploding_gradients", "update_too_large"),
    )
    is_warning_sign = True

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._detector = DivergenceDetector()
        self._high_since: int | None = None
        self._rate_at_rise = math.nan
        self._unexplained_rise: int | None = None
        self._skill = math.nan
        """Of the present step, unlike ``seen.skill``."""
        self._steps, self._was_rolled_back = 0, False

    def on_curves(self, step: int, curves: Mapping[str, float]) -> bool:
        self._skill = curves.get(stats.SKILL, math.nan)
        loss, detector, self._steps = curves.get("loss", math.nan), self._detector, self._steps + 1
        is_due = self._steps == _FINE_TUNING_STEPS
        if not (math.isfinite(loss) and detector.note_step(step, loss, curves.get("grad_l2", math.nan))):
            return is_due
        if detector.high_since != self._high_since:
            self._high_since, self._rate_at_rise = detector.high_since, self.seen.rate
        if not detector.stays_high(_LASTS_STEPS):
            return is_due
        self._unexplained_rise = None if detector.still_fits else detector.high_since
        return True

    def on_row(self, row: Row) -> None:
        seen, detector = self.seen, self._detector
        if detector.wants_checkup(row.step):
            detector.note_checkup(Checkup.of(row.step, seen.layers, seen.current, seen.largest_loss, self._skill))

    def on_incident(self, incident: Incident) -> None:
        if incident.action == "rolled_back":
            if self._unexplained_rise == self._detector.high_since:
                self._unexplained_rise = None
            self._detector.go_back()
            self._was_rolled_back = True

    def check(self) -> Detection | None:
        """At the end of a run there is no waiting for a recovery."""
        found = self._detector.divergence(SHORTEST_RISE if self.seen.is_over else _LASTS_STEPS)
        if found is None or not self.seen.rows:
            return self._lost_skill()
        fall = f", fell to {found.lowest:.3g}" if found.lowest < found.start else ""
        evidence = (
            f"It began at {found.start:.3g}{fall}, and rose{at_rate(self._rate_at_rise)}. "
            f"After {found.steps} steps it is at {found.latest:.3g}. {found.sign}"
        )
        if not fall and found.step < SHORTEST_SPAN:  # there is nothing to go back to
            return Detection((), found.step, evidence, remedy=_START_AGAIN)
        return Detection((), found.step, evidence)

    def _lost_skill(self) -> Detection | None:
        """A wrecked fine-tune learns anew, so its loss falls as that of a run which recovers does."""
        seen, course = self.seen, self.seen.course
        is_due = (_LASTS_STEPS if seen.is_over else _FINE_TUNING_STEPS) <= self._steps <= _FINE_TUNING_STEPS
        if not (is_due and course.first_skill >= SKILLED and course.largest_update >= _HARMFUL_UPDATE):
            return None
        first, level, peak = course.first_loss, course.level, course.highest_level
        to_chance = first / max(1 - course.first_skill, 1e-9) - first
        is_worse = level >= STILL_WORSE * first and level - first >= _TOWARDS_CHANCE * to_chance
        has_shot_up = peak >= SHOT_UP * first and peak - first >= SHOT_UP * (level - first)
        if not (is_worse and (has_shot_up or seen.skill < course.first_skill / 2)) or self._was_rolled_back:
            return None
        evidence = (
            f"The model fitted its targets before training, with a loss of {first:.3g}, and has lost that skill. "
            f"The loss rose to {peak:.3g}, and after {self._steps} steps it is still at {level:.3g}. "
            f"One step changed the weights by {course.largest_update:.2g} of their norm."
        )
        return Detection((), seen.first_step, evidence, remedy=_START_AGAIN)

    def why_unchecked(self) -> str | None:
        if self.seen.has_several_optimizers:
            return _OWN_LOSSES
        if reason := super().why_unchecked():
            return reason
        if self._unexplained_rise is None:
            return None
        return f"the loss rose at step {self._unexplained_rise}, and nothing showed whether the model had got worse"
