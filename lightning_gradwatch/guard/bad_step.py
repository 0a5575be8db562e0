"""What is known of a non-finite step before it is replayed."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_gradwatch.guard.policy import Past
from lightning_gradwatch.guard.squares import TooLarge
from lightning_gradwatch.history.events import Action
from lightning_gradwatch.history.row import Position
from lightning_gradwatch.step import NonFiniteTensor


class RollbackTarget(NamedTuple):
    """Where a rollback goes, and with which rate."""

    step: int
    lr_factor: float
    rate: float
    number: int
    most: int


@dataclass
class BadStep:
    """What the guard knows of a non-finite step before it is looked into."""

    position: Position
    action: Action
    past: Past
    rate: float = math.nan
    """The lowest learning rate."""
    has_nan_rate: bool = False
    """Whether one is known to be NaN. ``rate`` is NaN also if it is not known."""
    loss: float | None = None
    error: str | None = None
    """The class of the exception that the training step raised."""
    error_words: str = ""
    """Its words, which may quote the user's data."""
    bad_loss_ranks: list[int] = field(default_factory=list)
    bad_layers: list[str] = field(default_factory=list)
    bad_parameters: list[str] = field(default_factory=list)
    too_large: list[TooLarge] = field(default_factory=list)
    """The finite gradients that the optimizer could not have squared, the largest first."""
    spoiled_after_backward: bool = False
    """The gradients were finite at first, and were not when the optimizer got them."""
    spoiled_buffers: list[NonFiniteTensor] = field(default_factory=list)
    """Spoiled by this step, and put back."""
    nonfinite: list[NonFiniteTensor] = field(default_factory=list)
    """Beyond repair."""
    bad_from_start: list[str] = field(default_factory=list)
    """The weights that held NaN or inf when training began."""
    arrived_spoiled: list[str] = field(default_factory=list)
    """The optimizer state that did."""
    warned_at: int | None = None
    """The first non-finite step that was let through."""
    warning_signs: str | None = None
    """A sentence on the findings that came before."""
    skips_in_a_row: int | None = None
    """Set if it is raised because no more may be skipped."""
    earlier_steps_stand: bool = False
    update_under_way: bool = False
    goes_back: RollbackTarget | None = None
    why_no_rollback: str | None = None
    weights_put_back: list[str] = field(default_factory=list)
    """Moved in this step by something other than an admitted update, and put back."""
    weights_moved: list[str] = field(default_factory=list)
    """Moved in the same way, with no copy to go back to."""

    @property
    def is_grave(self) -> bool:
        """Whether it ends the run, or makes it go back."""
        return self.action in ("raised", "stopped", "rolled_back")
