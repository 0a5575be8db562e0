"""A run as one HTML page: a file that works offline, and the content of the TensorBoard tab."""

import os
from importlib.resources import files
from pathlib import Path

from lightning_gradwatch.records.history import History, as_history
from lightning_gradwatch.records.problems import import_extra
from lightning_gradwatch.records.stats import shown_name
from lightning_gradwatch.report.digest import Digest, cell
from lightning_gradwatch.report.payload import payload

_SCRIPTS = ("scales.js", "run.js", "charts.js", "heatmap.js", "layer.js", "table.js", "explorer.js")
_MOST_INCIDENTS = 200
_SQLITE_HEADER = b"SQLite format 3"


def write_report(history: History, path: str | os.PathLike[str]) -> Path:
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


def render(history: History, inline_script: str = "") -> str:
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
