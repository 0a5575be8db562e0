"""What the measured steps of a run share, and how the ranks' parts of a step become its columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_gradwatch.measure import columns, moments
from lightning_gradwatch.measure.exchange import CHANGE, Tallies
from lightning_gradwatch.measure.nonlinearities import Nonlinearities
from lightning_gradwatch.measure.pool import Pool
from lightning_gradwatch.measure.units import DeadUnits
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.records import stats
from lightning_gradwatch.records.options import Options
from lightning_gradwatch.records.problems import Failures
from lightning_gradwatch.records.row import Column, Flag


class Merged(NamedTuple):
    """One source's partial sums over all ranks."""

    table: np.ndarray
    counted: np.ndarray | None = None
    """For each slot, 0 if this rank only repeats another's values, and else 1."""


class Measured(NamedTuple):
    """Columns and histograms with a row for each slot."""

    stats: dict[str, Column]
    histograms: dict[str, np.ndarray]


class Meter:
    def __init__(self, host: Host, layers: Layers, options: Options, failures: Failures) -> None:
        self.host, self.layers, self.options, self.failures = host, layers, options, failures
        self.nonlinearities = Nonlinearities(layers)
        self.knows_order = False
        self._dead_units = DeadUnits()

    def pool(self, **settings: Any) -> Pool:
        return Pool(self.layers.slots, self.host.layout.ranks.device, self.options.histograms, **settings)

    def merge(self, stacks: dict[str, np.ndarray]) -> dict[str, Merged]:
        ranks, merged = self.host.layout.ranks, {}
        for source, stack in stacks.items():
            counted = None
            if source in ("act", "act_grad") and ranks.tensor_parallel > 1:
                firsts = columns.first_copies(stack, ranks.tensor_parallel)
                stack[:, :, moments.COUNT] *= firsts
                counted = firsts[ranks.rank]
            merged[source] = Merged(moments.merge_tables(stack), counted)
        return merged

    def columns(self, tables: dict[str, np.ndarray], by_rank: Sequence[Tallies], learning_rates: Column) -> Measured:
        """It also notes the order of the calls, and how long each unit has been silent."""
        result = Measured({}, {})
        for source in self.options.sources:
            if (table := tables.get(source)) is not None:
                with np.errstate(all="ignore"):
                    sums = np.sum([rank.sums[source] for rank in by_rank], axis=0)
                result.stats.update(columns.source_columns(source, table, sums))
                if self.options.histograms:
                    counts = np.sum([rank.histograms[source] for rank in by_rank], axis=0)
                    result.histograms[source] = columns.with_nonfinite_counted(counts, table)
        flags = np.bitwise_or.reduce([rank.flags for rank in by_rank])
        for rank in by_rank:
            self.layers.note_calls(rank.calls)
            flags[rank.calls] |= Flag.RAN.value
        result.stats[stats.FLAGS] = Column(flags.astype(float), flags > 0)
        result.stats[stats.LEARNING_RATE] = learning_rates
        if "weight" in tables:
            result.stats["weight_update_ratio"] = columns.update_ratios(tables[CHANGE], tables["weight"], flags)
        activity = [rank.activity for rank in by_rank]
        shares = self._dead_units.update(activity, self.host.layout.ranks.tensor_parallel, len(flags))
        result.stats["act_dead"], result.stats[stats.LONG_DEAD] = shares
        return result
