"""What happens between a bad verdict and its incident: the buffers go back, and the evidence is gathered."""

from lightning_gradwatch.guard.gradients import Reading
from lightning_gradwatch.guard.policy import Policy, Spike
from lightning_gradwatch.guard.state import Poison, StateCheck
from lightning_gradwatch.model.buffers import BufferCopy
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.origin.investigator import Investigator
from lightning_gradwatch.origin.message import Evidence
from lightning_gradwatch.origin.window import Window
from lightning_gradwatch.records.events import Incident
from lightning_gradwatch.watcher.step import Step


class Response:
    """Every rank must make the same calls, except for ``protect_buffers`` and ``is_clean``."""

    def __init__(
        self, host: Host, layers: Layers, policy: Policy, state: StateCheck, window: Window, investigator: Investigator
    ) -> None:
        self._host, self._layers, self._policy, self._state = host, layers, policy, state
        self._window, self._investigator = window, investigator
        self._let_through: int | None = None
        self._poison: list[Poison] = []

    def to_spike(self, step: Step, spike: Spike, reading: Reading) -> Incident:
        self._window.buffers.restore()
        return self._investigator.spike(step.position, spike, reading, self._layers)

    def to_nonfinite(
        self, step: Step, reading: Reading, culprits: tuple[list[str], list[str]], optimizer: int
    ) -> Incident:
        spoiled = self._state.everywhere([], buffers_only=True) if reading.bad_buffer_ranks else []
        as_left = BufferCopy().take(self._layers.modules) if self._policy.changes_nothing else None
        self._window.buffers.restore()
        self._poison = self._state.everywhere(self._host.optimizers())
        if as_left is not None:
            as_left.restore()
        layers, parameters = culprits
        evidence = Evidence(
            position=step.position,
            action=self._policy.action(can_skip=not self._poison and optimizer not in step.updating),
            loss=reading.loss,
            bad_loss_ranks=reading.bad_loss_ranks,
            bad_layers=layers,
            bad_parameters=parameters,
            spoiled_after_backward=bool(layers) and not (reading.bad_slots.size or reading.bad_loss_ranks),
            spoiled_buffers=step.spoiled_buffers + spoiled,
            poison=self._poison,
            warned_at=self._let_through,
            trend=self._policy.trend(optimizer),
            skips_in_a_row=self._policy.counters.bad_in_a_row if self._policy.out_of_skips else None,
            earlier_steps_stand=bool(step.updated),
            update_under_way=optimizer in step.updating,
        )
        if evidence.action == "warned" and self._let_through is None and (layers or spoiled):
            self._let_through = step.position.step
        return self._investigator.nonfinite(evidence)

    def to_state(self, step: Step, suspect: bool, is_open: bool) -> Incident | None:
        """Check the weights, buffers and optimizer state. Under "warn", spoiled state is reported once."""
        known, self._poison = self._poison, self._state.everywhere(self._host.optimizers()) if suspect else []
        if not self._poison or (self._policy.changes_nothing and (known or self._let_through is not None)):
            return None
        if is_open and not self._policy.changes_nothing:
            self._window.buffers.restore()
        return self._investigator.nonfinite(
            Evidence(step.position, self._policy.action(can_skip=False), poison=self._poison)
        )

    def protect_buffers(self, step: Step) -> None:
        if not self._policy.changes_nothing and (spoiled := self._state.local([], buffers_only=True)):
            step.spoiled_buffers += spoiled
            self._window.buffers.restore()

    def is_clean(self) -> bool:
        # What all ranks know of comes first: one that went on to save alone would wait for the others.
        return self._policy.changes_nothing or not (self._poison or self._state.local(self._host.optimizers()))
