"""What all figures share: the canvas, the colours, and how layers and incidents are marked."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from lightning_gradwatch.records.grid import without_common_prefix
from lightning_gradwatch.records.history import History
from lightning_gradwatch.records.wording import printable

# Viridis, and the palette of Okabe and Ito, stay distinct under the common kinds of colour blindness.
COLOURS = "viridis"
LINE_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000", "#999999", "#F0E442")
ALARM = "#D55E00"
SPECIAL_CELLS = {"zero": "#FFFFFF", "absent": "#BBBBBB", "non-finite": ALARM}

_LONGEST_NAME = 36


class Picture(Figure):
    """A figure that pyplot does not keep, and that a notebook shows all the same."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def new_figure(width: float, height: float) -> Figure:
    figure = Picture(figsize=(width, height), dpi=100, layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def literal(text: str) -> str:
    """Matplotlib would read what stands between two dollar signs as a formula."""
    return printable(text).replace("$", r"\$")


def layer_labels(layers: Sequence[str]) -> tuple[str, list[str]]:
    """An axis label, and a short name for each layer."""
    prefix, names = without_common_prefix(layers)
    return "layer" + (f" (in {_shortened(prefix[:-1])})" if prefix else ""), [_shortened(name) for name in names]


def label_layers(axis: Any, layers: Sequence[str], most: int, **text: Any) -> None:
    label, names = layer_labels(layers)
    ticks = range(0, len(names), -(-len(names) // most))
    axis.set_ticks(ticks, [names[tick] for tick in ticks], **{"fontsize": 8} | text)
    axis.set_label_text(label)


def label_time(axes: Any, by: str) -> None:
    axes.set_xlabel(by)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def cell_edges(times: np.ndarray) -> np.ndarray:
    if len(times) == 1:
        return times[0] + np.array([-0.5, 0.5])
    middles = (times[1:] + times[:-1]) / 2
    return np.concatenate([[2 * times[0] - middles[0]], middles, [2 * times[-1] - middles[-1]]])


def incident_times(history: History, by: str = "step") -> list[int]:
    return sorted({getattr(incident, by) for incident in history.incidents})


def mark_incidents(axes: Any, times: Sequence[int]) -> None:
    """A triangle above the axes, and a line through them unless there are so many that lines would hide the data."""
    if times:
        top = axes.get_xaxis_transform()
        axes.plot(
            times, [1] * len(times), "v", color=ALARM, mec="black", mew=0.5, transform=top, clip_on=False, zorder=5
        )
        if len(times) <= 20:
            axes.vlines(times, 0, 1, ALARM, "dashed", linewidth=1, transform=top)
        low, high = axes.get_xlim()
        axes.set_xlim(min(low, times[0] - 0.5), max(high, times[-1] + 0.5))


def add_key(figure: Figure, marks: set[str], has_incidents: bool) -> None:
    """A legend for the special cells and markers that the figure really has."""
    handles: list[Any] = [
        Patch(fc=colour, ec="0.3", label=name) for name, colour in SPECIAL_CELLS.items() if name in marks
    ]
    for name, marker, colour in (("zero value", "o", "black"), ("non-finite value", "x", ALARM)):
        if name in marks:
            handles.append(Line2D([], [], ls="none", marker=marker, color=colour, mfc="white", label=name))
    if has_incidents:
        handles.append(Line2D([], [], color=ALARM, ls="dashed", marker="v", mec="black", mew=0.5, label="incident"))
    if handles:
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=9)


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return literal(name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}")
