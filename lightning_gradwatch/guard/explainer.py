"""Turns the guard's decision against a step into an incident: what is known of it, its origin, and its words."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import optim

from lightning_gradwatch.guard.bad_step import BadStep
from lightning_gradwatch.guard.guard import Decision, Guard
from lightning_gradwatch.guard.incidents import IncidentBuilder
from lightning_gradwatch.guard.policy import Policy
from lightning_gradwatch.guard.rollback import Rollbacks
from lightning_gradwatch.guard.snapshot import Moved
from lightning_gradwatch.guard.state import StateCheck
from lightning_gradwatch.history.errors import GradWatchWarning, raised_by_signal
from lightning_gradwatch.history.events import Incident, NonFiniteError
from lightning_gradwatch.history.row import Note
from lightning_gradwatch.measure.gradients import GradNormResult
from lightning_gradwatch.origin.search import ReplayResult, words_of
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.modules import is_a, learning_rate
from lightning_gradwatch.step import NonFiniteTensor, Step

# A healthy scaler settles within a few overflows of its first good step, and then pays for each one with a growth.
_MOST_UNPAID = 4
_MOST_CHECKS = 3
# A smaller epsilon may round to 0.
_LEAST_EPSILON = 1e-37

# Most back ends raise a plain RuntimeError, so only its text tells.
_DEVICE_ERROR = re.compile(r"out of memory|allocate memory|(CUDA|HIP|cuDNN|NCCL|device) error|device-side assert")


class Overflows:
    """Follows the steps that a scaler drops."""

    def __init__(self) -> None:
        self._unpaid = self._checks = 0
        self._scale: float | None = None
        """That of the last step, once one has been good."""

    def is_worth_a_check(self, overflowed: bool, scale: float | None) -> bool:
        """Count a step, and say whether it is one to run again without the scale."""
        if scale is None or (self._scale is None and overflowed):
            return False
        has_grown, self._scale = scale > (self._scale or scale), scale
        self._unpaid = max(self._unpaid - has_grown, 0) + overflowed
        if not overflowed or self._unpaid <= _MOST_UNPAID or self._checks >= _MOST_CHECKS:
            return False
        self._checks += 1
        return True

    def settle(self) -> None:
        """The cause has been found."""
        self._checks = _MOST_CHECKS


class Explainer:
    """Gathers the facts of a bad step, and has its incident made.

    Every rank must make the same calls, except for those about an exception.

    Args:
        warning_signs: Gives a sentence on the findings that foretold a failure, if there are any.
    """

    def __init__(
        self,
        adapter: Adapter,
        layers: Layers,
        policy: Policy,
        guard: Guard,
        state: StateCheck,
        rollbacks: Rollbacks,
        builder: IncidentBuilder,
        warning_signs: Callable[[], str | None],
    ) -> None:
        self._adapter, self._layers, self._policy, self._guard, self._state = adapter, layers, policy, guard, state
        self._rollbacks, self._incidents, self._warning_signs = rollbacks, builder, warning_signs
        self._overflows = Overflows()
        self._has_told_of_mending = False

    def bad_step(
        self,
        step: Step,
        decision: Decision,
        norms: GradNormResult,
        culprits: tuple[list[str], list[str]],
        optimizer: int,
        moved: Moved,
    ) -> Incident:
        """``culprits`` are the layers and the parameters with bad gradients."""
        if decision.spike is not None:
            return self.with_warning_signs(self._incidents.spike(step.position, decision.spike, norms, self._layers))
        step_facts = self._dropped_step(step, decision, optimizer, moved)
        step_facts.loss, step_facts.bad_loss_ranks = norms.loss, norms.bad_loss_ranks
        if decision.too_large:
            step_facts.too_large = list(decision.too_large)
            step_facts.bad_layers = list({each.layer: None for each in decision.too_large if each.layer is not None})
        else:
            step_facts.bad_layers, step_facts.bad_parameters = culprits
            step_facts.spoiled_after_backward = bool(culprits[0]) and norms.was_finite and not norms.bad_loss_ranks
        return self._explained(step_facts)

    def spoiled_state(self, step: Step, decision: Decision) -> Incident:
        return self._explained(self._bad_step(step, decision, 0))

    def cause_of(self, error: Exception, state_is_finite: Callable[[], bool]) -> ReplayResult | None:
        """The training step has raised. ``None`` if no non-finite value is behind that."""
        return self._incidents.look_into_error(error, state_is_finite) if _may_be_replayed(error) else None

    def error(self, step: Step, decision: Decision, error: Exception, cause: ReplayResult, moved: Moved) -> Incident:
        step_facts = self._dropped_step(step, decision, 0, moved)
        step_facts.error, step_facts.error_words = type(error).__name__, words_of(error)
        return self._incidents.error(step_facts, cause)

    def mending(self, step: Step, norms: GradNormResult) -> str | None:
        """What to tell the user, the first time that their code makes bad gradients finite."""
        if self._has_told_of_mending:
            return None
        self._has_told_of_mending = True
        return self._incidents.mending(step.position, next(iter(norms.bad_loss_ranks), None))

    def hidden_overflow(self, step: Step) -> Note | None:
        """Count a step of a run with a scaler. A note if its overflow has turned out to hide a NaN."""
        if not self._overflows.is_worth_a_check(step.overflowed, step.scale):
            return None
        count = self._policy.counters.scaler_overflows + 1
        if note := self._incidents.hidden_overflow(step.position, count, step.scale or 1):
            self._overflows.settle()
        return note

    def with_warning_signs(self, incident: Incident) -> Incident:
        """For an incident of finite values. The message of any other weighs the signs itself."""
        sentence = self._adapter.layout.ranks.all_gather_object(self._warning_signs())[0]
        return replace(incident, message=f"{incident.message}\n{sentence}") if sentence else incident

    def _explained(self, step_facts: BadStep) -> Incident:
        explanation = self._incidents.explain(step_facts)
        if explanation.result.has_broken_the_run:  # the framework cannot go on, whatever the guard had decided
            step_facts.action, step_facts.goes_back = "raised", None
        return self._incidents.nonfinite(step_facts, explanation)

    def _dropped_step(self, step: Step, decision: Decision, optimizer: int, moved: Moved) -> BadStep:
        return replace(
            self._bad_step(step, decision, optimizer),
            spoiled_buffers=[*step.put_back, *decision.spoiled_buffers],
            warned_at=self._guard.first_let_through,
            skips_in_a_row=self._policy.counters.bad_in_a_row if self._policy.out_of_skips else None,
            earlier_steps_stand=any(update.is_done for update in step.updates.values()),
            update_under_way=step.updates[optimizer].under_way is not None,
            weights_put_back=moved.put_back,
            weights_moved=moved.for_good,
        )

    def _bad_step(self, step: Step, decision: Decision, optimizer: int) -> BadStep:
        assert decision.action is not None
        groups = [group for optimizer in self._adapter.optimizers() for group in optimizer.param_groups]
        return BadStep(
            step.position,
            decision.action,
            self._policy.past(optimizer),
            rate=min(map(learning_rate, groups), default=math.nan),
            has_nan_rate=any(math.isnan(group.get("lr") or 0) for group in groups),
            nonfinite=_with_true_suspects(decision.nonfinite, self._adapter.optimizers()),
            bad_from_start=self._state.weights_from_start,
            arrived_spoiled=self._state.arrived_spoiled,
            warning_signs=self._warning_signs(),
            goes_back=self._rollbacks.plan() if decision.action == "rolled_back" else None,
            why_no_rollback=self._rollbacks.why_not() if decision.action == "raised" else None,
        )


def _with_true_suspects(nonfinite: Sequence[NonFiniteTensor], optimizers: Sequence[Any]) -> list[NonFiniteTensor]:
    """Clear SGD and Adam of NaN weights beside a finite state. Other code has then written them, through ``.data``."""
    is_only_nan = all(each.part == "weight" and each.dtype != "float16" and not each.infinite for each in nonfinite)
    is_safe = all(
        type(optimizer) in (optim.SGD, optim.Adam, optim.AdamW)
        and all(group.get("eps", 1) > _LEAST_EPSILON and learning_rate(group) >= 0 for group in optimizer.param_groups)
        for optimizer in optimizers
    )
    return [each._replace(optimizer=None) if is_only_nan and is_safe else each for each in nonfinite]


def _may_be_replayed(error: Exception) -> bool:
    """Not after an error of ours or of a signal's handler, nor after one of the memory, the device or other ranks."""
    if isinstance(error, StopIteration) or raised_by_signal(error):
        return False
    if isinstance(error, NonFiniteError | GradWatchWarning | MemoryError | torch.OutOfMemoryError):
        return False
    return not (is_a(error, "AcceleratorError") or is_a(error, "DistError") or _DEVICE_ERROR.search(str(error)))
