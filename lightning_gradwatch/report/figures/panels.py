"""The ways of drawing into one pair of axes. Each returns the names of the special marks that it used."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.history.stats import meaning_of
from lightning_gradwatch.report.figures import style
from lightning_gradwatch.report.grid import SPIKING, Envelope, Grid, chart_scale
from lightning_gradwatch.report.notable import Events, notable_layers
from lightning_gradwatch.report.scale import Scale

# Widening bad steps, so that they can be seen, may cover at most this share of the run.
_MOST_WIDENED = 0.05
_MOST_DOTS = 30


def heatmap(axes: Any, grid: Grid, by: str, pixels: tuple[int, int], most_names: int, events: Events) -> set[str]:
    marks = cells(axes, grid, pixels)
    colour_bar(axes.figure, axes, grid.scale, meaning_of(grid.stat))
    style.label_layers(axes.yaxis, grid.layers, most_names, notable_layers(grid, events.layers), events.layers)
    style.label_time(axes, by)
    return marks | style.mark_events(axes, events)


def cells(axes: Any, grid: Grid, pixels: tuple[int, int]) -> set[str]:
    """``pixels`` is a size that the axes surely have, so that each cell gets at least one."""
    scale, count = grid.scale, len(grid.layers)
    size = -(-count // pixels[1])
    values = (thin := grid.thinned(pixels[0]).grouped(size)).bridged().T
    special = np.select([np.isnan(values), (values == 0) & (scale.kind == "log")], [1, 0], -1)
    edges = style.cell_edges(thin.times), np.append(np.arange(0, count, size), count) - 0.5
    edges[0][[0, -1]] = grid.times[0] - 0.5, grid.times[-1] + 0.5
    ordinary = np.ma.masked_array(values.clip(scale.low, scale.high), special >= 0)
    axes.pcolormesh(*edges, ordinary, cmap=_colours(scale), norm=style.colour_norm(scale), rasterized=True)
    if (special >= 0).any():
        colours = ListedColormap(list(style.SPECIAL_CELLS.values()))
        axes.pcolormesh(*edges, np.ma.masked_less(special, 0), cmap=colours, vmin=-0.5, vmax=2.5, rasterized=True)
    axes.set(xlim=edges[0][[0, -1]], ylim=(count - 0.5, -0.5))
    if len(grid.patches):
        start, end, first, last = grid.patches.T
        least = np.ptp(edges[0]) * min(1.5 / pixels[0], _MOST_WIDENED / len(np.unique(start)))
        wider, taller = np.maximum(least - (end - start), 0) / 2, size / 2
        corners = [(x, y) for x in (start - wider, end + wider) for y in (first - taller, last + taller)]
        shapes = np.array([corners[at] for at in (0, 1, 3, 2)]).transpose(2, 0, 1)
        axes.add_collection(PolyCollection(list(shapes), fc=style.ALARM, lw=0, snap=False, zorder=3), autolim=False)
    found = {"zero": (special == 0).any(), "absent": not thin.present.all(), "non-finite": len(grid.patches)}
    return {name for name, is_there in found.items() if is_there}


def colour_bar(figure: Any, axes: Any, scale: Scale, label: str) -> Any:
    ends = ("neither", "min", "max", "both")[("down" in scale.beyond) + 2 * ("up" in scale.beyond)]
    label += f"\n(values go {scale.beyond})" if scale.beyond else ""
    colours = ScalarMappable(style.colour_norm(scale), _colours(scale))
    return figure.colorbar(colours, ax=axes, label=label, extend=ends, aspect=30, pad=0.02)


def highlighted(grids: Sequence[Grid], events: Events) -> list[str]:
    """The layers that get a colour of their own: all of a few, and the notable ones of many."""
    layers = list(dict.fromkeys(name for grid in grids for name in grid.layers))
    if len(layers) > len(style.LINE_COLOURS):
        notable = [grid.layers[at] for grid in reversed(grids) for at in notable_layers(grid, events.layers)]
        chosen = list(dict.fromkeys(notable))[: len(style.LINE_COLOURS)]
        layers = [name for name in layers if name in chosen]
    return layers


def lines(axes: Any, grid: Grid, by: str, events: Events, chosen: list[str], with_legend: bool = True) -> set[str]:
    """The ``chosen`` layers are named. The others form a grey band behind them."""
    grid, scale = grid.thinned(300), grid.scale
    zeros = (grid.values == 0) & (scale.kind == "log")
    values = np.where(zeros, np.nan, grid.values)
    legend = {}
    for at, name in enumerate(grid.layers):
        there = grid.present[:, at]  # a layer that is measured now and then still gets a line
        look: dict[str, Any] = {"color": style.BACKGROUND_LINE, "lw": 0.7, "zorder": 1.8}
        label = f"{len(grid.layers) - len(chosen):,} others"
        if name in chosen:
            look, label = {"color": style.LINE_COLOURS[chosen.index(name)], "lw": 1.5}, style.layer_label(name)
        line = values[there, at].clip(scale.low, scale.high)
        dots = name in chosen and there.sum() <= _MOST_DOTS
        legend[name if name in chosen else None] = (
            _line(axes, grid.times[there], line, grid.bad_times(at), dots, look),
            label,
        )
    style.set_value_axis(axes, scale)
    axes.set_ylabel(meaning_of(grid.stat) + (f"\n(values go {scale.beyond})" if scale.beyond else ""))
    style.label_time(axes, by)
    if with_legend:
        entries = zip(*(legend[name] for name in (*chosen, None) if name in legend), strict=True)
        axes.legend(*entries, title="layer", loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=8)
    marks = style.mark_edge(axes, "zero value", grid.times[zeros.any(axis=1)], at_top=False)
    if scale.beyond:
        marks |= style.mark_edge(axes, "off the scale", grid.times[(values < scale.low).any(axis=1)], at_top=False)
        marks |= style.mark_edge(axes, "off the scale", grid.times[(values > scale.high).any(axis=1)], at_top=True)
    return marks | style.mark_edge(axes, "non-finite value", _bad_times(grid), True) | style.mark_events(axes, events)


def curves(axes: Any, title: str, named: Mapping[str, Curve], events: Events) -> set[str]:
    """In a long run, a band shows the extremes of the steps that share a point."""
    scale = chart_scale(title, named)
    marks, handles = set(), []
    for at, curve in enumerate(named.values()):
        colour, (steps, *values, nonfinite) = style.LINE_COLOURS[at % len(style.LINE_COLOURS)], Envelope.of(curve, 500)
        mean, low, high = (each.clip(scale.low, scale.high) for each in values)
        width = 1.2 if at == len(named) - 1 else 2.4  # an equal curve that comes later does not hide it
        handles.append(_line(axes, steps, mean, nonfinite, len(steps) <= _MOST_DOTS, {"color": colour, "lw": width}))
        if (low < high).any():
            axes.fill_between(steps, low, high, color=colour, alpha=0.3, lw=0.8)
        marks |= style.mark_edge(axes, "non-finite value", nonfinite, at_top=True)
        marks |= style.mark_edge(axes, "off the scale", steps[values[2] > scale.high], at_top=True)
        marks |= style.mark_edge(axes, "off the scale", steps[(values[1] < scale.low) & (values[1] != 0)], at_top=False)
        if title in SPIKING:
            is_spike = np.isin(curve.steps, events.spikes)
            marks |= style.mark_spikes(axes, curve.steps[is_spike], curve.values[is_spike].clip(scale.low, scale.high))
    style.set_value_axis(axes, scale)
    axes.set_ylabel(title.replace(" norm", "\nnorm"))
    style.label_time(axes, "step")
    if len(named) > 1:
        axes.legend(handles, map(style.literal, named), fontsize=8)
    return marks | style.mark_events(axes, events)


def surface(axes: Any, grid: Grid, by: str, events: Events) -> set[str]:
    """A landscape over layers and time, on 3-D axes."""
    size, scale = -(-len(grid.layers) // 120), grid.scale
    thin = grid.thinned(50).grouped(size)
    values, norm = thin.bridged(), style.colour_norm(scale)
    shades = np.ma.filled(norm(np.nan_to_num(values, nan=scale.low).clip(scale.low, scale.high)), 0)
    heights = np.where(np.isnan(values), np.nan, shades)
    places, times = np.arange(len(thin.layers)) * float(size), thin.times.astype(float)
    # Each layer is a ribbon with two edges, so that no slope is invented between neighbours.
    ribbons = np.column_stack([places - 0.45 * size, places + 0.45 * size]).ravel()
    if len(times) == 1:
        times, heights = times + np.array([-0.5, 0.5]), heights.repeat(2, axis=0)
    heights = heights.repeat(2, axis=1)
    axes.computed_zorder = False
    if np.isfinite(heights).any():
        mesh = np.meshgrid(times, ribbons, indexing="ij")
        axes.plot_surface(*mesh, heights, rstride=1, cstride=1, cmap=_colours(scale), vmin=0, vmax=1, antialiased=False)
    marks, back = set(), len(grid.layers) - 0.5
    if len(bad := _bad_times(grid)):
        axes.plot(bad, np.full(len(bad), back), np.full(len(bad), 0.93), "x", color=style.ALARM, zorder=5)
        marks.add("non-finite value")
    marks |= style.mark_events_behind(axes, events, back)
    notable = notable_layers(grid, events.layers)
    style.label_layers(axes.yaxis, grid.layers, 12, notable, events.layers, ha="left", va="center")
    axes.set(xlabel=by, ylabel="", zlim=(0, 1), ylim=(-0.5, back))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    ticks = np.linspace(0, 1, 5)
    if scale.kind == "log":
        powers = MaxNLocator(6, integer=True).tick_values(*np.log10([scale.low, scale.high]))
        ticks = np.array([height for height in norm(np.power(10.0, powers)) if 0 <= height <= 1])
    axes.set_zticks(ticks)
    axes.zaxis.set_major_formatter(FuncFormatter(lambda height, _: f"{float(norm.inverse(height)):.3g}"))
    axes.zaxis.set_ticks_position("lower")
    axes.set_box_aspect((1.6, 1.5, 0.8), zoom=1.12)
    axes.view_init(elev=30, azim=-72)
    return marks


def _line(
    axes: Any, times: np.ndarray, values: np.ndarray, breaks: np.ndarray, dots: bool, look: dict[str, Any]
) -> Any:
    """A line that stops at each of ``breaks``. A point that this leaves alone becomes a dot."""
    breaks = np.sort(breaks[~np.isin(breaks, times)])
    places = times.searchsorted(breaks)
    times, values = np.insert(times.astype(float), places, breaks), np.insert(values, places, np.nan)
    known = np.pad(~np.isnan(values), 1)
    marked = known[1:-1] & (dots | ~(known[:-2] | known[2:]))
    return axes.plot(times, values, marker="." if marked.any() else "", markevery=marked.tolist() or None, **look)[0]


def _colours(scale: Scale) -> Any:
    return colormaps[style.SIGNED_COLOURS if scale.kind == "signed" else style.COLOURS]


def _bad_times(grid: Grid) -> np.ndarray:
    """Both ends of each patch, and the times of the cells between them."""
    half = np.minimum(grid.patches[:, 1] - grid.patches[:, 0], 1) / 2
    within = grid.times[(grid.present & np.isnan(grid.values)).any(axis=1)]
    return np.unique(np.concatenate([grid.patches[:, 0] + half, grid.patches[:, 1] - half, within]))
