"""Each layer's histogram over time, as an image."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from lightning_gradwatch.plot import style
from lightning_gradwatch.records import bins
from lightning_gradwatch.records.grid import Grid
from lightning_gradwatch.records.history import History, NotRecordedError, as_history, read_rows
from lightning_gradwatch.records.options import check_choice
from lightning_gradwatch.records.selection import Patterns
from lightning_gradwatch.records.stats import SOURCE_NOUNS, SOURCES

_MOST_LAYERS = 16
_MOST_STEPS = 120
# The smallest magnitudes trail off over many decades. This share of them is drawn in the band around zero.
_FOLDED_SHARE = 0.02
_FULL_COLOUR = 0.1


def distributions(
    history: History, source: str = "act", *, include: Patterns = None, exclude: Patterns = None
) -> Figure:
    """How each layer's values were spread at each step. It needs a run with ``histograms=True``.

    The value axis is logarithmic on both sides of a band for zero. Of many layers, 16 evenly spaced ones are drawn. Of
    a long run, each column is the step of its stretch that has the largest value.

    Args:
        history: The run.
        source: ``"act"``, ``"act_grad"``, ``"grad"`` or ``"weight"``.
        include: Regular expressions for the layers to draw.
        exclude: Regular expressions for the layers to leave out.
    """
    history = as_history(history)
    peaks = Grid.of(history, f"{check_choice('source', source, SOURCES)}_inf", include, exclude)
    drawn = np.unique(np.linspace(0, len(peaks.layers) - 1, _MOST_LAYERS).round().astype(int))
    layers = [peaks.layers[at] for at in drawn]
    steps, counts = _read(history, source, layers, _telling_steps(peaks, drawn))
    columns = min(len(layers), 3 if len(layers) in (5, 6, 9) else 4)
    rows = -(-len(layers) // columns)
    figure = style.new_figure(1.8 + 2.9 * columns, 1.0 + 2.2 * rows)
    incidents = style.incident_times(history)
    label, names = style.layer_labels(layers)
    marks: set[str] = set()
    for at, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, at + 1)
        mesh = _draw(axes, steps, counts[:, at], marks)
        style.mark_incidents(axes, incidents)
        style.label_time(axes, "step")
        axes.set_title(name, fontsize=9, pad=8)
        axes.set_ylabel(SOURCE_NOUNS[source] if at % columns == 0 else "")
        axes.tick_params(labelsize=8)
    figure.colorbar(mesh, ax=figure.axes, label="share of values in the bin", extend="max", aspect=15 * rows, pad=0.02)
    some = f", {len(layers)} of {len(peaks.layers)}" if len(layers) < len(peaks.layers) else ""
    figure.suptitle(f"Distribution of {SOURCE_NOUNS[source]}s by {label}{some}")
    style.add_key(figure, marks, bool(incidents))
    return figure


def _telling_steps(peaks: Grid, drawn: np.ndarray) -> list[int]:
    values, present = peaks.values[:, drawn], peaks.present[:, drawn]
    finite = np.where(np.isfinite(values), values, 0)
    scores = (finite / np.maximum(finite.max(axis=0), np.finfo(float).tiny)).max(axis=1)
    scores[(present & ~np.isfinite(values)).any(axis=1)] = np.inf
    stretches = np.array_split(np.arange(len(scores)), min(len(scores), _MOST_STEPS))
    return [int(peaks.times[stretch[scores[stretch].argmax()]]) for stretch in stretches]


def _read(history: History, source: str, layers: list[str], steps: list[int]) -> tuple[np.ndarray, np.ndarray]:
    counts = np.zeros((len(steps), len(layers), bins.BIN_COUNT))
    for row in read_rows(history, histograms=[source], steps=steps):
        if source in row.histograms:
            places = {layer.name: place for place, layer in enumerate(row.layers)}
            counts[steps.index(row.step)] = row.histograms[source][[places[name] for name in layers]]
    if not counts.any():
        raise NotRecordedError("Histograms were not recorded. They are recorded with `histograms=True`.")
    return np.array(steps), counts


def _draw(axes: Any, steps: np.ndarray, counts: np.ndarray, marks: set[str]) -> Any:
    negative, positive = counts[:, : bins.ZERO_BIN][:, ::-1], counts[:, bins.ZERO_BIN + 1 : bins.NONFINITE_BIN]
    by_size = (negative + positive).sum(axis=0)
    top = max(np.flatnonzero(by_size).max(initial=0) + 2, 8)
    floor = min(int(np.searchsorted(by_size.cumsum(), _FOLDED_SHARE * by_size.sum())), top - 8)
    zero = counts[:, bins.ZERO_BIN] + (negative + positive)[:, :floor].sum(axis=1)
    image = np.column_stack([negative[:, floor:top][:, ::-1], zero, positive[:, floor:top]])
    size = (image.shape[1] - 1) // 2
    band = size / 16  # half the height of the band for zero, in bins
    above = band + np.arange(size + 1)
    totals = counts.sum(axis=1)
    shares = np.ma.masked_invalid(image / np.where(totals > 0, totals, np.nan)[:, None])
    colours = colormaps[style.COLOURS].with_extremes(bad=style.SPECIAL_CELLS["absent"])
    edges = style.cell_edges(steps), np.concatenate([-above[::-1], above])
    mesh = axes.pcolormesh(*edges, shares.T, cmap=colours, norm=PowerNorm(0.5, 0, _FULL_COLOUR), rasterized=True)

    lowest, highest = np.log10(bins.EDGES[bins.ZERO_BIN + 1 + np.array([floor, floor + size])])
    powers = np.arange(np.floor(highest), lowest + (highest - lowest) / 8, -max((highest - lowest) // 2, 1))
    powers = powers if powers.size else np.array([(lowest + highest) / 2])
    heights = band + (powers - lowest) / (highest - lowest) * size
    labels = [f"{10**power:.2g}" for power in powers]
    axes.set_yticks([*-heights, 0, *heights], [*(f"-{label}" for label in labels), "0", *labels])
    if (totals == 0).any():
        marks.add("absent")
    if (spoiled := steps[counts[:, bins.NONFINITE_BIN] > 0]).size:
        axes.plot(spoiled, np.full(len(spoiled), 0.92), "x", color=style.ALARM, transform=axes.get_xaxis_transform())
        marks.add("non-finite value")
    return mesh
