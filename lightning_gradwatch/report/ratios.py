"""Two runs, ready to be drawn together."""

import numpy as np

from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.history.reader import HistoryReader
from lightning_gradwatch.report.grid import Grid, by_title
from lightning_gradwatch.report.pairs import NONFINITE, Pair
from lightning_gradwatch.report.scale import Scale

# In decades. The colours reach at least the first, so that runs which agree look pale.
_LEAST_REACH, _MOST_REACH = 1, 4


def both_curves(a: HistoryReader, b: HistoryReader, labels: tuple[str, str]) -> dict[str, dict[str, Curve]]:
    """The curves of both runs under the title of their chart, each named after its run."""
    charts: dict[str, dict[str, Curve]] = {}
    for label, history in zip(labels, (a, b), strict=True):
        for title, named in by_title(history.curves).items():
            for name, curve in named.items():
                charts.setdefault(title, {})[f"{label} {name.partition('/')[2]}".strip()] = curve
    charts.pop("loss scale", None)
    return charts


def ratio_grid(pair: Pair) -> Grid:
    """The second run over the first, in decades."""
    bad = (pair.first == NONFINITE) | (pair.second == NONFINITE)
    decades = np.where(bad, np.nan, pair.gap / np.log(10))
    reach = float(np.ceil(np.quantile(np.abs(np.nan_to_num(decades)), 0.99)).clip(_LEAST_REACH, _MOST_REACH))
    scale = Scale("signed", -reach, reach, -reach, reach, reach)
    return Grid.of_cells(pair.stat, pair.steps, pair.layers, decades, ~np.isnan(pair.gap), scale)
