"""A statistic cut down to what a picture can show, without losing a spike or a NaN."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from lightning_gradwatch.records.history import History
from lightning_gradwatch.records.selection import Patterns, clean_patterns, is_selected
from lightning_gradwatch.records.stats import SIGNED, shown_name
from lightning_gradwatch.records.wording import listing


@dataclass(frozen=True)
class Grid:
    """Values by time and layer. An absent cell holds NaN."""

    stat: str
    times: np.ndarray
    layers: list[str]
    values: np.ndarray
    present: np.ndarray

    @classmethod
    def of(
        cls, history: History, stat: str, include: Patterns = None, exclude: Patterns = None, by: str = "step"
    ) -> "Grid":
        series = history[stat]
        patterns = clean_patterns("include", include), clean_patterns("exclude", exclude)
        kept = [at for at, name in enumerate(series.layers) if is_selected(name, *patterns)]
        if not kept:
            raise ValueError(
                f"include={include!r} and exclude={exclude!r} leave no layer. "
                f"The layers with {stat!r} are {listing(series.layers, 8)}."
            )
        grid = cls(stat, series.steps, series.layers, series.values, series.present)
        if len(kept) < len(series.layers):
            layers = [series.layers[at] for at in kept]
            grid = replace(grid, layers=layers, values=grid.values[:, kept], present=grid.present[:, kept])
        if by == "epoch":
            epochs, starts = np.unique(series.epochs, return_index=True)
            return grid._joined(starts, 0, times=epochs)
        return grid

    def thinned(self, most_times: int, most_layers: int | None = None) -> "Grid":
        """Join neighbouring cells, keeping their most extreme value, until none is narrower than one part."""
        grid = self
        span = int(self.times[-1] - self.times[0])
        if len(self.times) > most_times or (len(self.times) > 1 and np.diff(self.times).min() * most_times < span):
            buckets = np.minimum((self.times - self.times[0]) * most_times // span, most_times - 1)
            used, starts = np.unique(buckets, return_index=True)
            grid = self._joined(starts, 0, times=np.rint(self.times[0] + (used + 0.5) * span / most_times).astype(int))
        if most_layers is not None and len(self.layers) > most_layers:
            starts = np.arange(0, len(self.layers), -(-len(self.layers) // most_layers))
            grid = grid._joined(starts, 1, layers=[self.layers[at] for at in starts])
        return grid

    def _joined(self, starts: np.ndarray, axis: int, **changes: object) -> "Grid":
        def over_runs(reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
            # `reduceat` walks a large array across its rows, and is 20 times slower.
            return np.stack([reduce.reduce(run, axis) for run in np.split(values, starts[1:], axis)], axis)

        values = over_runs(np.fmax, self.values)
        if self.stat in SIGNED:
            lowest = over_runs(np.fmin, self.values)
            values = np.where(-lowest > values, lowest, values)
        values[over_runs(np.logical_or, np.isnan(self.values) & self.present)] = np.nan
        return replace(self, values=values, present=over_runs(np.logical_or, self.present), **changes)  # type: ignore[arg-type]


def without_common_prefix(layers: Sequence[str]) -> tuple[str, list[str]]:
    """The dotted prefix that all layers but the root share, and their names without it."""
    parents = [name.split(".")[:-1] for name in layers if name]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))
    prefix = "".join(f"{parts[0]}." for parts in shared) if len(parents) > 1 else ""
    return prefix, [shown_name(name).removeprefix(prefix) for name in layers]
