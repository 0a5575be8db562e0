"""A statistic or a curve cut down to what a picture can show, without losing a spike or enlarging a NaN."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.history.events import nonfinite_subject
from lightning_gradwatch.history.options import Patterns, clean_patterns, is_selected
from lightning_gradwatch.history.reader import HistoryReader, Series, read_rows
from lightning_gradwatch.history.stats import CLIPPED_SHARE, source_of
from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.report.scale import Scale, is_mean

_TITLES = {"loss": "loss", "grad_l2": "total gradient norm", "lr": "learning rate", "loss_scale": "loss scale"}
_TITLES[CLIPPED_SHARE] = "share clipped"
SPIKING = (_TITLES["loss"], _TITLES["grad_l2"])
"""The charts on which spikes are marked."""

_OF_GRADIENTS = ("gradients", "loss and gradients", "values")
_MOST_PATCHES = 4000
# A mean that is this small beside the values themselves may be rounding noise.
_LEAST_MEAN = 1e-2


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


def axis_of(title: str) -> Literal["share", "linear", "any"]:
    """A schedule is known by its shape on a linear axis."""
    return "share" if title == _TITLES[CLIPPED_SHARE] else "linear" if title == _TITLES["lr"] else "any"


def chart_scale(title: str, named: Mapping[str, Curve]) -> Scale:
    if axis_of(title) == "share":
        return Scale("linear", 0.0, 1.0, 0.0, 1.0)
    values = np.concatenate([curve.values for curve in named.values()])
    return Scale.of_curve(values, "linear" if axis_of(title) == "linear" else None)


def by_title(curves: dict[str, Curve]) -> dict[str, dict[str, Curve]]:
    """The curves that share a chart, one for each optimizer, under the chart's title."""
    charts = {
        title: {name: curve for name, curve in curves.items() if name.partition("/")[0] == key}
        for key, title in _TITLES.items()
    }
    return {title: chart for title, chart in charts.items() if chart}


