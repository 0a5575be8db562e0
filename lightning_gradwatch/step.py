"""All the state of one step, from its first batch to the last hook of its last. Only the Watcher writes it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal, NamedTuple

from torch import Tensor

from lightning_gradwatch.history.events import Incident
from lightning_gradwatch.history.row import Note, Position, StepStatus

if TYPE_CHECKING:
    from lightning_gradwatch.measure.gradients import Gradients, GradNormResult

Part = Literal["weight", "buffer", "optimizer", "checkpoint"]
Loss = Tensor | float
"""It waits for the step's one read, unless it is on the host of a run with one process."""


class NonFiniteTensor(NamedTuple):
    """One tensor that holds non-finite values."""

    part: Part
    name: str
    layer: str | None
    nan: int
    infinite: int
    size: int
    dtype: str
    optimizer: str | None
    """The class of the optimizer that holds it, unless something else is known to write to it."""


class Phase(Enum):
    """How far a step has come."""

    RUNNING = auto()
    """Its batches are running, and updates may still come."""
    CONCLUDED = auto()
    """Its outcome is recorded. The user's hooks for its last batch may still be running."""


class UpdateRequest(NamedTuple):
    """An optimizer that asks to step.

    Attributes:
        optimizer: Its index.
        scale: What its gradients are still multiplied by.
        skips_overflow: Whether a scaler is going to skip non-finite gradients. It is asked only about those.
        clipped: Whether the trainer has clipped them since they were noted.
        altered: Whether the user's code may have changed them since then, or may yet do so.
        max_norm: The limit of the trainer's clipping by norm. ``max_value`` is that of its clipping by value.
    """

    optimizer: int
    scale: Tensor | None
    skips_overflow: Callable[[], bool]
    clipped: bool = False
    altered: bool = False
    max_norm: float = math.inf
    max_value: float = math.inf


@dataclass(slots=True)
class Update:
    """One optimizer's part in a step."""

    unclipped: "Gradients | None" = None
    """Its gradients before any clipping, until it comes to its step."""
    raw: "Gradients | None" = None
    """Its gradients before the user's hooks saw them, if those come first. Of several backwards, all of them."""
    under_way: Sequence[Tensor] | None = None
    """Its parameters, while its step runs."""
    is_done: bool = False
    was_refused: bool = False


class Step:
    """What is known of a step. Optimizers are known by their index.

    Attributes:
        status: What has become of its gradients so far. It only ever rises, in the order of ``StepStatus``.
        unread_loss: The sum of the losses since the last reading.
        readings: Each time that its loss and gradients were read.
        loss: The first loss that was read.
        scale: The loss scale at the last reading.
        overflowed: Whether a scaler has left an update out.
        put_back: The buffers that this rank had to put back before the step was checked.
    """

    def __init__(self, position: Position) -> None:
        self.position = position
        self.phase, self.status = Phase.RUNNING, StepStatus.UNUSED
        self.forwards = self.backwards = 0
        self.updates: dict[int, Update] = defaultdict(Update)
        self.unread_loss: Loss | None = None
        self.readings: list[GradNormResult] = []
        self.loss: float | None = None
        self.scale: float | None = None
        self.overflowed = False
        self.put_back: list[NonFiniteTensor] = []
        self.incident: Incident | None = None
        self.notes: list[Note] = []
