"""The state of one step."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from torch import Tensor

from lightning_gradwatch.guard.gradients import Gradients, Reading
from lightning_gradwatch.guard.state import Poison
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.measurement import Measured, Measurement
from lightning_gradwatch.records.events import Incident
from lightning_gradwatch.records.row import Position


@dataclass
class Step:
    """Optimizers are known by their index."""

    position: Position
    due: bool
    """Whether it is a measured step."""
    measurement: Measurement | None = None
    result: Measured | None = None
    hooks: ExitStack = field(default_factory=ExitStack)
    forwards: int = 0
    backwards: int = 0
    unread_loss: Tensor | None = None
    loss: float | None = None
    scale: float | None = None
    looks: dict[int, tuple[Gradients, Accumulator | None]] = field(default_factory=dict)
    readings: dict[int, Reading] = field(default_factory=dict)
    measured: set[int] = field(default_factory=set)
    updating: dict[int, Sequence[Tensor]] = field(default_factory=dict)
    """The optimizers whose step is under way, with their parameters."""
    updated: set[int] = field(default_factory=set)
    spoiled_buffers: list[Poison] = field(default_factory=list)
    """Those that this rank had to put back before the step was judged."""
    judged: bool = False
    overflowed: bool = False
    incident: Incident | None = None

    @property
    def dropped(self) -> bool:
        return self.incident is not None and self.incident.action != "warned"
