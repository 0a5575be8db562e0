"""Collects one measured step on this rank, and merges it with the other ranks'."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.history.bins import BIN_COUNT
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.row import Column
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.activations import Activations
from lightning_gradwatch.measure.kernels import window
from lightning_gradwatch.measure.kernels.table import Depth, Table
from lightning_gradwatch.measure.nonlinearities import Nonlinearities
from lightning_gradwatch.measure.observations import Observations
from lightning_gradwatch.measure.probes import PROBES
from lightning_gradwatch.measure.probes.probe import Run
from lightning_gradwatch.measure.pseudo_layers import PseudoLayer
from lightning_gradwatch.measure.read_plan import ReadPlan
from lightning_gradwatch.measure.terms import LossTerms
from lightning_gradwatch.measure.totals import Merger, Totals
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.distributed import AllGather, Parts, Received
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.private import no_grad_no_autocast, outside_modes

_HOOKED = ("act", "act_grad")


class Measured(NamedTuple):
    """A step's columns and histograms, with a row for each slot."""

    stats: dict[str, Column]
    histograms: dict[str, np.ndarray]
    pseudo_layers: list[PseudoLayer]
    curves: dict[str, float]
    alarm: bool
    """Whether any rank's alarm was set, or could not be read."""


class MeasurementContext:
    """Starts the measurements of a run, and keeps what they share.

    Attributes:
        unseen: The layers that a compiled function hid from the hooks of any rank, in the first measured step.
    """

    def __init__(self, adapter: Adapter, layers: Layers, options: Options, failures: Failures) -> None:
        self.run = Run(adapter, layers, Nonlinearities(layers), {})
        self.options, self.failures = options, failures
        self.exchange = AllGather(adapter.layout.ranks)
        self.weight_plan = ReadPlan()
        self.knows_order = False
        self.unseen: list[str] = []

    def accumulator(self, **settings: Any) -> Accumulator:
        """One that is deep enough for all of a source's statistics."""
        return Accumulator(self.run.layers.slots, Depth.FULL, self.options.histograms, **settings)


