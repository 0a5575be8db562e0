"""A run as one HTML page: a file that works offline, and the content of the TensorBoard tab."""

import base64
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gradwatch.diagnosis.kinds import RULES, SETUP_KINDS
from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.history.errors import import_extra
from lightning_gradwatch.history.reader import HistoryReader, as_history, read_layers
from lightning_gradwatch.history.stats import SOURCE_NOUNS, meaning_of, shown_name
from lightning_gradwatch.report.blocks import find_stacks
from lightning_gradwatch.report.digest import COLUMNS, Digest, cell
from lightning_gradwatch.report.grid import SPIKING, Envelope, Grid, by_title, chart_scale
from lightning_gradwatch.report.histograms import Distribution, read_distributions, telling_steps
from lightning_gradwatch.report.notable import blamed_layers, notable_layers
from lightning_gradwatch.report.scale import Scale
from lightning_gradwatch.report.trouble import spike_in_words
from lightning_gradwatch.report.verdict import title_of

# At four bytes a cell and one a bin, both in base64, the page stays under 15 MB.
_MOST_CELLS, _MOST_BINS = 1_800_000, 2_000_000
_MOST_COLUMNS, _MOST_HISTOGRAM_STEPS, _BINS = 2000, 60, 41
# The statistics that people look at first get this many times the columns of the others.
_MAIN_WEIGHT = 6

_SCRIPTS = ("scales.js", "run.js", "charts.js", "heatmap.js", "layer.js", "table.js", "explorer.js")
_MOST_INCIDENTS = 200
_SQLITE_HEADER = b"SQLite format 3"


def payload(history: HistoryReader, digest: Digest) -> dict[str, Any]:
    weights = {stat: _MAIN_WEIGHT if stat in COLUMNS[:3] else 1 for stat in history.stats}
    layer_count = max(len(digest.layers), 1)
    columns = _MOST_CELLS / layer_count / max(sum(weights.values()), 1)
    histogram_steps = int(np.clip(_MOST_BINS / layer_count / len(SOURCE_NOUNS) / _BINS, 1, _MOST_HISTOGRAM_STEPS))
    grids, histograms = [], []
    for stat, weight in weights.items():
        whole = Grid.of(history, stat)
        grids.append((whole.thinned(int(np.clip(columns * weight, 2, _MOST_COLUMNS))), len(whole.times)))
        if (source := stat.removesuffix("_inf")) in SOURCE_NOUNS:
            steps = telling_steps(whole, histogram_steps)
            histograms.append(
                (source, steps, whole.layers, read_distributions(history, source, whole.layers, steps, _BINS))
            )
    layers, curves = read_layers(history), history.curves  # last, because a running fit may add to them
    places = {layer.name: at for at, layer in enumerate(layers)}
    blamed = blamed_layers(digest.findings, digest.incidents)
    events = _events(digest)
    times = [*digest.steps[:1], *digest.steps[-1:], *(event["step"] for event in events)]
    times += [int(step) for curve in curves.values() for step in curve.steps[[0, -1]]]
    return {
        "span": [min(times, default=0) - 0.5, max(times, default=0) + 0.5],
        "layers": [{"name": shown_name(layer.name), "type": layer.type} for layer in layers],
        "blamed": [places[name] for name in blamed if name in places],
        "flagged": {
            finding.kind: [places[name] for name in finding.layers if name in places] for finding in digest.findings
        },
        "stacks": [stack._asdict() for stack in find_stacks(layers)],
        "opening": _opening_stat(digest, list(weights)),
        "events": events,
        "spikes": [{"step": spike.step, "text": spike_in_words(spike)} for spike in digest.trouble.spikes],
        "curves": [_chart(title, named) for title, named in by_title(curves).items()],
        "stats": [_stat(grid, step_count, places, blamed) for grid, step_count in grids],
        "histograms": [_histograms(*each, places) for each in histograms if each[-1]],
    }


def _opening_stat(digest: Digest, recorded: list[str]) -> str | None:
    """The page opens on what shows the first finding."""
    symptoms = [found.kind for found in digest.findings if found.kind in RULES and found.kind not in SETUP_KINDS]
    read = [stat for kind in symptoms for stat in RULES[kind].needs.stats]
    return next((stat for stat in (*read, *recorded) if stat in recorded), None)


