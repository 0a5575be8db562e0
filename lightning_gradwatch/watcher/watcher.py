"""The calls that a host makes in the course of a step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_gradwatch.guard.gradients import GradientCheck, Gradients, Reading
from lightning_gradwatch.guard.policy import Policy, Verdict
from lightning_gradwatch.guard.state import StateCheck
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.measurement import Measurement, Meter
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.origin.investigator import Investigator
from lightning_gradwatch.origin.window import Window
from lightning_gradwatch.records.events import Incident, NonFiniteError
from lightning_gradwatch.records.options import Options
from lightning_gradwatch.records.problems import Failures
from lightning_gradwatch.records.row import Position, Row
from lightning_gradwatch.records.wording import listing
from lightning_gradwatch.watcher.ledger import Ledger
from lightning_gradwatch.watcher.response import Response
from lightning_gradwatch.watcher.step import Step


class Sink(Protocol):
    def on_incident(self, incident: Incident) -> None: ...

    def on_step(self, position: Position, summary: dict[str, float], row: Row | None) -> None:
        """Called for measured steps, and without a row for others that had an incident."""


class Watcher:
    """Lives for one run. Its host calls these methods in the order in which they stand, on every rank."""

    def __init__(
        self, host: Host, options: Options, every: int, policy: Policy, sink: Sink, folder: Path | None
    ) -> None:
        self._host, self._options, self._every, self._policy, self._sink = host, options, every, policy, sink
        self._failures = Failures()
        self._layers = Layers(host.module, options.include, options.exclude, options.blocks)
        if host.layout.ranks.size > 1:
            self._layers.agree_on(host.layout.ranks.share([entry.name for entry in self._layers.entries]))
        self._gradients = GradientCheck(self._layers, host.layout, self._failures)
        self._meter = Meter(host, self._layers, options, self._failures)
        self._ledger = Ledger(host, self._layers, keeps_peaks="grad" in options.sources)
        self._state = StateCheck(self._layers, host.layout, self._failures)
        self._window = Window(host.layout.ranks.device)
        investigator = Investigator(host, options, self._window, self._failures, folder)
        self._response = Response(host, self._layers, policy, self._state, self._window, investigator)
        self._step: Step | None = None
        self._last: Position | None = None
        self._owed: set[int] = set()
        self._doomed: set[int] = set()

    @property
    def next_step(self) -> int | None:
        return None if self._last is None else self._last.step + 1

    def start(self) -> Iterator[str]:
        """Take stock of the model. Yields what the user should know before training."""
        yield from self._layers.complaints()
        searches = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self._host.optimizers())
        if searches and self._options.on_nonfinite in ("skip", "stop"):
            yield (
                "LBFGS moves the weights between the evaluations of one step, so a step can be dropped only if its "
                "first evaluation is bad. A later one raises NonFiniteError."
            )
        if names := self._state.excuse_present_values(self._host.optimizers()):
            yield f"{listing(names)} held NaN before training began. Those values will not count as an incident."
        if self._every and {"act", "act_grad"} & set(self._options.sources):
            for kind in dict.fromkeys(self._layers.opaque.values()):
                parts = [name or "the whole module" for name, k in self._layers.opaque.items() if k == kind]
                yield (
                    f"Activations are not measured inside {kind} code, which hooks cannot see: {listing(parts)}. "
                    "Gradients and weights are. `exclude` those layers, or set `sources`, to silence this."
                )

    def open_step(self) -> Step:
        position = self._host.position()
        if self._step is None:
            due = self._every > 0 and (self._last is None or (position.step + 1) % self._every == 0)
            if due or self._layers.waiting:
                self._layers.refresh(grow=True)
            self._step = Step(position, due, Measurement(self._meter, whole=True) if due else None)
            if due:
                self._owed = set(range(len(self._host.optimizers())))
            with self._failures.contained("copy the buffers, so a dropped step may leave them spoiled"):
                self._window.open(self._layers.modules)
        self._step.position = position._replace(step=self._step.position.step)
        return self._step

    def begin_forward(self, arguments: tuple[Any, ...] | None) -> None:
        """``arguments`` are those of the training step, if it can be run again."""
        step, optimizers = self.open_step(), self._host.optimizers()
        step.forwards += 1
        if arguments is not None and (self._options.explain or self._options.save_repro):
            with self._failures.contained("keep the batch for a replay"):
                toggled = (
                    [p for o in optimizers for p in self._host.layout.parameters(o)] if len(optimizers) > 1 else []
                )
                self._window.keep(arguments, step.position.batch_idx, toggled)
        step.hooks.close()
        if step.measurement is not None:
            step.hooks.enter_context(step.measurement.hooked())

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        step = self.open_step()
        step.backwards += 1
        step.unread_loss = self._gradients.add_loss(step.unread_loss, loss)
        with ExitStack() as stack:
            if step.measurement is not None:
                stack.enter_context(step.measurement.backward(loss))
            yield

    def end_forward(self) -> None:
        """The training step and its backward are over."""
        if (step := self._step) is not None:
            step.hooks.close()
            if step.dropped:
                self._window.buffers.restore()  # it may have gone on after the step that was dropped

    def note_gradients(self, optimizer: int, scale: Tensor | None) -> None:
        """Look at an optimizer's gradients before anything clips them."""
        step = self.open_step()
        step.looks[optimizer] = self._look(step, optimizer, scale)

    def admit(
        self,
        optimizer: int,
        scale: Tensor | None,
        skips_overflow: Callable[[], bool],
        clipped: bool = False,
        altered: bool = False,
    ) -> bool:
        """Whether the optimizer may step.

        Args:
            optimizer: Its index.
            scale: What its gradients are still multiplied by.
            skips_overflow: Whether a scaler is going to skip non-finite gradients. It is asked only about those.
            clipped: Whether the host has clipped them since ``note_gradients``.
            altered: Whether the user's code may have changed them since then.

        Raises:
            NonFiniteError: If the policy says so.
        """
        step = self.open_step()
        if step.dropped or optimizer in self._doomed:
            self._doomed.discard(optimizer)
            self._host.layout.clear_gradients(self._parameters(optimizer))
            return False
        measuring, again = optimizer in self._owed, optimizer in step.updating
        is_noted, applied = optimizer in step.looks, None
        look, recorded = step.looks.pop(optimizer) if is_noted else self._look(step, optimizer, scale)
        if is_noted and (altered or (clipped and measuring)):
            applied = self._gradients.reduce(self._parameters(optimizer), scale)
        parameters = (applied or look).parameters
        reading, verdict = self._judge(step, look, applied, skips_overflow)
        step.overflowed |= verdict == "overflow"
        if measuring:
            self._owed.discard(optimizer)
            step.measured.add(optimizer)
            step.measurement = step.measurement or Measurement(self._meter, whole=False)
            gradients = None if verdict == "overflow" else recorded
            step.measurement.before_update(self._host.optimizers()[optimizer], parameters, gradients)
        spike = None
        if verdict != "overflow" and not again:
            self._ledger.note(optimizer, reading, clipped)
            step.readings.setdefault(optimizer, reading)
            spike = self._policy.note_norm(optimizer, reading.total) if verdict == "fine" else None
        if spike:
            self._report(step, self._response.to_spike(step, spike, reading))
        elif verdict == "nonfinite":
            self._on_nonfinite(step, reading, look, applied, optimizer)
        if step.dropped:
            self._host.layout.clear_gradients(parameters)
        else:
            step.updating[optimizer] = parameters
            self._state.note_other_writes()
        return not step.dropped

    def note_update(self, optimizer: int) -> None:
        if (step := self._step) is not None and optimizer in step.updating:
            step.updated.add(optimizer)
            self._state.note_optimizer_done(optimizer, step.updating.pop(optimizer))
            if step.measurement is not None:
                step.measurement.after_update()

    def close_step(self, gradients_carry_over: bool = False) -> None:
        """``gradients_carry_over`` if gradients that no optimizer has applied are kept for a later step."""
        if (step := self._step) is None:
            return
        step.hooks.close()
        if not step.dropped and (step.unread_loss is not None or not step.judged):
            self._judge_without_update(step, gradients_carry_over)
        if step.incident is None and step.due and step.measurement is not None:
            step.result = step.measurement.finish(step.overflowed, self._state.screen(self._host.optimizers()))
            self.check_state(step.result.alarm)
        elif step.incident is None and self._last is None:
            self.check_state()
        self._conclude(step)

    def protect_buffers(self) -> None:
        """Before validation, a checkpoint or an exception meets a step that has not been judged. No collective."""
        if self._step is not None:
            self._response.protect_buffers(self._step)

    def check_state(self, suspect: bool = True) -> None:
        """Weights, buffers and optimizer state. Raises ``NonFiniteError`` if one is spoiled, except under "warn".

        ``suspect`` is false if they have just passed the screen on every rank.
        """
        step = self._step or Step(self._last or self._host.position(), due=False)
        if incident := self._response.to_state(step, suspect, is_open=step is self._step):
            self._report(step, incident)
            if step is not self._step:
                self._conclude(step)

    def is_clean(self) -> bool:
        """Whether this rank's state may go into a checkpoint. No collective."""
        return self._response.is_clean()

    def abandon(self) -> None:
        """Let go of the open step, as when training is interrupted."""
        if self._step is not None:
            self._step.hooks.close()
            self.protect_buffers()
        self._step = None
        self._window.close()

    def _parameters(self, optimizer: int) -> list[Tensor]:
        return self._host.layout.parameters(self._host.optimizers()[optimizer])

    def _look(self, step: Step, optimizer: int, scale: Tensor | None) -> tuple[Gradients, Accumulator | None]:
        """The optimizer's gradients, and on a step that records them, what is to be recorded."""
        parameters = self._parameters(optimizer)
        if optimizer not in self._owed or "grad" not in self._options.sources:
            return self._gradients.reduce(parameters, scale), None
        look = self._gradients.reduce(parameters, scale, self._meter.accumulator)
        if step.measurement is None:
            return look, look.accumulator
        return look, step.measurement.uncounted(look.accumulator, parameters, scale)

    def _judge(
        self, step: Step, look: Gradients, applied: Gradients | None, skips_overflow: Callable[[], bool]
    ) -> tuple[Reading, Verdict]:
        # A forward without a loss gives no other sign that it spoiled the running statistics.
        unvouched = self._host.sees_batches and step.forwards > step.backwards
        buffers = self._state.screen([], buffers_only=True) if unvouched else None
        buffers = torch.ones((), dtype=torch.bool) if step.spoiled_buffers else buffers
        reading = self._gradients.read(look, applied, step.unread_loss, buffers, self._host.loss_scale())
        step.unread_loss, step.judged, step.scale = None, True, reading.scale
        step.loss = reading.loss if step.loss is None else step.loss
        forward_is_finite = not (reading.bad_loss_ranks or reading.bad_buffer_ranks)
        norms = reading.total, reading.total_applied
        verdict = self._policy.judge(forward_is_finite, *norms, reading.scale, skips_overflow)
        if verdict == "overflow" and not self._host.sees_batches and self._state.everywhere([], buffers_only=True):
            return replace(reading, bad_buffer_ranks=[0]), "nonfinite"  # a loop's only sign of a bad forward
        return reading, verdict

    def _judge_without_update(self, step: Step, gradients_carry_over: bool) -> None:
        """A batch that left its gradients for a later step, or made none."""
        held = {index: self._parameters(index) for index in range(len(self._host.optimizers()))}
        parameters = list({id(p): p for group in held.values() for p in group}.values()) if step.backwards else []
        look = self._gradients.reduce(parameters, self._host.loss_scale())
        reading, verdict = self._judge(step, look, None, skips_overflow=lambda: True)
        if verdict == "nonfinite":
            self._on_nonfinite(step, reading, look, None, 0)
        if step.dropped and gradients_carry_over:
            # The update that these gradients were being gathered for is dropped whole.
            waiting = [at for at in held.keys() - step.updated if self._gradients.any_gradient(held[at])]
            self._doomed.update(*self._host.layout.ranks.share(waiting))
            self._host.layout.clear_gradients(parameters)

    def _on_nonfinite(
        self, step: Step, reading: Reading, look: Gradients, applied: Gradients | None, optimizer: int
    ) -> None:
        if step.incident is None:  # under "warn", the batch's next optimizer meets the same values
            culprits = self._gradients.culprits(reading, look, applied)
            self._report(step, self._response.to_nonfinite(step, reading, culprits, optimizer))

    def _report(self, step: Step, incident: Incident) -> None:
        step.incident = incident
        self._sink.on_incident(incident)
        if incident.action == "stopped":
            self._host.stop()
        elif incident.action == "raised":
            self._conclude(step)
            raise NonFiniteError(incident)

    def _conclude(self, step: Step) -> None:
        step.hooks.close()
        self._step, self._last = None, step.position
        self._window.close()
        self._policy.note_step(step.incident, step.overflowed)
        if step.measurement is None and step.incident is None:
            return
        summary = self._ledger.totals(step.readings) | self._policy.summary(step.scale)
        row = None
        if step.measurement is not None:
            measured = step.result or step.measurement.finish(step.overflowed)
            optimizers = sorted(step.measured & step.readings.keys())
            with self._failures.contained("record a step"):
                row = self._ledger.row(step.position, measured, optimizers, summary, step.loss)
        self._sink.on_step(step.position, summary, row)
