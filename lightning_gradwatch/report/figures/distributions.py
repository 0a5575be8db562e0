"""Each layer's histogram over time, as an image."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from lightning_gradwatch.history.options import Patterns, check_choice
from lightning_gradwatch.history.reader import HistoryReader, NotRecordedError, as_history
from lightning_gradwatch.history.stats import SOURCE_NOUNS, SOURCES
from lightning_gradwatch.report.figures import style
from lightning_gradwatch.report.grid import Grid
from lightning_gradwatch.report.histograms import Distribution, read_distributions, telling_steps
from lightning_gradwatch.report.notable import Events, notable_layers

_MOST_LAYERS = 16
_MOST_STEPS = 120
_BINS = 61
_FULL_COLOUR = 0.15


def distributions(
    history: HistoryReader, source: str = "act", *, include: Patterns = None, exclude: Patterns = None
) -> Figure:
    """How each layer's values were spread at each step. It needs a run with ``histograms=True``.

    The outer bins also take the few values that lie beyond them. Of many layers, 16 are drawn: the notable ones, and
    evenly spaced others. Of a long run, each column is the step of its stretch that has the largest value.

    Args:
        history: The run.
        source: ``"act"``, ``"act_grad"``, ``"grad"`` or ``"weight"``.
        include: Regular expressions for the layers to draw.
        exclude: Regular expressions for the layers to leave out.
    """
    history = as_history(history)
    peaks = Grid.of(history, f"{check_choice('source', source, SOURCES)}_inf", include, exclude)
    events = Events.of(history)
    notable = notable_layers(peaks, events.layers)[: _MOST_LAYERS // 2]
    others = [at for at in range(len(peaks.layers)) if at not in notable]
    spaced = np.linspace(0, len(others) - 1, min(len(others), _MOST_LAYERS - len(notable))).round().astype(int)
    layers = [peaks.layers[at] for at in sorted(notable + [others[at] for at in spaced])]
    steps = telling_steps(peaks, _MOST_STEPS)
    if not (distributions := read_distributions(history, source, layers, steps, _BINS)):
        raise NotRecordedError("Histograms were not recorded. They are recorded with `histograms=True`.")
    columns = min(len(layers), 3 if len(layers) in (5, 6, 9) else 4)
    rows = -(-len(layers) // columns)
    figure = style.new_figure(1.8 + 3.2 * columns, 1.0 + 2.2 * rows)
    marks: set[str] = set()
    for at, (name, distribution) in enumerate(zip(layers, distributions, strict=True)):
        axes = figure.add_subplot(rows, columns, at + 1)
        mesh = _draw(axes, np.array(steps), distribution)
        marks |= style.mark_edge(axes, "non-finite value", np.array(steps)[distribution.nonfinite], at_top=True)
        marks |= style.mark_events(axes, events) | ({"absent"} if np.ma.is_masked(mesh.get_array()) else set())
        style.label_time(axes, "step")
        axes.set_title(style.layer_label(name, 44), fontsize=8, pad=8)
        axes.set_ylabel(SOURCE_NOUNS[source] if at % columns == 0 else "")
        axes.tick_params(labelsize=8)
    figure.colorbar(mesh, ax=figure.axes, label="share of values in the bin", extend="max", aspect=15 * rows, pad=0.02)
    some = f", {len(layers)} of {len(peaks.layers)}" if len(layers) < len(peaks.layers) else ""
    figure.suptitle(f"Distribution of {SOURCE_NOUNS[source]}s by layer{some}")
    style.add_key(figure, marks)
    return figure


def _draw(axes: Any, steps: np.ndarray, distribution: Distribution) -> Any:
    """A step with nothing but non-finite values has its mark, and leaves its column to its neighbours."""
    kept = ~(distribution.nonfinite & np.isnan(distribution.shares[:, 0]))
    kept |= not kept.any()
    colours = colormaps[style.COLOURS].with_extremes(bad=style.SPECIAL_CELLS["absent"])
    edges = style.cell_edges(steps[kept]), np.linspace(distribution.low, distribution.high, _BINS + 1)
    axes.yaxis.set_major_formatter("{x:.3g}")
    shares = np.ma.masked_invalid(distribution.shares[kept].T)
    return axes.pcolormesh(*edges, shares, cmap=colours, norm=PowerNorm(0.5, 0, _FULL_COLOUR), rasterized=True)
