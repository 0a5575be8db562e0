"""The norms, mean, deviation and mean magnitude of each source."""

from collections.abc import Mapping, Sequence

from typing_extensions import override

from lightning_gradwatch.kernels.table import MAGNITUDE, MEAN, PEAK, RMS, STD
from lightning_gradwatch.measure.exchange import Received
from lightning_gradwatch.measure.probes.probe import Probe
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.records.row import Column
from lightning_gradwatch.records.stats import SOURCES

_MEASURES = {
    "l2": lambda totals: totals.l2,
    "inf": lambda totals: totals.moments[:, PEAK],
    "rms": lambda totals: totals.moments[:, RMS],
    "mean": lambda totals: totals.moments[:, MEAN],
    "std": lambda totals: totals.moments[:, STD],
    "abs_mean": lambda totals: totals.moments[:, MAGNITUDE],
}


class Moments(Probe):
    """Gives the statistics that a table holds directly."""

    stats = tuple(f"{source}_{measure}" for source in SOURCES for measure in _MEASURES)

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        return {
            f"{source}_{measure}": Column.where(totals[source].present, values_of(totals[source]))
            for source in SOURCES
            for measure, values_of in _MEASURES.items()
            if source in totals
        }
