"""The order of a step: the calls that an integration makes, and what each of them sets off."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.setup.runner import SetupChecks
from lightning_gradwatch.guard.checkpoint import extra_states, spoiled_in
from lightning_gradwatch.guard.explainer import Explainer
from lightning_gradwatch.guard.guard import Decision, Guard, Verdict
from lightning_gradwatch.guard.incidents import IncidentBuilder
from lightning_gradwatch.guard.notices import UNSEEN_UPDATES, notices, unheld_weights
from lightning_gradwatch.guard.policy import Policy
from lightning_gradwatch.guard.rollback import Rollbacks
from lightning_gradwatch.guard.snapshot import Moved, StepSnapshot
from lightning_gradwatch.guard.state import StateCheck
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.events import Incident, NonFiniteError
from lightning_gradwatch.history.options import Options, Rollback, as_tuple
from lightning_gradwatch.history.row import Note, Position, StepOutcome, StepStatus
from lightning_gradwatch.measure.collector import StatsCollector
from lightning_gradwatch.measure.gradients import GradientCheck, Gradients, GradNormResult
from lightning_gradwatch.measure.spikes import SpikeFinder
from lightning_gradwatch.origin.batch_cache import BatchCache
from lightning_gradwatch.origin.extra_pass import ExtraPass
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.step import Loss, NonFiniteTensor, Phase, Step, UpdateRequest

_KEEPING = "keep the batch for a replay"
_AFTER_AN_ERROR = "check the model after the error"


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
    """Guards and measures one run. An integration calls it on every rank.

    Attributes:
        has_dropped_steps: Whether the guard has undone any step of this run.
    """

    def __init__(
        self,
        adapter: Adapter,
        options: Options,
        every: int,
        state: Mapping[str, Any],
        sink: Sink,
        folder: Callable[[], str | None],
    ) -> None:
        """``state`` is what an earlier run left, if this one goes on from there."""
        self._adapter, self._options, self._every, self._sink = adapter, options, every, sink
        self.policy = policy = Policy(options, state.get("policy"))
        self._failures = failures = Failures()
        self._layers = layers = Layers(
            adapter.module, *map(as_tuple, (options.include, options.exclude, options.blocks))
        )
        self._state = StateCheck(layers, adapter.layout, failures)
        self._gradients = GradientCheck(layers, adapter.layout, failures)
        self._extra = ExtraPass(adapter, options, failures)
        self.setup_checks = SetupChecks(
            adapter, layers, options, self._extra, failures, sink.on_note, state.get("fingerprint")
        )
        self._stats = StatsCollector(adapter, layers, options, every, self._extra, failures)
        self._spikes = SpikeFinder(layers, adapter.layout.ranks)
        self._snapshot = StepSnapshot(adapter, layers, failures)
        rollback = options.rollback if isinstance(options.rollback, Rollback) else None
        self.rollbacks = Rollbacks(adapter, layers, rollback, state.get("rollback", {}), self._stats.checkups, failures)
        self._guard = Guard(
            adapter, layers, policy, self._state, self._snapshot.undone, lambda: bool(self.rollbacks.plan())
        )
        self._batch_cache = BatchCache(adapter.layout.ranks.device, copies=options.explain or options.save_repro)
        self._incidents = IncidentBuilder(
            adapter, options, self._batch_cache, self._snapshot.rewound, self._state.from_start, failures, folder
        )
        self._explainer = Explainer(
            adapter, layers, policy, self._guard, self._state, self.rollbacks, self._incidents, sink.warning_signs
        )
        self._unheld = unheld_weights(adapter, layers)
        self._step: Step | None = None
        self._last: Position | None = None
        self._skip_next_update: set[int] = set()
        """The optimizers whose next update is left out, because a batch that was gathered for it was dropped."""
        self._checks_each_backward = self._arrived_spoiled = self.has_dropped_steps = False
        self._is_paused = True

    # A step, in the order in which its events come.

    def on_batch_start(self, batch: Any) -> None:
        """Before the first of the user's hooks for a batch, which is as the loader gave it."""
        if self._is_paused:
            self._resume()
        self._snapshot.before_batch()
        if self._adapter.transfer is not None:
            with self._failures.contained(_KEEPING):
                self._batch_cache.note_arrival(self._layers.modules, batch)

    def before_forward(self, arguments: tuple[Any, ...] | None, losses: Sequence[Tensor] = ()) -> None:
        """``arguments`` are those of the training step, if it can be run again. ``losses`` are not noted yet."""
        position = self._adapter.position()
        step = self._running_step(position)
        step.position = position if position.step == step.position.step else position._replace(step=step.position.step)
        step.forwards += 1
        self._snapshot.before_forward()
        if arguments is not None:
            with self._failures.contained(_KEEPING):
                self._keep_batch(step, arguments, losses)
        self._take_hooks_off()
        self.setup_checks.before_forward(step.position, arguments)
        self._stats.before_forward(arguments)

    def note_loss(self, loss: Tensor) -> None:
        """A term of the step's loss, without the loss scale."""
        step = self._running_step()
        step.unread_loss = self._gradients.add_loss(step.unread_loss, loss)

    def before_backward(self, root: Tensor) -> AbstractContextManager[None]:
        """Returns the context to run it in."""
        self._running_step().backwards += 1
        self._snapshot.before_batch()
        self.setup_checks.before_backward(root)
        return self._stats.before_backward(root)

    def end_forward(self) -> None:
        """The training step and its backward are over."""
        self._take_hooks_off()
        if self._step is not None and self._step.status is StepStatus.DROPPED:
            self._snapshot.drop()  # it may have gone on after the update that was dropped

    def after_backward(self, optimizer: int, scale: Tensor | None) -> None:
        """Reduce an optimizer's gradients on their device, before anything clips them."""
        self._running_step().updates[optimizer].unclipped = self._reduce(optimizer, scale)

    def before_optimizer_step(self, request: UpdateRequest) -> bool:
        """Whether the optimizer may step. Raises ``NonFiniteError`` if the policy says so."""
        step, optimizer = self._running_step(), request.optimizer
        self._snapshot.before_batch()
        if self._arrived_spoiled:  # before the update spreads it to the weights
            self._arrived_spoiled = False
            self.check_state()
        if step.forwards > 1:
            self.keep_good_statistics()
        if step.status is not StepStatus.DROPPED and optimizer not in self._skip_next_update:
            norms = self._read_norms(step, request)
            decision = self._guard.check(step, norms, request)
            self._stats.on_gradients(step, request, norms, overflowed=decision.verdict is Verdict.OVERFLOW)
            if decision.verdict is not Verdict.FINE:
                self._handle(step, decision, norms, optimizer)
            if step.status is not StepStatus.DROPPED:
                parameters = step.updates[optimizer].under_way = (norms.reduced[2] or norms.reduced[0]).parameters
                self._state.note_other_writes()
                self._snapshot.before_update(parameters)
                self.rollbacks.before_update(optimizer, parameters)
                return True
        self._skip_next_update.discard(optimizer)
        step.updates[optimizer].was_refused = True
        step.status = max(step.status, StepStatus.FORFEITED)
        self.setup_checks.note_refusal(optimizer)
        self._adapter.layout.clear_gradients(self._parameters(optimizer))
        return False

    def after_optimizer_step(self, optimizer: int) -> None:
        step = self._step
        if step is None or step.phase is Phase.CONCLUDED or (parameters := step.updates[optimizer].under_way) is None:
            return
        step.updates[optimizer].under_way, step.updates[optimizer].is_done = None, True
        step.status = max(step.status, StepStatus.APPLIED)
        self._state.note_optimizer_done(optimizer, parameters)
        self._stats.after_update()
        self.setup_checks.note_update(step.position, optimizer)

    def on_step_end(self) -> None:
        step = self._step
        if step is None or step.phase is Phase.CONCLUDED:
            return
        self._take_hooks_off()
        if step.status is not StepStatus.DROPPED and (step.unread_loss is not None or not step.readings):
            self._check_the_rest(step)
        if self._last is None and self._adapter.manual_accumulation:
            self._checks_each_backward |= any(
                self._adapter.layout.ranks.all_gather_object(self._snapshot.has_seen_moves())
            )
        if self._last is None and not any(norms.has_gradients for norms in step.readings) and self._unheld.has_moved():
            self._sink.tell(UNSEEN_UPDATES)
        if step.incident is None and step.scale is not None and self._options.diagnose:
            step.notes += filter(None, [self._explainer.hidden_overflow(step)])
        if step.incident is None and (divergence := self.rollbacks.note_step(step, self._sink.tell)):
            self._act(step, self._explainer.with_warning_signs(divergence))
        keeps_state = step.status is StepStatus.APPLIED and self.rollbacks.is_due(step.position.step)
        if step.incident is None and self._stats.is_due:
            self.check_state(self._stats.exchange(step, self._state.screen(self._adapter.optimizers())))
        elif step.incident is None and (self._last is None or keeps_state):
            self.check_state()
        if step.incident is None and keeps_state:
            self.rollbacks.advance(step.position.step)
        self.setup_checks.end_step(step.readings, self._stats.is_due)
        self._conclude(step, is_whole=True)

    def on_batch_end(self) -> StepStatus | None:
        """After the last of the user's hooks for a batch. Returns the step's status, or ``None`` if it goes on."""
        step = self._step
        if step is not None and step.phase is Phase.RUNNING:
            return None
        if step is not None and step.status is StepStatus.DROPPED:
            self._snapshot.drop()  # the hooks may have written what it gave them into buffers and metrics
        self._step = None
        self._snapshot.close()
        return StepStatus.UNUSED if step is None else step.status

    def on_forward_error(self, error: Exception, can_go_on: bool) -> Incident | None:
        """The training step has raised. Returns the incident if a non-finite value made it. No collective.

        Unless the incident's action is ``"raised"``, the step is dropped, and training is to go on.
        """
        step = self._step
        if step is None or step.phase is Phase.CONCLUDED:
            return None
        if (cause := self._explainer.cause_of(error, self.is_finite)) is None:
            return None
        if step.status is not StepStatus.DROPPED:
            decision = self._guard.check_error(step, can_go_on)
            step.incident = self._explainer.error(step, decision, error, cause, self._restore())
            step.status = StepStatus.DROPPED
        if step.incident is not None and step.incident.action == "raised":
            if self._adapter.layout.ranks.size > 1:
                self._stats.discard()
            self._conclude(step)
        else:
            self._batch_cache.microbatches[-1].untoggle()
            if step.backwards and self._adapter.manual_accumulation:
                self._skip_waiting_updates(step)
        return step.incident

    def _running_step(self, position: Position | None = None) -> Step:
        if self._step is None or self._step.phase is Phase.CONCLUDED:
            if self._is_paused:
                self._resume()
            self._step = Step(position or self._adapter.position())
            self._stats.open(self._step.position.step, is_first=self._last is None)
        elif self._is_paused:
            self._resume()
        return self._step

    def _keep_batch(self, step: Step, arguments: tuple[Any, ...], losses: Sequence[Tensor]) -> None:
        if step.forwards > 1 and self._batch_cache.is_full:
            unread: list[Loss] = [*losses] if step.unread_loss is None else [*losses, step.unread_loss]
            self._batch_cache.make_room(lambda: self._gradients.is_finite_here(unread))
        count = len(self._adapter.optimizers())
        toggled = [p for optimizer in range(count) for p in self._parameters(optimizer)] if count > 1 else ()
        self._batch_cache.keep(
            self._layers.modules, arguments, step.position.batch_idx, toggled, self._adapter.samples()
        )

    def _take_hooks_off(self) -> None:
        if self._stats.hooked:
            self._stats.end_forward()
        self.setup_checks.end_forward()

    def _parameters(self, optimizer: int) -> list[Tensor]:
        return self._adapter.layout.parameters(self._adapter.optimizers()[optimizer])

    def _reduce(self, optimizer: int, scale: Tensor | None) -> Gradients:
        return self._stats.reduce(self._gradients, optimizer, self._parameters(optimizer), scale)

    def _read_norms(self, step: Step, request: UpdateRequest) -> GradNormResult:
        """The step's one read from the device, and its one collective."""
        update, applied = step.updates[request.optimizer], None
        gradients, raw = update.unclipped, update.raw
        update.unclipped = update.raw = None
        if gradients is None:
            gradients = self._reduce(request.optimizer, request.scale)
        elif request.altered or (request.clipped and request.optimizer in self._stats.owing):
            applied = self._gradients.reduce(self._parameters(request.optimizer), request.scale)
        return self._read(step, gradients, applied, raw)

    def _read(
        self, step: Step, gradients: Gradients, applied: Gradients | None, raw: Gradients | None
    ) -> GradNormResult:
        bad_buffers = None
        if step.forwards > step.backwards and step.incident is None:  # a forward without a loss gives no other sign
            step.put_back += self._snapshot.spoiled_extra_state()
        if step.put_back:
            bad_buffers = torch.ones((), dtype=torch.bool, device="cpu")
        elif step.forwards > step.backwards:
            bad_buffers = self._state.screen([], buffers_only=True)
        norms = self._gradients.read(gradients, applied, raw, step.unread_loss, bad_buffers, self._adapter.loss_scale())
        step.readings.append(norms)
        step.unread_loss, step.scale = None, norms.scale
        step.loss = norms.loss if step.loss is None else step.loss
        return norms

    def _handle(self, step: Step, decision: Decision, norms: GradNormResult, optimizer: int) -> None:
        """Restore, explain, act."""
        if decision.verdict is Verdict.OVERFLOW:
            step.overflowed, step.status = True, max(step.status, StepStatus.OVERFLOWED)
        elif decision.verdict is Verdict.MENDED and (warning := self._explainer.mending(step, norms)):
            self._sink.tell(warning)
        elif decision.action is not None:
            culprits = self._gradients.culprits(norms)
            moved = self._restore(always=decision.verdict is Verdict.SPIKE)
            incident = self._explainer.bad_step(step, decision, norms, culprits, optimizer, moved)
            reaches_the_state = bool(culprits[0] or decision.spoiled_buffers or decision.too_large)
            if decision.action == "warned" and reaches_the_state and self._guard.first_let_through is None:
                self._guard.first_let_through = step.position.step
            self._act(step, incident)

    def _restore(self, always: bool = False) -> Moved:
        """Undo what the step has done so far, unless the policy is only to warn."""
        moved = self._snapshot.moved()
        if always or self.policy.protects:
            self._snapshot.drop()
        return moved

    def _act(self, step: Step, incident: Incident) -> None:
        step.incident = incident
        if incident.action != "warned":
            step.status = StepStatus.DROPPED
        if incident.action == "raised":
            self._conclude(step)
            raise NonFiniteError(incident)

    def _conclude(self, step: Step, is_whole: bool = False) -> None:
        """Count the step, and hand its outcome on. It is whole if all ranks have come to its end."""
        incident, step.phase, self._last = step.incident, Phase.CONCLUDED, step.position
        self.has_dropped_steps |= step.status is StepStatus.DROPPED
        self.setup_checks.end_forward()
        step.notes += self.setup_checks.take_notes()
        curves = self._stats.curves.close(step, self.rollbacks.lr_factor)
        is_finite = step.readings and not step.overflowed and (incident is None or incident.kind == "spike")
        spike = self._spikes.check(step, curves, self._batch_cache.indices) if is_finite and is_whole else None
        self._batch_cache.close()
        if incident is not None and incident.action == "rolled_back":
            self.rollbacks.go_back()
            self._snapshot.rebase()
            self._guard.nonfinite = ()
            self._skip_next_update.clear()
        self.policy.count(step.status, incident)
        summary, row = self._stats.close(step, lambda: self.policy.summary(step.scale) | self.rollbacks.summary())
        public = incident and self._incidents.for_the_record(incident)
        outcome = StepOutcome(step.position, incident, public, summary, row, curves, tuple(step.notes), spike)
        self._sink.on_outcome(outcome)
        if incident is not None and incident.action == "stopped":
            self._adapter.stop()
        self._failures.report_unread()

    # Steps that take another course: without an update, with the user's own backward, or in a plain loop.

    def note_raw_gradients(self, scale: Tensor | None) -> None:
        """Right after a backward, if the user's hooks see the gradients before ``after_backward`` does."""
        update = self._running_step().updates[0]
        update.raw = self._gradients.reduce_into(update.raw, self._parameters(0), scale)

    def before_gradients_are_used(self) -> None:
        """After a backward of the user's own, whose gradients their code may use before any optimizer does.

        Checking here takes a read of its own, so it is done only where weights may be moved by such code.
        """
        step, is_alone = self._running_step(), len(self._adapter.optimizers()) == 1
        is_second = step.backwards > 1 and not any(update.is_done for update in step.updates.values())
        self._checks_each_backward |= is_second and is_alone
        if step.incident is None and (self._checks_each_backward or self._last is None):
            # Of several optimizers, one's gradients may be stale, and so none are read.
            gradients = (step.updates[0].unclipped if is_alone else None) or self._gradients.reduce((), None)
            norms = self._read(step, gradients, None, None)
            self._handle(step, self._guard.check_without_update(step, norms, will_be_used=True), norms, 0)
        if step.status is StepStatus.DROPPED:
            self._skip_waiting_updates(step)

    def keep_good_statistics(self) -> None:
        """Between the batches of a step that has had no backward, as in SWA's pass over the norm layers.

        No gradient ties such batches together, so a bad one costs only what it wrote into the buffers itself.
        """
        step = self._step
        if (
            step is not None
            and not step.backwards
            and step.status is not StepStatus.DROPPED
            and self._adapter.sees_batches
        ):
            self.protect_buffers()
            self._snapshot.keep_present_tensors()

    def await_forward(self, will_be_told: bool) -> None:
        """Open a plain loop's step. The snapshot is taken now, unless a hook will report the first forward."""
        self._running_step()
        if not will_be_told:
            self._snapshot.before_forward()
        self._stats.end_forward()
        self._stats.before_forward(None)

    def note_first_forward(self) -> None:
        """What was written since ``await_forward`` is no part of the step."""
        self._snapshot.retake()

    def cannot_replay(self, reason: str) -> None:
        """``reason`` is in words that follow "because", and holds for the running step."""
        self._batch_cache.incomplete = reason

    def forget_backwards(self, calls_since: int) -> None:
        """The user has thrown away the step's gradients so far. Their batches matter only if they spoiled a buffer."""
        step = self._running_step()
        step.backwards = 0
        if step.forwards > calls_since and not self._state.local([], buffers_only=True):
            step.forwards = calls_since
            self._batch_cache.keep_last(calls_since)

    def _check_the_rest(self, step: Step) -> None:
        """The loss and the gradients that no optimizer has asked about by the end of the step."""
        held = {id(p): p for optimizer in range(len(self._adapter.optimizers())) for p in self._parameters(optimizer)}
        gradients = self._gradients.reduce(list(held.values()) if step.backwards else (), self._adapter.loss_scale())
        norms = self._read(step, gradients, None, None)
        self._handle(step, self._guard.check_without_update(step, norms, will_be_used=False), norms, 0)
        if step.status is StepStatus.DROPPED and self._adapter.manual_accumulation:
            self._skip_waiting_updates(step)

    def _skip_waiting_updates(self, step: Step) -> None:
        """Clear the gradients of a dropped batch. The updates that they were being gathered for are dropped whole."""
        held = [self._parameters(optimizer) for optimizer in range(len(self._adapter.optimizers()))]
        waiting = [at for at in range(len(held)) if not (step.updates[at].is_done or step.updates[at].was_refused)]
        gathering = [optimizer for optimizer in waiting if self._gradients.any_gradient(held[optimizer])]
        self._skip_next_update.update(*self._adapter.layout.ranks.all_gather_object(gathering))
        for parameters in held:
            self._adapter.layout.clear_gradients(parameters)

    # Before, between and after the steps.

    @property
    def next_step(self) -> int | None:
        return None if self._last is None else self._last.step + 1

    def start(self) -> None:
        """Take stock of the model, and say what the user should know before training."""
        self.setup_checks.start()
        with_nan = self._state.allow_present_values(self._adapter.optimizers())
        self._arrived_spoiled = bool(self._state.arrived_spoiled)
        for notice in notices(self._adapter, self._layers, self._options, self._every, with_nan, self._extra.why_not):
            self._sink.tell(notice)

    def sync_ranks(self) -> None:
        """The run's first collectives. It may come as late as the end of the first backward."""
        if (ranks := self._adapter.layout.ranks).size > 1:
            own_part = [entry.name for entry in self._layers.entries], self._arrived_spoiled
            names, spoiled = zip(*ranks.all_gather_object(own_part), strict=True)
            self._arrived_spoiled = any(spoiled)
            self._layers.agree_on(names)
            if any(own != names[0] for own in names):  # the slots have changed
                self._gradients = GradientCheck(self._layers, self._adapter.layout, self._failures)
                self._stats.discard()
        with self._snapshot.undone() if self._options.rollback else nullcontext():
            for notice in self.rollbacks.start():
                self._sink.tell(notice)

    def pause(self) -> None:
        """Before code that belongs to no batch, such as validation. NaN that it puts in a buffer is a placeholder."""
        if not self._is_paused:
            self.on_batch_end()  # a module can end the epoch before the batch has run
            self.protect_buffers()
            # Validation must not score weights that a rollback is about to replace.
            if self._options.rollback or self._state.has_placeholder_room():
                self.check_state()
            self._is_paused = True

    def protect_buffers(self) -> None:
        """Before validation, a checkpoint or an exception meets a step that has not been checked. No collective."""
        step = self._step
        if step is not None and step.phase is Phase.CONCLUDED and step.status is StepStatus.DROPPED:
            self._snapshot.drop()
        if self._is_paused:
            self._state.allow_placeholders()
            return
        if step is None or step.phase is Phase.CONCLUDED or not self.policy.protects:
            return
        if spoiled := self._state.local([], buffers_only=True):
            step.put_back += spoiled
            self._snapshot.drop()

    def check_state(self, is_suspect: bool = True) -> None:
        """Weights, buffers and optimizer state. Raises ``NonFiniteError`` if one is spoiled and the policy says so.

        They are not ``suspect`` if they have just passed the screen on every rank.
        """
        decision = self._guard.check_state(is_suspect)
        if decision.verdict is Verdict.FINE and self._step is not None and self._step.phase is Phase.RUNNING:
            self._state.forget_filled_placeholders()
        self._handle_state(decision)

    def check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Raises ``NonFiniteError`` if a bad step has left something in it, wherever that is."""
        if self.has_dropped_steps:
            self._handle_state(self._guard.check_checkpoint(self.spoiled_in(checkpoint)))

    def check_returned_model(self) -> None:
        """Its weights and buffers, and its extra state."""
        self.check_state()
        if self.has_dropped_steps:
            self.check_checkpoint({"state_dict": extra_states(self._adapter.module)})

    def spoiled_in(self, checkpoint: Mapping[str, Any]) -> list[NonFiniteTensor]:
        """What a bad step has left in this rank's checkpoint. No collective."""
        with self._failures.contained("check a checkpoint, so the guard does NOT know that it is sound"):
            return spoiled_in(checkpoint, self._adapter.module, self._snapshot.savers) if self.has_dropped_steps else []
        return []

    def is_clean(self) -> bool:
        """Whether this rank's state may go into a checkpoint, as far as it can be read. No collective."""
        with self._failures.contained(_AFTER_AN_ERROR):
            return self._guard.is_clean()
        return True

    def is_finite(self) -> bool:
        """Whether this rank's weights and buffers are. No collective."""
        return not (self._state.weights_from_start or self._state.local([]))

    def finish(self) -> None:
        """The run has come to its end without an error."""
        self.check_returned_model()
        self.setup_checks.finish()

    def abandon(self) -> None:
        """Let go of the running step, as when training is interrupted. No collective.

        After an error of the device every operator raises, and that must not replace the user's exception.
        """
        self._stats.discard()
        self.setup_checks.end_forward()
        with self._failures.contained(_AFTER_AN_ERROR):
            self.protect_buffers()
            if self._step is not None and self._step.phase is Phase.RUNNING:
                if self._step.incident is None:
                    self._step = None
                else:
                    self._conclude(self._step)
            self.on_batch_end()
        self._step = None
        self._batch_cache.close()

    def _handle_state(self, decision: Decision) -> None:
        """Between two steps, the incident is put down to the last one."""
        if decision.action is None:
            return
        is_running = self._step is not None and self._step.phase is Phase.RUNNING
        step = self._step if self._step is not None and is_running else Step(self._last or self._adapter.position())
        if is_running and self.policy.protects:
            self._snapshot.drop()
        self._act(step, self._explainer.spoiled_state(step, decision))
        if not is_running:
            self._conclude(step)

    def _resume(self) -> None:
        self._is_paused = False
        self._state.allow_placeholders()
