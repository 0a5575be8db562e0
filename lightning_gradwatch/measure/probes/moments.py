"""The norms, mean, deviation and mean magnitude of each source."""

from collections.abc import Mapping, Sequence
from itertools import repeat

import numpy as np
from typing_extensions import override

from lightning_gradwatch.kernels.table import MAGNITUDE, MEAN, PEAK, RMS, STD
from lightning_gradwatch.measure.exchange import Received
from lightning_gradwatch.measure.probes.probe import Probe
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.records.row import Column
from lightning_gradwatch.records.stats import SOURCES

_COLUMNS = {"inf": PEAK, "rms": RMS, "mean": MEAN, "std": STD, "abs_mean": MAGNITUDE}
_NAMES = {source: [f"{source}_{measure}" for measure in ("l2", *_COLUMNS)] for source in SOURCES}


class Moments(Probe):
    """Gives the statistics that a table holds directly."""

    stats = tuple(name for names in _NAMES.values() for name in names)

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        for source in filter(totals.__contains__, SOURCES):
            own, present = totals[source], totals[source].present
            values = np.where(present, np.vstack([own.l2, own.moments.T[list(_COLUMNS.values())]]), np.nan)
            columns.update(zip(_NAMES[source], map(Column, values, repeat(present)), strict=True))
        return columns
