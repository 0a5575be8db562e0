"""A run as one HTML file that works offline."""

import base64
import html
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gradwatch.records.grid import Grid, without_common_prefix
from lightning_gradwatch.records.history import History, as_history
from lightning_gradwatch.records.problems import import_extra
from lightning_gradwatch.records.stats import SHARES, meaning_of, shown_name
from lightning_gradwatch.report.digest import Digest, cell

# At four bytes a cell in base64, this and plotly's own 5 MB stay under 15 MB.
_MOST_CELLS = 1_500_000
_MOST_COLUMNS = 400
_MOST_INCIDENTS = 50
_SQLITE_HEADER = b"SQLite format 3"


def write_report(history: History, path: str | os.PathLike[str]) -> Path:
    """Write the verdict, the incidents, an interactive heatmap and a layer table to one HTML file. Returns its path.

    Raises:
        ImportError: If the ``report`` extra is not installed.
        ValueError: If ``path`` is a folder or a history.
    """
    jinja2 = import_extra("jinja2", "report")
    import_extra("plotly", "report")
    from plotly.offline import get_plotlyjs

    history, target = as_history(history), _checked_target(path)
    digest, package = Digest.of(history), files(__package__)
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        package.joinpath("page.html").read_text("utf-8")
    )
    page = template.render(
        digest=digest,
        incidents=digest.incidents[:-1][: _MOST_INCIDENTS - 1] + digest.incidents[-1:],
        run=history.path and "/".join(history.path.parts[-3:]),
        data={"stats": _heatmaps(history, len(digest.layers)), "incidents": sorted({i.step for i in digest.incidents})},
        plotly=get_plotlyjs(),
        script=package.joinpath("page.js").read_text("utf-8"),
        cell=cell,
        shown_name=shown_name,
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(page, "utf-8")
    return target


def _checked_target(path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser()
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise ValueError(f"{target} is a folder. Name the file to write, such as {target / 'report.html'}.")
    if target.is_file():
        with target.open("rb") as file:
            if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
                raise ValueError(f"{target} is a history, and the report would overwrite it. Name an .html file.")
    return target


def _heatmaps(history: History, layer_count: int) -> list[dict[str, Any]]:
    stats = history.stats
    columns = min(max(_MOST_CELLS // max(len(stats) * layer_count, 1), 2), _MOST_COLUMNS)
    heatmaps: list[dict[str, Any]] = []
    known_layers: dict[tuple[str, ...], int] = {}
    for stat in stats:
        whole = Grid.of(history, stat)
        grid = whole.thinned(columns)
        prefix, names = without_common_prefix(grid.layers)
        # Sources share their layers, so a list is sent once. Plotly reads tags in its labels, hence the escaping.
        first_with = known_layers.setdefault(tuple(names), len(heatmaps))
        heatmaps.append(
            {
                "name": stat,
                "meaning": meaning_of(stat),
                "share": stat in SHARES,
                "steps": grid.times.tolist(),
                "thinned": len(grid.times) < len(whole.times),
                "prefix": html.escape(prefix[:-1], quote=False),
                "layers": [html.escape(name, quote=False) for name in names]
                if first_with == len(heatmaps)
                else first_with,
                "cells": _encoded(grid),
            }
        )
    return heatmaps


def _encoded(grid: Grid) -> str:
    """Float32 by layer and step: NaN for an absent cell, -inf for a NaN, and inf for either infinity."""
    limits = np.finfo(np.float32)
    sized = np.sign(grid.values) * np.abs(grid.values).clip(limits.tiny, limits.max)
    cells = np.select([~grid.present, np.isnan(grid.values), np.isinf(grid.values)], [np.nan, -np.inf, np.inf], sized)
    return base64.b64encode(cells.T.astype("<f4").tobytes()).decode()
