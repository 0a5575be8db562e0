"""Keeps a good state of the run in host memory, and goes back to it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from socket import gethostname
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradwatch.diagnosis.checkup import Checkup
from lightning_gradwatch.diagnosis.divergence import SHORTEST_RISE, STRETCH_STEPS, DivergenceDetector
from lightning_gradwatch.guard.bad_step import RollbackTarget
from lightning_gradwatch.guard.message import divergence_message
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.events import Incident
from lightning_gradwatch.history.options import Rollback
from lightning_gradwatch.history.stats import SKILL, SUMMARY
from lightning_gradwatch.measure.collector import Checkups
from lightning_gradwatch.measure.measurement import Measured
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.free_memory import free_host_memory
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.modules import is_real, learning_rate, optimizer_state
from lightning_gradwatch.runtime.private import no_grad_no_autocast
from lightning_gradwatch.runtime.snapshots.training import TrainingState, bytes_of_state
from lightning_gradwatch.step import Step

# A young model changes fast, and so does one that diverges. So the steps between two checkups are this share of the run
# so far, or of the time for which the loss has been high, up to a bound.
_CHECKUP_SHARE = 0.25
_MOST_STEPS_BETWEEN_CHECKUPS = 100


class _Kept(NamedTuple):
    state: TrainingState
    step: int
    """The step that began with it."""


class Rollbacks:
    """Holds two states: the good one, and a candidate that becomes good after a whole interval of normal steps.

    Every rank must make the same calls. Without ``settings`` it does nothing.

    Attributes:
        lr_factor: What the optimizers' rates are multiplied by.
    """

    def __init__(
        self,
        adapter: Adapter,
        layers: Layers,
        settings: Rollback | None,
        state: Mapping[str, Any],
        checkups: Checkups,
        failures: Failures,
    ) -> None:
        self._adapter, self._layers, self._settings, self._failures = adapter, layers, settings, failures
        state = state if settings else {}
        self.lr_factor: float = state.get("lr_factor", 1.0)
        self._times: int = state.get("times", 0)
        self._detector = DivergenceDetector(len(adapter.optimizers()) > 1, state.get("first_loss"))
        self._good: _Kept | None = None
        self._candidate: _Kept | None = None
        self._spare: TrainingState | None = None
        self._keeps_states = settings is not None
        self._checkups = checkups
        self._steps_followed = 0
        self._updated: dict[int, Sequence[Tensor]] = {}
        """Each optimizer's parameters at its last update. The list is a new one only if they have changed."""
        if settings is not None and not adapter.cannot_roll_back:
            checkups.next_step = 0

    def state(self) -> dict[str, Any]:
        return {"times": self._times, "lr_factor": self.lr_factor, "first_loss": self._detector.start}

    def summary(self) -> dict[str, float]:
        return {f"{SUMMARY}lr_factor": self.lr_factor, f"{SUMMARY}rollbacks": self._times} if self._settings else {}

    def start(self) -> Iterator[str]:
        """Keep the first candidate, or yield why none can be kept."""
        if self._settings is None:
            return
        adapter, obstacle = self._adapter, self._adapter.cannot_roll_back
        need = 0 if obstacle else 2 * bytes_of_state(adapter)
        reports = adapter.layout.ranks.all_gather_object((gethostname(), need, free_host_memory()))
        for machine, _, free in reports:
            if (total := sum(own for name, own, _ in reports if name == machine)) > free:
                obstacle = (
                    f"its two copies need about {total / 1e9:.3g} GB of host memory, and {free / 1e9:.3g} GB are free"
                )
        if obstacle:
            self._keeps_states = False
            yield f"`rollback` is off in this run, because {obstacle}. Bad steps are still skipped."
        elif all(map(is_real, adapter.module.parameters())):
            self._keep(adapter.position().step)

    def plan(self) -> RollbackTarget | None:
        """Where a rollback would go now, or ``None`` if there can be none."""
        if self._settings is None or self._good is None or self._times >= self._settings.max_times:
            return None
        factor = self.lr_factor * self._settings.lr_factor
        rate = learning_rate(self._adapter.optimizers()[0].param_groups[0]) * factor
        return RollbackTarget(self._good.step, factor, rate, self._times + 1, self._settings.max_times)

    def why_not(self) -> str | None:
        """Why a run that wanted rollbacks gets none now, in words that follow "because"."""
        if self._settings is None or not self._keeps_states or self.plan() is not None:
            return None
        if self._times >= self._settings.max_times:
            return f"max_times={self._settings.max_times} have been made"
        return "no state is known to be good yet"

    def before_update(self, optimizer: int, parameters: Sequence[Tensor]) -> None:
        """A layer that was added after a state was kept goes back to what it was before its first update."""
        if self._keeps_states and self._updated.get(optimizer) is not parameters:
            self._updated[optimizer] = parameters
            with self._failures.contained("keep the weights of a new layer for `rollback`"), no_grad_no_autocast():
                for kept in filter(None, (self._good, self._candidate)):
                    kept.state.add_newcomers(self._layers.modules, parameters)

    def note_step(self, step: Step, tell: Callable[[str], None]) -> Incident | None:
        """After a finite step. Returns the incident, if the run has diverged and can go back."""
        if self._settings is None:
            return None
        position, detector = step.position, self._detector
        if not self._follow(step):
            return None
        if detector.is_raised:
            self._discard_candidate()
        if not detector.stays_high(SHORTEST_RISE):
            return None
        # The losses are the same on every rank, but a checkup may have failed on one.
        divergence = self._adapter.layout.ranks.all_gather_object(detector.divergence(SHORTEST_RISE))[0]
        if divergence is None:
            return None
        plan = self.plan()
        message = divergence_message(position, divergence, plan, self.why_not())
        if plan is None:
            self._detector.accept_rise()
            tell(message)
            return None
        rank = 0 if self._adapter.layout.ranks.size == 1 else None
        return Incident(
            **position._asdict(),
            rank=rank,
            kind="divergence",
            action="rolled_back",
            layers=(),
            origin=None,
            repro=None,
            message=message,
        )

    def is_due(self, step: int) -> bool:
        """Whether a state is to be kept now that this step has gone well."""
        if self._settings is None or not self._keeps_states or self._times >= self._settings.max_times:
            return False
        if self._candidate is not None and step + 1 - self._candidate.step < self._settings.every_n_steps:
            return False
        return self._detector.is_normal

    def advance(self, step: int) -> None:
        """Promote the candidate, and keep the present state as the next. It must have been checked."""
        if self._candidate is not None:
            self._spare = self._good.state if self._good else None
            self._good, self._candidate = self._candidate, None
        self._keep(step + 1)

    def go_back(self) -> None:
        assert self._good is not None and self._settings is not None
        self._good.state.restore()
        for optimizer in self._adapter.optimizers():
            if not self._good.state.knows(optimizer):  # it came later, so all that it has learnt is left behind too
                optimizer_state(optimizer).clear()
            self._adapter.layout.clear_gradients(self._adapter.layout.parameters(optimizer))
        self._discard_candidate()
        self._detector.go_back()
        self._times, self.lr_factor = self._times + 1, self.lr_factor * self._settings.lr_factor

    def _follow(self, step: Step) -> bool:
        """Show the step to the detector, and plan the next checkup. Returns whether the loss was looked at anew."""
        checkups, number, loss = self._checkups, step.position.step, step.loss
        if not self._keeps_states or loss is None or not math.isfinite(loss):
            if checkups.measurement is not None:  # a loop may never show its loss
                checkups.next_step = number + _MOST_STEPS_BETWEEN_CHECKUPS if self._keeps_states else math.inf
            return False
        self._steps_followed += 1
        if checkups.measurement is not None:
            checkups.next_step = number + _steps_to_checkup(self._detector.high_steps or self._steps_followed)
            checkup = self._checkup(step, checkups.finish(step))
            if checkup is not None:
                self._detector.note_checkup(checkup)
        is_new = self._detector.note_step(number, loss, step.readings[0].total)
        if is_new and self._detector.high_steps == STRETCH_STEPS:
            checkups.next_step = number + 1
        return is_new

    def _checkup(self, step: Step, measured: Measured) -> Checkup | None:
        with self._failures.contained("measure a step"), np.errstate(all="ignore"):
            layers, order = self._layers.table()
            values = {stat: column.values[order] for stat, column in measured.stats.items()}
            values["grad_l2"] = np.max([reading.norms for reading in step.readings], axis=0)[order]
            loss = max((abs(reading.loss or 0) for reading in step.readings), default=math.nan)
            return Checkup.of(step.position.step, layers, values, loss, measured.curves.get(SKILL, math.nan))
        return None

    def _discard_candidate(self) -> None:
        if self._candidate is not None:
            self._spare, self._candidate = self._candidate.state, None

    def _keep(self, step: int) -> None:
        spare, self._spare = self._spare, None
        with self._failures.contained("keep a state to go back to, so `rollback` keeps no later one"):
            self._layers.refresh()
            state = TrainingState(self._layers.modules, self._adapter, spare)
            self._candidate = _Kept(state, step)
        if not all(self._adapter.layout.ranks.all_gather_object(self._candidate is not None)):
            self._candidate, self._keeps_states = None, False


def _steps_to_checkup(age: int) -> int:
    return min(max(int(_CHECKUP_SHARE * age), STRETCH_STEPS), _MOST_STEPS_BETWEEN_CHECKUPS)
