"""The statistics that every source has: its norms, mean, deviation and mean magnitude, and its share near zero."""

from collections.abc import Mapping, Sequence

import numpy as np
from typing_extensions import override

from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.stats import SOURCES
from lightning_gradwatch.measure.kernels.table import COUNT, MAGNITUDE, MEAN, PEAK, RMS, STD
from lightning_gradwatch.measure.probes.probe import Probe
from lightning_gradwatch.measure.totals import Totals, shares_above
from lightning_gradwatch.runtime.distributed import Received

_COLUMNS = {"inf": PEAK, "rms": RMS, "mean": MEAN, "std": STD, "abs_mean": MAGNITUDE}
_PLACES = np.array(list(_COLUMNS.values()))
_NAMES = {source: [f"{source}_{measure}" for measure in ("l2", *_COLUMNS)] for source in SOURCES}

NEAR_ZERO = 0.01  # of the layer's RMS


class Moments(Probe):
    """Gives the statistics that a table holds directly."""

    stats = tuple(name for names in _NAMES.values() for name in names)

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        if not (sources := [source for source in SOURCES if source in totals]):
            return {}
        moments = np.array([totals[source].moments.T for source in sources])
        l2 = np.array([[totals[source].l2] for source in sources])
        present = moments[:, COUNT] > 0
        values = np.where(present[:, None], np.concatenate([l2, moments.take(_PLACES, 1)], 1), np.nan)
        return {
            name: Column(column, own_present)
            for source, columns, own_present in zip(sources, values, present, strict=True)
            for name, column in zip(_NAMES[source], columns, strict=True)
        }


class NearZero(Probe):
    """Gives ``near_zero`` for each source."""

    stats = tuple(f"{source}_near_zero" for source in SOURCES)

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        if not (tables := {f"{source}_near_zero": totals[source] for source in SOURCES if source in totals}):
            return {}
        moments = np.array([own.moments for own in tables.values()])
        present, rms = moments[..., COUNT] > 0, moments[..., RMS]
        shares = 1 - shares_above(list(tables.values()), NEAR_ZERO * rms)
        values = np.where(present & np.isfinite(rms), shares, np.nan)
        return dict(zip(tables, map(Column, values, present), strict=True))
