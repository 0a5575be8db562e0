"""The two collectives that end a measured step. Nothing in them is pickled, so each costs one host read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.measure import arrays, tally
from lightning_gradwatch.measure.arrays import Array
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.units import Activity, UnitKey
from lightning_gradwatch.model.ranks import Ranks
from lightning_gradwatch.records.bins import BIN_COUNT

CHANGE = "change"
"""The name of the update's table, among those of the sources."""

_HEADING = 3  # a layer, its number of units, and its number of samples


class Tallies(NamedTuple):
    """One rank's findings. The first two are by source."""

    sums: dict[str, Array]
    histograms: dict[str, Array]
    activity: dict[UnitKey, Activity]
    calls: list[int]
    """Each layer that ran, once."""
    flags: np.ndarray


class Exchange:
    """Every rank must share its sums and then its tallies. The first settles the size of the second.

    Attributes:
        tables: The partial sums that every rank has, stacked by rank. ``None`` until they are shared.
    """

    def __init__(self, ranks: Ranks, slots: int, sources: Sequence[str], histograms: bool) -> None:
        self.tables: dict[str, np.ndarray] | None = None
        self._ranks, self._slots, self._with_histograms = ranks, slots, histograms
        self._depths = dict.fromkeys(sources, Depth.ALL) | ({CHANGE: Depth.NORM} if "weight" in sources else {})
        self._tallied: list[str] = []
        self._most_keys = self._most_units = 0

    def share_sums(self, tables: Mapping[str, Array], keys: Sequence[UnitKey], alarm: Array) -> bool:
        """``keys`` are all that this rank's activity may have. Returns whether any rank's ``alarm`` is set."""
        facts = np.array([len(keys), sum(units for _, units in keys), *(name in tables for name in self._depths)])
        own = [tables[name] if name in tables else np.zeros((self._slots, n)) for name, n in self._depths.items()]
        alarms, facts, *stacks = arrays.gather([alarm, facts, *own], self._ranks)
        self._most_keys, self._most_units = map(int, facts[:, :2].max(0))
        found = zip(self._depths, stacks, facts[:, 2:].min(0), strict=True)
        self.tables = {name: stack for name, stack, is_everywhere in found if is_everywhere}
        self._tallied = [name for name in self.tables if name != CHANGE]
        return bool(alarms.any())

    def pack(self, own: Tallies) -> list[Array]:
        """It has no collective, so it may fail on one rank alone."""
        present, calls, flags, headings, levels = self._blank()[:5]
        present[()], calls[: len(own.calls)], flags[:] = 1, own.calls, own.flags
        for row, (key, seen) in enumerate(own.activity.items()):
            headings[row] = *key, seen.samples
        if parts := [arrays.placed(seen.levels, self._ranks.device) for seen in own.activity.values()]:
            padding = arrays.zeros((self._most_units - sum(map(len, parts)),), self._ranks.device)
            levels = arrays.library(padding).concatenate([*parts, padding])
        by_source = [own.sums, own.histograms] if self._with_histograms else [own.sums]
        return [present, calls, flags, headings, levels, *(part[name] for part in by_source for name in self._tallied)]

    def share_tallies(self, packed: list[Array] | None) -> list[Tallies]:
        """Those of every rank, or none if one had nothing to give."""
        present, *stacks = arrays.gather(packed or self._blank(), self._ranks)
        return [self._unpack(*parts) for parts in zip(*stacks, strict=True)] if present.all() else []

    def _blank(self) -> list[Array]:
        widths = [tally.COLUMNS, BIN_COUNT] if self._with_histograms else [tally.COLUMNS]
        return [
            np.zeros(()),
            np.full(self._slots, -1),
            np.zeros(self._slots),
            np.zeros((self._most_keys, _HEADING)),
            np.zeros(self._most_units),
            *(np.zeros((self._slots, width)) for width in widths for _ in self._tallied),
        ]

    def _unpack(
        self, calls: np.ndarray, flags: np.ndarray, headings: np.ndarray, levels: np.ndarray, *by_source: np.ndarray
    ) -> Tallies:
        activity, start = {}, 0
        for index, units, samples in headings.astype(int).tolist():
            if units:
                activity[index, units] = Activity(levels[start : start + units], samples)
                start += units
        return Tallies(
            sums=dict(zip(self._tallied, by_source, strict=False)),
            histograms=dict(zip(self._tallied, by_source[len(self._tallied) :], strict=False)),
            activity=activity,
            calls=calls[calls >= 0].astype(int).tolist(),
            flags=flags.astype(int),
        )
