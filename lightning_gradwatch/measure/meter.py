"""One measured step, from its tensors to its columns."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import columns, moments
from lightning_gradwatch.measure.activations import Activations
from lightning_gradwatch.measure.bundle import Block, Group, grouped
from lightning_gradwatch.measure.gradients import Gauge, Look, slots_of
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.nonlinearities import Nonlinearities
from lightning_gradwatch.measure.pool import Pool
from lightning_gradwatch.measure.reduce import Partials, joined, reduce
from lightning_gradwatch.measure.roles import Roles
from lightning_gradwatch.measure.samples import sample_blocks
from lightning_gradwatch.measure.units import DeadUnits
from lightning_gradwatch.measure.updates import Update
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.private import plain_arithmetic
from lightning_gradwatch.records import stats
from lightning_gradwatch.records.options import Options
from lightning_gradwatch.records.problems import Failures
from lightning_gradwatch.records.row import Column, Flag
from lightning_gradwatch.records.wording import listing

_TASK = "measure a step"


class Meter:
    """What the measured steps of a run share."""

    def __init__(self, host: Host, layers: Layers, options: Options, failures: Failures) -> None:
        self.host, self.layers, self.options, self.failures = host, layers, options, failures
        self.nonlinearities = Nonlinearities(layers)
        self.dead_units = DeadUnits()
        self.knows_order = False

    def pool(self, **settings: Any) -> Pool:
        return Pool(self.layers.slots, self.host.layout.ranks.device, self.options.histograms, **settings)


class Measured(NamedTuple):
    """Columns and histograms with a row for each slot."""

    stats: dict[str, Column]
    histograms: dict[str, np.ndarray]


class Measurement:
    """Collects one step. A failure in it costs a warning, and never keeps this rank from a collective.

    Args:
        meter: The run's shared state.
        whole: False for a step that only makes up for an optimizer that did not step when it was due.
    """

    def __init__(self, meter: Meter, whole: bool) -> None:
        self._meter, self._host, self._layers = meter, meter.host, meter.layers
        self._sources, self._whole = meter.options.sources, whole
        self._slots = meter.layers.slots
        self._pools: dict[str, list[Pool]] = {source: [] for source in self._sources}
        self._roles = Roles(meter.layers, meter.host.layout)
        self._weighed: set[int] = set()
        self._graded: set[int] = set()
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
        look = gauge.look(parameters, scale, Depth.ALL)
        with self._contained():
            # A parameter that two optimizers share counts once.
            slots = self._selected_slots(parameters, self._graded)
            groups, table = _relabelled(look.groups, slots), look.table
            if look.by_parameter is not None and None in slots:
                owners = [self._layers.outside if slots[at] is None else slots[at] for at in look.by_parameter.owners]
                table = moments.unscale(Partials(look.by_parameter.table, owners).merged(self._slots), scale)
            return look._replace(pool=self._meter.pool(scale=lambda: scale).fill(table, sample_blocks(groups)))
        return look

    def before_update(self, optimizer: Any, parameters: Sequence[Tensor], gradients: Pool | None) -> None:
        self._flush_gradients()  # the scaler is about to change its scale
        if gradients is not None:
            self._pools["grad"].append(gradients)
        with self._contained():
            if self._host.layout.ranks.size > 1:  # a sharded model shows full parameters until the backward is over
                self._layers.refresh()
            self._graded.update(map(id, parameters))
            self._roles.note_step(optimizer, self._host.optimizers())
            if "weight" in self._sources:
                groups = self._weights(parameters)
                self._update = Update(groups, lambda: self._weights(parameters))
                if self._weighed.isdisjoint(map(id, parameters)):
                    self._weigh(parameters, groups, self._update.samples())
                self._weigh_the_rest(self._all_parameters() if self._whole else parameters)

    def after_update(self) -> None:
        update, self._update = self._update, None
        if update is not None:
            with self._contained():
                self._changes.append(update.change(self._host.layout.ranks.device))

    def finish(self, overflowed: bool) -> Measured:
        """Merge the ranks' partial sums, then their tallies against the merged RMS. Every rank must call it."""
        ranks = self._host.layout.ranks
        sums, tallies, result = None, None, Measured({}, {})
        with self._contained():
            sums = self._local_sums(overflowed)
        all_sums = ranks.share(sums)
        with self._contained():
            tables, weights = self._merge(all_sums)
            tallies = self._local_tallies(tables, weights)
        all_tallies = ranks.share(tallies)
        with self._contained():
            if tallies is not None and None not in all_tallies:
                result = self._columns(tallies, all_tallies)
        return result

    @contextmanager
    def _contained(self) -> Iterator[None]:
        with self._meter.failures.contained(_TASK), plain_arithmetic():
            yield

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

    def _selected_slots(self, parameters: Sequence[Tensor], done: Container[int]) -> list[Any]:
        """``None`` for a parameter that is not to be measured."""
        chosen = [entry.selected for entry in self._layers.entries] + [False]
        pairs = zip(slots_of(self._layers, parameters), map(id, parameters), strict=True)
        return [slot if chosen[slot] and key not in done else None for slot, key in pairs]

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for entry in self._layers.entries for parameter in entry.parameters]

    def _weights(self, parameters: Sequence[Tensor]) -> list[Group]:
        groups = grouped(range(len(parameters)), self._host.layout.weights(parameters))
        return _relabelled(groups, self._selected_slots(parameters, ()))

    def _weigh(self, parameters: Sequence[Tensor], groups: list[Group], samples: Iterable[Block]) -> None:
        self._weighed.update(map(id, parameters))
        table = reduce(groups, Depth.ALL, self._host.layout.ranks.device).merged(self._slots)
        self._pools["weight"].append(self._meter.pool().fill(table, samples))

    def _weigh_the_rest(self, parameters: Sequence[Tensor]) -> None:
        if fresh := [parameter for parameter in parameters if id(parameter) not in self._weighed]:
            groups = self._weights(fresh)
            self._weigh(fresh, groups, sample_blocks(groups))

    def _local_sums(self, overflowed: bool) -> dict[str, Tensor]:
        self._meter.nonlinearities.learn()
        if not self._meter.knows_order and self._activations and (unseen := self._activations.unseen()):
            self._meter.failures.report("see the activations inside a compiled function", listing(unseen))
        if self._whole and "weight" in self._sources:
            self._weigh_the_rest(self._all_parameters())
        if overflowed:
            self._pools.pop("act_grad", None)
        sums = {
            source: moments.merge_tables(torch.stack([pool.flush() for pool in pools]))
            for source, pools in self._pools.items()
            if pools
        }
        if "weight" in sums:
            changes = self._changes or [reduce([], Depth.NORM, self._host.layout.ranks.device)]
            sums["change"] = joined(changes).merged(self._slots)
        return sums

    def _merge(self, all_sums: Sequence[Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The tables of the whole run, and how much each of this rank's slots counts in them."""
        ranks = self._host.layout.ranks
        tables, weights = {}, {}
        for source in all_sums[0] if None not in all_sums else ():
            if all(source in sums for sums in all_sums):
                stack = torch.stack([sums[source] for sums in all_sums])
                if source in ("act", "act_grad") and ranks.tensor_parallel > 1:
                    counted = columns.first_copies(stack, ranks.tensor_parallel)
                    stack[:, :, moments.COUNT] *= counted
                    weights[source] = counted[ranks.rank]
                tables[source] = moments.merge_tables(stack)
        return tables, weights

    def _local_tallies(self, tables: dict[str, Tensor], weights: dict[str, Tensor]) -> dict[Any, Any]:
        """Everything that is left on the device, in one read."""
        wanted: dict[Any, Any] = {("table", source): table for source, table in tables.items()}
        for source in tables.keys() & self._pools.keys():
            pools = self._pools[source]
            weight = moments.to_device(weights[source], pools[0].tally.sums.device)[:, None] if source in weights else 1
            for pool in pools:
                pool.settle(tables[source][:, moments.RMS])
            wanted["sums", source] = sum(pool.tally.sums for pool in pools) * weight
            if self._meter.options.histograms:
                wanted["counts", source] = sum(pool.tally.counts for pool in pools) * weight  # type: ignore[misc]
        activity = self._activations.activity if self._activations else {}
        from_gradients = self._meter.nonlinearities.feed_relu if "act_grad" not in tables else ()
        activity = {key: seen for key, seen in activity.items() if key[0] not in from_gradients}
        wanted |= {("units", key): seen.levels for key, seen in activity.items()}
        found = dict(zip(wanted, moments.read(list(wanted.values()), self._host.layout.ranks.device), strict=True))
        return found | {
            "activity": {key: (found.pop(("units", key)), seen.samples) for key, seen in activity.items()},
            "calls": list(dict.fromkeys(self._activations.calls)) if self._activations else [],
            "flags": self._roles.flags(self._activations.held_still if self._activations else ()),
        }

    def _columns(self, own: dict[Any, Any], by_rank: Sequence[Any]) -> Measured:
        result = Measured({}, {})
        for source in self._sources:
            if (table := own.get(("table", source))) is not None:
                result.stats.update(
                    columns.source_columns(source, table, np.sum([r["sums", source] for r in by_rank], axis=0))
                )
                if self._meter.options.histograms:
                    counts = np.sum([r["counts", source] for r in by_rank], axis=0)
                    result.histograms[source] = columns.with_nonfinite_counted(counts, table)
        flags = np.bitwise_or.reduce([r["flags"] for r in by_rank])
        for tallies in by_rank:
            self._layers.note_calls(tallies["calls"])
            flags[tallies["calls"]] |= Flag.RAN
        self._meter.knows_order |= self._activations is not None
        result.stats[stats.FLAGS] = Column(flags.astype(float), flags > 0)
        result.stats[stats.LEARNING_RATE] = self._roles.learning_rates()
        if ("table", "weight") in own:
            # A layer that waits for another optimizer's turn has no update to speak of. A frozen one has none at all.
            applies = (flags & Flag.STEPPED > 0) | (flags & Flag.IN_OPTIMIZER == 0) | (flags & Flag.TRAINABLE == 0)
            ratios = columns.update_ratios(own["table", "change"], own["table", "weight"], applies)
            result.stats["weight_update_ratio"] = ratios
        activity = [r["activity"] for r in by_rank]
        shares = self._meter.dead_units.update(activity, self._host.layout.ranks.tensor_parallel, self._slots)
        result.stats["act_dead"], result.stats[stats.LONG_DEAD] = shares
        return result


def _relabelled(groups: Iterable[Group], slots: Sequence[int | None]) -> list[Group]:
    """The groups with each owner replaced by its slot, and without the tensors that have none."""
    result = []
    for tensors, owners, weight in groups:
        kept = [(tensor, slot) for tensor, at in zip(tensors, owners, strict=True) if (slot := slots[at]) is not None]
        result += [Group([tensor for tensor, _ in kept], [slot for _, slot in kept], weight)] if kept else []
    return result
