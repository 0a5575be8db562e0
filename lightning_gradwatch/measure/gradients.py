"""The guard's look at the loss and the gradients: one collective and one host read for each optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradwatch.measure import arrays, moments
from lightning_gradwatch.measure.arrays import Array
from lightning_gradwatch.measure.moments import Depth, Partials
from lightning_gradwatch.measure.pool import Pool
from lightning_gradwatch.measure.reduce import reduce
from lightning_gradwatch.measure.samples import Samples
from lightning_gradwatch.measure.sorter import Sorter
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.layout import Layout, local_part
from lightning_gradwatch.model.private import plain_arithmetic
from lightning_gradwatch.records.problems import Failures


class Look(NamedTuple):
    """One optimizer's gradients at one moment, reduced but not yet read."""

    table: Array
    """A row for each slot, with the loss scale removed."""
    parameters: Sequence[Tensor]
    slots: np.ndarray
    """The slot of each parameter."""
    by_parameter: Partials | None = None
    """An owner is a place in ``parameters``."""
    pool: Pool | None = None
    """The samples, on a step that records gradient statistics."""


@dataclass(frozen=True)
class Reading:
    """What all ranks saw together. It is the same on each."""

    table: np.ndarray
    norms: np.ndarray
    """The L2 norm of each slot."""
    total: float
    norms_applied: np.ndarray | None
    """The norms of what the optimizer gets, if that was looked at separately."""
    loss: float | None
    bad_loss_ranks: list[int]
    bad_buffer_ranks: list[int]
    scale: float | None

    @property
    def total_applied(self) -> float | None:
        return None if self.norms_applied is None else moments.total_norm(self.norms_applied)

    @property
    def present(self) -> np.ndarray:
        return self.table[:, moments.COUNT] > 0

    @property
    def bad_slots(self) -> np.ndarray:
        return np.flatnonzero(~np.isfinite(self.table[:, moments.RMS]))


def look_at(
    layers: Layers,
    layout: Layout,
    parameters: Sequence[Tensor],
    scale: Tensor | None,
    depth: Depth,
    samples: Samples | None = None,
    sorter: Sorter | None = None,
) -> Look:
    with plain_arithmetic():
        gradients = layout.gradients(parameters)
        by_parameter = reduce(range(len(parameters)), gradients, depth, layout.ranks.device, samples, sorter)
        slots = layers.slots_of(parameters)
        table = moments.merge(by_parameter.table, slots[by_parameter.owners], layers.slots)
        return Look(moments.unscale(table, scale), parameters, slots, by_parameter)


class Gauge:
    """If a look fails on one rank, it warns that the guard is blind, and still joins the collective."""

    def __init__(self, layers: Layers, layout: Layout, failures: Failures) -> None:
        self._layers, self._layout, self._failures = layers, layout, failures
        self._device, self._sorter = layout.ranks.device, Sorter()

    def add_loss(self, total: Array | None, loss: Tensor) -> Array | None:
        with self._failures.contained("read the loss, so the guard does NOT check it"), np.errstate(all="ignore"):
            values = local_part(loss)
            value = arrays.placed(arrays.to_device(values, self._device).sum() if values.ndim else values, self._device)
            return value + (0 if total is None else total)  # a new one, since the user may go on to change the loss
        return total

    def look(
        self, parameters: Sequence[Tensor], scale: Tensor | None, depth: Depth, samples: Samples | None = None
    ) -> Look:
        with self._failures.contained("read the gradients, so the guard does NOT check them"):
            return look_at(self._layers, self._layout, parameters, scale, depth, samples, self._sorter)
        nowhere = np.full(len(parameters), self._layers.outside)
        return Look(arrays.zeros((self._layers.slots, depth), self._device), parameters, nowhere)

    def read(
        self, look: Look, applied: Look | None, loss: Array | None, bad_buffers: Array | None, scale: Tensor | None
    ) -> Reading:
        """Every rank must give tables of the same shape; the other arguments may differ."""
        zero = arrays.zeros((), self._device)
        tables = [look.table] if applied is None else [look.table, applied.table]
        scalars = [zero if x is None else x for x in (loss, bad_buffers, scale)]
        with plain_arithmetic():
            *by_rank, losses, buffers, scales = arrays.gather([*tables, *scalars], self._layout.ranks)
        merged = [moments.merge_tables(stack) for stack in by_rank]
        norms = [moments.l2_norms(table) for table in merged]
        return Reading(
            table=merged[0],
            norms=norms[0],
            total=moments.total_norm(norms[0]),
            norms_applied=None if applied is None else norms[1],
            loss=None if loss is None else sum(losses.tolist()) / len(losses),
            bad_loss_ranks=np.flatnonzero(~np.isfinite(losses)).tolist(),
            bad_buffer_ranks=np.flatnonzero(buffers).tolist(),
            scale=None if scale is None else float(scales[0]),
        )

    def completed(self, reading: Reading, parameters: Sequence[Tensor], scale: Tensor | None) -> Reading:
        """Add the largest magnitude for an incident's summary, unless clipping has changed the gradients since."""
        again = self.read(self.look(parameters, scale, Depth.PEAK), None, None, None, None)
        return (
            replace(reading, table=again.table) if math.isclose(again.total, reading.total, rel_tol=1e-6) else reading
        )

    def any_gradient(self, parameters: Sequence[Tensor]) -> bool:
        """Whether this rank holds a gradient that is not zero. It reads from the device."""
        return bool(self.look(parameters, None, Depth.NORM).table[:, moments.RMS].any())

    def culprits(self, reading: Reading, look: Look, applied: Look | None) -> tuple[list[str], list[str]]:
        """The layers with bad gradients on any rank, and the parameters with them on this one."""
        slots = reading.bad_slots
        if not slots.size and applied is not None and reading.norms_applied is not None:
            slots, look = np.flatnonzero(~np.isfinite(reading.norms_applied)), applied
        layers = [self._layers.entries[slot].name for slot in slots if slot != self._layers.outside]
        if look.by_parameter is None:
            return layers, []
        (rms,) = arrays.read([look.by_parameter.table[:, moments.RMS]], self._device)
        places = np.unique(look.by_parameter.owners[~np.isfinite(rms)]).tolist()
        names = self._layers.parameter_names()
        return layers, [names.get(id(look.parameters[at]), f"parameter {at} of the optimizer") for at in places]
