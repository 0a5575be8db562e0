"""The figures of statistics over time."""

import textwrap
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lightning_gradwatch.history.files import run_name
from lightning_gradwatch.history.options import Patterns, check_choice, wrong
from lightning_gradwatch.history.reader import HistoryReader, NotRecordedError, as_history
from lightning_gradwatch.history.stats import SOURCES, TERM_STATS, meaning_of
from lightning_gradwatch.report.figures import panels, style
from lightning_gradwatch.report.grid import Grid, by_title
from lightning_gradwatch.report.notable import Events
from lightning_gradwatch.report.verdict import story_of

USUAL_UPDATE = 1e-3
# The overview shows the first four of these that a run has.
_OVERVIEW = ("grad_l2", "act_rms", "weight_update_ratio", "attn_logit_max", "act_near_zero")


def flow(
    history: HistoryReader,
    stat: str = "grad_l2",
    kind: str = "heatmap",
    by: str = "step",
    *,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Figure:
    """One statistic of the whole network over time.

    Where several steps share a cell (in a long run, or by epoch), it shows their most extreme value. Of many
    layers, those that an incident or a finding names, and those that stand out, are the ones that get a label.

    Args:
        history: The run.
        stat: Any recorded statistic.
        kind: ``"heatmap"``, ``"3d"`` or ``"lines"``.
        by: ``"step"`` or ``"epoch"``.
        include: Regular expressions for the layers to draw.
        exclude: Regular expressions for the layers to leave out.
    """
    check_choice("kind", kind, ("heatmap", "3d", "lines"))
    history = as_history(history)
    grid = Grid.of(history, stat, include, exclude, check_choice("by", by, ("step", "epoch")))
    events = Events.of(history, by)
    axes: Any
    if kind == "3d":
        figure = style.new_figure(10.5, 7)
        axes = figure.add_axes((0.05, 0.04, 0.68, 0.95), projection="3d")
        axes.set_in_layout(False)  # older matplotlib misjudges the size of 3-D labels, and gives up on the layout
        axes.patch.set_visible(False)
        figure.add_subplot().set_axis_off()  # the layout needs something to arrange
        marks = panels.surface(axes, grid, by, events)
    elif kind == "lines":
        figure = style.new_figure(11, 4.8)
        axes = figure.add_subplot()
        marks = panels.lines(axes, grid, by, events, panels.highlighted([grid], events))
    else:
        figure = style.new_figure(10.5, min(max(1.8 + 0.15 * len(grid.layers), 3.2), 9))
        axes = figure.add_subplot()
        marks = panels.heatmap(axes, grid, by, (400, 600), 50, events)
    figure.suptitle(f"{stat}: {meaning_of(stat)}")
    style.add_key(figure, marks)
    return figure


def curves(history: HistoryReader) -> Figure:
    """The loss and the total gradient norm with their spikes, the rate, the loss scale and the share clipped."""
    history = as_history(history)
    if not (charts := by_title(history.curves)):
        raise NotRecordedError("No curve was recorded, because the run has no step yet.")
    figure, events = style.new_figure(9, 0.9 + 1.9 * len(charts)), Events.of(history)
    marks: set[str] = set()
    column = figure.subplots(len(charts), sharex=True, squeeze=False)[:, 0]
    for axes, (title, named) in zip(column, charts.items(), strict=True):
        marks |= panels.curves(axes, title, named, events)
        axes.label_outer()
    style.add_key(figure, marks)
    return figure


def stats(
    history: HistoryReader,
    source: str = "act",
    smooth: float = 0.0,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Figure:
    """The mean and the standard deviation of each layer over time.

    Args:
        history: The run.
        source: ``"act"``, ``"act_grad"``, ``"grad"`` or ``"weight"``.
        smooth: The weight of the past in an exponential moving average, from 0 (none) to below 1.
        include: Regular expressions for the layers to draw.
        exclude: Regular expressions for the layers to leave out.
    """
    check_choice("source", source, SOURCES)
    if isinstance(smooth, bool) or not isinstance(smooth, int | float) or not 0 <= smooth < 1:
        raise wrong("smooth", smooth, "a number from 0 to below 1")
    history = as_history(history)
    grids = [
        _smoothed(Grid.of(history, f"{source}_{measure}", include, exclude), smooth) for measure in ("mean", "std")
    ]
    events, figure = Events.of(history), style.new_figure(13, 4.4)
    chosen = panels.highlighted(grids, events)
    marks: set[str] = set()
    for axes, grid in zip(figure.subplots(1, 2), grids, strict=True):
        marks |= panels.lines(axes, grid, "step", events, chosen, with_legend=grid is grids[-1])
        axes.set_title(grid.stat + (f", smoothed by {smooth:g}" if smooth else ""), pad=10)
    style.add_key(figure, marks)
    return figure


def terms(history: HistoryReader) -> Figure:
    """Each term of ``loss_terms``: its value, the norm of its gradient, and that gradient's cosine with the sum's."""
    history = as_history(history)
    grids = [Grid.of(history, stat) for stat in TERM_STATS if stat in history or stat == TERM_STATS[0]]
    events, figure = Events.of(history), style.new_figure(10, 0.9 + 2.3 * len(grids))
    chosen = panels.highlighted(grids, events)
    marks: set[str] = set()
    for axes, grid in zip(figure.subplots(len(grids), sharex=True, squeeze=False)[:, 0], grids, strict=True):
        marks |= panels.lines(axes, grid, "step", events, chosen, with_legend=grid is grids[0])
        axes.set(ylabel=grid.stat, title=meaning_of(grid.stat))
        axes.label_outer()
    figure.axes[0].get_legend().set_title("term")  # type: ignore[union-attr]
    style.add_key(figure, marks)
    return figure


def near_zero(
    history: HistoryReader, source: str = "act", *, include: Patterns = None, exclude: Patterns = None
) -> Figure:
    """The share of each layer's values that are at most 1% of its RMS, over time."""
    return flow(history, f"{check_choice('source', source, SOURCES)}_near_zero", include=include, exclude=exclude)


def updates(history: HistoryReader, *, include: Patterns = None, exclude: Patterns = None) -> Figure:
    """How much each step changed each layer, relative to its weights, with a guide at the usual 1e-3."""
    figure = flow(history, "weight_update_ratio", "lines", include=include, exclude=exclude)
    axes = figure.axes[0]
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, USUAL_UPDATE / 2), max(high, USUAL_UPDATE * 2))
    axes.axhline(USUAL_UPDATE, color="black", ls="dotted", lw=1.2)
    box = {"fc": "white", "ec": "none", "pad": 1, "alpha": 0.8}
    axes.text(0.99, USUAL_UPDATE, "usual", transform=axes.get_yaxis_transform(), ha="right", va="center", bbox=box)
    return figure


