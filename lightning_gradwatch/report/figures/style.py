"""What all figures share: the canvas, the colours, and how layers and events are marked."""

import io
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm, Normalize, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from lightning_gradwatch.history.stats import shown_name
from lightning_gradwatch.history.wording import printable, shortened
from lightning_gradwatch.report.notable import Events
from lightning_gradwatch.report.scale import Scale

# Viridis, and the palette of Okabe and Ito, stay distinct under the common kinds of colour blindness.
COLOURS, SIGNED_COLOURS = "viridis", "PRGn"
LINE_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000")
ALARM, NOTICE, BACKGROUND_LINE = "#D55E00", "#9B3FB5", "#C4C4C4"
SPECIAL_CELLS = {"zero": "#FFFFFF", "absent": "#BBBBBB", "non-finite": ALARM}

_LONGEST_NAME, _LONGEST_KEY = 48, 80
# More lines than this would hide the data.
_MOST_EVENT_LINES = 20
_MARKERS = {
    "zero value": {"marker": "o", "color": "black", "mfc": "white"},
    "non-finite value": {"marker": "x", "color": ALARM},
    "spike": {"marker": "^", "color": "black", "mfc": "#F0E442"},
    "off the scale": {"marker": "d", "color": "black", "mfc": "white"},
}
_EVENTS = {
    "incident": (ALARM, "v", "dashed"),
    "rolled back to": (ALARM, "<", "dotted"),
    "finding": (NOTICE, "D", "dotted"),
}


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


def layer_label(layer: str, most: int = _LONGEST_NAME) -> str:
    """The name that messages use."""
    return shortened(printable(shown_name(layer)), most).replace("$", r"\$")


def label_layers(
    axis: Any, layers: Sequence[str], most: int, notable: Sequence[int] = (), blamed: Collection[str] = (), **text: Any
) -> None:
    """As many names as fit, the notable ones first."""
    room = -(-len(layers) // most)
    ticks: list[int] = []
    for place in (*notable, *range(len(layers))):
        if all(abs(place - tick) >= room for tick in ticks):
            ticks.append(place)
    ticks.sort()
    axis.set_ticks(ticks, [layer_label(layers[tick]) for tick in ticks], **{"fontsize": 8} | text)
    for tick, label in zip(ticks, axis.get_ticklabels(), strict=True):
        if layers[tick] in blamed:
            label.set(color=ALARM, fontweight="bold")
    axis.set_label_text("layer")


def label_time(axes: Any, by: str) -> None:
    axes.set_xlabel(by)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def cell_edges(times: np.ndarray) -> np.ndarray:
    """Each cell reaches halfway to its neighbours, and the outer ones no further than their own step."""
    return np.concatenate([[times[0] - 0.5], (times[1:] + times[:-1]) / 2, [times[-1] + 0.5]])


def colour_norm(scale: Scale) -> Normalize:
    if scale.kind == "log":
        return LogNorm(scale.low, scale.high)
    if scale.kind == "signed" and scale.high > 10 * scale.knee:
        return SymLogNorm(_power_of_ten(scale.knee), vmin=scale.low, vmax=scale.high)
    return Normalize(scale.low, scale.high)


def set_value_axis(axes: Any, scale: Scale) -> None:
    if scale.kind == "log":
        margin = (scale.high / scale.low) ** 0.04
        axes.set(yscale="log", ylim=(scale.low / margin, scale.high * margin))
        axes.yaxis.set_minor_formatter(NullFormatter())
        if scale.high < 100 * scale.low:  # it may hold one power of ten, which would not tell the size of anything
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=9))
            axes.yaxis.set_major_formatter("{x:g}")
    elif scale.kind == "signed" and scale.high > 100 * scale.knee:
        axes.set_yscale("symlog", linthresh=_power_of_ten(scale.knee))
        axes.set_ylim(1.5 * scale.low, 1.5 * scale.high)
    else:
        margin = (scale.high - scale.low) * 0.04
        axes.set_ylim(scale.low - margin, scale.high + margin)
    axes.grid(alpha=0.25)


def mark_edge(axes: Any, name: str, times: np.ndarray, at_top: bool) -> set[str]:
    """Mark the times of values that have no place on the axis. Returns the name, for the key, if there are any."""
    if not len(times):
        return set()
    heights = np.full(len(times), 0.96 if at_top else 0.03)
    axes.plot(times, heights, ls="none", ms=5, transform=axes.get_xaxis_transform(), zorder=4, **_MARKERS[name])
    return {name}


def mark_spikes(axes: Any, steps: np.ndarray, values: np.ndarray) -> set[str]:
    if len(steps):
        axes.plot(steps, values, ls="none", ms=5, mew=0.6, zorder=4, **_MARKERS["spike"])
    return {"spike"} if len(steps) else set()


def mark_events(axes: Any, events: Events, lines: bool = True) -> set[str]:
    """A marker above the axes for each incident and finding, and a line through them. Returns names for the key."""
    marks, top = set(), axes.get_xaxis_transform()
    for name, times, (colour, marker, dashes) in _present(events):
        low, high = axes.get_xlim()
        few = len(times) <= _MOST_EVENT_LINES
        look = {"marker": marker, "mec": "black", "mew": 0.5} if few else {"marker": "|", "mew": 0.5}
        axes.plot(times, [1] * len(times), ls="none", color=colour, transform=top, clip_on=False, zorder=5, **look)
        if few and lines:
            axes.vlines(times, 0, 1, colour, dashes, linewidth=1, transform=top)
        axes.set_xlim(min(low, times[0] - 0.5), max(high, times[-1] + 0.5))
        marks.add(name)
    return marks


def mark_events_behind(axes: Any, events: Events, back: float) -> set[str]:
    """The same on the back wall of 3-D axes."""
    marks = set()
    for name, times, (colour, marker, dashes) in _present(events):
        for time in times[:: -(-len(times) // _MOST_EVENT_LINES)]:
            look = {"ls": dashes, "lw": 1, "marker": marker, "markevery": [1], "mec": "black", "mew": 0.5}
            axes.plot([time] * 2, [back] * 2, [0, 1], color=colour, zorder=0, **look)
        marks.add(name)
    return marks


def _present(events: Events) -> Iterator[tuple[str, Sequence[int], tuple[str, str, str]]]:
    """Each sort of event that the run has, with its name in the key, its times and its look."""
    if events.findings:
        yield f"finding: {', '.join(events.kinds)}", events.findings, _EVENTS["finding"]
    if events.incidents:
        yield "incident", events.incidents, _EVENTS["incident"]
    if events.targets:
        yield "rolled back to", events.targets, _EVENTS["rolled back to"]


def add_key(figure: Figure, marks: set[str]) -> None:
    """A legend for the special cells and markers that the figure really has."""
    handles: list[Any] = [Patch(fc=colour, ec="0.3", label=name) for name, colour in SPECIAL_CELLS.items()]
    handles += [Line2D([], [], ls="none", label=name, **look) for name, look in _MARKERS.items()]  # type: ignore[arg-type]
    for name, (colour, marker, dashes) in _EVENTS.items():
        handles.append(Line2D([], [], color=colour, ls=dashes, marker=marker, mec="black", mew=0.5, label=name))  # type: ignore[arg-type]
    by_name = {mark.partition(":")[0]: literal(shortened(mark, _LONGEST_KEY)) for mark in marks}
    if handles := [handle for handle in handles if handle.get_label() in by_name]:
        labels = [by_name[handle.get_label()] for handle in handles]
        figure.legend(handles, labels, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=9)


def _power_of_ten(value: float) -> float:
    return float(10 ** np.ceil(np.log10(value)))
