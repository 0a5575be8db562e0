"""Two runs in one figure."""

import textwrap

from matplotlib.figure import Figure

from lightning_gradwatch.history.files import run_name
from lightning_gradwatch.history.options import Patterns
from lightning_gradwatch.history.reader import HistoryReader, as_history
from lightning_gradwatch.report import comparison
from lightning_gradwatch.report.figures import panels, style
from lightning_gradwatch.report.grid import selected
from lightning_gradwatch.report.notable import Events, notable_layers
from lightning_gradwatch.report.pairs import layer_pairs, pair_of
from lightning_gradwatch.report.ratios import both_curves, ratio_grid


def compare(a: HistoryReader, b: HistoryReader, *, include: Patterns = None, exclude: Patterns = None) -> Figure:
    """The curves of two runs, and their ratio in each layer for the statistic in which they first part.

    Raises:
        ValueError: If the runs have no layer or no step in common.
    """
    a, b = as_history(a), as_history(b)
    difference = comparison.compare(a, b)
    stats = [pair.stat for pair in layer_pairs(a, b)]
    stat = next((each for each in (difference and difference.stat, "grad_l2", *stats) if each in stats), None)
    pair = pair_of(stat, selected(a[stat], stat, include, exclude), b[stat]) if stat else None
    charts = both_curves(a, b, (f"first: {run_name(a.path)}", f"second: {run_name(b.path)}"))
    heights = [1.3] * len(charts) + ([min(max(0.14 * len(pair.layers), 2), 6)] if pair else [])
    figure = style.new_figure(11, sum(heights) + 1.8)
    column = figure.subplots(max(len(heights), 1), sharex=True, squeeze=False, height_ratios=heights or None)[:, 0]
    marks: set[str] = set()
    incidents = sorted({incident.step for history in (a, b) for incident in history.incidents})
    for axes, (title, named) in zip(column, charts.items(), strict=False):
        marks |= panels.curves(axes, title, named, Events(incidents) if axes is column[0] else Events())
        if axes is not column[0] and axes.get_legend():
            axes.get_legend().remove()
    if pair:
        grid, axes = ratio_grid(pair), column[-1]
        parted = difference.layers if difference and 2 * len(difference.layers) <= len(pair.layers) else ()
        marks |= panels.cells(axes, grid, (400, 400))
        bar = panels.colour_bar(figure, axes, grid.scale, f"{pair.stat}, second run / first run")
        powers = range(int(grid.scale.low), int(grid.scale.high) + 1)
        bar.set_ticks(list(powers), labels=[f"1/{10**-power}" if power < 0 else f"{10**power}" for power in powers])
        style.label_layers(axes.yaxis, grid.layers, 44, notable_layers(grid, parted), parted)
        style.label_time(axes, "step")
    for axes in column:
        axes.label_outer()
        if difference:
            axes.axvline(difference.step, color="black", ls="dashed", lw=1, zorder=4)
    verdict = str(difference or comparison.ALIKE)
    figure.suptitle("\n".join(map(style.literal, textwrap.wrap(verdict, 125, max_lines=5))), fontsize=10)
    style.add_key(figure, marks)
    return figure
