"""The three ways of drawing a grid into one pair of axes. Each returns the special marks that it used."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lightning_gradwatch.plot import style
from lightning_gradwatch.records.grid import Grid
from lightning_gradwatch.records.stats import SHARES, SIGNED, meaning_of

# Beyond this, matplotlib's own arithmetic on a log axis overflows.
_WIDEST = 1e100


def heatmap(axes: Any, grid: Grid, by: str, pixels: tuple[int, int], most_names: int) -> set[str]:
    """``pixels`` is a size that the axes surely have, so that each cell gets at least one."""
    grid = grid.thinned(*pixels)
    values, is_share = np.abs(grid.values.T), grid.stat in SHARES
    special = np.select([~grid.present.T, ~np.isfinite(values), (values == 0) & (not is_share)], [1, 2, 0], -1)
    ordinary = np.ma.masked_array(np.clip(values, 1 / _WIDEST, _WIDEST), special >= 0)
    norm = Normalize(0, 1) if is_share else LogNorm(*_range(ordinary.compressed()))
    edges = style.cell_edges(grid.times), np.arange(len(grid.layers) + 1) - 0.5
    mesh = axes.pcolormesh(*edges, ordinary, cmap=style.COLOURS, norm=norm, rasterized=True)
    if (special >= 0).any():
        colours = ListedColormap(list(style.SPECIAL_CELLS.values()))
        axes.pcolormesh(*edges, np.ma.masked_less(special, 0), cmap=colours, vmin=-0.5, vmax=2.5, rasterized=True)
    axes.figure.colorbar(mesh, ax=axes, label=_log_label(grid.stat), aspect=30, pad=0.02)
    axes.invert_yaxis()
    style.label_layers(axes.yaxis, grid.layers, most_names)
    style.label_time(axes, by)
    return {name for code, name in enumerate(style.SPECIAL_CELLS) if (special == code).any()}


def lines(axes: Any, grid: Grid, by: str, log: bool, with_legend: bool = True) -> set[str]:
    """A few layers get a legend. Many are coloured by depth."""
    grid = grid.thinned(300)
    values = np.clip(np.abs(grid.values) if log else grid.values, -_WIDEST, _WIDEST)
    finite = np.isfinite(grid.values)
    drawn = finite & (values > 0) if log else finite
    label, names = style.layer_labels(grid.layers)
    few = len(names) <= len(style.LINE_COLOURS)
    depth = ScalarMappable(Normalize(0, max(len(names) - 1, 1)), style.COLOURS)
    handles = []
    for at in range(len(names)):
        there = grid.present[:, at]  # a layer that is measured now and then still gets a line
        colour = style.LINE_COLOURS[at] if few else depth.to_rgba(np.array(at))
        marker = "." if there.sum() <= 30 and len(names) <= 50 else ""
        line = np.where(drawn[there, at], values[there, at], np.nan)
        handles += axes.plot(grid.times[there], line, color=colour, lw=1.4 if few else 0.8, marker=marker, ms=4)
    if log and drawn.any():
        axes.set_yscale("log")
    axes.set_ylabel(_log_label(grid.stat) if log else meaning_of(grid.stat))
    axes.grid(alpha=0.25)
    style.label_time(axes, by)
    if with_legend and few:
        axes.legend(handles, names, title=label, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    elif with_legend:
        bar = axes.figure.colorbar(depth, ax=axes, aspect=30, pad=0.02)
        style.label_layers(bar.ax.yaxis, grid.layers, 10)
        bar.ax.invert_yaxis()
    marks = set()
    for name, cells, height, marker, colour in (
        ("zero value", finite & ~drawn, 0.02, "o", "black"),
        ("non-finite value", grid.present & ~finite, 0.96, "x", style.ALARM),
    ):
        if (times := grid.times[cells.any(axis=1)]).size:
            edge = axes.get_xaxis_transform()
            axes.plot(times, np.full(len(times), height), marker, color=colour, mfc="white", ms=5, transform=edge)
            marks.add(name)
    return marks


def ridges(axes: Any, grid: Grid, by: str, incidents: list[int]) -> set[str]:
    """One line across the layers for each time, on 3-D axes."""
    grid = grid.thinned(40, 250)
    finite, is_share = np.isfinite(grid.values), grid.stat in SHARES
    drawn = finite & ((grid.values != 0) | is_share)
    heights = np.where(drawn, grid.values, np.nan)
    low, high = 0.0, 1.0
    if not is_share:
        heights = np.log10(np.abs(heights))
        low, high = np.log10(_range(np.abs(grid.values[drawn])))
        axes.zaxis.set_major_formatter(FuncFormatter(lambda power, _: f"{10**power:.2g}"))
        axes.zaxis.set_major_locator(MaxNLocator(6, integer=True))
    places = np.arange(len(grid.layers))
    for time, row, shade in zip(grid.times, heights, np.linspace(0, 0.92, len(heights)), strict=True):
        marker = "." if len(places) <= 12 else ""
        axes.plot(places, np.full(len(places), time), row, color=colormaps[style.COLOURS](shade), lw=1.1, marker=marker)
    marks = set()
    for name, cells, height, marker, colour in (
        ("zero value", finite & ~drawn, low, "o", "black"),
        ("non-finite value", grid.present & ~finite, high, "x", style.ALARM),
    ):
        if cells.any():
            at, place = np.nonzero(cells)
            axes.plot(place, grid.times[at], np.full(len(at), height), marker, color=colour, mfc="white", ms=4)
            marks.add(name)
    for time in incidents[:20]:
        axes.plot(
            [0, places[-1]], [time] * 2, [low] * 2, color=style.ALARM, ls="dashed", marker="v", mec="black", mew=0.5
        )
    style.label_layers(axes.xaxis, grid.layers, 8, rotation=25, ha="right", va="center", rotation_mode="anchor")
    axes.xaxis.labelpad = 38
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set_ylabel(by, labelpad=10)
    axes.set_zlabel(_log_label(grid.stat), labelpad=10)
    axes.set_zlim(low, high)
    axes.set_box_aspect((1.5, 1.2, 0.9), zoom=0.88)
    axes.view_init(elev=24, azim=-62)
    return marks


def _range(values: np.ndarray) -> tuple[float, float]:
    """Limits for a log scale, at least a factor of two apart."""
    low, high = np.clip([values.min(), values.max()], 1 / _WIDEST, _WIDEST) if values.size else (1.0, 1.0)
    return (low, high) if high >= 2 * low else (low / 1.5, high * 1.5)


def _log_label(stat: str) -> str:
    return meaning_of(stat) + (" (magnitude)" if stat in SIGNED else "")
