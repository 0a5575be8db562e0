"""The guard's check of the loss and the gradients: one collective and one host read for each optimizer step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradwatch.kernels.devices import to_device, wide_dtype
from lightning_gradwatch.kernels.table import PEAK, Depth
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.exchange import Exchange, read
from lightning_gradwatch.measure.totals import Totals, merged_moments
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.layout import Layout, Shards
from lightning_gradwatch.model.private import plain_arithmetic
from lightning_gradwatch.model.readable import local_part, why_unreadable
from lightning_gradwatch.records.problems import Failures

_USUAL = {Tensor, type(None)}


class Gradients(NamedTuple):
    """One optimizer's gradients at one moment, reduced on the device and not yet read."""

    accumulator: Accumulator
    """A row for each slot, with the loss scale removed, and a mark for each parameter."""
    parameters: Sequence[Tensor]


class Applied(NamedTuple):
    """The L2 norm and the largest magnitude in each slot of the gradients that the optimizer gets."""

    norms: np.ndarray
    peaks: np.ndarray


@dataclass(frozen=True)
class Reading:
    """What all ranks saw together. It is the same on each."""

    norms: np.ndarray
    """The L2 norm of each slot's gradients."""
    present: np.ndarray
    total: float
    peaks: np.ndarray
    raw_peaks: np.ndarray | None
    """Those that the backward left, if the user's hooks ran before the norms were taken."""
    applied: Applied | None
    """What the optimizer gets, if that was reduced separately."""
    loss: float | None
    bad_loss_ranks: list[int]
    bad_buffer_ranks: list[int]
    scale: float | None

    @property
    def peak(self) -> float:
        return float(self.peaks.max())

    @property
    def was_finite(self) -> bool:
        """Whether the gradients were, as the backward left them."""
        return math.isfinite(self.total) and (self.raw_peaks is None or bool(np.isfinite(self.raw_peaks).all()))

    @property
    def total_applied(self) -> float | None:
        return None if self.applied is None else _total_norm(self.applied.norms)

    @property
    def bad_slots(self) -> np.ndarray:
        return np.flatnonzero(~np.isfinite(self.norms))


class GradientCheck:
    """Reduces the loss and the gradients, and reads them on all ranks at once.

    If reducing fails on one rank, it warns that the guard is blind, and still joins the collective.
    """

    def __init__(self, layers: Layers, layout: Layout, failures: Failures) -> None:
        self._layers, self._layout, self._failures, self._device = layers, layout, failures, layout.ranks.device
        self._exchange = Exchange(layout.ranks, capacity=3 * 8 * Depth.NORM * layers.slots + 512)

    def add_loss(self, total: Tensor | None, loss: Tensor) -> Tensor | None:
        with self._failures.contained("read the loss, so the guard does NOT check it"):
            loss = local_part(loss)
            value = to_device(loss.sum(dtype=wide_dtype(loss.device)), self._device)
            return value if total is None else total + value
        return total

    def reduce(
        self, parameters: Sequence[Tensor], scale: Tensor | None, new: Callable[..., Accumulator] | None = None
    ) -> Gradients:
        """Reduce the gradients as they are now. ``new`` makes a deeper accumulator, for a step that records them."""
        new = new or partial(Accumulator, self._layers.slots, Depth.NORM)
        with self._failures.contained("read the gradients, so the guard does NOT check them"), plain_arithmetic():
            shards, slots = self._layout.gradients(parameters), self._layers.slots_of(parameters).tolist()
            if not _USUAL.issuperset(map(type, shards.tensors)):
                self._note_unread(parameters, shards.tensors)
            return Gradients(new(scale=lambda: scale, marks=len(parameters)).add_all(shards, slots), parameters)
        return Gradients(new(), parameters)

    def read(
        self,
        gradients: Gradients,
        applied: Gradients | None,
        raw: Gradients | None,
        loss: Tensor | None,
        bad_buffers: Tensor | None,
        scale: Tensor | None,
    ) -> Reading:
        """Every rank must call it."""
        parts = {"loss": loss, "buffers": bad_buffers, "scale": scale}
        for name, reduced in (("gradients", gradients), ("applied", applied), ("raw", raw)):
            parts[name] = reduced and reduced.accumulator.merged(self._device).moments[:, : Depth.NORM]
        with plain_arithmetic():
            by_rank = self._exchange.gather({name: part for name, part in parts.items() if part is not None})
        merged = {
            name: Totals(merged_moments([rank[name] for rank in by_rank]))
            for name in ("gradients", "applied", "raw")
            if parts[name] is not None
        }
        totals = merged["gradients"]
        losses, norms = [float(rank.get("loss", 0)) for rank in by_rank], totals.l2
        return Reading(
            norms=norms,
            present=totals.present,
            total=_total_norm(norms),
            peaks=totals.moments[:, PEAK],
            raw_peaks=raw and merged["raw"].moments[:, PEAK],
            applied=applied and Applied(merged["applied"].l2, merged["applied"].moments[:, PEAK]),
            loss=None if loss is None else sum(losses) / len(losses),
            bad_loss_ranks=np.flatnonzero(~np.isfinite(losses)).tolist(),
            bad_buffer_ranks=[at for at, rank in enumerate(by_rank) if rank.get("buffers")],
            scale=None if scale is None else float(by_rank[0].get("scale", 1)),
        )

    def any_gradient(self, parameters: Sequence[Tensor]) -> bool:
        """Whether this rank holds a gradient that is not zero. It reads from the device."""
        return bool(self.reduce(parameters, None).accumulator.merged(self._device).moments[:, PEAK].any())

    def is_finite_here(self, losses: Sequence[Tensor]) -> bool:
        """Whether these losses and the gradients on this rank's parameters are. It reads, and takes no collective."""
        with plain_arithmetic():
            tensors = [*losses, *(p.grad for p in self._layers.root.parameters() if p.grad is not None)]
            total = Accumulator(1, Depth.NORM).add_all(Shards.alike(list(map(local_part, tensors))), [0] * len(tensors))
            return bool(total.merged(self._device).moments[0, PEAK].isfinite())

    def _note_unread(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        reasons = {id(p): why_unreadable(g) for p, g in zip(parameters, gradients, strict=True) if g is not None}
        names = self._layers.parameter_names() if any(reasons.values()) else {}
        for key, reason in reasons.items():
            if reason:
                self._failures.note_unread(f"{names.get(key, 'a parameter')}.grad", reason)

    def culprits(
        self, reading: Reading, gradients: Gradients, applied: Gradients | None, raw: Gradients | None
    ) -> tuple[list[str], list[str]]:
        """The layers with bad gradients on any rank, and the parameters with them on this one."""
        slots = reading.bad_slots
        if not slots.size and raw is not None and reading.raw_peaks is not None:
            slots, gradients = np.flatnonzero(~np.isfinite(reading.raw_peaks)), raw
        if not slots.size and applied is not None and reading.applied is not None:
            slots, gradients = np.flatnonzero(~np.isfinite(reading.applied.norms)), applied
        layers = [self._layers.entries[slot].name for slot in slots if slot != self._layers.outside]
        marks, names = gradients.accumulator.merged(self._device).marks, self._layers.parameter_names()
        places = [] if marks is None else np.flatnonzero(read({"marks": marks})["marks"]).tolist()
        return layers, [names.get(id(gradients.parameters[at]), f"parameter {at} of the optimizer") for at in places]


def _total_norm(norms: np.ndarray) -> float:
    top = float(norms.max(initial=0.0))
    with np.errstate(all="ignore"):
        return top * float(np.sqrt(np.square(norms / top).sum())) if 0 < top < np.inf else top