def _events(digest: Digest) -> list[dict[str, Any]]:
    findings = [
        {"type": "finding", "id": at, "step": max(finding.step, 0), "text": title_of(finding)}
        for at, finding in enumerate(digest.findings)
    ]
    return findings + [
        {"type": "incident", "id": at, "step": incident.step, "text": f"{incident.kind}, {incident.action}"}
        for at, incident in enumerate(digest.incidents)
    ]


def _chart(title: str, named: dict[str, Curve]) -> dict[str, Any]:
    lines = []
    for name, curve in named.items():
        line = Envelope.of(curve, _MOST_COLUMNS)
        values = {key: _floats(getattr(line, key)) for key in ("mean", "low", "high")}
        nonfinite = line.nonfinite[:: len(line.nonfinite) // _MOST_COLUMNS + 1]
        lines.append({"name": name, "steps": line.steps.tolist(), "nonfinite": nonfinite.tolist(), **values})
    return {"title": title, "scale": _scale(chart_scale(title, named)), "lines": lines, "spiking": title in SPIKING}


def _stat(grid: Grid, step_count: int, places: dict[str, int], blamed: list[str]) -> dict[str, Any]:
    """Its cells go by layer and step. NaN is an absent one, and infinity one that had no finite value."""
    return {
        "name": grid.stat,
        "meaning": meaning_of(grid.stat),
        "steps": grid.times.tolist(),
        "thinned": len(grid.times) < step_count,
        "layers": [places[name] for name in grid.layers],
        "notable": [places[grid.layers[at]] for at in notable_layers(grid, blamed)],
        "scale": _scale(grid.scale),
        "patches": grid.patches.tolist(),
        "cells": _floats(np.where(grid.present & np.isnan(grid.values), np.inf, grid.values).T),
    }


def _histograms(
    source: str, steps: list[int], layers: list[str], distributions: list[Distribution], places: dict[str, int]
) -> dict[str, Any]:
    """A bin is one byte: 254 times the square root of its share, or 255 for a step without a finite value."""
    roots = np.sqrt(np.stack([distribution.shares for distribution in distributions]).clip(0, 1))
    return {
        "noun": SOURCE_NOUNS[source],
        "steps": steps,
        "layers": [places[name] for name in layers],
        "ranges": [[distribution.low, distribution.high] for distribution in distributions],
        "size": _BINS,
        "bins": base64.b64encode(np.nan_to_num(np.rint(254 * roots), nan=255).astype(np.uint8).tobytes()).decode(),
    }


def _scale(scale: Scale) -> dict[str, Any]:
    return scale._asdict() | {"beyond": scale.beyond}


def _floats(values: np.ndarray) -> str:
    """As float32, where a finite value stays finite and one that is not zero stays so."""
    limits = np.finfo(np.float32)
    sized = np.where(np.isinf(values), values, np.sign(values) * np.abs(values).clip(limits.tiny, limits.max))
    return base64.b64encode(sized.astype("<f4").tobytes()).decode()


def write_report(history: HistoryReader, path: str | os.PathLike[str]) -> Path:
    """Write one HTML file in which to explore a run: its verdict, curves, layers and histograms. Returns its path.

    Raises:
        ImportError: If the ``report`` extra is not installed.
        ValueError: If ``path`` is a folder or a history.
    """
    history, target = as_history(history), _checked_target(path)
    page = render(history, script("offline.js"))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(page, "utf-8", errors="replace")
    return target


def render(history: HistoryReader, inline_script: str = "") -> str:
    environment = import_extra("jinja2", "report").Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    digest = Digest.of(history)
    numbered = list(enumerate(digest.incidents))
    return environment.from_string(static("page.html")).render(
        digest=digest,
        incidents=numbered[:-1][: _MOST_INCIDENTS - 1] + numbered[-1:],
        data=payload(history, digest),
        style=static("page.css"),
        script=inline_script,
        cell=cell,
        shown_name=shown_name,
    )


def script(entry: str) -> str:
    """The explorer's files as one module, with the one that starts it at the end."""
    return "\n".join(map(static, (*_SCRIPTS, entry)))


def static(name: str) -> str:
    return files(__package__).joinpath("static").joinpath(name).read_text("utf-8")


def _checked_target(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser()
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise ValueError(f"{target} is a folder. Name the file to write, such as {target / 'report.html'}.")
    if target.is_file():
        with target.open("rb") as file:
            if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
                raise ValueError(f"{target} is a history, and the report would overwrite it. Name an .html file.")
    return target
