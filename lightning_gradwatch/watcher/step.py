"""The state of one step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lightning_gradwatch.guard.gradients import Gradients, Reading
from lightning_gradwatch.guard.policy import Verdict
from lightning_gradwatch.records.events import Incident
from lightning_gradwatch.records.outcome import Fate
from lightning_gradwatch.records.row import Note, Position


@dataclass
class Update:
    """One optimizer's part in a step."""

    unclipped: Gradients | None = None
    """Its gradients before any clipping, until it comes to its step."""
    raw: Gradients | None = None
    """Its gradients before the user's hooks saw them, if those come first. Of several backwards, all of them."""
    under_way: Sequence[Tensor] | None = None
    """Its parameters, while its step runs."""
    is_done: bool = False
    was_refused: bool = False


@dataclass
class Step:
    """What is known of the open step. Optimizers are known by their index."""

    position: Position
    updates: dict[int, Update] = field(default_factory=lambda: defaultdict(Update))
    forwards: int = 0
    backwards: int = 0
    unread_loss: Tensor | None = None
    judged: list[tuple[Reading, Verdict]] = field(default_factory=list)
    incident: Incident | None = None
    notes: list[Note] = field(default_factory=list)

    @property
    def loss(self) -> float | None:
        return next((reading.loss for reading, _ in self.judged if reading.loss is not None), None)

    @property
    def scale(self) -> float | None:
        return self.judged[-1][0].scale if self.judged else None

    @property
    def overflowed(self) -> bool:
        return any(verdict == "overflow" for _, verdict in self.judged)

    @property
    def is_dropped(self) -> bool:
        return self.incident is not None and self.incident.action != "warned"

    @property
    def fate(self) -> Fate:
        if self.is_dropped:
            return Fate.DROPPED
        if self.overflowed:
            return Fate.OVERFLOWED
        if any(update.is_done for update in self.updates.values()):
            return Fate.APPLIED
        return Fate.FORFEITED if any(update.was_refused for update in self.updates.values()) else Fate.UNUSED
