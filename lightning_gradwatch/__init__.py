"""Per-layer gradient and activation norms for Lightning, and a guard that stops a bad step and names its cause."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_gradwatch.pickles import forward_old_modules

if TYPE_CHECKING:
    from lightning_gradwatch import plot
    from lightning_gradwatch.diagnosis.diagnoser import diagnose
    from lightning_gradwatch.integrations.lightning.callback import GradWatch
    from lightning_gradwatch.integrations.lightning.capture import TensorCapture
    from lightning_gradwatch.integrations.loop import watch_loop
    from lightning_gradwatch.integrations.reproduce import reproduce
    from lightning_gradwatch.origin.replay import find_origin
    from lightning_gradwatch.records.events import Finding, Incident, NonFiniteError, Origin
    from lightning_gradwatch.records.history import History
    from lightning_gradwatch.records.options import Rollback
    from lightning_gradwatch.records.problems import GradWatchWarning, HistoryError
    from lightning_gradwatch.report.page import write_report
    from lightning_gradwatch.tools.checks import Norms, find_nonfinite, grad_norms
    from lightning_gradwatch.tools.metric import GradNorms
    from lightning_gradwatch.tools.observe import observe
    from lightning_gradwatch.tools.tracker import Stash, Tracker, track
    from lightning_gradwatch.views.comparison import Difference, compare

__all__ = [
    "Difference",
    "Finding",
    "GradNorms",
    "GradWatch",
    "GradWatchWarning",
    "History",
    "HistoryError",
    "Incident",
    "NonFiniteError",
    "Norms",
    "Origin",
    "Rollback",
    "Stash",
    "TensorCapture",
    "Tracker",
    "compare",
    "diagnose",
    "find_nonfinite",
    "find_origin",
    "grad_norms",
    "observe",
    "plot",
    "reproduce",
    "track",
    "watch_loop",
    "write_report",
]

forward_old_modules()

# Names are imported on first use, so that reading a history never pays for torch or Lightning. Those that are not in
# `__all__` are here for pickles alone.
_HOMES = {
    "diagnosis.diagnoser": ("diagnose",),
    "integrations.lightning.callback": ("GradWatch",),
    "integrations.lightning.capture": ("TensorCapture",),
    "integrations.loop.watch": ("LoopWatch", "watch_loop"),
    "outputs.results": ("Mailbox", "Results"),
    "records.curves": ("Curve",),
    "integrations.reproduce": ("reproduce",),
    "tools.checks": ("Norms", "find_nonfinite", "grad_norms"),
    "tools.metric": ("GradNorms",),
    "tools.observe": ("observe",),
    "tools.tracker": ("Stash", "TrackOptions", "Tracker", "track"),
    "origin.replay": ("find_origin",),
    "records.events": ("Finding", "Incident", "NonFiniteError", "Origin"),
    "records.history": ("History", "NotRecordedError", "Series"),
    "records.options": ("Options", "Rollback"),
    "records.problems": ("GradWatchWarning", "HistoryError"),
    "report.page": ("write_report",),
    "views.comparison": ("Difference", "compare"),
}

if not TYPE_CHECKING:  # a checker that saw __getattr__ would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name == "plot":
            return import_module(f"{__name__}.plot")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
