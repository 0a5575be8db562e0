"""The learning rate against the planned length of the run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import SetupCheck
from lightning_gradwatch.history.wording import counted
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.adapter import Plan
from lightning_gradwatch.runtime.modules import learning_rate

# A shorter run is a trial, which nobody expects a schedule to fit.
_SHORTEST_RUN = 50
# The rate is gone at this share of its peak. That is too soon within this share of the run, or of a run whose length
# was not planned. A rate that comes back within twice the time that it took to fall belongs to a cycle.
_GONE, _TOO_SOON, _TOO_SOON_UNPLANNED, _SHORTEST_WAIT = 0.01, 0.25, 0.1, 20
# A schedule that moves once an epoch may be planned for a run that stops early, so it is judged for so many epochs.
_FIRST_EPOCHS = 3
# A warm-up never ends if the run's last rate is under this share of the configured one. A run that was stopped
# before this share of its plan does not show that.
_STILL_COLD, _WHOLE = 0.25, 0.9
# A linear decay that is a step or two too short does no harm.
_NEGATIVE, _NEGATIVE_STEPS = 0.05, 10

_BY_EPOCH = 'if the schedule counts epochs, step it once an epoch, with interval="epoch". Otherwise make it longer.'
_BY_STEP = 'if the schedule counts steps, step it on every step, with interval="step". Otherwise shorten the warm-up.'


@dataclass
class _Course:
    """What an optimizer's highest rate has done so far."""

    configured: float
    first: float
    last: float = math.nan
    peak: float = 0.0
    has_fallen: bool = False
    gone_since: int | None = None
    negative_since: int | None = None
    level_for: int = 0
    pace: int = 0
    """The most updates that it has taken from one rise to the next."""

    def move_to(self, rate: float) -> None:
        self.level_for += 1
        if rate > self.last:
            self.pace, self.level_for = max(self.pace, self.level_for), 0
        self.has_fallen |= rate < self.last
        self.last, self.peak = rate, max(self.peak, rate)

    def is_cold(self, from_the_start: bool) -> bool:
        """Whether it is still warming up, and far below the configured rate.

        A configured rate of 1 or more is no goal. It is the base of a schedule that returns the rate itself.
        """
        is_rising = (self.last > self.first and self.level_for <= self.pace) or (self.last == 0 and from_the_start)
        return is_rising and not self.has_fallen and self.last / _STILL_COLD < self.configured < 1


