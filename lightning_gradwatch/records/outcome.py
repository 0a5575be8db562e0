"""How a step ended."""

from dataclasses import dataclass, field
from enum import Enum, auto

from lightning_gradwatch.records.events import Incident
from lightning_gradwatch.records.row import Note, Position, Row


class Fate(Enum):
    """What became of a step's gradients."""

    APPLIED = auto()
    """An optimizer applied them."""
    UNUSED = auto()
    """No optimizer came to its step, as when they are kept for a later one."""
    FORFEITED = auto()
    """They were gathered for an update that was left out, because an earlier batch of it had been dropped."""
    OVERFLOWED = auto()
    """A ``GradScaler`` left the update out."""
    DROPPED = auto()
    """The guard left the update out, and undid the step."""


@dataclass(frozen=True)
class StepOutcome:
    """Each step ends in exactly one. The policy counts it, and the host and the sink act on it.

    Attributes:
        summary: The totals and counters. It is empty unless the step was measured or had an incident.
        row: The statistics of a measured step.
        curves: The numbers that are kept of every step: the loss, the total norm, the rate and the loss scale.
        notes: What the checks saw in it.
        public_incident: The incident as loggers and the history get it.
    """

    position: Position
    fate: Fate
    incident: Incident | None = None
    summary: dict[str, float] = field(default_factory=dict)
    row: Row | None = None
    curves: dict[str, float] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    public_incident: Incident | None = None
