"""Hands a run's rows and incidents to the history, the loggers, the diagnosis and the user."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_gradwatch.diagnosis.diagnoser import Diagnoser
from lightning_gradwatch.history import launch
from lightning_gradwatch.history.errors import Failures, HistoryError, tolerated, warn
from lightning_gradwatch.history.events import Finding, Incident, failing_samples, incident_to_json, tally_of_samples
from lightning_gradwatch.history.files import find_run, reading_patience
from lightning_gradwatch.history.options import Options, as_tuple
from lightning_gradwatch.history.reader import Diagnosis, HistoryReader, Moment
from lightning_gradwatch.history.row import CHECKPOINT, Note, Position, Row, StepOutcome
from lightning_gradwatch.history.schema import FILE_NAME
from lightning_gradwatch.history.store import Diagnosed, LoneNote, Record
from lightning_gradwatch.history.writer import LOCK_PATIENCE_S, IOThread, Writer, open_store
from lightning_gradwatch.integrations.loggers import Loggers
from lightning_gradwatch.integrations.results import Results
from lightning_gradwatch.runtime.snapshots.randomness import OwnDraws
from lightning_gradwatch.runtime.snapshots.values import Snapshot

FIGURE_INTERVAL_S = 600
# After this many incidents, only the 16th, the 32nd and so on are warned about, and those that end a run or go back.
_EVERY_WARNING_UNTIL = 10
_PLURALS = {"nonfinite": "Non-finite steps", "spike": "Gradient spikes"}
_DIAGNOSING = "diagnose the run"


class Earlier(NamedTuple):
    """The history that a run goes on from."""

    file: Path
    run: str
    next_step: int


class Recorder:
    """Receives the outcome of each step from the Watcher.

    Only rank zero writes, logs and warns. Every rank keeps the incidents and gets the summary.

    Args:
        results: Is kept up to date. Its folder is where the history goes; with none, nothing is written.
        leads: Whether this is rank zero.
        on_summary: Is given each summary.
        logs_rows: Whether the loggers get measured steps.
    """

    def __init__(
        self,
        options: Options,
        results: Results,
        leads: bool,
        loggers: Sequence[Any],
        earlier: Earlier | None = None,
        on_summary: Callable[[dict[str, float]], None] = lambda summary: None,
        logs_rows: bool = True,
    ) -> None:
        self._options, self._results, self._leads, self._on_summary = options, results, leads, on_summary
        self._failures, self._logs_rows = Failures(), logs_rows
        self._loggers = Loggers(loggers if self._leads else [], options.log_stats, self._failures)
        self._diagnoser = Diagnoser(ignore=as_tuple(options.ignore)) if options.diagnose and self._leads else None
        self._writer: Writer | None = None
        self._can_read = False
        self._stored_diagnosis: Diagnosis | None = None
        self._undrawn_step: int | None = None
        self._drawn_at = time.monotonic()
        self._incident_count = 0
        self._step = earlier.next_step - 1 if earlier else -1
        if self._leads and results.folder is not None:
            with reading_patience(LOCK_PATIENCE_S):
                self._open(Path(results.folder), earlier)
        if self._diagnoser is not None and options.every_n_steps == 0:
            self._diagnoser.expect_no_rows()
        self._letter = f"{time.time_ns()}-{os.getpid()}"
        self._post()

    def tell(self, message: str) -> None:
        if self._leads:
            warn(message)

    def warning_signs(self) -> str | None:
        return self._diagnoser.warning_signs if self._diagnoser else None

    def on_outcome(self, outcome: StepOutcome) -> None:
        step = outcome.position.step
        curves = outcome.curves if step > self._step else {}  # a check of the state can conclude a step again
        self._step = step
        public = outcome.public_incident
        moment = Moment(step, curves, outcome.notes, outcome.row, public, outcome.spike)
        news = self._diagnose(lambda diagnoser: diagnoser.update(moment))
        self._write(moment, *(self._diagnosed() if news or outcome.row is not None else ()))
        if outcome.incident is not None and public is not None:
            self._on_incident(outcome.incident, public)
        if outcome.summary:
            self._on_summary(outcome.summary)
            if self._leads and (self._logs_rows or outcome.incident is not None):
                self._log_step(outcome.position, outcome.summary, outcome.row if self._logs_rows else None)
        self._on_findings(news)

    def on_note(self, note: Note) -> None:
        """A note from outside a step."""
        news = self._diagnose(lambda diagnoser: diagnoser.update(Moment(self._step, {}, (note,))))
        self._write(LoneNote(self._step, note), *(self._diagnosed() if news else ()))
        self._on_findings(news)

    def before_checkpoint(self) -> None:
        """Mark its place, and write the curve points that wait, so that a run that is resumed from here has no gap."""
        if self._writer is not None:
            self._writer.append(LoneNote(self._step, Note(CHECKPOINT, self._step, {})))
            self._writer.flush()

    def _notify(self, event: Incident | Finding) -> None:
        if self._leads and self._options.notify is not None:
            with self._failures.contained("call `notify`"), Snapshot(OwnDraws()):
                self._options.notify(event)

    def _on_incident(self, incident: Incident, public: Incident) -> None:
        """``public`` is the same without the user's own words."""
        self._results.incidents.append(incident)
        self._notify(incident)
        self._incident_count = count = self._incident_count + 1
        if incident.action in ("raised", "stopped", "rolled_back") or count <= _EVERY_WARNING_UNTIL:
            remark = ""
        elif count.bit_count() == 1:
            remark = f"\nThis is incident {count}. The next warning is at {2 * count}."
        else:
            return
        self._log_text("incidents", public.message + remark)
        if incident.action != "raised":
            self.tell(incident.message + remark)

    def _log_text(self, name: str, text: str) -> None:
        with Snapshot(OwnDraws()):
            self._loggers.log_text(name, text, max(self._step, 0))

    def _log_step(self, position: Position, summary: dict[str, float], row: Row | None) -> None:
        if row is not None:
            self._undrawn_step = row.step
        with Snapshot(OwnDraws()):  # a logger's client may draw from the global generators
            epoch = {"epoch": position.epoch} if position.batch_idx >= 0 else {}
            self._loggers.log_step(position.step, summary | epoch, row)
            if time.monotonic() - self._drawn_at >= FIGURE_INTERVAL_S:
                self._draw()

    def _diagnose(self, advance: Callable[[Diagnoser], list[Finding]]) -> list[Finding]:
        """Returns the findings that are new."""
        if self._diagnoser is not None:
            with self._failures.contained(_DIAGNOSING):
                news = advance(self._diagnoser)
                self._results.findings[:] = self._diagnoser.findings
                return news
        return []

    def _diagnosed(self) -> list[Diagnosed]:
        """The diagnosis as a record, if it has changed since it was last stored."""
        if self._diagnoser is not None and self._writer is not None:
            with self._failures.contained(_DIAGNOSING):
                diagnosis = Diagnosis(list(self._diagnoser.findings), dict(self._diagnoser.unchecked))
                if diagnosis != self._stored_diagnosis:
                    self._stored_diagnosis = diagnosis
                    return [Diagnosed(self._step, diagnosis)]
        return []

    def _on_findings(self, findings: list[Finding]) -> None:
        for finding in findings:  # all of them first, since a warning may have been made an error
            self._notify(finding)
            self._log_text(f"findings/{finding.kind}", finding.message)
        for finding in findings:
            self.tell(f'{finding.message} (If this is meant, pass ignore="{finding.kind}".)')

    def close(self) -> None:
        news = self._diagnose(lambda diagnoser: diagnoser.finish())
        self._write(*self._diagnosed())
        self._diagnoser = None
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
            self._can_read = not writer.has_hung
        self._post()
        try:
            self._on_findings(news)
            self._sum_up_incidents()
        finally:
            with Snapshot(OwnDraws()):
                self._draw()
                self._loggers.flush()

    def _post(self) -> None:
        """Tell ``gradwatch run``, if that has started this process. It reads the history, where there is one."""
        if launch.VARIABLE in os.environ:
            results = self._results
            letter = {"leads": self._leads, "file": results.file, "run": results.run}
            incidents = list(map(incident_to_json, results.incidents))
            launch.post(
                self._letter, letter | {"findings": list(map(asdict, results.findings)), "incidents": incidents}
            )

    def _sum_up_incidents(self) -> None:
        """Only where that is news: a sample failed again, or not every incident had its warning."""
        incidents, new, self._incident_count = self._results.incidents, self._incident_count, 0
        repeats = max(failing_samples(incidents).values(), default=0)
        if (new and repeats > 1) or new > _EVERY_WARNING_UNTIL:
            # It begins as the incidents do, so that one warnings filter serves for both.
            kinds = {incident.kind for incident in incidents}
            what = _PLURALS.get(kinds.pop(), "Incidents") if len(kinds) == 1 else "Incidents"
            message = f"{what} in this run: {len(incidents):,}. {tally_of_samples(incidents) or ''}".rstrip()
            self._log_text("samples", message)
            self.tell(message)

    def _open(self, folder: Path, earlier: Earlier | None) -> None:
        source = earlier and self._locate(earlier, folder)
        store = open_store(folder, source, earlier.next_step if earlier and source else 0, self._failures)
        if store is None:
            return
        self._writer, self._can_read = Writer(store, self._failures), True
        results, file = self._results, store.file
        results.folder, results.file, results.run = str(file.parent), str(file), store.run
        if source is not None:
            with self._failures.contained("read the earlier history"):
                history = HistoryReader(file)
                results.incidents = history.incidents
                if self._diagnoser is None:
                    self._write(Diagnosed(earlier.next_step if earlier else 0, None))
                else:
                    self._diagnoser.catch_up(history)
                    results.findings[:] = self._diagnoser.findings

    def _locate(self, earlier: Earlier, folder: Path) -> Path | None:
        """Where the checkpoint says it is, or in this run's folder, in case the two were moved together."""
        for file in dict.fromkeys((earlier.file, folder / FILE_NAME)):
            with tolerated(HistoryError, OSError):
                return IOThread(partial(find_run, file, earlier.run)).result()
        warn(f"The history of the resumed run cannot be read at {earlier.file}, so a new one starts at this step.")
        return None

    def _write(self, *records: Record) -> None:
        if self._writer is not None and records:
            self._writer.append(*records)
            self._can_read = not self._writer.has_hung

    def _draw(self) -> None:
        step, self._undrawn_step, self._drawn_at = self._undrawn_step, None, time.monotonic()
        if step is None or not (self._can_read and self._options.log_figures and self._loggers.take_images):
            return
        with self._failures.contained("draw the gradient flow"), reading_patience(LOCK_PATIENCE_S):
            from lightning_gradwatch import plot

            history = HistoryReader(Path(str(self._results.file)), self._results.run)
            if stat := next((stat for stat in history.stats if stat.endswith("_l2")), None):
                canvas: Any = plot.flow(history, stat).canvas
                canvas.draw()
                self._loggers.log_image(np.array(canvas.buffer_rgba())[:, :, :3].copy(), step)
