"""The figures of statistics over time."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lightning_gradwatch.plot import panels, style
from lightning_gradwatch.records.grid import Grid
from lightning_gradwatch.records.history import History, NotRecordedError, as_history, read_rows
from lightning_gradwatch.records.options import check_choice
from lightning_gradwatch.records.selection import Patterns, wrong
from lightning_gradwatch.records.stats import SHARES, SOURCES, SUMMARY, meaning_of

USUAL_UPDATE = 1e-3
_OVERVIEW = ("grad_l2", "act_rms", "weight_update_ratio", "act_near_zero")


def flow(
    history: History,
    stat: str = "grad_l2",
    kind: str = "heatmap",
    by: str = "step",
    *,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Figure:
    """One statistic of the whole network over time.

    Where several steps share a cell (in a long run, or by epoch), it shows their most extreme value.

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
    incidents = style.incident_times(history, by)
    axes: Any
    if kind == "3d":
        figure = style.new_figure(9, 6.5)
        axes = figure.add_subplot(projection="3d")
        axes.set_in_layout(False)  # older matplotlib misjudges the size of 3-D labels, and gives up on the layout
        marks = panels.ridges(axes, grid, by, incidents)
    elif kind == "lines":
        figure = style.new_figure(9, 4.8)
        axes = figure.add_subplot()
        marks = panels.lines(axes, grid, by, log=stat not in SHARES)
    else:
        height = min(max(1.8 + 0.16 * len(grid.layers), 3.2), 8.5)
        figure = style.new_figure(9, height)
        axes = figure.add_subplot()
        marks = panels.heatmap(axes, grid, by, (400, 600), most_names=42)
    if kind != "3d":
        style.mark_incidents(axes, incidents)
    axes.set_title(f"{stat}: {meaning_of(stat)}", pad=10, y=0.95 if kind == "3d" else None)
    style.add_key(figure, marks, bool(incidents))
    return figure


def stats(
    history: History, source: str = "act", smooth: float = 0.0, *, include: Patterns = None, exclude: Patterns = None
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
    incidents = style.incident_times(history)
    figure = style.new_figure(11, 4.4)
    marks: set[str] = set()
    for axes, grid, is_std in zip(figure.subplots(1, 2), grids, (False, True), strict=True):
        marks |= panels.lines(axes, grid, "step", log=is_std, with_legend=is_std)
        style.mark_incidents(axes, incidents)
        axes.set_title(grid.stat + (f", smoothed by {smooth:g}" if smooth else ""), pad=10)
    style.add_key(figure, marks, bool(incidents))
    return figure


def near_zero(history: History, source: str = "act", *, include: Patterns = None, exclude: Patterns = None) -> Figure:
    """The share of each layer's values that are at most 1% of its RMS, over time."""
    return flow(history, f"{check_choice('source', source, SOURCES)}_near_zero", include=include, exclude=exclude)


def updates(history: History, *, include: Patterns = None, exclude: Patterns = None) -> Figure:
    """How much each step changed each layer, relative to its weights, with a guide at the usual 1e-3."""
    figure = flow(history, "weight_update_ratio", "lines", include=include, exclude=exclude)
    axes = figure.axes[0]
    axes.axhline(USUAL_UPDATE, color="black", ls="dotted", lw=1.2)
    box = {"fc": "white", "ec": "none", "pad": 1, "alpha": 0.8}
    axes.text(0.99, USUAL_UPDATE, "usual", transform=axes.get_yaxis_transform(), ha="right", va="center", bbox=box)
    return figure


def overview(history: History, *, include: Patterns = None, exclude: Patterns = None) -> Figure:
    """One page: the loss, the total gradient norm, and a heatmap each of gradients, activations and updates."""
    history = as_history(history)
    recorded = history.stats
    chosen = [stat for stat in _OVERVIEW if stat in recorded] or recorded[:1] or _OVERVIEW[:1]
    grids = []
    for stat in chosen:
        try:
            grids.append(Grid.of(history, stat, include, exclude))
        except ValueError as error:  # a filter for ReLU layers leaves no gradients, and still has activations to show
            if isinstance(error, NotRecordedError) or (not grids and stat == chosen[-1]):
                raise
    incidents = style.incident_times(history)
    rows = (len(grids) + 1) // 2
    figure = style.new_figure(14, 2.8 + 3.8 * rows)
    cells = figure.add_gridspec(1 + rows, 2, height_ratios=[1] + [1.7] * rows)
    marks = _totals(figure.add_subplot(cells[0, 0]), figure.add_subplot(cells[0, 1]), history)
    for at, grid in enumerate(grids):
        axes = figure.add_subplot(cells[1 + at // 2, at % 2])
        marks |= panels.heatmap(axes, grid, "step", (250, 250), most_names=18)
        axes.set_title(grid.stat, pad=10)
    for axes in figure.axes:
        if axes.get_xlabel() == "step":
            style.mark_incidents(axes, incidents)
    style.add_key(figure, marks, bool(incidents))
    return figure


def _totals(loss_axes: Any, norm_axes: Any, history: History) -> set[str]:
    rows = list(read_rows(history))
    keys = sorted({key for row in rows for key in row.summary if key.startswith(f"{SUMMARY}grad_l2")})
    tables = (
        (loss_axes, "loss", {"loss": [row.loss for row in rows]}),
        (
            norm_axes,
            "total gradient norm",
            {key[len(SUMMARY) :]: [row.summary.get(key) for row in rows] for key in keys},
        ),
    )
    marks: set[str] = set()
    for axes, title, curves in tables:
        cells = np.array(list(curves.values()), object).reshape(len(curves), len(rows)).T
        present = np.not_equal(cells, np.array(None))
        if present.any():
            steps = np.array([row.step for row in rows])
            grid = Grid("grad_mean", steps, list(curves), np.where(present, cells, np.nan).astype(float), present)
            marks |= panels.lines(axes, grid, "step", log=axes is norm_axes, with_legend=False)
            if len(curves) > 1:
                axes.legend(axes.lines[: len(curves)], list(curves), fontsize=8)
        else:
            axes.text(0.5, 0.5, "not recorded", ha="center", transform=axes.transAxes)
        axes.set(xlabel="step", ylabel=title)
        axes.set_title(title, pad=10)
    return marks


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