class ScheduleCheck(SetupCheck):
    """Looks for a schedule that does not fit the run.

    Follows the rates on the host for the whole run. It never calls a scheduler, which would run the user's code.
    """

    kinds = ("schedule_misfit",)
    needs_batches = False

    def isolated(self, method: Callable[..., None], *args: Any) -> None:
        """It runs no operator, and is called on every step."""
        method(*args)

    def begin(self) -> None:
        self._courses: dict[int, _Course] = {}
        self._plan: Plan | None = None
        self._first_step: int | None = None
        if self.adapter.is_dev_run:
            self.is_done = True
            self.cannot_judge(self.kinds[0], "a fast_dev_run does not show how long the real run is")
        else:
            self._at_start = [_configured(optimizer) for optimizer in self.adapter.optimizers()]

    def on_update(self, optimizer: int) -> None:
        holder = self.adapter.optimizers()[optimizer]
        rates = list(map(learning_rate, holder.param_groups))
        if not rates or math.isnan(rate := max(rates)):
            return
        if (course := self._courses.get(optimizer)) is None:
            configured = self._at_start[optimizer] if optimizer < len(self._at_start) else rate
            course = self._courses[optimizer] = _Course(configured, rate)
            self._read_plan(holder, course)
        course.move_to(rate)
        if self._first_step is not None and self.step >= self._first_step + _SHORTEST_RUN - 1 and not self._noted:
            self.note(self.kinds[0])
        is_gone, lowest = course.peak > 0 and rate <= _GONE * course.peak, min(rates)
        course.gone_since = _since(course.gone_since, self.step) if is_gone else None
        course.negative_since = _since(course.negative_since, self.step) if lowest < 0 < course.configured else None
        if (since := course.negative_since) is not None:
            if lowest < -_NEGATIVE * course.peak or self.step - since >= _NEGATIVE_STEPS:
                self._report(since, how="negative", rate=lowest, at=self.step)
        elif is_gone and self._plan and self._plan.steps:
            self._judge_decay(course, _TOO_SOON * self._plan.steps)

    def on_run_end(self) -> None:
        if self._first_step is None:
            return self.cannot_judge(self.kinds[0], "no learning rate was seen on the host")
        if self.step + 1 - self._first_step < _SHORTEST_RUN:
            return self.cannot_judge(self.kinds[0], f"too few steps: it needs {_SHORTEST_RUN}")
        planned = self._plan and self._plan.steps
        for course in self._courses.values():
            if not planned:
                self._judge_decay(course, _TOO_SOON_UNPLANNED * self.step)
            elif self.step + 1 >= _WHOLE * planned and course.is_cold(from_the_start=self._first_step == 0):
                self._report(self._first_step, how="cold", rate=course.last, configured=course.configured)

    def _read_plan(self, optimizer: Any, course: _Course) -> None:
        """The schedulers of torch and transformers say how long they are, so their misfit is known at once."""
        self._first_step, self._plan = _since(self._first_step, self.step), self.adapter.plan()
        if (plan := self._plan) is None or (plan.steps or 0) < _SHORTEST_RUN:
            return
        for scheduler, interval in plan.schedules:
            moves = plan.steps if interval == "step" else plan.epochs
            if getattr(scheduler, "optimizer", None) is not optimizer or not moves or course.configured <= 0:
                continue
            start, length = course.first / course.configured, private.warm_up_length(scheduler)
            if length and start + (1 - start) * moves / length < _STILL_COLD:
                self._report(self.step, how="warm-up", length=length, moves=moves, interval=interval)
            cosine = scheduler.T_max if type(scheduler) is lr_scheduler.CosineAnnealingLR else math.inf
            if cosine == plan.epochs and cosine <= _TOO_SOON_UNPLANNED * moves:
                self._report(self.step, how="cosine", length=cosine)

    def _judge_decay(self, course: _Course, too_soon: float) -> None:
        since, plan = course.gone_since, self._plan
        if since is None or since > too_soon or self._first_step or self.step - since < max(2 * since, _SHORTEST_WAIT):
            return
        by_step = bool(plan) and any(interval == "step" for _, interval in plan.schedules)  # type: ignore[union-attr]
        if by_step or not (plan and plan.steps and plan.epochs) or since <= _FIRST_EPOCHS * plan.steps / plan.epochs:
            self._report(since, how="gone", peak=course.peak, rate=course.last, at=self.step, by_step=by_step)

    def _report(self, step: int, **facts: Any) -> None:
        if not self.is_done:
            self.is_done = True
            self.note(self.kinds[0], step, planned=self._plan and self._plan.steps, **facts)


def _configured(optimizer: Any) -> float:
    """The highest rate that its groups were given, before any schedule."""
    groups = optimizer.param_groups
    rates = [learning_rate(g, next((key for key in ("max_lr", "initial_lr") if key in g), "lr")) for g in groups]
    return max(rates, default=math.nan)


def _since(since: int | None, step: int) -> int:
    return step if since is None else since


class ScheduleMisfit(NoteRule):
    kind = "schedule_misfit"
    setup_check = ScheduleCheck
    title = "A schedule that does not fit the run"
    remedy = "give the schedule the run's length, as trainer.estimated_stepping_batches, and keep its factor above 0."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        how, run = facts["how"], f" The run is planned for {facts['planned']:,} steps." if facts["planned"] else ""
        if how == "negative":
            evidence = f"The learning rate is negative, {facts['rate']:.2g} at step {facts['at']}, so steps climb."
            return detected(step, facts, evidence + run)
        if how == "gone":
            evidence = (
                f"The learning rate fell from {facts['peak']:.2g} to a hundredth of that or less, "
                f"and is {facts['rate']:.2g} at step {facts['at']}."
            )
            return detected(step, facts, evidence + run, _BY_EPOCH)
        if how == "cosine":
            evidence = (
                f"The cosine is as long as the number of epochs, {facts['length']}, but moves on every step. "
                "So it is over at once, and the rate then swings up and down."
            )
            return detected(step, facts, evidence + run, _BY_EPOCH)
        if how == "warm-up":
            evidence = (
                f"The warm-up takes {facts['length']:,} moves of the scheduler, which moves once each "
                f"{facts['interval']}, in a run of {counted(facts['moves'], facts['interval'])}. So it never ends."
            )
            return detected(step, facts, evidence, _BY_STEP if facts["interval"] == "epoch" else "shorten the warm-up.")
        evidence = (
            f"The warm-up never ended: the learning rate rose no higher than {facts['rate']:.2g}, "
            f"where {facts['configured']:.2g} is configured."
        )
        return detected(step, facts, evidence + run, _BY_STEP)
