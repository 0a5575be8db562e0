"""The share of each source's values that are next to nothing beside the layer's others."""

from collections.abc import Mapping, Sequence

import numpy as np
from typing_extensions import override

from lightning_gradwatch.kernels.table import RMS
from lightning_gradwatch.measure.exchange import Received
from lightning_gradwatch.measure.probes.probe import Probe
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.records.row import Column
from lightning_gradwatch.records.stats import SOURCES

NEAR_ZERO = 0.01  # of the layer's RMS


class NearZero(Probe):
    """Gives ``near_zero`` for each source."""

    stats = tuple(f"{source}_near_zero" for source in SOURCES)

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        return {f"{source}_near_zero": _share(totals[source]) for source in SOURCES if source in totals}


def _share(totals: Totals) -> Column:
    share = 1 - totals.share_above(NEAR_ZERO * totals.moments[:, RMS])
    return Column.where(totals.present, np.where(totals.finite, share, np.nan))
