"""All that the core asks of a trainer."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_gradwatch.history.row import Position
from lightning_gradwatch.runtime.layout import Layout

if TYPE_CHECKING:
    from lightning_gradwatch.runtime.snapshots.values import Part


class Rerun(Protocol):
    """Runs the user's training step again, without logging and without stepping an optimizer."""

    def __call__(self, arguments: tuple[Any, ...], backward: Callable[..., None]) -> None:
        """``backward(loss, *args, **kwargs)`` is to be called in place of each backward pass."""


Replay = Callable[[], AbstractContextManager[Rerun]]
"""Keeps the trainer from noticing a step that is run again, for the length of a block."""


class NoReplay(NamedTuple):
    """Why a step cannot be run again, in words that follow "because"."""

    reason: str


class Samples(NamedTuple):
    """The indices that a batch's samples have in their data set, and the way from there to the step.

    Attributes:
        transfer: Makes the step's batch from the loader's.
        may_be_reordered: Whether one of the user's hooks may have moved the rows on that way.
    """

    indices: tuple[int, ...]
    loader: DataLoader
    transfer: Callable[[Any], Any]
    may_be_reordered: bool


class Plan(NamedTuple):
    """How long a run is meant to be, as far as that is known, and each scheduler with its interval."""

    steps: int | None
    epochs: int | None
    schedules: Sequence[tuple[Any, str]]


class Adapter(Protocol):
    """What runs the training: a Trainer, or a plain loop."""

    module: nn.Module
    layout: Layout
    sees_batches: bool
    """Whether the trainer says when the training step and its backward run. A plain loop does not."""
    step_is_a_call: bool
    """Whether the training step runs as a call of the module, which is how DDP and its like get to see it."""
    shows_forward_writes: bool
    """Whether whatever writes to a parameter between a step's start and its update belongs to that step.

    In a plain loop it may belong to the step before, and in a sharded model it is the framework's gathering.
    """
    is_dev_run: bool
    """Whether the run is a check before a long one, as under ``fast_dev_run``."""
    manual_accumulation: bool
    """Whether gradients that no optimizer has applied in a step may be kept for a later one."""
    replay: Replay | NoReplay
    """If the model is sharded, all ranks must use it together."""
    transfer: Callable[[Any], Any] | None
    """Runs the user's hooks that make the step's batch from the loader's, if there are any."""
    cannot_roll_back: str | None
    """Why the training state cannot be copied and put back, in words that follow "because"."""

    @property
    def scaler(self) -> Any:
        """The ``GradScaler``, or ``None``."""

    def limits(self) -> Iterable[str]:
        """What cannot work in this run, to be said at its start."""

    def position(self) -> Position: ...

    def plan(self) -> Plan | None:
        """``None`` if the trainer knows nothing of it."""

    def samples(self) -> Samples | None:
        """Those of the present batch, if they are known."""

    def optimizers(self) -> Sequence[Any]: ...

    def loss_scale(self) -> Tensor | None:
        """What the loss is multiplied by, without a host read; ``None`` if there is no scaler."""

    def setting(self) -> dict[str, Any]:
        """What another process needs to run the step the same way, as JSON."""

    def callbacks(self) -> Sequence[Any]:
        """Objects beside the model that take part in a step, and may hold metrics."""

    def logged_values(self) -> Sequence["Part"]:
        """What the trainer has accumulated of the user's logging, as parts of a snapshot."""

    def stop(self) -> None:
        """End the run after this step, without an error."""
