"""Decides whether a step is bad, and what is to be done about it. It neither records nor explains."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, NamedTuple

from lightning_gradwatch.guard.mending import is_clipping, may_mend
from lightning_gradwatch.guard.policy import Policy, Spike
from lightning_gradwatch.guard.squares import ALWAYS_SQUARABLE, SquareCheck, TooLarge
from lightning_gradwatch.guard.state import StateCheck
from lightning_gradwatch.history.events import Action
from lightning_gradwatch.measure.gradients import GradNormResult
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.step import NonFiniteTensor, Step, UpdateRequest


class Verdict(Enum):
    """What the guard has found."""

    FINE = auto()
    OVERFLOW = auto()
    """A scaler is finding its scale, and leaves the update out by itself."""
    MENDED = auto()
    """The user's code has made bad gradients finite."""
    SPIKE = auto()
    NONFINITE = auto()
    """The loss, the gradients or the buffers are not finite, or the optimizer's squares would not be."""
    SPOILED = auto()
    """The weights, the buffers, the optimizer's state or a checkpoint is not."""


class Decision(NamedTuple):
    """A verdict, with its action if it is an incident, and the facts that it rests on.

    Attributes:
        spoiled_buffers: Those that the step has spoiled, and that undoing it puts right.
        nonfinite: The state that stays non-finite even then.
    """

    verdict: Verdict
    action: Action | None = None
    spike: Spike | None = None
    too_large: Sequence[TooLarge] = ()
    spoiled_buffers: Sequence[NonFiniteTensor] = ()
    nonfinite: Sequence[NonFiniteTensor] = ()


FINE = Decision(Verdict.FINE)


