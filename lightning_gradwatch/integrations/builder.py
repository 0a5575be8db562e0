"""Wires a Watcher to an adapter, the same way for a Trainer and for a plain loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning_gradwatch.diagnosis.kinds import RULES
from lightning_gradwatch.history.options import Options, check_options
from lightning_gradwatch.integrations.recorder import Earlier, Recorder
from lightning_gradwatch.integrations.results import Results
from lightning_gradwatch.measure.probes import declared_stats
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.graph import saved_tensors_readable
from lightning_gradwatch.watcher import Watcher

DEFAULT_INTERVAL = 50
STATE_FORMAT = 3


def checked_options(given: Mapping[str, Any]) -> Options:
    return check_options(given, declared_stats(), list(RULES))


def build(
    adapter: Adapter,
    options: Options,
    results: Results,
    loggers: Sequence[Any],
    log_interval: int,
    undo: ExitStack,
    state: Mapping[str, Any] | None = None,
    on_summary: Callable[[dict[str, float]], None] = lambda summary: None,
) -> tuple[Watcher, Recorder]:
    """Make a run's Watcher and Recorder, without a collective. Every rank must go on to ``sync_ranks``.

    Args:
        results: Is kept up to date. Its folder is where the history goes.
        log_interval: How often the trainer logs, and so how often to measure if the options do not say. At 0, the
            history and the diagnosis get steps at the default interval, and the loggers get only incidents.
        undo: Takes what must be closed when the run ends.
        state: What an earlier run left, if this one goes on from there.
        on_summary: Is given each summary, on every rank.
    """
    state = state or {}
    every = (log_interval or DEFAULT_INTERVAL) if options.every_n_steps is None else options.every_n_steps
    logs_rows = bool(options.every_n_steps or log_interval)
    earlier = Earlier(Path(state["history"]), state["run"], state["next_step"]) if state.get("history") else None
    recorder = Recorder(options, results, adapter.layout.ranks.rank == 0, loggers, earlier, on_summary, logs_rows)
    undo.callback(recorder.close)
    undo.enter_context(saved_tensors_readable())
    return Watcher(adapter, options, every, state, recorder, lambda: results.folder), recorder


def state_of(watcher: Watcher, results: Results, first_step: int) -> dict[str, Any]:
    """What a checkpoint keeps, without the fingerprint. ``first_step`` counts until a step has been made."""
    return {
        "format": STATE_FORMAT,
        "next_step": watcher.next_step or first_step,
        "history": results.file,
        "run": results.run,
        "policy": watcher.policy.state(),
        "rollback": watcher.rollbacks.state(),
    }


def checked_state(state: Mapping[str, Any]) -> dict[str, Any]:
    if state.get("format", STATE_FORMAT) > STATE_FORMAT:
        raise ValueError(
            f"The checkpoint's GradWatch state has the newer format {state['format']}, and this version "
            f"reads up to {STATE_FORMAT}. Upgrade lightning-gradwatch."
        )
    return dict(state)


def sync_ranks(adapter: Adapter, watcher: Watcher, results: Results) -> None:
    """The first collectives of a run. Every rank learns where rank zero writes, and what it has found there."""
    shared = adapter.layout.ranks.all_gather_object((results.folder, results.file, results.run, results.incidents))[0]
    results.folder, results.file, results.run, results.incidents = shared
    watcher.sync_ranks()
