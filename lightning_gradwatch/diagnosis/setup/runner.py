"""Takes the checks of the set-up through a run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from torch import Tensor

from lightning_gradwatch.diagnosis.kinds import RULES, SETUP_KINDS
from lightning_gradwatch.diagnosis.setup.check import FIRST_BATCHES, Batch, SetupCheck
from lightning_gradwatch.diagnosis.setup.dependence import DependenceCheck
from lightning_gradwatch.diagnosis.setup.gradient_origin import OriginCheck
from lightning_gradwatch.diagnosis.setup.label_conflicts import ConflictCheck
from lightning_gradwatch.diagnosis.setup.loss_broadcasts import Shape, find_broadcast
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.diagnosis.setup.node_sites import NodeSites
from lightning_gradwatch.diagnosis.setup.norm_updates import NormUpdateCheck
from lightning_gradwatch.diagnosis.setup.resume_changed import ResumeCheck
from lightning_gradwatch.diagnosis.setup.squashed_twice import find_squashing
from lightning_gradwatch.diagnosis.setup.wiring import WiringCheck
from lightning_gradwatch.diagnosis.setup.wrong_loss_input import find_wrong_input
from lightning_gradwatch.diagnosis.setup.wrong_mode import DropoutCheck
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.events import Finding
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.row import UNCHECKED, Note, Position
from lightning_gradwatch.measure.gradients import GradNormResult
from lightning_gradwatch.origin.extra_pass import ExtraPass
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.hooks import Hooks, hooks_muted
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.private import no_grad_no_autocast, outside_subclasses

_HIDDEN = "the end of the model is compiled, which hides its graph; extra_pass=True shows it"
_EVENTS = (
    *("begin", "on_training_start", "on_batch", "on_loss", "on_update", "on_refusal", "on_step_end"),
    *("around_validation_step", "on_validation_end", "on_run_end"),
)
_NO_BATCHES = "the loop shows neither its batch nor its loss, which `loss = watch.call(compute_loss, batch)` would"
_NO_LOSS = "the trainer was shown no loss; call `self.manual_backward(loss)` in place of `loss.backward()`"


def dev_run_verdict(judged: Mapping[str, bool], findings: Sequence[Finding]) -> str:
    """``judged`` says for each topic of a check whether it could be judged."""
    found = [finding.kind for finding in findings]
    checked = [kind for kind in RULES if judged.get(kind) or kind in found]
    others = [*(kind for kind in RULES if kind in judged and kind not in checked), "anything that takes many steps"]
    return (
        f"GradWatch checked {', '.join(checked) or 'nothing'} and found {', '.join(found) or 'nothing'}. "
        f"It could not judge {' or '.join(filter(None, [', '.join(others[:-1]), others[-1]]))}."
    )


class LossCheck(SetupCheck):
    """Holds the first batch against what its losses expect, and looks for broadcasts."""

    kinds = ("squashed_twice", "wrong_loss_input", "loss_broadcasts")
    _shapes: tuple[Shape, ...] = ()
    _has_looked = False

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        self.is_done = self._has_looked
        self._shapes = tuple(tuple(tensor.shape) for tensor in batch.tensors)

    def on_loss(self, graph: LossGraph) -> None:
        self._has_looked |= graph.is_first
        found = find_squashing(graph), find_wrong_input(graph), find_broadcast(graph, self._shapes)
        for kind, facts in zip(self.kinds, found, strict=True):
            if facts:
                self.note(kind, **facts)
            elif kind == "loss_broadcasts" and not self._shapes:
                self.cannot_judge(kind, "the step was given no batch of tensors")
            elif graph.is_compiled and (kind != "loss_broadcasts" or not graph.calls):
                self.cannot_judge(kind, _HIDDEN)
            else:
                self.note(kind)


# Most findings name their one check themselves.
_CHECKS: tuple[type[SetupCheck], ...] = (
    LossCheck,
    WiringCheck,
    OriginCheck,
    ConflictCheck,
    DropoutCheck,
    NormUpdateCheck,
    *(rule.setup_check for rule in RULES.values() if rule.setup_check),
    DependenceCheck,
)


class SetupChecks:
    """Runs the checks of the set-up, and collects their notes.

    A check that is done costs nothing more.

    Args:
        on_note: Is given the notes that cannot wait for the end of a step.
        fingerprint: That of the checkpoint which the run goes on from.
    """

    def __init__(
        self,
        adapter: Adapter,
        layers: Layers,
        options: Options,
        extra: ExtraPass,
        failures: Failures,
        on_note: Callable[[Note], None],
        fingerprint: Mapping[str, Any] | None,
    ) -> None:
        self._adapter, self._layers, self._extra, self._on_note = adapter, layers, extra, on_note
        self._notes: list[Note] = []
        self._judged: dict[str, bool] = {}
        self._why_off = None if options.diagnose else "the run had diagnose=False"
        if options.every_n_steps == 0:
            self._why_off = "the run had every_n_steps=0, which leaves only the guard"
        self._checks: dict[type, Any] = {cls: cls(adapter, layers, failures, self._notes) for cls in _CHECKS}
        self._norms: NormUpdateCheck = self._checks[NormUpdateCheck]
        self._resume: ResumeCheck = self._checks[ResumeCheck]
        self._resume.earlier, self._failures = fingerprint, failures
        self._open: list[SetupCheck] = []
        self._listeners: dict[str, list[SetupCheck]] = {event: [] for event in _EVENTS}
        """For each event, the checks that wait for it."""
        self._forward: ExitStack | None = None
        self._around_step = ExitStack()
        self._sites: NodeSites | None = None
        self._position: Position | None = None
        self._step = self._batches = self._backwards = self._steps = 0
        self._is_first = self._has_loss = self._is_compiled = False
        self._has_missed_batches = self._has_woken = False

    def start(self) -> None:
        self._step = self._adapter.position().step
        if self._why_off:
            self._notes.append(Note("checks", self._step, {UNCHECKED: self._why_off}))
        else:
            self._listen(self._checks.values())
            self._each("begin")

    def after_start_hooks(self) -> None:
        self._each("on_training_start")

    def fingerprint(self) -> dict[str, Any] | None:
        """For a checkpoint."""
        with self._failures.contained("describe the run for its checkpoint"), no_grad_no_autocast():
            return None if self._why_off else self._resume.fingerprint()
        return None

    def before_forward(self, position: Position, arguments: Any) -> None:
        """Every rank must call it, since it may run the extra pass."""
        if self._norms.has_moved():
            self._norms.step = self._step
            self._norms.attempt(self._norms.judge)
        self._step = position.step
        if position == self._position and position.batch_idx >= 0:  # LBFGS runs one batch many times
            return
        self._position, self._batches = position, self._batches + 1
        if not (self._listeners["on_batch"] or self._listeners["on_loss"]):
            return
        is_compiled = self._is_compiled or bool(self._layers.opaque)
        batch = Batch(self._batches - 1, position, arguments, is_compiled, self._around_step)
        hooks = Hooks(self._layers.traced)
        self._forward = ExitStack()
        self._run_extra_pass(batch)
        self._each("on_batch", batch, hooks)
        if hooks:
            self._forward.callback(hooks.close)
            hooks.keep_fast_paths(self._layers.modules)
        self._is_first = not self._has_loss and batch.number < FIRST_BATCHES
        if self._is_first or any(check.needs_sites for check in self._open):
            self._sites = NodeSites(self._adapter.module)
            self._forward.enter_context(self._sites.recording())
        self._forward.push(self._around_step)
        self._pass_on()

    def after_step_function(self) -> None:
        """For a loop, whose own code goes on before the backward."""
        self._around_step.close()

    def before_backward(self, loss: Tensor) -> None:
        self._backwards += 1
        if not self._listeners["on_loss"]:
            return
        with outside_subclasses():
            if getattr(loss, "grad_fn", None) is None:
                return
            self._has_loss |= self._batches > 0
            self._is_compiled |= (graph := LossGraph(loss, self._is_first)).is_first and graph.is_compiled
            self._each("on_loss", graph)
            for call, _ in graph.calls if self._sites else ():
                call.release()  # logits would otherwise live through the backward pass

    def end_forward(self) -> None:
        if self._forward is not None:
            self._is_compiled |= self._sites is not None and self._sites.saw_compile
            forward, self._forward, self._sites, self._is_first = self._forward, None, None, False
            forward.close()

    def note_update(self, position: Position, optimizer: int) -> None:
        self._step = position.step
        self._each("on_update", optimizer)

    def note_refusal(self, optimizer: int) -> None:
        self._each("on_refusal", optimizer)

    def end_step(self, readings: Sequence[GradNormResult], is_measured: bool) -> None:
        """Every rank must call it."""
        self._norms.mark()
        self._resume.losses.append(readings[0].loss if readings else None)
        if not self._batches:
            self._miss_batches()
        if self._listeners["on_step_end"]:
            self._each("on_step_end")
        self._steps += 1
        if is_measured or self._steps <= FIRST_BATCHES or self._has_woken:
            self._all("on_norms", readings)

    def take_notes(self) -> list[Note]:
        if not self._notes:
            return []
        notes, self._notes[:] = list(self._notes), []
        self._judged |= {note.topic: UNCHECKED not in note.facts for note in notes}
        return notes

    def validate(self, step: Callable[..., Any], arguments: Sequence[Any], loader: int) -> Any:
        """Run a validation step."""
        if self._is_compiled or self._layers.opaque:
            return step(*arguments)
        with ExitStack() as contexts:
            for check in self._listeners["around_validation_step"]:
                if not check.is_done:
                    check.step = self._step
                    contexts.enter_context(check.around_validation_step(loader))
            return step(*arguments)

    def end_validation(self) -> None:
        self._each("on_validation_end")
        self._pass_on()

    def finish(self) -> None:
        """The run has come to its end without an error. No collective."""
        self.end_forward()
        self._miss_batches()
        self._each("on_run_end")
        self._miss_losses()
        self._all("on_last_look")
        self._listen(())
        self._pass_on()

    def verdict(self, findings: list[Finding]) -> str | None:
        """The line that ends a check before a long run."""
        return dev_run_verdict(self._judged, findings) if self._adapter.is_dev_run and not self._why_off else None

    def _listen(self, checks: Iterable[SetupCheck]) -> None:
        self._open = [check for check in checks if not check.is_done]
        self._listeners = {
            event: [check for check in self._open if getattr(type(check), event) is not getattr(SetupCheck, event)]
            for event in _EVENTS
        }

    def _each(self, event: str, *args: Any) -> None:
        for check in self._listeners[event]:
            if not check.is_done and (self._batches or not check.needs_batches or event in _EVENTS[:2]):
                check.step = self._step
                check.attempt(getattr(check, event), *args)
        if any(map(attrgetter("is_done"), self._open)):
            self._listen(self._open)

    def _all(self, event: str, *args: Any) -> None:
        """Tell those that are done too, and listen to any that wakes."""
        asleep = [check for check in self._checks.values() if check.is_done]
        for check in () if self._why_off else self._checks.values():
            if getattr(type(check), event) is not getattr(SetupCheck, event):
                check.step = self._step
                check.attempt(getattr(check, event), *args)
        self._has_woken = not all(check.is_done for check in asleep)
        if self._has_woken:
            self._listen(self._checks.values())

    def _miss_batches(self) -> None:
        """Say once why the checks that need a batch are waiting."""
        if not (self._batches or self._has_missed_batches or self._why_off or self._adapter.sees_batches):
            self._has_missed_batches = True
            self._notes.append(Note("checks", self._step, {UNCHECKED: _NO_BATCHES}))

    def _miss_losses(self) -> None:
        """Say why the checks that need a loss have waited in vain."""
        if self._batches and not self._backwards and self._adapter.sees_batches and not self._why_off:
            for check in self._checks.values():
                if type(check).on_loss is not SetupCheck.on_loss:
                    check.step = self._step
                    for kind in filter(SETUP_KINDS.__contains__, check.kinds):
                        check.cannot_judge(kind, _NO_LOSS)

    def _pass_on(self) -> None:
        if self._notes:
            for note in self.take_notes():
                self._on_note(note)

    def _run_extra_pass(self, batch: Batch) -> None:
        check = self._checks[DependenceCheck]
        if check.is_done or (self._extra.why_not is None and not self._extra.is_ready):  # lazy modules wait a batch
            return
        check.step, losses = self._step, self._checks[LossCheck]

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            if loss.grad_fn is not None:
                graph = LossGraph(loss, is_first=False)
                losses.attempt(losses.on_loss, graph)  # here no compiled code hides anything
                check.in_pass(graph)
            self._extra.differentiate(loss, *args, **kwargs)

        has_run = False
        if self._extra.why_not is None and batch.arguments is not None:
            losses.step = self._step
            losses.attempt(losses.on_batch, batch, Hooks())
            with hooks_muted():
                task = "check how the outputs depend on the inputs"
                has_run = self._extra.run(task, batch.arguments, lambda: check.following(batch), backward)
        check.after_pass(None if has_run else self._extra.why_not or "the extra pass failed")