class Guard:
    """Checks a run's steps. Every rank must make the same calls, and gets the same answers, unless a method says not.

    Args:
        undone: Gives the model's tensors the values that dropping the step would leave, for the length of a block.
        can_roll_back: Whether there is a good state to go back to.

    Attributes:
        nonfinite: What the last check found to be spoiled.
        first_let_through: The first step that was let through to the state under ``"warn"``.
    """

    def __init__(
        self,
        adapter: Adapter,
        layers: Layers,
        policy: Policy,
        state: StateCheck,
        undone: Callable[[], AbstractContextManager[Any]],
        can_roll_back: Callable[[], bool],
    ) -> None:
        self._adapter, self._policy, self._state = adapter, policy, state
        self._undone, self._can_roll_back = undone, can_roll_back
        self._squares = SquareCheck(layers, adapter.layout)
        self.nonfinite: Sequence[NonFiniteTensor] = ()
        self.first_let_through: int | None = None

    def check(self, step: Step, norms: GradNormResult, request: UpdateRequest) -> Decision:
        """Whether an optimizer may apply these gradients."""
        verdict, buffers = self._verdict(norms, request)
        if verdict is Verdict.NONFINITE:
            return self._against(step, request.optimizer, buffers)
        if verdict is Verdict.OVERFLOW or step.updates[request.optimizer].under_way is not None:
            return Decision(verdict)  # LBFGS comes back many times in one update
        peak = (norms.applied or norms).peak
        if peak > ALWAYS_SQUARABLE and step.incident is None:
            optimizer = self._adapter.optimizers()[request.optimizer]
            if too_large := self._squares.too_large(optimizer, peak, request.scale):
                return self._against(step, request.optimizer, ())._replace(too_large=too_large)
        if spike := self._policy.note_norm(request.optimizer, norms.total):
            return Decision(Verdict.SPIKE, "skipped", spike)
        return FINE if verdict is Verdict.FINE else Decision(verdict)

    def check_without_update(self, step: Step, norms: GradNormResult, will_be_used: bool) -> Decision:
        """For a loss and gradients that no optimizer has asked about. The user's code may go on to use them."""
        request = UpdateRequest(0, None, skips_overflow=lambda: True, altered=will_be_used)
        verdict, buffers = self._verdict(norms, request)
        return self._against(step, 0, buffers) if verdict is Verdict.NONFINITE else Decision(verdict)

    def check_error(self, step: Step, can_go_on: bool) -> Decision:
        """A non-finite value has made the training step raise, on this rank alone. It takes no collective."""
        with self._undone():
            self.nonfinite = self._state.local(self._adapter.optimizers())
        action = self._action(can_skip=step.updates[0].under_way is None)
        if not can_go_on or self._adapter.layout.ranks.size > 1 or action in ("stopped", "warned"):
            action = "raised"
        return Decision(Verdict.NONFINITE, action, nonfinite=self.nonfinite)

    def check_state(self, is_suspect: bool) -> Decision:
        """Weights, buffers and optimizer state. They are not ``suspect`` if they have just passed on every rank."""
        was_known = bool(self.nonfinite) or self.first_let_through is not None
        self.nonfinite = self._state.everywhere(self._adapter.optimizers()) if is_suspect else ()
        if not self.nonfinite:
            return FINE
        action = self._action(can_skip=False)
        return Decision(Verdict.SPOILED, None if action == "warned" and was_known else action, nonfinite=self.nonfinite)

    def check_checkpoint(self, found_here: Sequence[NonFiniteTensor]) -> Decision:
        """No rollback is known to mend what lies outside the model."""
        found = [nonfinite for own in self._adapter.layout.ranks.all_gather_object(found_here) for nonfinite in own]
        if not found:
            return FINE
        self.nonfinite = found
        return Decision(Verdict.SPOILED, "raised", nonfinite=found)

    def is_clean(self) -> bool:
        """Whether this rank's state may go into a checkpoint. It takes no collective."""
        # What all ranks know of comes first: one that went on to save alone would wait for the others.
        return not self._policy.protects or not (self.nonfinite or self._state.local(self._adapter.optimizers()))

    def _verdict(self, norms: GradNormResult, request: UpdateRequest) -> tuple[Verdict, Sequence[NonFiniteTensor]]:
        """With the buffers that the step has spoiled, where those are the sign of a bad forward."""
        if norms.bad_buffer_ranks:
            return Verdict.NONFINITE, self._state.everywhere([], buffers_only=True)
        is_finite_now = math.isfinite((norms.applied or norms).total)
        if norms.was_finite:
            return Verdict.FINE if is_finite_now and not norms.bad_loss_ranks else Verdict.NONFINITE, ()
        is_scaled = (norms.scale or 1) > 1  # once a scaler has fallen to 1, the scale is not the cause
        is_overflow = is_scaled and not norms.bad_loss_ranks and (is_finite_now or request.skips_overflow())
        if self._is_mended(norms, request, is_overflow):
            harmless = Verdict.FINE if norms.applied is None else Verdict.MENDED
        elif not is_overflow:
            return Verdict.NONFINITE, ()
        elif self._adapter.sees_batches:  # and so has seen a finite loss
            return Verdict.OVERFLOW, ()
        else:
            harmless = Verdict.OVERFLOW
        buffers = self._state.everywhere([], buffers_only=True)
        return Verdict.NONFINITE if buffers else harmless, buffers

    def _is_mended(self, norms: GradNormResult, request: UpdateRequest, is_overflow: bool) -> bool:
        owners = [self._adapter.module, *self._adapter.callbacks()]
        if norms.applied is None:  # no optimizer has come to its step, so the user's code may yet mend them
            is_open = self._adapter.manual_accumulation and (request.altered or not norms.bad_loss_ranks)
            return is_open and not is_overflow and may_mend(owners)
        if not request.altered or not math.isfinite(norms.applied.total):
            return False
        # A scaler that has already unscaled them has seen what they were.
        return (request.scale is not None or not request.skips_overflow()) and not is_clipping(norms, owners)

    def _against(self, step: Step, optimizer: int, buffers: Sequence[NonFiniteTensor]) -> Decision:
        if step.incident is not None:  # a step that was let through shows its next optimizer the same values
            return Decision(Verdict.NONFINITE)
        with self._undone():
            self.nonfinite = self._state.everywhere(self._adapter.optimizers())
        action = self._action(can_skip=step.updates[optimizer].under_way is None)
        return Decision(Verdict.NONFINITE, action, spoiled_buffers=buffers, nonfinite=self.nonfinite)

    def _action(self, can_skip: bool) -> Action:
        """The one place where the policy is applied. A step that would end the run makes it go back, if it can."""
        action = self._policy.action(can_skip=can_skip and not self.nonfinite)
        return "rolled_back" if action == "raised" and self._can_roll_back() else action
