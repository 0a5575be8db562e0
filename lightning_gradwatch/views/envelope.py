"""A curve cut down to what a picture can show."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.records.curves import Curve
from lightning_gradwatch.views.scale import Scale

_TITLES = {"loss": "loss", "grad_l2": "total gradient norm", "lr": "learning rate", "loss_scale": "loss scale"}


class Envelope(NamedTuple):
    """The finite values of each stretch of steps, as their mean and their extremes, and the steps of the others."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    nonfinite: np.ndarray

    @classmethod
    def of(cls, curve: Curve, most: int) -> "Envelope":
        finite = np.isfinite(curve.values)
        steps, values = curve.steps[finite], curve.values[finite]
        if len(steps) <= most:
            return cls(steps, values, values, values, curve.steps[~finite])
        starts = np.arange(most) * len(steps) // most
        counts = np.diff(starts, append=len(steps))
        mean = np.add.reduceat(values / np.repeat(counts, counts), starts)
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        return cls(steps[starts + counts // 2], mean, low, high, curve.steps[~finite])


def chart_scale(title: str, named: Mapping[str, Curve]) -> Scale:
    """A schedule is known by its shape on a linear axis."""
    values = np.concatenate([curve.values for curve in named.values()])
    return Scale.of_curve(values, "linear" if title == _TITLES["lr"] else None)


def by_title(curves: dict[str, Curve]) -> dict[str, dict[str, Curve]]:
    """The curves that share a chart, one for each optimizer, under the chart's title."""
    charts = {
        title: {name: curve for name, curve in curves.items() if name.partition("/")[0] == key}
        for key, title in _TITLES.items()
    }
    return {title: chart for title, chart in charts.items() if chart}