class Measurement:
    """Collects one step. A failure in it costs a warning, and never keeps this rank from a collective.

    Args:
        context: The run's shared state.
        whole: False for a step that only makes up for an optimizer that did not step when it was due.
    """

    def __init__(self, context: MeasurementContext, whole: bool) -> None:
        self._context, self._adapter, self._layers, self._whole = (
            context,
            context.run.adapter,
            context.run.layers,
            whole,
        )
        sources, nonlinearities = context.options.sources, context.run.nonlinearities
        settings: dict[str, Any] = {"act_grad": {"scale": self._gradient_scale}}
        if "act" in sources:
            settings["act"] = {"limits": nonlinearities.limits()}
        wanted = [source for source in sources if whole or source not in _HOOKED]
        self._sources = {source: context.accumulator(**settings.get(source, {})) for source in wanted}
        self._probes = [probe(context.run) for probe in PROBES if probe.source in (None, *wanted)]
        self._seen: dict[str, set[int]] = {"grad": set(), "weight": set()}
        """The parameters that each source has counted, by ``id``. One that two optimizers share counts once."""
        self._loss_scale = self._adapter.loss_scale
        self._observations = self._new_observations()
        self._terms = LossTerms(context.run, context.failures)
        self._activations: Activations | None = None
        if whole and (not context.knows_order or self._sources.keys() & _HOOKED):
            outputs, gradients = map(self._sources.get, _HOOKED)
            self._activations = Activations(
                context.run, self._probes, outputs, gradients, self._observations, context.failures
            )

    @contextmanager
    def hooked(self, with_terms: bool) -> Iterator[None]:
        with (
            nullcontext() if self._activations is None else self._activations.attached(),
            self._terms.listening(self._adapter.loss_scale()) if with_terms and self._whole else nullcontext(),
        ):
            yield

    @property
    def has_hooks(self) -> bool:
        return self._activations is not None

    @contextmanager
    def hooked_in_extra_pass(self) -> Iterator[None]:
        assert self._activations is not None
        scale = self._adapter.loss_scale()  # the scaler is set aside while the pass runs
        self._loss_scale = lambda: scale
        with self._activations.attached(is_extra_pass=True), self._terms.listening(scale):
            yield

    def forget_activations(self) -> None:
        """A pass broke off, and numbers of a part of the step would pass for those of the whole."""
        self._activations = None
        self._sources = {source: own for source, own in self._sources.items() if source not in _HOOKED}
        self._probes = [probe for probe in self._probes if probe.source not in _HOOKED]
        self._observations = self._new_observations()
        self._terms = LossTerms(self._context.run, self._context.failures)
        self._context.run.nonlinearities.learn()

    def backward(self, loss: Tensor) -> AbstractContextManager[None]:
        if self._activations is None:
            return nullcontext()
        with self._contained():
            self._context.run.nonlinearities.learn([loss])
            with outside_modes():
                for probe in self._probes:
                    probe.on_loss(loss)
        return self._activations.backward()

    def uncounted(self, gradients: Accumulator, parameters: Sequence[Tensor], scale: Tensor | None) -> Accumulator:
        """The gradients of these parameters, without those that an earlier optimizer of the step has counted."""
        with self._contained():
            if self._seen["grad"] and len(fresh := self._unseen("grad", parameters)) < len(parameters):
                shards, slots = self._adapter.layout.gradients(fresh), self._layers.slots_of(fresh).tolist()
                return self._context.accumulator(scale=lambda: scale).add_all(shards, slots)
        return gradients

    def before_update(self, optimizer: Any, parameters: Sequence[Tensor], gradients: Accumulator | None) -> None:
        with self._contained():
            if "act_grad" in self._sources:
                self._sources["act_grad"].close_tables()  # the scaler is about to change its scale
                self._observations.close_gradients()
            if gradients is not None:
                self._sources["grad"].absorb(gradients)
            self._seen["grad"].update(map(id, parameters))
            self._layers.refresh()  # a sharded model, even on one rank, shows full parameters until its backward ends
            self._add_weights(self._layers.parameters if self._whole else parameters)
            for probe in self._probes:
                probe.before_update(optimizer, parameters)

    def after_update(self) -> None:
        with self._contained():
            for probe in self._probes:
                probe.after_update()

    def finish(self, overflowed: bool, alarm: Tensor | None = None) -> Measured:
        """Merge this rank's part with the others'. Every rank must call it. ``alarm`` travels along."""
        ranks, options = self._adapter.layout.ranks, self._context.options
        bytes_per_row = 4 * window.SUMS * window.BINS + options.histograms * 8 * BIN_COUNT
        merger = Merger(ranks, len(options.sources) * self._layers.slots * bytes_per_row, _HOOKED)
        tables: dict[str, Table] = {}
        parts: Parts = {}
        with self._contained():
            own = self._tables(overflowed)
            tables, parts = own, {**merger.parts(own), **self._notes(overflowed)}
        by_rank: list[Received] = []
        totals: dict[str, Totals] = {}
        notes = _by_sender([])
        terms: list[PseudoLayer] = []
        # A rank that passed over a failed collective would be out of step with the others.
        with self._contained() if ranks.size == 1 else no_grad_no_autocast():
            by_rank = self._context.exchange.gather({**parts, "alarm": False if alarm is None else alarm})
            totals, notes = merger.totals(tables, by_rank), _by_sender(by_rank)
            terms = self._terms.pseudo_layers(notes["terms"], overflowed)
        measured = Measured({}, {}, [], {}, alarm=not by_rank or any(rank["alarm"] for rank in by_rank))
        if by_rank and all(len(rank) > 1 for rank in by_rank):
            with self._contained(), np.errstate(all="ignore"):
                self._fill(measured, totals, notes)
                measured.pseudo_layers.extend(terms)
        return measured

    @contextmanager
    def _contained(self) -> Iterator[None]:
        with self._context.failures.contained("measure a step"), no_grad_no_autocast():
            yield

    def _new_observations(self) -> Observations:
        sources = [source for source in _HOOKED if source in self._sources]
        return Observations(self._context.run, sources, self._context.options.histograms, self._gradient_scale)

    def _gradient_scale(self) -> Tensor | None:
        """Each rank's loss is a mean over its own batch, where one process would divide by the global one."""
        scale, replicas = self._loss_scale(), self._adapter.layout.ranks.data_parallel
        if replicas == 1:
            return scale
        return torch.tensor(float(replicas), device="cpu") if scale is None else scale * replicas

    def _unseen(self, source: str, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        seen = self._seen[source]
        return [parameter for parameter in parameters if id(parameter) not in seen] if seen else parameters

    def _add_weights(self, parameters: Sequence[Tensor]) -> None:
        if "weight" in self._sources:
            fresh = self._layers.measured(self._unseen("weight", parameters))
            self._seen["weight"].update(map(id, fresh))
            weights, slots = self._adapter.layout.weights(fresh), self._layers.slots_of(fresh).tolist()
            self._sources["weight"].add_all(weights, slots, self._context.weight_plan if self._whole else None)

    def _tables(self, overflowed: bool) -> dict[str, Table]:
        self._context.run.nonlinearities.learn()
        if self._whole and not self._seen["grad"]:  # no optimizer came to its step
            self._layers.refresh()
            self._add_weights(self._layers.parameters)
        accumulators = self._sources | {name: own for probe in self._probes for name, own in probe.tables.items()}
        device = self._adapter.layout.ranks.device
        return {name: own.take(device) for name, own in accumulators.items() if not overflowed or name != "act_grad"}

    def _notes(self, overflowed: bool) -> Parts:
        notes = {f"{at}:{name}": note for at, probe in enumerate(self._probes) for name, note in probe.notes().items()}
        notes |= {f"observed:{name}": note for name, note in self._observations.notes(overflowed).items()}
        notes |= {f"terms:{name}": note for name, note in self._terms.notes().items()}
        if not self._context.knows_order and self._activations is not None:
            notes["hooks:unseen"] = np.array(self._activations.unseen(), int)
        return notes

    def _fill(self, measured: Measured, totals: dict[str, Totals], by_sender: dict[str, list[Received]]) -> None:
        for at, probe in enumerate(self._probes):
            notes = by_sender[str(at)]
            measured.stats.update(probe.columns(totals, notes))
            measured.pseudo_layers.extend(probe.pseudo_layers(notes))
            measured.curves.update(probe.curves(notes))
        measured.pseudo_layers.extend(self._observations.pseudo_layers(by_sender["observed"]))
        for source in self._sources.keys() & totals.keys():
            if (counts := totals[source].counts()) is not None:
                measured.histograms[source] = counts
        unseen = sorted({int(index) for rank in by_sender["hooks"] for index in rank.get("unseen", ())})
        self._context.unseen += [self._layers.entries[index].name for index in unseen]
        self._context.knows_order |= self._activations is not None


def _by_sender(by_rank: list[Received]) -> dict[str, list[Received]]:
    """Each rank's parts, sorted by what stands before the colon in their names, and without that."""
    notes: dict[str, list[Received]] = defaultdict(lambda: [{} for _ in by_rank])
    for rank, parts in enumerate(by_rank):
        for key, part in parts.items():
            sender, _, name = key.partition(":")
            notes[sender][rank][name] = part
    return notes