def overview(history: HistoryReader, *, include: Patterns = None, exclude: Patterns = None) -> Figure:
    """One page: the verdict, the loss, the total norm, and a heatmap each of gradients, activations and updates."""
    history = as_history(history)
    recorded = history.stats
    chosen = [stat for stat in _OVERVIEW if stat in recorded][:4] or recorded[:1]
    if not (chosen or history.curves):
        raise NotRecordedError("Nothing was recorded, because the run has no step yet.")
    grids = []
    for stat in chosen:
        try:
            grids.append(Grid.of(history, stat, include, exclude))
        except ValueError as error:  # a filter for ReLU layers leaves no gradients, and still has activations to show
            if isinstance(error, NotRecordedError) or (not grids and stat == chosen[-1]):
                raise
    events, charts, rows = Events.of(history), by_title(history.curves), (len(grids) + 1) // 2
    figure = style.new_figure(16, 2.8 + 4 * rows)
    cells = figure.add_gridspec(1 + rows, 2, height_ratios=[1] + [1.9] * rows)
    marks: set[str] = set()
    for at, title in enumerate(("loss", "total gradient norm")):
        axes = figure.add_subplot(cells[0, at], title=title, xlabel="step")
        if title in charts:
            marks |= panels.curves(axes, title, charts[title], events)
            axes.set_ylabel("")
        else:
            axes.text(0.5, 0.5, "not recorded", ha="center", transform=axes.transAxes)
    for at, grid in enumerate(grids):
        axes = figure.add_subplot(cells[1 + at // 2, at % 2])
        marks |= panels.heatmap(axes, grid, "step", (250, 250), 24, events)
        axes.set_title(grid.stat, pad=10)
        axes.set_facecolor(style.SPECIAL_CELLS["absent"])  # the curves may go on after the last measured step
    curve_steps = [curve.steps for named in charts.values() for curve in named.values()]
    steps = np.concatenate([*curve_steps, *(grid.times for grid in grids), events.incidents, events.findings])
    if any(grid.times[0] > steps.min() or grid.times[-1] < steps.max() for grid in grids):
        marks.add("absent")
    for axes in figure.axes:
        if axes.get_xlabel() == "step":
            axes.set_xlim(steps.min() - 0.5, steps.max() + 0.5)
    verdict = " ".join([f"{run_name(history.path)}.", *story_of(history)])
    figure.suptitle("\n".join(map(style.literal, textwrap.wrap(verdict, 160, max_lines=4))), fontweight="bold")
    style.add_key(figure, marks)
    return figure


def _smoothed(grid: Grid, weight: float) -> Grid:
    """Absent and non-finite cells stay as they are, and do not enter the average."""
    if not weight:
        return grid
    values = grid.values.copy()
    total, mass = np.zeros((2, len(grid.layers)))
    for row in values:
        known = np.isfinite(row)
        total[known] = weight * total[known] + row[known]
        mass[known] = weight * mass[known] + 1
        row[known] = total[known] / mass[known]
    return replace(grid, values=values)
