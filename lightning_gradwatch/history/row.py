"""What is known of one step: its row of statistics, its notes and its outcome."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag, auto
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_gradwatch.history.events import Incident
from lightning_gradwatch.history.spikes import SpikeRecord

Holds = Literal["nothing", "vectors", "matrix", "embedding"]
UNCHECKED = "unchecked"
"""The fact of a note that says why its topic, which may be a source, cannot be judged. A later note lifts it."""
CHECKPOINT = "checkpoint"
"""The topic of a note that marks where a checkpoint was written."""


class Layer(NamedTuple):
    """A layer's name, the name of its class, and what it holds."""

    name: str
    type: str
    holds: Holds
    """The most telling kind of parameter in the layer. Only matrices have gradients that compare across layers."""


class Flag(IntFlag):
    """What was true of a layer at a step. The values are part of the stored format."""

    TRAINABLE = 1
    IN_OPTIMIZER = 2
    STEPPED = 4  # an optimizer that holds a trainable parameter of it came to its step
    LEFT_OUT = 8  # a parameter of it has a gradient and no optimizer
    RAN = 16
    HELD_STILL = 32  # it ran in eval mode with gradients switched off, which people do on purpose
    RATE_LOWERED = 64  # a scheduler holds its learning rate below the initial one
    RECTIFIES = 128  # it is a ReLU module, whatever its class is called


class Column(NamedTuple):
    """One statistic for every layer. An absent cell holds NaN, and only ``present`` tells it from a real NaN."""

    values: np.ndarray
    present: np.ndarray

    @classmethod
    def where(cls, present: np.ndarray, values: np.ndarray) -> "Column":
        return cls(np.where(present, values, np.nan), present)

    @classmethod
    def stacked(cls, columns: Collection["Column"], layers: np.ndarray) -> "Column":
        """Statistics by these layers, so that one operation serves them all."""
        if not columns:
            return cls(np.zeros((0, len(layers))), np.zeros((0, len(layers)), bool))
        values, present = zip(*columns, strict=True)
        return cls(np.array(values, float).take(layers, 1), np.array(present).take(layers, 1))

    def take(self, indices: np.ndarray) -> "Column":
        return Column(self.values[indices], self.present[indices])


class Position(NamedTuple):
    """Where in a run a step is."""

    step: int
    epoch: int
    batch_idx: int


class Note(NamedTuple):
    """What a check saw at a step. The history stores it, and the rules of its topic read it."""

    topic: str
    step: int
    facts: dict[str, Any]
    """Only what JSON can hold."""


@dataclass(frozen=True, kw_only=True)
class Row:
    """The statistics of every layer at one measured step."""

    step: int
    epoch: int
    layers: tuple[Layer, ...]
    """In the order in which they run. Every array below follows it."""
    stats: dict[str, Column]
    histograms: dict[str, np.ndarray] = field(default_factory=dict)
    """By source: counts of shape (layers, bins)."""
    summary: dict[str, float] = field(default_factory=dict)
    loss: float | None = None
    learning_rates: tuple[float, ...] = ()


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
        spike: Its record, if it was finite and stood far out.
    """

    position: Position
    incident: Incident | None
    public_incident: Incident | None
    summary: dict[str, float]
    row: Row | None
    curves: dict[str, float]
    notes: tuple[Note, ...]
    spike: SpikeRecord | None
