"""The statistics that every source has: its norms, mean, deviation and mean magnitude, and its share near zero."""

from collections.abc import Mapping, Sequence
from itertools import repeat

import numpy as np
from typing_extensions import override

from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.stats import SOURCES
from lightning_gradwatch.measure.kernels.table import MAGNITUDE, MEAN, PEAK, RMS, STD
from lightning_gradwatch.measure.probes.probe import Probe
from lightning_gradwatch.measure.totals import Totals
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
        columns: dict[str, Column] = {}
        for source in filter(totals.__contains__, SOURCES):
            own, present = totals[source], totals[source].present
            values = np.where(present, [own.l2, *own.moments.T.take(_PLACES, 0)], np.nan)
            columns.update(zip(_NAMES[source], map(Column, values, repeat(present)), strict=True))
        return columns


class NearZero(Probe):
    """Gives ``near_zero`` for each source."""

    stats = tuple(f"{source}_near_zero" for source in SOURCES)

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        return {f"{source}_near_zero": _share(totals[source]) for source in SOURCES if source in totals}


def _share(totals: Totals) -> Column:
    share = 1 - totals.share_above(NEAR_ZERO * totals.moments[:, RMS])
    return Column.where(totals.present, np.where(totals.finite, share, np.nan))
