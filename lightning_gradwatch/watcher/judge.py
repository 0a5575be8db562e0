"""Reads a step's loss and gradients, and gives the verdict on each of its updates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.guard.gradients import GradientCheck, Gradients, Reading
from lightning_gradwatch.guard.mending import is_clipping, may_mend
from lightning_gradwatch.guard.policy import Policy, Verdict
from lightning_gradwatch.guard.squares import ALWAYS_SQUARABLE, SquareCheck, TooLarge
from lightning_gradwatch.guard.state import StateCheck
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.records.events import Incident
from lightning_gradwatch.records.problems import Failures
from lightning_gradwatch.watcher.recording import Recording
from lightning_gradwatch.watcher.response import Response
from lightning_gradwatch.watcher.step import Step


class Request(NamedTuple):
    """An optimizer that asks to step.

    Attributes:
        optimizer: Its index.
        scale: What its gradients are still multiplied by.
        skips_overflow: Whether a scaler is going to skip non-finite gradients. It is asked only about those.
        clipped: Whether the host has clipped them since they were noted.
        altered: Whether the user's code may have changed them since then.
    """

    optimizer: int
    scale: Tensor | None
    skips_overflow: Callable[[], bool]
    clipped: bool = False
    altered: bool = False


class Judge:
    """Decides whether each update may go ahead.

    Every rank must make the same calls. A verdict against a step comes back as its incident.

    Args:
        tell: Warns the user.

    Attributes:
        doomed: The optimizers whose next update is left out, because a batch that was gathered for it was dropped.
    """

    def __init__(
        self,
        host: Host,
        layers: Layers,
        policy: Policy,
        state: StateCheck,
        recording: Recording,
        response: Response,
        failures: Failures,
        tell: Callable[[str], None],
    ) -> None:
        self.doomed: set[int] = set()
        self._host, self._layers, self._policy, self._state = host, layers, policy, state
        self._recording, self._response, self._failures, self._tell = recording, response, failures, tell
        self._has_seen_mending = False
        self._squares = SquareCheck(layers, host.layout)
        self.count_slots()

    def count_slots(self) -> None:
        """To be called again when the ranks have agreed on other layers."""
        self._check = GradientCheck(self._layers, self._host.layout, self._failures)

    def parameters(self, optimizer: int) -> list[Tensor]:
        return self._host.layout.parameters(self._host.optimizers()[optimizer])

    def note_loss(self, step: Step, loss: Tensor) -> None:
        step.unread_loss = self._check.add_loss(step.unread_loss, loss)

    def is_finite_here(self, step: Step, losses: Sequence[Tensor]) -> bool:
        """Whether no batch of the step has failed so far on this rank. It takes no collective."""
        unread = [] if step.unread_loss is None else [step.unread_loss]
        return self._check.is_finite_here([*unread, *losses])

    def reduce(self, optimizer: int, scale: Tensor | None) -> Gradients:
        return self._recording.reduce(self._check, optimizer, self.parameters(optimizer), scale)

    def note_raw(self, step: Step, scale: Tensor | None) -> None:
        """Reduce the only optimizer's gradients before a hook of the user's can make them finite."""
        raw, earlier = self._check.reduce(self.parameters(0), scale), step.updates[0].raw
        if earlier is not None:
            raw.accumulator.absorb(earlier.accumulator)
            raw.accumulator.merged(self._host.layout.ranks.device)
        step.updates[0].raw = raw

    def update(self, step: Step, request: Request) -> tuple[Sequence[Tensor], Incident | None]:
        """Judge and record the gradients that an optimizer is about to apply. Also returns its parameters."""
        optimizer, scale, applied = request.optimizer, request.scale, None
        update = step.updates[optimizer]
        gradients, raw = update.unclipped, update.raw
        update.unclipped = update.raw = None
        if gradients is None:
            gradients = self.reduce(optimizer, scale)
        elif request.altered or (request.clipped and self._recording.owes(optimizer)):
            applied = self._check.reduce(self.parameters(optimizer), scale)
        parameters = (applied or gradients).parameters
        reading, verdict = self._judge(step, gradients, applied, raw, request)
        self._recording.curves.note_update(step, optimizer)
        self._recording.before_update(optimizer, parameters, overflowed=verdict == "overflow")
        if verdict != "overflow" and update.under_way is None:  # LBFGS comes back many times in one update
            self._recording.note_reading(optimizer, reading, request.clipped)
            if verdict == "fine" and (too_large := self._too_large(step, reading, request)):
                return parameters, self._response.to_large_gradients(step, reading, too_large, optimizer)
            if verdict == "fine" and (spike := self._policy.note_norm(optimizer, reading.total)):
                return parameters, self._response.to_spike(step, spike, reading)
        return parameters, self._incident(step, verdict, reading, (gradients, applied, raw), optimizer)

    def backward(self, step: Step) -> Incident | None:
        """Judge a backward before any optimizer asks. Of several, one's gradients may be stale, and are not read."""
        noted = step.updates[0].unclipped if len(self._host.optimizers()) == 1 else None
        return self._without_update(step, noted or self._check.reduce([], None), will_be_used=True)

    def rest(self, step: Step) -> Incident | None:
        """Judge what no optimizer has asked about by the end of the step."""
        held = {id(p): p for at in range(len(self._host.optimizers())) for p in self.parameters(at)}
        parameters = list(held.values()) if step.backwards else []
        return self._without_update(step, self._check.reduce(parameters, self._host.loss_scale()), will_be_used=False)

    def doom_waiting_updates(self, step: Step) -> None:
        """Clear the gradients of a dropped batch. The updates that they were being gathered for are dropped whole."""
        held = [self.parameters(index) for index in range(len(self._host.optimizers()))]
        waiting = [at for at in range(len(held)) if not (step.updates[at].is_done or step.updates[at].was_refused)]
        self.doomed.update(*self._host.layout.ranks.share([at for at in waiting if self._check.any_gradient(held[at])]))
        for parameters in held:
            self._host.layout.clear_gradients(parameters)

    def _without_update(self, step: Step, gradients: Gradients, will_be_used: bool) -> Incident | None:
        request = Request(0, None, skips_overflow=lambda: True, altered=will_be_used)
        reading, verdict = self._judge(step, gradients, None, None, request)
        return self._incident(step, verdict, reading, (gradients, None, None), 0)

    def _judge(
        self, step: Step, gradients: Gradients, applied: Gradients | None, raw: Gradients | None, request: Request
    ) -> tuple[Reading, Verdict]:
        buffers = None
        if step.forwards > step.backwards and step.incident is None:
            self._response.note_extra_state()
        if self._response.put_back:
            buffers = torch.ones((), dtype=torch.bool, device="cpu")
        elif step.forwards > step.backwards:
            buffers = self._state.screen([], buffers_only=True)  # a forward without a loss gives no other sign
        reading = self._check.read(gradients, applied, raw, step.unread_loss, buffers, self._host.loss_scale())
        forward_is_finite = not (reading.bad_loss_ranks or reading.bad_buffer_ranks)
        norms = reading.total, reading.total_applied
        verdict = self._policy.judge(forward_is_finite, *norms, reading.scale, request.skips_overflow)
        if not reading.was_finite:
            reading, verdict = self._reconsider(step, reading, verdict, request)
        step.unread_loss = None
        step.judged.append((reading, verdict))
        return reading, verdict

    def _reconsider(self, step: Step, reading: Reading, verdict: Verdict, request: Request) -> tuple[Reading, Verdict]:
        """The user's code may mend bad gradients. Then the buffers may be the only sign of a bad forward."""
        owners = [self._host.module, *self._host.callbacks()]
        if reading.applied is None:  # no optimizer has come to its step, so the code may yet do so
            is_open = self._host.gathers_by_hand and (request.altered or not reading.bad_loss_ranks)
            is_mended = is_open and verdict == "nonfinite" and may_mend(owners)
        else:
            is_finite_now = request.altered and math.isfinite(reading.total_applied or 0.0)
            # A scaler that has already unscaled them has seen what they were.
            is_mended = is_finite_now and (request.scale is not None or not request.skips_overflow())
            if is_mended and is_clipping(reading, owners):
                is_mended = False
                verdict = "nonfinite" if verdict == "fine" and (reading.scale or 1) <= 1 else verdict
        needs_buffers = is_mended or (verdict == "overflow" and not self._host.sees_batches)
        if needs_buffers and (reading.bad_buffer_ranks or self._state.everywhere([], buffers_only=True)):
            return replace(reading, bad_buffer_ranks=reading.bad_buffer_ranks or [0]), "nonfinite"
        if is_mended and reading.applied is not None and not self._has_seen_mending:
            self._has_seen_mending = True
            self._tell(self._response.to_mending(step, reading))
        return reading, "fine" if is_mended else verdict

    def _too_large(self, step: Step, reading: Reading, request: Request) -> list[TooLarge]:
        bound = (reading.applied or reading).peak
        if bound <= ALWAYS_SQUARABLE or step.incident is not None:
            return []
        return self._squares.too_large(self._host.optimizers()[request.optimizer], bound, request.scale)

    def _incident(
        self,
        step: Step,
        verdict: Verdict,
        reading: Reading,
        reduced: tuple[Gradients, Gradients | None, Gradients | None],
        optimizer: int,
    ) -> Incident | None:
        # If a step was let through, its next optimizer meets the same values.
        if verdict != "nonfinite" or step.incident is not None:
            return None
        return self._response.to_nonfinite(step, reading, self._check.culprits(reading, *reduced), optimizer)
