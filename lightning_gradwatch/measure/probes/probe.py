"""What a probe is."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from lightning_gradwatch.history.row import Column
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.nonlinearities import Nonlinearities
from lightning_gradwatch.measure.pseudo_layers import PseudoLayer
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.layers import Layers


class Run(NamedTuple):
    """What the measured steps of a run share."""

    adapter: Adapter
    layers: Layers
    nonlinearities: Nonlinearities
    memory: dict[Any, Any]
    """Where a probe keeps what must outlast a step, under its class."""


class Probe:
    """One thing that is measured, for the length of one step.

    It is told what happens on this rank, gives what it noted to the other ranks, and then turns the notes of all ranks
    and the totals of all tables into statistics. A layer is known by its slot. The hooks call the ``on_`` methods one
    at a time, from any thread, and those must not read from the device.

    Attributes:
        tables: Accumulators of the probe's own, whose totals come back under the same names.
    """

    stats: ClassVar[tuple[str, ...]] = ()
    """The statistics that it gives. One that begins with ``_`` is stored for the diagnosis, and never logged."""
    source: ClassVar[str | None] = None
    """The source without which it is not run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.tables: dict[str, Accumulator] = {}

    def on_call(self, layer: int, is_held_still: bool) -> None:
        """A layer ran. It is held still if that was in eval mode with gradients switched off."""

    def on_output(self, layer: int, output: Tensor) -> None:
        """A layer gave this tensor, which may be part of a graph, and may change right after."""

    def wants_gradient(self, layer: int) -> bool:
        """Whether to call ``on_gradient``, for which the gradient may have to be reshaped."""
        return False

    def on_gradient(self, layer: int, gradient: Tensor) -> None:
        """The gradient of one of a layer's outputs, with the loss scale still in it."""

    def wanted_modules(self) -> Iterable[str]:
        """The modules for which to call ``on_return``. They need not be layers."""
        return ()

    def on_return(self, name: str, outputs: Sequence[Tensor], first_node: int) -> None:
        """A module gave these tensors, and made the autograd nodes that are numbered from ``first_node`` on.

        Under checkpointing it is called for both runs of the forward.
        """

    def on_loss(self, loss: Tensor) -> None:
        """A backward is about to start from this tensor."""

    def before_update(self, optimizer: Any, parameters: Sequence[Tensor]) -> None:
        """An optimizer has come to its step."""

    def after_update(self) -> None:
        """That step is over."""

    def notes(self) -> Parts:
        """What this rank has to tell the others. Shapes may differ between ranks."""
        return {}

    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        """The statistics, with a value for each slot. ``totals`` is by source or table, and ``notes`` by rank."""
        return {}

    def pseudo_layers(self, notes: Sequence[Received]) -> list[PseudoLayer]:
        """The statistics of places that have no slot."""
        return []

    def curves(self, notes: Sequence[Received]) -> dict[str, float]:
        """The numbers that belong to the step, and to no layer."""
        return {}
