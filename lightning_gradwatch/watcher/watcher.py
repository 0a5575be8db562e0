"""The calls that a host makes in the course of a step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from lightning_gradwatch.guard.checkpoint import extra_states, spoiled_in
from lightning_gradwatch.guard.policy import Policy
from lightning_gradwatch.guard.state import Poison, StateCheck
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.private import outside_subclasses
from lightning_gradwatch.origin.investigator import Investigator
from lightning_gradwatch.origin.window import Window
from lightning_gradwatch.records.events import Incident, NonFiniteError
from lightning_gradwatch.records.options import Options, Rollback
from lightning_gradwatch.records.outcome import Fate, StepOutcome
from lightning_gradwatch.records.problems import Failures
from lightning_gradwatch.records.row import Note, Position
from lightning_gradwatch.records.selection import as_tuple
from lightning_gradwatch.watcher.extra_pass import ExtraPass
from lightning_gradwatch.watcher.inspection import Inspection
from lightning_gradwatch.watcher.judge import Judge, Request
from lightning_gradwatch.watcher.notices import notices
from lightning_gradwatch.watcher.recording import Recording
from lightning_gradwatch.watcher.response import Response
from lightning_gradwatch.watcher.rollback import Rollbacks
from lightning_gradwatch.watcher.step import Step
from lightning_gradwatch.watcher.undo import Undo

_KEEPING = "keep the batch for a replay"


class Sink(Protocol):
    """Where a Watcher sends what it has found."""

    def tell(self, message: str) -> None:
        """Warn the user."""

    def warning_signs(self) -> str | None:
        """A sentence on the findings that foretell bad steps. Only rank zero knows it."""

    def on_outcome(self, outcome: StepOutcome) -> None: ...

    def on_note(self, note: Note) -> None:
        """A note from outside a step."""


class Watcher:
    """Guards and measures one run.

    An integration calls it on every rank. The methods of a step stand in the order of a plain step, from
    ``begin_batch`` to ``end_batch``. Those after them serve what happens between steps.
    """

    def __init__(
        self,
        host: Host,
        options: Options,
        every: int,
        state: Mapping[str, Any],
        sink: Sink,
        folder: Callable[[], str | None],
    ) -> None:
        """``state`` is what an earlier run left, if this one goes on from there."""
        self._host, self._options, self._every, self._sink = host, options, every, sink
        self.policy = policy = Policy(options, state.get("policy"))
        self._failures = failures = Failures()
        self._layers = layers = Layers(host.module, *map(as_tuple, (options.include, options.exclude, options.blocks)))
        self._state = StateCheck(layers, host.layout, failures)
        self._extra = ExtraPass(host, options, failures)
        self.inspection = Inspection(host, layers, options, self._extra, failures, sink.on_note)
        self._recording = Recording(host, layers, options, every, self._extra, failures)
        self._undo = Undo(host, layers, failures)
        rollback = options.rollback if isinstance(options.rollback, Rollback) else None
        checkups = self._recording.checkups
        self.rollbacks = Rollbacks(host, layers, rollback, state.get("rollback", {}), checkups, failures)
        self._window = window = Window(host.layout.ranks.device, copies=options.explain or options.save_repro)
        investigator = Investigator(host, options, window, self._undo.rewound, self._state.from_start, failures, folder)
        self._investigator = investigator
        self._response = Response(
            host, layers, policy, self._state, self._undo, self.rollbacks, investigator, sink.warning_signs
        )
        self._judge = Judge(host, layers, policy, self._state, self._recording, self._response, failures, sink.tell)
        self._step: Step | None = None
        self._last: Position | None = None
        self._was_dropped = self._judges_early = self._arrived_spoiled = False
        self._is_paused = True
        self.has_dropped_steps = False

    @property
    def next_step(self) -> int | None:
        return None if self._last is None else self._last.step + 1

    def start(self) -> None:
        """Take stock of the model, and say what the user should know before training."""
        self.inspection.start()
        with_nan = self._state.excuse_present_values(self._host.optimizers())
        self._arrived_spoiled = bool(self._state.arrived_spoiled)
        for notice in notices(self._host, self._layers, self._options, self._every, with_nan, self._extra.why_not):
            self._sink.tell(notice)

    def meet(self) -> None:
        """The run's first collectives. It may come as late as the end of the first backward."""
        if (ranks := self._host.layout.ranks).size > 1:
            own_part = [entry.name for entry in self._layers.entries], self._arrived_spoiled
            names, spoiled = zip(*ranks.share(own_part), strict=True)
            self._arrived_spoiled = any(spoiled)
            self._layers.agree_on(names)
            if any(own != names[0] for own in names):  # the slots have changed
                self._judge.count_slots()
                self._recording.discard()
        with self._undo.undone() if self._options.rollback else nullcontext():
            for notice in self.rollbacks.start():
                self._sink.tell(notice)

    def begin_batch(self, batch: Any) -> None:
        """Before the first of the user's hooks for a batch, which is as the loader gave it."""
        self._resume()
        self._undo.before_batch()
        if self._host.transfer is not None:
            with self._failures.contained(_KEEPING):
                self._window.note_arrival(self._layers.modules, batch)

    def await_forward(self, will_be_told: bool) -> None:
        """Open a step of a host that may not see its forward begin. If it expects to, the snapshot can wait."""
        self._open_step()
        if not will_be_told:
            self._undo.before_forward()
        self._recording.begin_forward(None)

    def note_first_forward(self) -> None:
        """What was written since ``await_forward`` is no part of the step."""
        self._undo.retake()

    def begin_forward(self, arguments: tuple[Any, ...] | None, losses: Sequence[Tensor] = ()) -> None:
        """``arguments`` are those of the training step, if it can be run again. ``losses`` are not noted yet."""
        step, optimizers = self._open_step(), self._host.optimizers()
        step.forwards += 1
        self._undo.before_forward()
        if arguments is not None:
            with self._failures.contained(_KEEPING):
                if self._window.is_full:
                    self._window.make_room(lambda: self._judge.is_finite_here(step, losses))
                toggled = (
                    [p for at in range(len(optimizers)) for p in self._judge.parameters(at)] if optimizers[1:] else []
                )
                self._window.keep(
                    self._layers.modules, arguments, step.position.batch_idx, toggled, self._host.samples()
                )
        self.inspection.begin_forward(step.position, arguments)
        self._recording.begin_forward(arguments)

    def look_into(self, error: Exception, can_go_on: bool) -> Incident | None:
        """The training step has raised. Returns the incident if a non-finite value made it. No collective.

        Unless the incident's action is ``"raised"``, the step is dropped, and the host is to go on.
        """
        if (step := self._step) is None or (incident := self._response.to_error(step, error, can_go_on)) is None:
            return None
        step.incident = incident
        if incident.action == "raised":
            if self._host.layout.ranks.size > 1:
                self._recording.discard()
            self._conclude(step)
        else:
            self._window.microbatches[-1].untoggle()
            if step.backwards and self._host.gathers_by_hand:
                self._judge.doom_waiting_updates(step)
        return incident

    def cannot_replay(self, reason: str) -> None:
        """``reason`` is in words that follow "because", and holds for the open step."""
        self._window.incomplete = reason

    def note_loss(self, loss: Tensor) -> None:
        """A term of the step's loss, without the loss scale."""
        self._judge.note_loss(self._open_step(), loss)

    def backward(self, root: Tensor) -> AbstractContextManager[None]:
        self._open_step().backwards += 1
        self._undo.before_batch()
        with outside_subclasses():
            self.inspection.before_backward(root)
            return self._recording.backward(root)

    def forget_backwards(self, calls_since: int) -> None:
        """The user has thrown away the step's gradients so far. Their batches matter only if they spoiled a buffer."""
        step = self._open_step()
        step.backwards = 0
        if step.forwards > calls_since and not self._state.local([], buffers_only=True):
            step.forwards = calls_since
            self._window.keep_last(calls_since)

    def end_forward(self) -> None:
        """The training step and its backward are over."""
        self._recording.end_forward()
        self.inspection.end_forward()
        if self._step is not None and self._step.is_dropped:
            self._undo.drop()  # it may have gone on after the update that was dropped

    def note_raw_gradients(self, scale: Tensor | None) -> None:
        """Right after a backward, if the user's hooks see its gradients before ``note_gradients`` does."""
        self._judge.note_raw(self._open_step(), scale)

    def note_gradients(self, optimizer: int, scale: Tensor | None) -> None:
        """Reduce an optimizer's gradients before anything clips them."""
        self._open_step().updates[optimizer].unclipped = self._judge.reduce(optimizer, scale)

    def before_gradients_are_used(self) -> None:
        """After a backward of the user's own, whose gradients their code may use before any optimizer does.

        Judging here takes a read of its own, so it is done only where weights may be moved by such code.
        """
        step, optimizers = self._open_step(), self._host.optimizers()
        is_second = step.backwards > 1 and not any(update.is_done for update in step.updates.values())
        self._judges_early |= is_second and len(optimizers) == 1
        if step.incident is None and (self._judges_early or self._last is None):
            self._report(step, self._judge.backward(step))
        if step.is_dropped:
            self._judge.doom_waiting_updates(step)

    def admit(self, request: Request) -> bool:
        """Whether an optimizer may step. Raises ``NonFiniteError`` if the policy says so."""
        step, optimizer = self._open_step(), request.optimizer
        self._undo.before_batch()
        if self._arrived_spoiled:  # before the update spreads it to the weights
            self._arrived_spoiled = False
            self.check_state()
        if step.forwards > 1:
            self.keep_good_statistics()
        if not step.is_dropped and optimizer not in self._judge.doomed:
            parameters, incident = self._judge.update(step, request)
            self._report(step, incident)
            if not step.is_dropped:
                step.updates[optimizer].under_way = parameters
                self._state.note_other_writes()
                self._undo.before_update(parameters)
                return True
        self._judge.doomed.discard(optimizer)
        step.updates[optimizer].was_refused = True
        self.inspection.note_refusal(optimizer)
        self._host.layout.clear_gradients(self._judge.parameters(optimizer))
        return False

    def note_update(self, optimizer: int) -> None:
        if self._step is not None and (parameters := (update := self._step.updates[optimizer]).under_way) is not None:
            update.under_way, update.is_done = None, True
            self._state.note_optimizer_done(optimizer, parameters)
            self._recording.after_update()
            self.inspection.note_update(self._step.position, optimizer)

    def close_step(self) -> None:
        if (step := self._step) is None:
            return
        self._recording.end_forward()
        if not step.is_dropped and (step.unread_loss is not None or not step.judged):
            self._report(step, self._judge.rest(step))
            if step.is_dropped and self._host.gathers_by_hand:
                self._judge.doom_waiting_updates(step)
        if self._last is None and self._host.gathers_by_hand:
            self._judges_early |= any(self._host.layout.ranks.share(self._undo.has_seen_moves()))
        if step.incident is None and self._options.diagnose:
            step.notes += filter(None, [self._response.to_overflow(step)])
        if step.incident is None and (found := self.rollbacks.note_step(step, self._sink.tell)):
            step.incident = self._response.with_warning_signs(found)
        keeps_state = step.fate is Fate.APPLIED and self.rollbacks.is_due(step.position.step)
        if step.incident is None and self._recording.is_due:
            self.check_state(self._recording.exchange(step, self._state.screen(self._host.optimizers())))
        elif step.incident is None and (self._last is None or keeps_state):
            self.check_state()
        if step.incident is None and keeps_state:
            self.rollbacks.advance(step.position.step)
        self.inspection.end_step()
        self._conclude(step)

    def keep_good_statistics(self) -> None:
        """Between the batches of a step that has had no backward, as in SWA's pass over the norm layers.

        No gradient ties such batches together, so a bad one costs only what it wrote into the buffers itself.
        """
        if self._step is not None and not (self._step.backwards or self._step.is_dropped) and self._host.sees_batches:
            self._response.protect_buffers()
            self._undo.keep_present_tensors()

    def end_batch(self) -> bool:
        """After the last of the user's hooks for a batch. Returns whether its step is over."""
        self._keep_dropped()
        if self._step is None:
            self._was_dropped = False
            self._undo.close()
        return self._step is None

    def pause(self) -> None:
        """Before code that belongs to no batch, such as validation. NaN that it puts in a buffer is a placeholder."""
        if not self._is_paused:
            self.end_batch()  # a module can end the epoch before the batch has run
            self.protect_buffers()
            if self._state.has_placeholder_room():
                self.check_state()
            self._is_paused = True

    def protect_buffers(self) -> None:
        """Before validation, a checkpoint or an exception meets a step that has not been judged. No collective."""
        self._keep_dropped()
        if self._is_paused:
            self._state.excuse_placeholders()
        elif self._step is not None:
            self._response.protect_buffers()

    def check_state(self, suspect: bool = True) -> None:
        """Weights, buffers and optimizer state. Raises ``NonFiniteError`` if one is spoiled and the policy says so.

        ``suspect`` is false if they have just passed the screen on every rank.
        """
        step = self._step or Step(self._last or self._host.position())
        if incident := self._response.to_state(step, suspect, is_open=step is self._step):
            self._report(step, incident)
            if step is not self._step:
                self._conclude(step)

    def check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Raises ``NonFiniteError`` if a bad step has left something in it, wherever that is."""
        if self.has_dropped_steps:
            step = self._step or Step(self._last or self._host.position())
            self._report(step, self._response.to_checkpoint(step, self.spoiled_in(checkpoint)))

    def spoiled_in(self, checkpoint: Mapping[str, Any]) -> list[Poison]:
        """What a bad step has left in this rank's checkpoint. No collective."""
        with self._failures.contained("check a checkpoint, so the guard does NOT know that it is sound"):
            return spoiled_in(checkpoint, self._host.module, self._undo.savers) if self.has_dropped_steps else []
        return []

    def check_returned_model(self) -> None:
        """Its weights and buffers, and its extra state."""
        self.check_state()
        if self.has_dropped_steps:
            self.check_checkpoint({"state_dict": extra_states(self._host.module)})

    def is_clean(self) -> bool:
        """Whether this rank's state may go into a checkpoint, as far as it can be read. No collective."""
        with self._failures.contained("check the model after the error"):
            return self._response.is_clean()
        return True

    def is_finite(self) -> bool:
        """Whether this rank's weights and buffers are. No collective."""
        return self._response.is_finite()

    def finish(self) -> None:
        """The run has come to its end without an error."""
        self.check_returned_model()
        self.inspection.finish()

    def abandon(self) -> None:
        """Let go of the open step, as when training is interrupted. No collective.

        After an error of the device every operator raises, and that must not replace the user's exception.
        """
        self._recording.discard()
        self.inspection.end_forward()
        with self._failures.contained("check the model after the error"):
            self.protect_buffers()
            if self._step is not None and self._step.incident is not None:
                self._conclude(self._step)
            self._close()
            self.end_batch()
        self._close()

    def _resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._state.excuse_placeholders()

    def _keep_dropped(self) -> None:
        """The user's hooks go on after a step was dropped, and may write what it gave them into buffers and metrics."""
        if self._was_dropped:
            self._undo.drop()

    def _open_step(self) -> Step:
        position = self._host.position()
        self._resume()
        if self._step is None:
            self._step = Step(position)
            self._recording.open(position.step, is_first=self._last is None)
        self._step.position = position._replace(step=self._step.position.step)
        return self._step

    def _report(self, step: Step, incident: Incident | None) -> None:
        if incident is not None:
            step.incident = incident
            if incident.action == "raised":
                self._conclude(step)
                raise NonFiniteError(incident)

    def _conclude(self, step: Step) -> None:
        self._last, self._was_dropped = step.position, step is self._step and step.is_dropped
        self.has_dropped_steps |= step.is_dropped
        self._close()
        step.notes += self.inspection.take_notes()
        curves = self._recording.curves.close(step, self.rollbacks.lr_factor)
        if step.incident is not None and step.incident.action == "rolled_back":
            self._response.go_back()
            self._judge.doomed.clear()
        outcome = StepOutcome(step.position, step.fate, step.incident, curves=curves)
        self.policy.count(outcome)
        summary, row = self._recording.close(step, self.policy.summary(step.scale) | self.rollbacks.summary())
        public = step.incident and self._investigator.for_the_record(step.incident)
        outcome = replace(outcome, summary=summary, row=row, notes=tuple(step.notes), public_incident=public)
        self._sink.on_outcome(outcome)
        self._host.on_outcome(outcome)
        self._failures.report_unread()

    def _close(self) -> None:
        self._step, self._response.put_back = None, []
        self._window.close()
        self.inspection.end_forward()
