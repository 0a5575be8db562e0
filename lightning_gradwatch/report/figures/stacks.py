"""Repeated blocks, folded into a grid of block by role."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_gradwatch.history.options import Patterns
from lightning_gradwatch.history.reader import HistoryReader, as_history, read_layers
from lightning_gradwatch.history.stats import meaning_of
from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.report.blocks import Stack, find_stacks
from lightning_gradwatch.report.figures import panels, style
from lightning_gradwatch.report.grid import Grid
from lightning_gradwatch.report.notable import Events

_MOST_COLUMNS = 12
_MOST_ROLES = 48


def blocks(
    history: HistoryReader, stat: str = "grad_l2", *, include: Patterns = None, exclude: Patterns = None
) -> Figure:
    """One row for each repeated block, and one column for each role in it. Each cell shows its layer over time.

    Blocks are told by the numbers in layer names, as in ``layers.3.mlp``. Layers outside any block are left out.

    Raises:
        ValueError: If no block repeats.
    """
    history = as_history(history)
    grid, events = Grid.of(history, stat, include, exclude), Events.of(history)
    known = {layer.name: layer for layer in read_layers(history)}
    if not (stacks := find_stacks([known[name] for name in grid.layers])):
        raise ValueError(f"No block repeats among the layers {listing(grid.layers, 8)}. `plot.flow` shows any layers.")
    every = [(stack, role) for stack in stacks for role in range(len(stack.roles))]
    bands: list[tuple[Stack, list[int]]] = []
    for stack, role in every[:_MOST_ROLES]:
        if role % _MOST_COLUMNS == 0:
            bands.append((stack, []))
        bands[-1][1].append(role)
    columns = max(len(roles) for _, roles in bands)
    heights = [min(0.3 * len(stack.blocks), 6) + 0.2 for stack, _ in bands]
    figure = style.new_figure(3.4 + max(1.2 * columns, 5), max(sum(heights) + 0.9 * len(bands) + 0.9, 3.4))
    places = figure.add_gridspec(len(bands), columns, height_ratios=heights, wspace=0)
    marks: set[str] = set()
    for row, (stack, roles) in enumerate(bands):
        for column, role in enumerate(roles):
            axes = figure.add_subplot(places[row, column])
            marks |= _draw_role(axes, grid, stack, role, events)
            style.label_layers(axes.yaxis, stack.blocks, 40)
            axes.set(ylabel="" if column else "block", xlabel="step" if row == len(bands) - 1 else "")
            axes.tick_params(labelsize=7, left=not column, labelleft=not column)
    panels.colour_bar(figure, figure.axes, grid.scale, meaning_of(stat))
    some = f" ({_MOST_ROLES} of {len(every)} roles; `include` chooses others)" if len(every) > _MOST_ROLES else ""
    figure.suptitle(f"{stat} by block and role{some}")
    style.add_key(figure, marks)
    return figure


def _draw_role(axes: Any, grid: Grid, stack: Stack, role: int, events: Events) -> set[str]:
    places = np.array([row[role] for row in stack.cells])
    patches = [
        (start, end, block, block)
        for block, place in enumerate(places)
        for start, end, _, _ in grid.patches[(grid.patches[:, 2] <= place) & (place <= grid.patches[:, 3])]
    ]
    present = grid.present[:, places] & (places >= 0)
    values = np.where(present, grid.values[:, places], np.nan)
    own = replace(grid, layers=stack.blocks, values=values, present=present, patches=np.reshape(patches, (-1, 4)))
    marks = panels.cells(axes, own, (80, 400))
    if len(places) <= 40:
        axes.hlines(np.arange(len(places) - 1) + 0.5, *axes.get_xlim(), "white", lw=1.5, zorder=4)
    name = style.layer_label(stack.roles[role], 36)
    axes.set_title(name.replace(".", ".\n", 1) if "." in name else name.replace("_", "_\n", 1), fontsize=8, pad=8)
    if any(grid.layers[place] in events.layers for place in places if place >= 0):
        axes.title.set(color=style.ALARM, fontweight="bold")
    axes.xaxis.set_major_locator(MaxNLocator(2, integer=True, min_n_ticks=1))
    return marks | style.mark_events(axes, events, lines=False)
