"""The guard's check of the loss and the gradients: one collective and one host read for each optimizer step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.kernels.table import COUNT, PEAK, RMS, Depth
from lightning_gradwatch.measure.read_plan import ReadPlan
from lightning_gradwatch.measure.totals import Totals, merged_moments
from lightning_gradwatch.runtime.devices import to_device, wide_dtype
from lightning_gradwatch.runtime.distributed import AllGather, Received, read
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.layout import Layout, Shards
from lightning_gradwatch.runtime.private import no_grad_no_autocast, outside_subclasses
from lightning_gradwatch.runtime.readable import local_part, why_unreadable
from lightning_gradwatch.step import Loss

_USUAL = {Tensor, type(None)}
_MOST_PLANS = 16
# Below this, no norm overflows float64, and NumPy has nothing to warn of.
_NO_OVERFLOW = 1e290


class Gradients(NamedTuple):
    """One optimizer's gradients at one moment, reduced on the device and not yet read."""

    accumulator: Accumulator
    """A row for each slot, with the loss scale removed, and ``found_inf`` for each parameter."""
    parameters: Sequence[Tensor]


@dataclass(slots=True)
class SlotNorms:
    """Of each slot's gradients: the L2 norm, the largest magnitude, and the number of values. Then of all together."""

    norms: np.ndarray
    peaks: np.ndarray
    counts: np.ndarray
    total: float
    peak: float
    has_gradients: bool


@dataclass(slots=True)
class GradNormResult(SlotNorms):
    """What all ranks saw together. It is the same on each."""

    raw: SlotNorms | None
    """What the backward left, if the user's hooks ran before the norms were taken."""
    applied: SlotNorms | None
    """What the optimizer gets, if that was reduced separately."""
    loss: float | None
    bad_loss_ranks: list[int]
    bad_buffer_ranks: list[int]
    scale: float | None
    reduced: tuple[Gradients, Gradients | None, Gradients | None]
    """This rank's own part of the norms, of ``raw`` and of ``applied``."""

    @property
    def was_finite(self) -> bool:
        """Whether the gradients were, as the backward left them."""
        return math.isfinite(self.total) and (self.raw is None or math.isfinite(self.raw.total))


class _Plan(NamedTuple):
    """How one list of parameters is read. Holding the list keeps its ``id`` from being used again."""

    parameters: Sequence[Tensor]
    version: int
    slots: list[int]
    reads: ReadPlan