@dataclass(frozen=True)
class Grid:
    """Values by time and layer.

    Attributes:
        values: The finite ones. Any other cell holds NaN.
        patches: Where values were not finite, as rows of start, end, first layer and last layer. They are kept apart,
            so that a bad step stays one step wide however wide the cells are.
        scale: Fits the values as they were before any cells were joined.
    """

    stat: str
    times: np.ndarray
    layers: list[str]
    values: np.ndarray
    present: np.ndarray
    patches: np.ndarray
    scale: Scale

    @classmethod
    def of(
        cls, history: HistoryReader, stat: str, include: Patterns = None, exclude: Patterns = None, by: str = "step"
    ) -> "Grid":
        series = selected(history[stat], stat, include, exclude)
        values = series.values
        values[np.isinf(values)] = np.nan
        unmeasured = _unmeasured_bad_steps(history, stat, series)
        if stat == "grad_l2_peak":
            _date_bad_peaks(history, series, unmeasured)
        scale = Scale.of(stat, values, _least_mean(history, stat, series))
        grid = cls.of_cells(stat, series.steps, series.layers, values, series.present, scale)
        between = _single_steps(unmeasured)
        if by == "step":
            return replace(grid, patches=np.concatenate([grid.patches, between]))
        epochs, firsts, which, counts = np.unique(series.epochs, True, True, True)
        starts = series.epochs - 0.5 + (np.arange(len(which)) - firsts[which]) / counts[which]
        between[:, :2] = np.interp(between[:, :2], series.steps, starts + 0.5 / counts[which])
        patches = _patches(series.present & np.isnan(values), starts, starts + 1 / counts[which])
        return replace(grid, patches=np.concatenate([patches, between]))._joined(firsts, 0, times=epochs)

    @classmethod
    def of_cells(
        cls, stat: str, steps: np.ndarray, layers: list[str], values: np.ndarray, present: np.ndarray, scale: Scale
    ) -> "Grid":
        """A NaN that is ``present`` stands for any non-finite value."""
        patches = _patches(present & np.isnan(values), steps - 0.5, steps + 0.5)
        return cls(stat, steps, layers, values, present, patches, scale)

    def thinned(self, most_times: int) -> "Grid":
        """Join neighbouring times, keeping their most extreme value, until no cell is narrower than one part."""
        span = int(self.times[-1] - self.times[0])
        if len(self.times) <= 1 or np.diff(self.times).min() * most_times >= span:
            return self
        buckets = np.minimum((self.times - self.times[0]) * most_times // span, most_times - 1)
        used, starts = np.unique(buckets, return_index=True)
        return self._joined(starts, 0, times=np.rint(self.times[0] + (used + 0.5) * span / most_times).astype(int))

    def grouped(self, size: int) -> "Grid":
        """Join each ``size`` neighbouring layers in the same way."""
        starts = np.arange(0, len(self.layers), size)
        return self if size == 1 else self._joined(starts, 1, layers=self.layers[::size])

    def bad_times(self, layer: int) -> np.ndarray:
        """The middle of each patch that covers a layer."""
        start, end, first, last = self.patches.T
        return ((start + end) / 2)[(first <= layer) & (layer <= last)]

    def bridged(self) -> np.ndarray:
        """The values, where a cell that lies under a patch takes the layer's value from before it, or else after."""
        values = self.values
        if (self.present & np.isnan(values)).any():
            for _ in range(2):
                known = np.where(np.isnan(values), 0, np.arange(len(values))[:, None])
                values = np.take_along_axis(values, np.maximum.accumulate(known), 0)[::-1]
        return np.where(self.present, values, np.nan)

    def _joined(self, starts: np.ndarray, axis: int, **changes: object) -> "Grid":
        def over_runs(reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
            # `reduceat` walks a large array across its rows, and is 20 times slower.
            return np.stack([reduce.reduce(run, axis) for run in np.split(values, starts[1:], axis)], axis)

        values = over_runs(np.fmax, self.values)
        if self.scale.kind == "signed":
            lowest = over_runs(np.fmin, self.values)
            values = np.where(-lowest > values, lowest, values)
        return replace(self, values=values, present=over_runs(np.logical_or, self.present), **changes)  # type: ignore[arg-type]


def selected(series: Series, stat: str, include: Patterns, exclude: Patterns) -> Series:
    patterns = clean_patterns("include", include), clean_patterns("exclude", exclude)
    kept = [at for at, name in enumerate(series.layers) if is_selected(name, *patterns)]
    if not kept:
        raise ValueError(
            f"include={include!r} and exclude={exclude!r} leave no layer. "
            f"The layers with {stat!r} are {listing(series.layers, 8)}."
        )
    if len(kept) == len(series.layers):
        return series
    layers = [series.layers[at] for at in kept]
    return replace(series, layers=layers, values=series.values[:, kept], present=series.present[:, kept])


def _least_mean(history: HistoryReader, stat: str, series: Series) -> float:
    if is_mean(stat):
        for row in read_rows(history, [rms := f"{source_of(stat)}_rms"], steps=series.steps[:1].tolist()):
            if rms in row.stats:
                sizes = row.stats[rms].values[np.isin([layer.name for layer in row.layers], series.layers)]
                return _LEAST_MEAN * float(np.median(sizes[np.isfinite(sizes)].tolist() or [0]))
    return 0.0


def _unmeasured_bad_steps(history: HistoryReader, stat: str, series: Series) -> dict[int, np.ndarray]:
    """The steps between the measured ones at which gradients were not finite, each with a mask of its layers."""
    if not stat.startswith("grad_"):
        return {}
    measured, places = set(series.steps.tolist()), {name: at for at, name in enumerate(series.layers)}
    steps: dict[int, np.ndarray] = {}
    for incident in history.incidents:
        subject = nonfinite_subject(incident)
        if incident.kind == "nonfinite" and incident.step not in measured and subject in _OF_GRADIENTS:
            mask = steps.setdefault(incident.step, np.zeros(len(places), bool))
            mask[[places[name] for name in incident.layers if name in places]] = True
    return steps


def _date_bad_peaks(history: HistoryReader, peaks: Series, unmeasured: dict[int, np.ndarray]) -> None:
    """A bad step spoils the peak of the next measured one. Move it to its own step, also if it was no incident.

    The cell takes the norm of the measured step itself, which the peak was at least.
    """
    if not (spoiled := peaks.present & np.isnan(peaks.values)).any():
        return
    norms, curves = history["grad_l2"], by_title(history.curves).get(_TITLES["grad_l2"], {})
    bad = np.unique([*unmeasured, *(s for c in curves.values() for s in c.steps[~np.isfinite(c.values)].tolist())])
    bad, columns = bad[~np.isin(bad, peaks.steps)].astype(int), {name: at for at, name in enumerate(norms.layers)}
    order = [columns.get(name, -1) for name in peaks.layers]
    for step, row in zip(bad.tolist(), peaks.steps.searchsorted(bad).tolist(), strict=True):
        if row < len(peaks.steps):
            unmeasured.setdefault(step, spoiled[row])
            for own in norms.values[norms.steps == peaks.steps[row]]:
                known = np.append(np.where(np.isfinite(own), own, np.nan), np.nan)[order]
                peaks.values[row] = np.where(spoiled[row], known, peaks.values[row])


def _single_steps(bad_layers: dict[int, np.ndarray]) -> np.ndarray:
    """Patches that are each one step wide. A sound row between any two steps keeps them apart."""
    if not bad_layers:
        return np.zeros((0, 4))
    steps = np.array(sorted({*bad_layers, *(step + 1 for step in bad_layers)}))
    sound = np.zeros_like(next(iter(bad_layers.values())))
    return _patches(np.array([bad_layers.get(step, sound) for step in steps.tolist()]), steps - 0.5, steps + 0.5)


def _patches(bad: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Bad cells as few rectangles. Where that takes too many, neighbouring steps are joined."""
    if not bad.any():
        return np.zeros((0, 4))
    changes = np.diff(bad.T.astype(np.int8), axis=1, prepend=np.int8(0), append=np.int8(0))
    (layer, first), after = np.nonzero(changes > 0), np.nonzero(changes < 0)[1]
    runs = np.column_stack([first, after, layer])[np.lexsort((layer, after, first))]
    tops = np.flatnonzero(np.r_[True, (np.diff(runs, axis=0) != (0, 0, 1)).any(axis=1)])
    if len(tops) > _MOST_PATCHES and len(bad) > 1:
        cuts = np.arange(0, len(bad), 2)
        return _patches(np.logical_or.reduceat(bad, cuts), starts[cuts], np.maximum.reduceat(ends, cuts))
    bottoms = np.r_[tops[1:], len(runs)] - 1
    return np.column_stack([starts[runs[tops, 0]], ends[runs[tops, 1] - 1], runs[tops, 2], runs[bottoms, 2]])
