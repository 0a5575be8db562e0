"""The guard's look at the loss and the gradients: one collective and one host read for each optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import moments
from lightning_gradwatch.measure.bundle import Group, grouped
from lightning_gradwatch.measure.moments import Depth, to_device
from lightning_gradwatch.measure.pool import Pool
from lightning_gradwatch.measure.reduce import Partials, reduce
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.layout import Layout, local_part
from lightning_gradwatch.model.private import plain_arithmetic
from lightning_gradwatch.records.problems import Failures


class Look(NamedTuple):
    """One optimizer's gradients at one moment, reduced but not yet read."""

    table: Tensor
    """A row for each slot, with the loss scale removed."""
    parameters: Sequence[Tensor] = ()
    groups: Sequence[Group] = ()
    """The gradients themselves. Here and in the next, an owner is a place in ``parameters``."""
    by_parameter: Partials | None = None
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


def look_at(layers: Layers, layout: Layout, parameters: Sequence[Tensor], scale: Tensor | None, depth: Depth) -> Look:
    with plain_arithmetic():
        groups = grouped(range(len(parameters)), layout.gradients(parameters))
        by_parameter = reduce(groups, depth, layout.ranks.device)
        slots = slots_of(layers, parameters)
        table = Partials(by_parameter.table, [slots[at] for at in by_parameter.owners]).merged(layers.slots)
        return Look(moments.unscale(table, scale), parameters, groups, by_parameter)


def slots_of(layers: Layers, parameters: Sequence[Tensor]) -> list[int]:
    slots: list[Any] = list(map(layers.owners.get, map(id, parameters)))
    if None in slots:  # the model has changed, or the optimizer also holds tensors from outside it
        layers.refresh()
        return [layers.owners.get(id(parameter), layers.outside) for parameter in parameters]
    return slots


class Gauge:
    """If a look fails on one rank, it warns that the guard is blind, and still joins the collective."""

    def __init__(self, layers: Layers, layout: Layout, failures: Failures) -> None:
        self._layers, self._layout, self._failures = layers, layout, failures
        self._device = layout.ranks.device

    def add_loss(self, total: Tensor | None, loss: Tensor) -> Tensor | None:
        with self._failures.contained("read the loss, so the guard does NOT check it"), plain_arithmetic():
            value = to_device(local_part(loss), self._device).sum()
            return value if total is None else total + value
        return total

    def look(self, parameters: Sequence[Tensor], scale: Tensor | None, depth: Depth) -> Look:
        with self._failures.contained("read the gradients, so the guard does NOT check them"):
            return look_at(self._layers, self._layout, parameters, scale, depth)
        return Look(torch.zeros(self._layers.slots, depth, dtype=moments.wide_dtype(self._device), device=self._device))

    def read(
        self, look: Look, applied: Look | None, loss: Tensor | None, bad_buffers: Tensor | None, scale: Tensor | None
    ) -> Reading:
        """Every rank must give tables of the same shape; the other arguments may differ."""
        zero = look.table.new_zeros(1)
        tables = [look.table] if applied is None else [look.table, applied.table]
        with plain_arithmetic():
            scalars = [zero if x is None else to_device(x, self._device).reshape(1) for x in (loss, bad_buffers, scale)]
            rows = (
                self._layout.ranks.gather(torch.cat([*(table.flatten() for table in tables), *scalars])).cpu().double()
            )
            *parts, rest = rows.split([*(table.numel() for table in tables), len(scalars)], 1)
            merged = [moments.merge_tables(p.unflatten(1, t.shape)).numpy() for p, t in zip(parts, tables, strict=True)]
        losses, buffers, scales = rest.numpy().T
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
        bad = (~look.by_parameter.table[:, moments.RMS].isfinite()).tolist()
        places = sorted({at for at, is_bad in zip(look.by_parameter.owners, bad, strict=True) if is_bad})
        names = self._layers.parameter_names()
        return layers, [names.get(id(look.parameters[at]), f"parameter {at} of the optimizer") for at in places]
