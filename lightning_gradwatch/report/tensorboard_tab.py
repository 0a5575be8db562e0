"""The report as a tab of TensorBoard, which finds this class through an entry point."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug.wrappers import Request

from lightning_gradwatch.history.errors import HistoryError
from lightning_gradwatch.history.files import files_below, is_being_written, run_name
from lightning_gradwatch.history.reader import HistoryReader

# Walking a large log folder may take at most this share of the time.
_MOST_TIME_SEARCHING = 0.05


class Plugin(TBPlugin):
    """Serves the page of each history below the log folder. TensorBoard forbids inline scripts, so they come apart."""

    plugin_name = "gradwatch"

    def __init__(self, context: TBContext) -> None:
        self._folders = _folders(context)
        self._files: dict[str, Path] = {}
        self._next_search = 0.0

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/index.js", tab_name="GradWatch", disable_reload=True)

    def is_active(self) -> bool:
        return bool(self._runs())

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        routes = {"/index.js": self._script, "/page.css": self._style, "/runs": self._list}
        routes |= {"/summary": self._summary, "/page": self._page}
        return {route: Request.application(serve) for route, serve in routes.items()}

    def _script(self, request: Request) -> Any:
        from lightning_gradwatch.report.page import script  # every start of TensorBoard imports this module

        return Respond(request, script("runs.js", "tab.js"), "text/javascript")

    def _style(self, request: Request) -> Any:
        from lightning_gradwatch.report.page import static

        return Respond(request, static("page.css"), "text/css")

    def _list(self, request: Request) -> Any:
        """The newest run comes first. Its version changes with each write."""
        runs = []
        for name, file in self._runs().items():
            try:
                status, is_running = file.stat(), is_being_written(file)
            except OSError:  # it has just been deleted
                continue
            version = f"{status.st_mtime_ns}-{status.st_size}"
            runs.append({"name": name, "version": version, "time": status.st_mtime, "isRunning": is_running})
        return Respond(request, sorted(runs, key=lambda run: -run["time"]), "application/json")  # type: ignore[operator]

    def _summary(self, request: Request) -> Any:
        from lightning_gradwatch.report.digest import summary_of

        return self._about_runs(request, lambda run, *_: summary_of(run), "application/json")

    def _page(self, request: Request) -> Any:
        from lightning_gradwatch.report.comparison import compare
        from lightning_gradwatch.report.page import render, render_comparison

        if "other" in request.args:
            return self._about_runs(request, lambda a, b: render_comparison(a, b, compare(a, b)), "text/html")
        return self._about_runs(request, render, "text/html")

    def _about_runs(self, request: Request, make: Callable[..., Any], content_type: str) -> Any:
        """Call ``make`` with the run that the request names, and with the other if it names two."""
        names, runs = [request.args.get("run", ""), *request.args.getlist("other")[:1]], self._runs()
        if any(name not in runs for name in names):
            return Respond(request, "There is no such run in the log folder.", "text/plain", 404)
        try:
            return Respond(request, make(*(HistoryReader.load(runs[name]) for name in names)), content_type)
        except (HistoryError, ImportError, ValueError) as error:
            return Respond(request, str(error), "text/plain", 500)

    def _runs(self) -> dict[str, Path]:
        if (start := time.monotonic()) >= self._next_search:
            self._files = {
                _name(label, folder, file): file for label, folder in self._folders for file in files_below(folder)
            }
            self._next_search = start + (time.monotonic() - start) / _MOST_TIME_SEARCHING
        return self._files


def _folders(context: TBContext) -> list[tuple[str, Path]]:
    """With their labels. ``--logdir_spec`` is a list of ``label:folder`` or ``folder``."""
    entries = [("", context.logdir)] if context.logdir else []
    if spec := getattr(context.flags, "logdir_spec", None):
        entries = [re.findall(r"^(?:([^:/\\]+):(?!//|\\))?(.*)", entry)[0] for entry in spec.split(",")]
    several = len(entries) > 1
    return [(label or folder * several, Path(os.path.expanduser(folder)).absolute()) for label, folder in entries]


def _name(label: str, folder: Path, file: Path) -> str:
    """As TensorBoard names the run, where the history is in a logger's folder."""
    parts = file.parent.relative_to(folder).parts
    is_loggers = file.parent.name in ("gradwatch", "_gradwatch")
    return "/".join(filter(None, [label, *(parts[:-1] if is_loggers else parts)])) or run_name(file)
