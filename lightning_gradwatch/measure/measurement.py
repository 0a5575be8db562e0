"""Collects one measured step on this rank."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import arrays, moments
from lightning_gradwatch.measure.activations import Activations
from lightning_gradwatch.measure.arrays import Array
from lightning_gradwatch.measure.bundle import Block, grouped
from lightning_gradwatch.measure.exchange import CHANGE, Exchange, Tallies
from lightning_gradwatch.measure.gradients import Gauge, Look
from lightning_gradwatch.measure.meter import Measured, Merged, Meter
from lightning_gradwatch.measure.moments import Depth, Partials, joined
from lightning_gradwatch.measure.pool import MOST_HELD, Pool
from lightning_gradwatch.measure.reduce import Reducer, reduce
from lightning_gradwatch.measure.roles import Roles
from lightning_gradwatch.measure.samples import Samples, sample_blocks
from lightning_gradwatch.measure.updates import Update
from lightning_gradwatch.model.layout import Shards
from lightning_gradwatch.model.private import plain_arithmetic
from lightning_gradwatch.records.wording import listing

_TASK = "measure a step"
_NO_ALARM = np.zeros(())


class Measurement:
    """Collects one step. A failure in it costs a warning, and never keeps this rank from a collective.

    Args:
        meter: The run's shared state.
        whole: False for a step that only makes up for an optimizer that did not step when it was due.
    """

    def __init__(self, meter: Meter, whole: bool) -> None:
        self._meter, self._host, self._layers = meter, meter.host, meter.layers
        self._sources, self._whole = meter.options.sources, whole
        self._slots, self._device = meter.layers.slots, meter.host.layout.ranks.device
        self._pools: dict[str, list[Pool]] = {source: [] for source in self._sources}
        self._exchange = Exchange(meter.host.layout.ranks, self._slots, self._sources, meter.options.histograms)
        self._roles = Roles(meter.layers, meter.host.layout)
        self._weighed: list[Tensor] = []
        self._graded: list[Tensor] = []
        self._update: Update | None = None
        self._changes: list[Partials] = []
        self._activations: Activations | None = None
        if whole and (not meter.knows_order or {"act", "act_grad"} & set(self._sources)):
            outputs = self._new_pool("act", flat_ends=meter.nonlinearities.flat_ends)
            gradients = self._new_pool("act_grad", scale=self._gradient_scale)
            parts = (meter.nonlinearities, outputs, gradients, meter.failures)
            self._activations = Activations(meter.host, meter.layers, *parts)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        if self._activations is None:
            yield
        else:
            with self._activations.attached():
                yield

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        if self._activations is None:
            yield
            return
        with self._contained():
            self._meter.nonlinearities.learn([loss])
        self._activations.in_backward = True
        try:
            yield
        finally:
            self._activations.in_backward = False
        self._flush_gradients()

    def look(self, gauge: Gauge, parameters: Sequence[Tensor], scale: Tensor | None) -> Look:
        """The guard's look at the gradients, made deep enough to serve as their statistics too."""
        if "grad" not in self._sources:
            return gauge.look(parameters, scale, Depth.PEAK)
        look = gauge.look(parameters, scale, Depth.ALL, samples := Samples(room=MOST_HELD))
        with self._contained():
            # A parameter that two optimizers share counts once.
            slots, table = self._measured_slots(parameters, look.slots, self._graded), look.table
            if look.by_parameter is not None and self._layers.outside in slots:
                chosen = Partials(look.by_parameter.table, slots[look.by_parameter.owners])
                table = moments.unscale(chosen.merged(self._slots), scale)
            blocks = samples.hand_over(slots.tolist(), unwanted=self._layers.outside)
            return look._replace(pool=self._meter.pool(scale=lambda: scale).fill(table, blocks))
        return look

    def before_update(self, optimizer: Any, parameters: Sequence[Tensor], gradients: Pool | None) -> None:
        self._flush_gradients()  # the scaler is about to change its scale
        if gradients is not None:
            self._pools["grad"].append(gradients)
        with self._contained():
            if self._host.layout.ranks.size > 1:  # a sharded model shows full parameters until the backward is over
                self._layers.refresh()
            self._graded += parameters
            self._roles.note_step(optimizer, self._host.optimizers())
            if "weight" in self._sources:
                self._start_update(parameters)
                self._weigh_the_rest(self._layers.parameters if self._whole else parameters)

    def after_update(self) -> None:
        update, self._update = self._update, None
        if update is not None:
            with self._contained():
                self._changes.append(update.change(self._device))

    def share_sums(self, overflowed: bool, alarm: Array = _NO_ALARM) -> bool:
        """End the collecting. Returns whether any rank's ``alarm`` is set. It travels along, to spare a read."""
        sums: dict[str, Array] = {}
        with self._contained():
            sums = self._local_sums(overflowed)
        with self._exchanging():
            return self._exchange.share_sums(sums, list(self._activations.activity if self._activations else ()), alarm)
        return True

    def finish(self, overflowed: bool) -> Measured:
        """Merge the ranks' partial sums, then their tallies against the merged RMS. Every rank must call it."""
        if self._exchange.tables is None:
            self.share_sums(overflowed)
        packed, by_rank = None, []
        with self._contained():
            merged = self._meter.merge(self._exchange.tables or {})
            packed = self._exchange.pack(self._tallies(merged))
        with self._exchanging():
            by_rank = self._exchange.share_tallies(packed)
        with self._contained():
            if by_rank:
                tables = {source: table for source, (table, _) in merged.items()}
                measured = self._meter.columns(tables, by_rank, self._roles.learning_rates())
                self._meter.knows_order |= self._activations is not None
                return measured
        return Measured({}, {})

    @contextmanager
    def _contained(self) -> Iterator[None]:
        with self._meter.failures.contained(_TASK), plain_arithmetic():
            yield

    def _exchanging(self) -> AbstractContextManager[None]:
        """A rank that passed over a failed collective would be out of step with the others."""
        return self._contained() if self._host.layout.ranks.size == 1 else plain_arithmetic()

    def _new_pool(self, source: str, **settings: Any) -> Pool | None:
        if source not in self._sources:
            return None
        self._pools[source].append(self._meter.pool(**settings))
        return self._pools[source][-1]

    def _gradient_scale(self) -> Tensor | None:
        """Each rank's loss is a mean over its own batch, where one process would divide by the global one."""
        scale, replicas = self._host.loss_scale(), self._host.layout.ranks.data_parallel
        if replicas == 1:
            return scale
        return torch.tensor(float(replicas), dtype=torch.float32) if scale is None else scale * replicas

    def _flush_gradients(self) -> None:
        with self._contained():
            for pool in self._pools.get("act_grad", ()):
                pool.flush()

    def _measured_slots(self, parameters: Sequence[Tensor], slots: np.ndarray, done: Sequence[Tensor]) -> np.ndarray:
        """The slot outside the model stands for the parameters that are not to be measured."""
        wanted = self._layers.selected[slots]
        if done:
            wanted &= ~np.isin(list(map(id, parameters)), list(map(id, done)))
        return np.where(wanted, slots, self._layers.outside)

    def _weights(self, parameters: Sequence[Tensor], slots: np.ndarray) -> tuple[list[int], Shards]:
        shards, wanted = self._host.layout.weights(parameters), slots != self._layers.outside
        return slots[wanted].tolist(), shards if wanted.all() else shards.take(np.flatnonzero(wanted).tolist())

    def _start_update(self, parameters: Sequence[Tensor]) -> None:
        slots = self._measured_slots(parameters, self._layers.slots_of(parameters), ())
        if self._weighed:  # at an earlier optimizer's step, and some of these may be among them
            before = list(sample_blocks(grouped(*self._weights(parameters, slots))))
        else:
            table = self._weigh(parameters, slots, samples := Samples())
            self._pool_weights(table, before := list(samples.hand_over()))
        self._update = Update(before, lambda: grouped(*self._weights(parameters, slots)))

    def _weigh_the_rest(self, parameters: Sequence[Tensor]) -> None:
        weighed = set(map(id, self._weighed))
        if fresh := [parameter for parameter in parameters if id(parameter) not in weighed]:
            slots = self._measured_slots(fresh, self._layers.slots_of(fresh), ())
            self._pool_weights(self._weigh(fresh, slots, samples := Samples(room=MOST_HELD)), samples.hand_over())

    def _weigh(self, parameters: Sequence[Tensor], slots: np.ndarray, samples: Samples) -> Array:
        self._weighed += parameters
        return reduce(*self._weights(parameters, slots), Depth.ALL, self._device, samples).merged(self._slots)

    def _pool_weights(self, table: Array, samples: Iterable[Block]) -> None:
        self._pools["weight"].append(self._meter.pool().fill(table, samples))

    def _local_sums(self, overflowed: bool) -> dict[str, Array]:
        self._meter.nonlinearities.learn()
        if not self._meter.knows_order and self._activations and (unseen := self._activations.unseen()):
            self._meter.failures.report("see the activations inside a compiled function", listing(unseen))
        if self._whole and "weight" in self._sources and not self._weighed:  # no optimizer came to its step
            self._weigh_the_rest(self._layers.parameters)
        if overflowed:
            self._pools.pop("act_grad", None)
        pooled = self._pools.items()
        sums = {source: moments.merge_tables([pool.flush() for pool in pools]) for source, pools in pooled if pools}
        if "weight" in sums:
            sums[CHANGE] = joined(self._changes or [Reducer(Depth.NORM, self._device).result()]).merged(self._slots)
        return sums

    def _tallies(self, merged: dict[str, Merged]) -> Tallies:
        sums: dict[str, Array] = {}
        histograms: dict[str, Array] = {}
        for source in merged.keys() & self._pools.keys():
            (table, counted), pools = merged[source], self._pools[source]
            weight = 1 if counted is None else arrays.placed(counted[:, None], self._device)
            for pool in pools:
                pool.settle(table[:, moments.RMS])
            with np.errstate(all="ignore"):
                sums[source] = sum(pool.tally.sums for pool in pools) * weight
            if self._meter.options.histograms:
                histograms[source] = sum(pool.tally.counts for pool in pools) * weight
        activity = self._activations.activity if self._activations else {}
        from_gradients = self._meter.nonlinearities.feed_relu if "act_grad" not in merged else ()
        return Tallies(
            sums=sums,
            histograms=histograms,
            activity={key: seen for key, seen in activity.items() if key[0] not in from_gradients},
            calls=list(dict.fromkeys(self._activations.calls)) if self._activations else [],
            flags=self._roles.flags(self._activations.held_still if self._activations else ()),
        )
