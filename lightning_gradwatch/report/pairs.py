"""The statistics of two runs, brought to the same steps and layers."""

from typing import NamedTuple

import numpy as np

from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.history.reader import HistoryReader, Series
from lightning_gradwatch.history.stats import CLIPPED_SHARE

# In the order in which one causes the next within a step, which settles a tie.
COMPARED = ("weight_rms", "act_rms", "grad_l2", "act_grad_rms", "weight_update_ratio")
_FALLBACKS = {"weight_rms": "weight_l2", "act_rms": "act_l2", "act_grad_rms": "act_grad_l2", "grad_l2": "grad_rms"}
# What stands for the logarithm of these values.
ZERO, NONFINITE = -700.0, 700.0


class Pair(NamedTuple):
    """One statistic of two runs at the same steps, as logarithms of magnitudes by step and layer. NaN is absent.

    Attributes:
        layers: Those that both runs have. A curve has one column and no layers.
        exact: Whether both runs measured the step. At the others, one run is interpolated.
    """

    stat: str
    steps: np.ndarray
    layers: list[str]
    first: np.ndarray
    second: np.ndarray
    exact: np.ndarray

    @property
    def gap(self) -> np.ndarray:
        return self.second - self.first


def layer_pairs(a: HistoryReader, b: HistoryReader) -> list[Pair]:
    shared = [stat for stat in a.stats if stat in b.stats]
    wanted = [stat if stat in shared else _FALLBACKS.get(stat) for stat in COMPARED]
    stats = [stat for stat in shared if stat in wanted] or shared
    stats.sort(key=lambda stat: wanted.index(stat) if stat in wanted else 0)
    return [pair for stat in stats if (pair := pair_of(stat, a[stat], b[stat]))]


def curve_pairs(a: HistoryReader, b: HistoryReader) -> list[Pair]:
    def as_series(curve: Curve) -> Series:
        return Series(curve.steps, curve.steps, [""], curve.values[:, None], np.ones((len(curve.steps), 1), bool))

    first, second = a.curves, b.curves
    names = [name for name in first if name in second and not name.startswith(("loss_scale", CLIPPED_SHARE))]
    pairs = (pair_of(name, as_series(first[name]), as_series(second[name])) for name in names)
    return [pair._replace(layers=[]) for pair in pairs if pair]


def pair_of(stat: str, a: Series, b: Series) -> Pair | None:
    """At the steps of the run that has fewer, as far as the other covers them."""
    known = set(b.layers)
    layers = [name for name in a.layers if name in known]
    start, end = max(a.steps[0], b.steps[0]), min(a.steps[-1], b.steps[-1])
    covered = [steps for run in (a, b) if len(steps := run.steps[(run.steps >= start) & (run.steps <= end)])]
    if not layers or not covered:
        return None
    steps = min(covered, key=len)
    exact = np.isin(steps, a.steps) & np.isin(steps, b.steps)
    return Pair(stat, steps, layers, _levels(a, layers, steps), _levels(b, layers, steps), exact)


def _levels(series: Series, layers: list[str], steps: np.ndarray) -> np.ndarray:
    places = {name: at for at, name in enumerate(series.layers)}

    def at(rows: np.ndarray) -> np.ndarray:
        cells = np.ix_(rows, np.array([places[name] for name in layers]))
        with np.errstate(divide="ignore"):
            logs = np.nan_to_num(np.log(np.abs(series.values[cells])), nan=NONFINITE).clip(ZERO, NONFINITE)
        return np.where(series.present[cells], logs, np.nan)

    before, after = series.steps.searchsorted(steps, "right") - 1, series.steps.searchsorted(steps)
    if (before == after).all():
        return at(before)
    share = ((steps - series.steps[before]) / np.maximum(series.steps[after] - series.steps[before], 1))[:, None]
    early, late = at(before), at(after)
    ordinary = (np.abs(early) < NONFINITE) & (np.abs(late) < NONFINITE)
    return np.where(ordinary, early + share * (late - early), np.where(share <= 0.5, early, late))
