"""What a run leaves for the user, and how that gets from a spawned process back to its parent."""

import json
import os
import tempfile
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_gradwatch.history.events import Finding, Incident, incident_from_json, incident_to_json
from lightning_gradwatch.history.files import for_the_owner
from lightning_gradwatch.history.reader import finding_from_json
from lightning_gradwatch.history.wording import card, counted, short_path
from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.report.history import History


@pickled_by_name
@dataclass
class Results:
    """A run's folder, incidents and findings. They are plain values, so that their holder can be pickled."""

    folder: str | None = None
    file: str | None = None
    run: str | None = None
    incidents: list[Incident] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    started: float = 0.0
    """When the run began, in seconds since 1970."""


class HasResults:
    """The attributes that ``GradWatch`` and ``watch_loop`` share."""

    _results: Results

    @property
    def history(self) -> History:
        """Every statistic of every measured step. It is empty before training, and after ``fast_dev_run``."""
        results = self._latest()
        return History(None if results.file is None else Path(results.file), results.run)

    @property
    def incidents(self) -> list[Incident]:
        """The non-finite steps, spikes and divergences so far."""
        return self._latest().incidents

    @property
    def findings(self) -> list[Finding]:
        """What the diagnosis has found so far."""
        return self._latest().findings

    @property
    def dirpath(self) -> Path | None:
        """The folder of the history and the saved incidents, once training has begun."""
        folder = self._latest().folder
        return None if folder is None else Path(folder)

    def __repr__(self) -> str:
        results = self._latest()
        counts = f"{counted(len(results.findings), 'finding')}, {counted(len(results.incidents), 'incident')}"
        return f"<{type(self).__name__}: {counts}{f', in {short_path(results.folder)}' if results.folder else ''}>"

    def _repr_html_(self) -> str:
        results = self._latest()
        if results.file is not None:
            return self.history._repr_html_()
        events = [*results.findings, *results.incidents[-1:]]
        return card(repr(self)[1:-1], [*map(str, events), "It has no history."], is_alarm=bool(events))

    def _latest(self) -> Results:
        return self._results


@pickled_by_name
@dataclass
class Mailbox:
    """Carries a spawned run's results to its parent.

    ``ddp_spawn`` hands no callback state back to the parent, so a file does.

    A spawned process that fails runs no hook on its way out, which is why the letter is kept up to date as it goes.
    Incidents are appended to a file of their own, so that each costs the same however many came before.
    """

    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    owner: int = field(default_factory=os.getpid)
    posted_incidents: int = 0

    @property
    def is_away(self) -> bool:
        return os.getpid() != self.owner

    def post(self, results: Results, state: dict[str, Any]) -> None:
        first_new = self.posted_incidents if self._incidents_file.exists() else 0
        with open(self._incidents_file, "a", opener=for_the_owner) as file:
            for incident in results.incidents[first_new:]:
                file.write(json.dumps(incident_to_json(incident)) + "\n")
        self.posted_incidents = len(results.incidents)
        letter = asdict(replace(results, incidents=[])) | {"incidents": self.posted_incidents, "state": state}
        with tempfile.NamedTemporaryFile("w", delete=False) as draft:
            json.dump(letter, draft)
        os.replace(draft.name, self._letter_file)

    def collect(self) -> tuple[Results, dict[str, Any]] | None:
        if self.is_away or not self._letter_file.exists():
            return None
        letter = json.loads(self._letter_file.read_text())
        lines = self._incidents_file.read_text().splitlines()[: letter["incidents"]]
        self._letter_file.unlink()
        self._incidents_file.unlink()
        state = letter.pop("state")
        letter["incidents"] = [incident_from_json(json.loads(line)) for line in lines]
        letter["findings"] = [finding_from_json(found) for found in letter["findings"]]
        return Results(**letter), state

    @property
    def _letter_file(self) -> Path:
        return Path(tempfile.gettempdir(), f"gradwatch-{self.name}.json")

    @property
    def _incidents_file(self) -> Path:
        return self._letter_file.with_suffix(".jsonl")


@dataclass
class LastRun:
    """What a callback's latest run left: its results, and the state that a checkpoint keeps."""

    results: Results = field(default_factory=Results)
    state: dict[str, Any] = field(default_factory=dict)
    mailbox: Mailbox = field(default_factory=Mailbox)

    def collect(self) -> Results:
        """Take in what a spawned process has sent."""
        if letter := self.mailbox.collect():
            self.results, self.state = letter
        return self.results
