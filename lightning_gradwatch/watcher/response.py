"""What happens between a bad verdict and its incident: the symptoms are gathered, and the step is undone."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lightning_gradwatch.guard.gradients import Reading
from lightning_gradwatch.guard.overflows import Overflows
from lightning_gradwatch.guard.policy import Policy, Spike
from lightning_gradwatch.guard.squares import TooLarge
from lightning_gradwatch.guard.state import Poison, StateCheck
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.modules import is_a
from lightning_gradwatch.model.names import tensor_name
from lightning_gradwatch.model.optimizers import learning_rate
from lightning_gradwatch.origin.investigator import Investigator
from lightning_gradwatch.origin.message import words_of
from lightning_gradwatch.origin.symptoms import Symptoms
from lightning_gradwatch.records.events import Action, Incident, NonFiniteError
from lightning_gradwatch.records.problems import GradWatchWarning
from lightning_gradwatch.records.row import Note
from lightning_gradwatch.records.signals import raised_by_signal
from lightning_gradwatch.watcher.rollback import Rollbacks
from lightning_gradwatch.watcher.step import Step
from lightning_gradwatch.watcher.undo import Undo

# Most back ends raise a plain RuntimeError, so only its text tells.
_DEVICE_ERROR = re.compile(r"out of memory|allocate memory|(CUDA|HIP|cuDNN|NCCL|device) error|device-side assert")


class Response:
    """Acts on a bad verdict, and builds its incident.

    Every rank must make the same calls, except for ``to_error``, ``protect_buffers`` and ``is_clean``.

    Args:
        warning_signs: Gives a sentence on the findings that foretold a failure, if there are any.

    Attributes:
        put_back: The buffers that this rank had to put back before the step was judged.
    """

    def __init__(
        self,
        host: Host,
        layers: Layers,
        policy: Policy,
        state: StateCheck,
        undo: Undo,
        rollbacks: Rollbacks,
        investigator: Investigator,
        warning_signs: Callable[[], str | None],
    ) -> None:
        self.put_back: list[Poison] = []
        self._host, self._layers, self._policy, self._state = host, layers, policy, state
        self._undo, self._rollbacks, self._investigator = undo, rollbacks, investigator
        self._warning_signs, self._overflows = warning_signs, Overflows()
        self._let_through: int | None = None
        self._poison: list[Poison] = []

    def to_spike(self, step: Step, spike: Spike, reading: Reading) -> Incident:
        self._undo.drop()
        return self.with_warning_signs(self._investigator.spike(step.position, spike, reading, self._layers))

    def with_warning_signs(self, incident: Incident) -> Incident:
        """For an incident of finite values. The message of any other weighs the signs itself."""
        sentence = self._host.layout.ranks.share(self._warning_signs())[0]
        return replace(incident, message=f"{incident.message}\n{sentence}") if sentence else incident

    def to_nonfinite(
        self, step: Step, reading: Reading, culprits: tuple[list[str], list[str]], optimizer: int
    ) -> Incident:
        spoiled = self._state.everywhere([], buffers_only=True) if reading.bad_buffer_ranks else []
        symptoms = self._drop(step, optimizer, self._state.everywhere)
        layers, symptoms.bad_parameters = culprits
        symptoms.loss, symptoms.bad_loss_ranks, symptoms.bad_layers = reading.loss, reading.bad_loss_ranks, layers
        symptoms.spoiled_after_backward = bool(layers) and reading.was_finite and not reading.bad_loss_ranks
        symptoms.spoiled_buffers += spoiled
        if symptoms.action == "warned" and self._let_through is None and (layers or spoiled):
            self._let_through = step.position.step
        return self._investigator.nonfinite(self._with_way_back(symptoms))

    def to_large_gradients(self, step: Step, reading: Reading, too_large: list[TooLarge], optimizer: int) -> Incident:
        symptoms = self._drop(step, optimizer, self._state.everywhere)
        symptoms.loss, symptoms.too_large = reading.loss, too_large
        symptoms.bad_layers = list(dict.fromkeys(each.layer for each in too_large if each.layer is not None))
        if symptoms.action == "warned" and self._let_through is None:
            self._let_through = step.position.step
        return self._investigator.nonfinite(self._with_way_back(symptoms))

    def to_mending(self, step: Step, reading: Reading) -> str:
        """What to tell the user, whose code has made bad gradients finite."""
        return self._investigator.mending(step.position, next(iter(reading.bad_loss_ranks), None))

    def to_error(self, step: Step, error: Exception, can_go_on: bool) -> Incident | None:
        """The training step has raised. ``None`` if no non-finite value is behind that."""
        account = self._investigator.look_into_error(error, self.is_finite) if _may_be_replayed(error) else None
        if account is None:
            return None
        if step.is_dropped and step.incident is not None:
            return step.incident
        symptoms = self._drop(step, 0, self._state.local)
        symptoms.error, symptoms.error_words = type(error).__name__, words_of(error)
        if not can_go_on or self._host.layout.ranks.size > 1 or symptoms.action in ("stopped", "warned"):
            symptoms.action = "raised"
        else:
            self._with_way_back(symptoms)
        return self._investigator.error(symptoms, account)

    def to_overflow(self, step: Step) -> Note | None:
        """Count a step of a run with a scaler. A note if its overflow has turned out to hide a NaN."""
        if not self._overflows.is_worth_a_check(step.overflowed, step.scale):
            return None
        count = self._policy.counters.scaler_overflows + 1
        if note := self._investigator.hidden_overflow(step.position, count, step.scale or 1):
            self._overflows.settle()
        return note

    def to_state(self, step: Step, suspect: bool, is_open: bool) -> Incident | None:
        """Check the weights, buffers and optimizer state."""
        was_known = bool(self._poison) or self._let_through is not None
        self._poison = self._state.everywhere(self._host.optimizers()) if suspect else []
        action = self._policy.action(can_skip=False)
        if is_open and not self._poison:
            self._state.forget_filled_placeholders()
        if not self._poison or (action == "warned" and was_known):
            return None
        if is_open and self._policy.protects:
            self._undo.drop()
        return self._investigator.nonfinite(self._with_way_back(self._symptoms(step, action, 0)))

    def to_checkpoint(self, step: Step, spoiled: list[Poison]) -> Incident | None:
        """``spoiled`` is what this rank has found in what is about to be written. No rollback is known to mend that."""
        if not (spoiled := [poison for found in self._host.layout.ranks.share(spoiled) for poison in found]):
            return None
        self._poison = spoiled
        return self._investigator.nonfinite(self._symptoms(step, "raised", 0))

    def protect_buffers(self) -> None:
        if self._policy.protects and (spoiled := self._state.local([], buffers_only=True)):
            self.put_back += spoiled
            self._undo.drop()

    def note_extra_state(self) -> None:
        """After a forward without a backward, whose loss gives no sign."""
        for name in self._undo.spoiled_extra_state():
            self.put_back.append(Poison("buffer", tensor_name(name, "_extra_state"), None, 1, 0, 1, "", None))

    def is_clean(self) -> bool:
        # What all ranks know of comes first: one that went on to save alone would wait for the others.
        return not self._policy.protects or not (self._poison or self._state.local(self._host.optimizers()))

    def is_finite(self) -> bool:
        """Whether this rank's weights and buffers are."""
        return not (self._state.weights_from_start or self._state.local([]))

    def go_back(self) -> None:
        self._rollbacks.go_back()
        self._undo.rebase()
        self._poison = []

    def _drop(self, step: Step, optimizer: int, find_poison: Callable[[Sequence[Any]], list[Poison]]) -> Symptoms:
        """Undo the step, and see what is still spoiled then."""
        moved = self._undo.moved()
        if self._policy.protects:
            self._undo.drop()
        with self._undo.undone():
            self._poison = find_poison(self._host.optimizers())
        is_under_way = step.updates[optimizer].under_way is not None
        return replace(
            self._symptoms(step, self._policy.action(can_skip=not self._poison and not is_under_way), optimizer),
            spoiled_buffers=list(self.put_back),
            warned_at=self._let_through,
            skips_in_a_row=self._policy.counters.bad_in_a_row if self._policy.out_of_skips else None,
            earlier_steps_stand=any(update.is_done for update in step.updates.values()),
            update_under_way=is_under_way,
            weights_put_back=moved.put_back,
            weights_moved=moved.for_good,
        )

    def _symptoms(self, step: Step, action: Action, optimizer: int) -> Symptoms:
        rates = [learning_rate(group) for each in self._host.optimizers() for group in each.param_groups]
        return Symptoms(
            step.position,
            action,
            self._policy.past(optimizer),
            rate=min(rates, default=math.nan),
            poison=self._poison,
            bad_from_start=self._state.weights_from_start,
            arrived_spoiled=self._state.arrived_spoiled,
            warning_signs=self._warning_signs(),
        )

    def _with_way_back(self, symptoms: Symptoms) -> Symptoms:
        """A step that would end the run makes it go back instead, if it can."""
        if symptoms.action == "raised":
            symptoms.goes_back, symptoms.why_no_rollback = self._rollbacks.plan(), self._rollbacks.why_not()
            symptoms.action = "raised" if symptoms.goes_back is None else "rolled_back"
        return symptoms


def _may_be_replayed(error: Exception) -> bool:
    """Not after an error of ours or of a signal's handler, nor after one of the memory, the device or other ranks."""
    if isinstance(error, StopIteration) or raised_by_signal(error):
        return False
    if isinstance(error, NonFiniteError | GradWatchWarning | MemoryError | torch.OutOfMemoryError):
        return False
    return not (is_a(error, "AcceleratorError") or is_a(error, "DistError") or _DEVICE_ERROR.search(str(error)))
