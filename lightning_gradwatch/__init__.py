"""Per-layer gradient and activation norms for Lightning, and a guard that stops a bad step and names its cause."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_gradwatch.pickles import forward_old_modules

if TYPE_CHECKING:
    from lightning_gradwatch import plot
    from lightning_gradwatch.diagnosis.diagnoser import diagnose
    from lightning_gradwatch.history.errors import GradWatchWarning, HistoryError
    from lightning_gradwatch.history.events import Finding, Incident, NonFiniteError, Origin
    from lightning_gradwatch.history.options import Rollback
    from lightning_gradwatch.history.spikes import Spike
    from lightning_gradwatch.integrations.gate import assert_trains
    from lightning_gradwatch.integrations.hugging_face.watch import watch_trainer
    from lightning_gradwatch.integrations.lightning.callback import GradWatch
    from lightning_gradwatch.integrations.lightning.capture import TensorCapture
    from lightning_gradwatch.integrations.loop import watch_loop
    from lightning_gradwatch.integrations.reproduce import reproduce
    from lightning_gradwatch.measure.norms import GradNorms, Norms, find_nonfinite, grad_norms
    from lightning_gradwatch.measure.observations import observe
    from lightning_gradwatch.measure.terms import loss_terms
    from lightning_gradwatch.measure.tracker import Stash, Tracker, track
    from lightning_gradwatch.origin.replay import find_origin
    from lightning_gradwatch.report.comparison import Difference, compare
    from lightning_gradwatch.report.history import History
    from lightning_gradwatch.report.page import write_report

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
    "Spike",
    "Stash",
    "TensorCapture",
    "Tracker",
    "assert_trains",
    "compare",
    "diagnose",
    "find_nonfinite",
    "find_origin",
    "grad_norms",
    "loss_terms",
    "observe",
    "plot",
    "reproduce",
    "track",
    "watch_loop",
    "watch_trainer",
    "write_report",
]

forward_old_modules()

# Names are imported on first use, so that reading a history never pays for torch or Lightning. Those that are not in
# `__all__` are here for pickles alone.
_HOMES = {
    "diagnosis.diagnoser": ("diagnose",),
    "history.curves": ("Curve",),
    "history.errors": ("GradWatchWarning", "HistoryError"),
    "history.events": ("Finding", "Incident", "NonFiniteError", "Origin"),
    "history.options": ("Options", "Rollback"),
    "history.reader": ("NotRecordedError", "Series"),
    "history.spikes": ("Spike",),
    "integrations.gate": ("assert_trains",),
    "integrations.hugging_face.callback": ("TrainerWatch",),
    "integrations.hugging_face.watch": ("watch_trainer",),
    "integrations.lightning.callback": ("GradWatch",),
    "integrations.lightning.capture": ("TensorCapture",),
    "integrations.loop.watch": ("LoopWatch", "watch_loop"),
    "integrations.reproduce": ("reproduce",),
    "integrations.results": ("Mailbox", "Results"),
    "measure.norms": ("GradNorms", "Norms", "find_nonfinite", "grad_norms"),
    "measure.observations": ("observe",),
    "measure.terms": ("loss_terms",),
    "measure.tracker": ("Stash", "TrackOptions", "Tracker", "track"),
    "origin.replay": ("find_origin",),
    "report.comparison": ("Difference", "compare"),
    "report.history": ("History",),
    "report.page": ("write_report",),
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
