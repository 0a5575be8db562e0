"""What happens between a bad verdict and its incident: the evidence is gathered, and the step is undone."""

from lightning_gradwatch.guard.gradients import Reading
from lightning_gradwatch.guard.policy import Policy, Spike
from lightning_gradwatch.guard.state import Poison, StateCheck
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.origin.investigator import Investigator
from lightning_gradwatch.origin.message import Evidence
from lightning_gradwatch.records.events import Incident
from lightning_gradwatch.watcher.rollback import Rollbacks
from lightning_gradwatch.watcher.step import Step
from lightning_gradwatch.watcher.undo import Undo


class Response:
    """Every rank must make the same calls, except for ``protect_buffers`` and ``is_clean``.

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
    ) -> None:
        self.put_back: list[Poison] = []
        self._host, self._layers, self._policy, self._state = host, layers, policy, state
        self._undo, self._rollbacks, self._investigator = undo, rollbacks, investigator
        self._let_through: int | None = None
        self._poison: list[Poison] = []

    def to_spike(self, step: Step, spike: Spike, reading: Reading) -> Incident:
        self._undo.drop()
        return self._investigator.spike(step.position, spike, reading, self._layers)

    def to_nonfinite(
        self, step: Step, reading: Reading, culprits: tuple[list[str], list[str]], optimizer: int
    ) -> Incident:
        spoiled = self._state.everywhere([], buffers_only=True) if reading.bad_buffer_ranks else []
        moved = self._undo.moved()
        self._undo.drop()
        with self._undo.undone():
            self._poison = self._state.everywhere(self._host.optimizers())
        layers, parameters = culprits
        is_under_way = step.updates[optimizer].under_way is not None
        evidence = Evidence(
            position=step.position,
            action=self._policy.action(can_skip=not self._poison and not is_under_way),
            loss=reading.loss,
            bad_loss_ranks=reading.bad_loss_ranks,
            bad_layers=layers,
            bad_parameters=parameters,
            spoiled_after_backward=bool(layers) and not (reading.bad_slots.size or reading.bad_loss_ranks),
            spoiled_buffers=self.put_back + spoiled,
            poison=self._poison,
            warned_at=self._let_through,
            trend=self._policy.trend(optimizer),
            skips_in_a_row=self._policy.counters.bad_in_a_row if self._policy.out_of_skips else None,
            earlier_steps_stand=any(update.is_done for update in step.updates.values()),
            update_under_way=is_under_way,
            weights_put_back=moved.put_back,
            weights_moved=moved.for_good,
        )
        if evidence.action == "warned" and self._let_through is None and (layers or spoiled):
            self._let_through = step.position.step
        return self._incident(evidence)

    def to_state(self, step: Step, suspect: bool, is_open: bool) -> Incident | None:
        """Check the weights, buffers and optimizer state."""
        was_known = bool(self._poison) or self._let_through is not None
        self._poison = self._state.everywhere(self._host.optimizers()) if suspect else []
        action = self._policy.action(can_skip=False)
        if is_open and not self._poison:
            self._state.forget_filled_placeholders()
        if not self._poison or (action == "warned" and was_known):
            return None
        if is_open:
            self._undo.drop()
        return self._incident(Evidence(step.position, action, poison=self._poison))

    def protect_buffers(self) -> None:
        if self._policy.protects and (spoiled := self._state.local([], buffers_only=True)):
            self.put_back += spoiled
            self._undo.drop()

    def is_clean(self) -> bool:
        # What all ranks know of comes first: one that went on to save alone would wait for the others.
        return not self._policy.protects or not (self._poison or self._state.local(self._host.optimizers()))

    def go_back(self) -> None:
        self._rollbacks.go_back()
        self._undo.rebase()
        self._poison = []

    def _incident(self, evidence: Evidence) -> Incident:
        """A step that would end the run makes it go back instead, if it can."""
        if evidence.action == "raised":
            evidence.goes_back, evidence.why_no_rollback = self._rollbacks.plan(), self._rollbacks.why_not()
            evidence.action = "raised" if evidence.goes_back is None else "rolled_back"
        return self._investigator.nonfinite(evidence)
