"""What is kept of the model's state while a step runs, so that the step can be dropped or run again."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from torch import Tensor
from torchmetrics import Metric

from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.modules import tensor_name
from lightning_gradwatch.runtime.private import no_grad_no_autocast, outside_subclasses
from lightning_gradwatch.runtime.snapshots.attributes import EXTRA_STATE, SavedAttributes, savers_among
from lightning_gradwatch.runtime.snapshots.metrics import Metrics, metrics_in
from lightning_gradwatch.runtime.snapshots.tensors import ModelTensors, Writes
from lightning_gradwatch.runtime.snapshots.values import Snapshot
from lightning_gradwatch.step import NonFiniteTensor

_COPYING = "copy the model's state, so a dropped step may leave traces"


class Moved(NamedTuple):
    """The names of the parameters that something other than an admitted update has changed in this step."""

    put_back: list[str]
    for_good: list[str]


class StepSnapshot:
    """Holds a step's snapshot from the start of its first batch to the very end of its last.

    A replay starts at the first forward, so the tensors are copied again there if the user's hooks write to them. They
    are also copied before a later forward if the model has changed.
    """

    def __init__(self, adapter: Adapter, layers: Layers, failures: Failures) -> None:
        self._adapter, self._layers, self._failures = adapter, layers, failures
        self._writes, self._active_metrics = Writes(), set[int]()
        self._modules, self._metrics = layers.modules, self._find_metrics()
        self.savers = savers_among(layers.modules, adapter.callbacks())
        self._tensors: list[ModelTensors] = []
        self._spare: list[ModelTensors] = []
        self._at_forward: ModelTensors | None = None
        self._hooks_write = False
        self._metric_state: Metrics | None = None
        self._totals = Snapshot()
        """What the step adds to: metrics, the trainer's logged values, and the attributes that a checkpoint saves."""

    def has_seen_moves(self) -> bool:
        """Whether trainable weights have been moved outside an update, as sharpness-aware training does."""
        return any(id(p) in self._writes.written and p.requires_grad for p in self._parameters())

    def before_batch(self) -> None:
        """Before any of the user's hooks. A trainer that runs none before the forward need not call it."""
        if not self._tensors:
            self._notice_changes()
            self._take()

    def before_forward(self) -> None:
        if self._notice_changes() or not self._tensors:
            self._take()
        elif self._at_forward is None and (self._hooks_write or not self._tensors[-1].is_untouched()):
            self._hooks_write = True
            self._take()
        if self._at_forward is None and self._tensors:
            self._at_forward = self._tensors[-1]

    def retake(self) -> None:
        """The step begins only now. What was written since its snapshot was taken is to stay."""
        self._tensors, self._at_forward, self._totals = [], None, Snapshot()
        self.before_forward()

    def before_update(self, parameters: Sequence[Tensor]) -> None:
        with self._failures.contained(_COPYING):
            if self._writes.is_trial and self._parameters():
                with no_grad_no_autocast():
                    self._writes.idle.update(id(p) for p in parameters if p.requires_grad and p.grad is None)
            for tensors in self._tensors:
                tensors.learn()
                tensors.note_update(parameters)

    def close(self) -> None:
        if self._tensors:
            with self._failures.contained(_COPYING):
                for tensors in self._tensors:
                    tensors.learn()
                if self._metric_state is not None:
                    self._metric_state.learn()
            self._spare = [] if self._writes.is_trial else self._tensors
            self._writes.is_trial = False
        self._tensors, self._at_forward, self._totals = [], None, Snapshot()

    def moved(self) -> Moved:
        """To be asked before the step is dropped."""
        with self._contained():
            names, moved = self._layers.parameter_names(), Moved([], [])
            for tensors in self._tensors:
                for parameters, listed in zip(tensors.moved_parameters(), moved, strict=True):
                    self._writes.written.update(map(id, parameters))
                    listed += (names[id(p)] for p in parameters if id(p) in names and names[id(p)] not in listed)
            return moved
        return Moved([], [])

    def spoiled_extra_state(self) -> list[NonFiniteTensor]:
        """The extra states into which the step has put a non-finite value."""
        with self._contained():
            kept = (part for part in self._totals.parts if isinstance(part, SavedAttributes))
            owners = [part.saver.owner for part in kept if part.saver.method == EXTRA_STATE and part.is_spoiled()]
            names = [tensor_name(self._layers.name_of(owner) or "", "_extra_state") for owner in owners]
            return [NonFiniteTensor("buffer", name, None, 1, 0, 1, "", None) for name in names]
        return []

    def drop(self) -> None:
        """Put back what the step has changed so far."""
        with self._failures.contained("undo a step"):
            self._learn()
            Snapshot(self._totals, *self._tensors).restore()

    def rebase(self) -> None:
        """The model's tensors have been set on purpose, and a later ``drop`` is to go back to these."""
        if self._tensors:
            self._tensors = [ModelTensors(self._modules, self._parameters(), self._writes)]

    def keep_present_tensors(self) -> None:
        """What the step has written so far is good, and a later ``drop`` is to go back only to here."""
        with self._contained():
            self._learn()
            self.rebase()

    def undone(self) -> AbstractContextManager[None]:
        """The model's tensors as a ``drop`` leaves them, for the length of the block."""
        return self._lent(*self._tensors)

    def rewound(self) -> AbstractContextManager[None]:
        """The model's tensors as the step's first forward met them, for the length of the block."""
        return self._lent(*filter(None, [self._at_forward]))

    @contextmanager
    def _lent(self, *parts: ModelTensors) -> Iterator[None]:
        with Snapshot(*(part.again() for part in parts)):
            Snapshot(*parts).restore()
            yield

    @contextmanager
    def _contained(self) -> Iterator[None]:
        with self._failures.contained(_COPYING), no_grad_no_autocast():
            yield

    def _parameters(self) -> Sequence[Tensor]:
        return self._layers.parameters if self._adapter.shows_forward_writes else ()

    def _find_metrics(self) -> list[Metric]:
        return metrics_in([*self._layers.modules, *self._adapter.callbacks()]) if self._adapter.sees_batches else []

    def _notice_changes(self) -> bool:
        self._layers.notice_modules()
        before, self._modules = self._modules, self._layers.modules
        if has_changed := before is not self._modules and list(map(id, before)) != list(map(id, self._modules)):
            self._writes.is_trial, self._metrics = True, self._find_metrics()
            self.savers = savers_among(self._modules, self._adapter.callbacks())
        return has_changed

    def _take(self) -> None:
        with self._failures.contained(_COPYING), outside_subclasses():
            parameters, number = self._parameters(), len(self._tensors)
            tensors = self._spare[number] if number < len(self._spare) else None
            if tensors is None or not tensors.take_again(parameters):
                with no_grad_no_autocast():
                    tensors = ModelTensors(self._modules, parameters, self._writes, tensors)
            self._tensors.append(tensors)
            if number == 0 or self._writes.is_trial:
                if self._metrics:
                    reusable = None if self._totals.parts else self._metric_state
                    self._metric_state = Metrics(self._metrics, self._active_metrics, reusable)
                    self._totals.parts.append(self._metric_state)
                self._totals.parts += *self._adapter.logged_values(), *map(SavedAttributes, self.savers)

    def _learn(self) -> None:
        for tensors in self._tensors:
            tensors.learn()
