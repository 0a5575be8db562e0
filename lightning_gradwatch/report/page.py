"""A run, or two, as one HTML page: a file that works offline, and the content of the TensorBoard tab."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from lightning_gradwatch.history.errors import import_extra
from lightning_gradwatch.history.files import run_name
from lightning_gradwatch.history.reader import HistoryReader, as_history
from lightning_gradwatch.history.stats import shown_name
from lightning_gradwatch.report.comparison import ALIKE, Difference, left_out
from lightning_gradwatch.report.digest import Digest, cell, extent_of
from lightning_gradwatch.report.payload import comparison_payload, run_payload
from lightning_gradwatch.report.verdict import heading_of, story_of

_SCRIPTS = ("scales.js", "address.js", "run.js", "charts.js", "heatmap.js", "layer.js", "table.js", "explorer.js")
_MOST_INCIDENTS = 200
_SQLITE_HEADER = b"SQLite format 3"


def write_report(history: HistoryReader, path: str | os.PathLike[str]) -> Path:
    """Write one HTML file in which to explore a run: its verdict, curves, layers and histograms. Returns its path.

    Raises:
        ImportError: If the ``report`` extra is not installed.
        ValueError: If ``path`` is a folder or a history.
    """
    history, target = as_history(history), _checked_target(path)
    return _write(target, render(history, script("offline.js")))


def write_comparison(
    a: HistoryReader, b: HistoryReader, difference: Difference | None, path: str | os.PathLike[str]
) -> Path:
    return _write(_checked_target(path), render_comparison(a, b, difference, script("offline.js")))


def render(history: HistoryReader, inline_script: str = "") -> str:
    template, digest = _template("run.html"), Digest.of(history)
    numbered = list(enumerate(digest.incidents))
    incidents = numbered[:-1][: _MOST_INCIDENTS - 1] + numbered[-1:]
    return str(
        template.render(digest=digest, incidents=incidents, data=run_payload(history, digest), script=inline_script)
    )


def render_comparison(
    a: HistoryReader, b: HistoryReader, difference: Difference | None, inline_script: str = ""
) -> str:
    template = _template("comparison.html")
    runs = [(run_name(run.path), extent_of(run), " ".join(story_of(run))) for run in (a, b)]
    words = {"verdict": difference or ALIKE, "runs": runs, "left_out": list(left_out(a, b))}
    return str(template.render(**words, data=comparison_payload(a, b, difference), script=inline_script))


def script(*own: str) -> str:
    """The explorer's files as one module, with those that start it at the end."""
    return "\n".join(map(static, (*_SCRIPTS, *own)))


def static(name: str) -> str:
    return files(__package__).joinpath("static").joinpath(name).read_text("utf-8")


def _template(name: str) -> Any:
    jinja = import_extra("jinja2", "report")
    loader = jinja.FunctionLoader(static)
    environment = jinja.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    shared = {"style": static("page.css"), "cell": cell, "shown_name": shown_name, "heading_of": heading_of}
    environment.globals |= shared
    return environment.get_template(name)


def _write(target: Path, page: str) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(page, "utf-8", errors="replace")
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