class GradientCheck:
    """Reduces the loss and the gradients, and reads them on all ranks at once.

    If reducing fails on one rank, it warns that the guard is blind, and still joins the collective.
    """

    def __init__(self, layers: Layers, layout: Layout, failures: Failures) -> None:
        self._layers, self._layout, self._failures, self._device = layers, layout, failures, layout.ranks.device
        self._all_gather = AllGather(layout.ranks, capacity=3 * 8 * Depth.NORM * layers.slots + 512)
        self._plans: dict[int, _Plan] = {}

    def add_loss(self, total: Loss | None, loss: Tensor) -> Loss | None:
        with self._failures.contained("read the loss, so the guard does NOT check it"):
            is_number = type(loss) is Tensor and loss.is_cpu and loss.ndim == 0 and loss.is_floating_point()
            if is_number and self._layout.ranks.size == 1:
                return loss.item() if total is None else total + loss.item()
            loss = local_part(loss)
            value = loss.sum(dtype=wide_dtype(loss.device))
            value = value if value.device == self._device else to_device(value, self._device)
            return value if total is None else total + value
        return total

    def reduce(
        self, parameters: Sequence[Tensor], scale: Tensor | None, new: Callable[..., Accumulator] | None = None
    ) -> Gradients:
        """Reduce the gradients as they are now. ``new`` makes a deeper accumulator, for a step that records them."""
        new = new or partial(Accumulator, self._layers.slots, Depth.NORM)
        with self._failures.contained("read the gradients, so the guard does NOT check them"), outside_subclasses():
            plan = self._plans.get(id(parameters))
            if plan is None or plan.version != self._layers.version:
                plan = self._plan_for(parameters)
            shards = self._layout.gradients(parameters)
            if not _USUAL.issuperset(map(type, shards.tensors)):
                self._note_unread(parameters, shards.tensors)
            accumulator = new(scale=scale, found_inf=len(parameters))
            return Gradients(accumulator.add_all(shards, plan.slots, plan.reads), parameters)
        return Gradients(new(), parameters)

    def reduce_into(self, earlier: Gradients | None, parameters: Sequence[Tensor], scale: Tensor | None) -> Gradients:
        """``reduce``, with the values of an earlier one added, so that none that was bad gets lost."""
        gradients = self.reduce(parameters, scale)
        if earlier is not None:
            gradients.accumulator.absorb(earlier.accumulator)
            gradients.accumulator.merged(self._device)
        return gradients

    def read(
        self,
        gradients: Gradients,
        applied: Gradients | None,
        raw: Gradients | None,
        loss: Loss | None,
        bad_buffers: Tensor | None,
        scale: Tensor | None,
    ) -> GradNormResult:
        """Every rank must call it."""
        parts: dict[str, Any] = {"gradients": gradients.accumulator.merged(self._device).moments}
        if parts["gradients"].shape[1] > Depth.NORM:
            parts["gradients"] = parts["gradients"][:, : Depth.NORM]
        for name, reduced in (("applied", applied), ("raw", raw)):
            if reduced is not None:
                parts[name] = reduced.accumulator.merged(self._device).moments
        for name, part in (("loss", loss), ("buffers", bad_buffers), ("scale", scale)):
            if part is not None:
                parts[name] = part
        by_rank = self._all_gather.gather(parts)
        losses, bad_loss_ranks, bad_buffer_ranks = [], [], []
        for number, rank in enumerate(by_rank):
            losses.append(float(rank.get("loss", 0)))
            bad_loss_ranks += [] if math.isfinite(losses[-1]) else [number]
            bad_buffer_ranks += [number] if rank.get("buffers") else []
        return GradNormResult(
            *_norms_in(by_rank, "gradients"),
            raw=raw and SlotNorms(*_norms_in(by_rank, "raw")),
            applied=applied and SlotNorms(*_norms_in(by_rank, "applied")),
            loss=None if loss is None else sum(losses) / len(losses),
            bad_loss_ranks=bad_loss_ranks,
            bad_buffer_ranks=bad_buffer_ranks,
            scale=None if scale is None else float(by_rank[0].get("scale", 1)),
            reduced=(gradients, raw, applied),
        )

    def _plan_for(self, parameters: Sequence[Tensor]) -> _Plan:
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        slots = self._layers.slots_of(parameters).tolist()
        plan = self._plans[id(parameters)] = _Plan(parameters, self._layers.version, slots, ReadPlan())
        return plan

    def any_gradient(self, parameters: Sequence[Tensor]) -> bool:
        """Whether this rank holds a gradient that is not zero. It reads from the device."""
        return bool(self.reduce(parameters, None).accumulator.merged(self._device).moments[:, PEAK].any())

    def is_finite_here(self, losses: Sequence[Loss]) -> bool:
        """Whether these losses and the gradients on this rank's parameters are. It reads, and takes no collective."""
        if not all(math.isfinite(loss) for loss in losses if isinstance(loss, float)):
            return False
        with no_grad_no_autocast():
            held = (*losses, *(p.grad for p in self._layers.root.parameters()))
            tensors = [tensor for tensor in held if isinstance(tensor, Tensor)]
            total = Accumulator(1, Depth.NORM).add_all(Shards.alike(list(map(local_part, tensors))), [0] * len(tensors))
            return bool(total.merged(self._device).moments[0, PEAK].isfinite())

    def _note_unread(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        reasons = {id(p): why_unreadable(g) for p, g in zip(parameters, gradients, strict=True) if g is not None}
        names = self._layers.parameter_names() if any(reasons.values()) else {}
        for key, reason in reasons.items():
            if reason:
                self._failures.note_unread(f"{names.get(key, 'a parameter')}.grad", reason)

    def culprits(self, reading: GradNormResult) -> tuple[list[str], list[str]]:
        """The layers with bad gradients on any rank, and the parameters with them on this one."""
        slots, gradients = np.zeros(0, int), reading.reduced[0]
        for norms, reduced in zip((reading, reading.raw, reading.applied), reading.reduced, strict=True):
            if not slots.size and norms is not None and reduced is not None:
                slots, gradients = np.flatnonzero(~np.isfinite(norms.norms)), reduced
        layers = [self._layers.entries[slot].name for slot in slots if slot != self._layers.outside]
        found_inf, names = gradients.accumulator.merged(self._device).found_inf, self._layers.parameter_names()
        places = [] if found_inf is None else np.flatnonzero(read({"marks": found_inf})["marks"]).tolist()
        return layers, [names.get(id(gradients.parameters[at]), f"parameter {at} of the optimizer") for at in places]


def _norms_in(by_rank: Sequence[Received], name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, float, float, bool]:
    """The fields of ``SlotNorms``. After a step's work the caches are cold, and each NumPy function costs 10 us."""
    moments = merged_moments(list(map(itemgetter(name), by_rank)))
    counts, peaks = moments[:, COUNT], moments[:, PEAK]
    peak = math.nan if math.isnan(sum(listed := peaks.tolist())) else max(listed)
    norms = moments[:, RMS] * np.sqrt(counts) if peak < _NO_OVERFLOW else Totals(moments).l2
    total = math.nan if math.isnan(peak) else math.hypot(*norms.tolist())
    return norms, peaks, counts, total, peak, total != 0 or bool(counts.any())
