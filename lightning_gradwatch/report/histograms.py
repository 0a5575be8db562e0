"""Stored histograms, whose bins are logarithmic, in the even bins in which a bell curve looks like one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.history import bins
from lightning_gradwatch.history.reader import HistoryReader, read_rows
from lightning_gradwatch.report.grid import Grid

# The range leaves out this share of a step's values at each end, and the steps that reach furthest.
_TAIL, _USUAL_STEPS = 0.002, 0.9


class Distribution(NamedTuple):
    """One layer's values over time.

    Attributes:
        shares: Steps by even bins from ``low`` to ``high``. The outer bins also take what lies beyond them. A step
            without a finite value holds NaN.
        nonfinite: For each step, whether it had a value that is not finite.
    """

    low: float
    high: float
    shares: np.ndarray
    nonfinite: np.ndarray


def telling_steps(peaks: Grid, most: int) -> list[int]:
    """Of each stretch of the run, the step with the largest value."""
    sizes = np.nan_to_num(peaks.values)
    scores = (sizes / np.maximum(sizes.max(axis=0), np.finfo(float).tiny)).max(axis=1)
    stretches = np.array_split(np.arange(len(scores)), min(len(scores), most))
    return [int(peaks.times[stretch[scores[stretch].argmax()]]) for stretch in stretches]


def read_distributions(
    history: HistoryReader, source: str, layers: Sequence[str], steps: list[int], size: int
) -> list[Distribution]:
    """One for each layer, with ``size`` bins, or none at all if no histogram was recorded."""
    counts = np.zeros((len(layers), len(steps), bins.BIN_COUNT), np.float32)
    for row in read_rows(history, histograms=[source], steps=steps):
        if source in row.histograms:
            places = {layer.name: place for place, layer in enumerate(row.layers)}
            counts[:, steps.index(row.step)] = row.histograms[source][[places[name] for name in layers]]
    return [_rebinned(layer, size) for layer in counts] if counts.any() else []


def _rebinned(counts: np.ndarray, size: int) -> Distribution:
    below = np.pad(counts[:, : bins.NONFINITE_BIN].cumsum(axis=1, dtype=float), ((0, 0), (1, 0)))
    known = below[:, -1] > 0
    below = below[known] / below[known, -1:]
    low = high = 0.0
    if known.any():
        low = min(np.quantile(bins.EDGES[(below <= _TAIL).sum(axis=1) - 1], 1 - _USUAL_STEPS, method="lower"), 0)
        high = max(np.quantile(bins.EDGES[(below < 1 - _TAIL).sum(axis=1)], _USUAL_STEPS, method="higher"), 0)
    if max(-low, high) <= bins.EDGES[bins.ZERO_BIN + 1]:  # nothing but zeros
        low, high = -1.0, 1.0
    inner = np.linspace(low, high, size + 1)[1:-1]
    shares = np.full((len(counts), size), np.nan)
    for at, row in zip(np.flatnonzero(known), below, strict=True):
        shares[at] = np.diff(np.interp(inner, bins.EDGES, row), prepend=0, append=1)
    return Distribution(float(low), float(high), shares, counts[:, bins.NONFINITE_BIN] > 0)
