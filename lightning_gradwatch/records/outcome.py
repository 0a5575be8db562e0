"""How a step ended."""

from enum import IntEnum, auto
from typing import NamedTuple

from lightning_gradwatch.records.events import Incident
from lightning_gradwatch.records.row import Note, Position, Row


class StepStatus(IntEnum):
    """What became of a step's gradients. Of what befell its several updates, the highest counts."""

    UNUSED = auto()
    """No optimizer came to its step, as when they are kept for a later one."""
    FORFEITED = auto()
    """They were gathered for an update that was left out, because an earlier batch of it had been dropped."""
    APPLIED = auto()
    """An optimizer applied them."""
    OVERFLOWED = auto()
    """A ``GradScaler`` left the update out."""
    DROPPED = auto()
    """The guard left the update out, and undid the step."""


class StepOutcome(NamedTuple):
    """Each step ends in exactly one, which goes to the history, the loggers and the diagnosis.

    Attributes:
        public_incident: The incident as loggers and the history get it.
        summary: The totals and counters. It is empty unless the step was measured or had an incident.
        row: The statistics of a measured step.
        curves: The numbers that are kept of every step: the loss, the total norm, the rate and the loss scale.
        notes: What the checks saw in it.
    """

    position: Position
    incident: Incident | None
    public_incident: Incident | None
    summary: dict[str, float]
    row: Row | None
    curves: dict[str, float]
    notes: tuple[Note, ...]
