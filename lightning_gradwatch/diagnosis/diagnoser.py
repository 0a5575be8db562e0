"""Runs the rules over a run's rows, live or from its history."""

import numpy as np

from lightning_gradwatch.diagnosis.evidence import NEEDED_STATS, Evidence
from lightning_gradwatch.diagnosis.rules import RULES
from lightning_gradwatch.records.events import Finding
from lightning_gradwatch.records.history import History, as_history, read_rows
from lightning_gradwatch.records.row import Row
from lightning_gradwatch.records.stats import shown_name
from lightning_gradwatch.records.wording import listing


class Diagnoser:
    """Each kind is found at most once, and stands as it was when it was first found."""

    def __init__(self) -> None:
        self._evidence = Evidence()
        self._found: dict[str, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def update(self, row: Row) -> list[Finding]:
        """Returns the findings that are new with this row."""
        known = len(self._found)
        with np.errstate(all="ignore"):
            if self._evidence.add(row):
                for kind, rule in RULES.items():
                    settled = kind in self._found or any(cause in self._found for cause in rule.follows_from)
                    if not settled and (sign := rule.check(self._evidence)):
                        where = f" in {listing(map(shown_name, sign.layers))}" if sign.layers else ""
                        message = f"{rule.title}{where}, from step {sign.step}. {sign.evidence} Try: {rule.remedy}"
                        self._found[kind] = Finding(kind=kind, layers=sign.layers, step=sign.step, message=message)
        return self.findings[known:]

    def catch_up(self, history: History) -> list[Finding]:
        for row in read_rows(history, NEEDED_STATS):
            self.update(row)
        return self.findings


def diagnose(history: History) -> list[Finding]:
    """The reasons why a run does not learn, one for each cause. A healthy run has none.

    It needs three measured steps that span 30 steps or more.

    Example::

        for finding in diagnose(History.load("lightning_logs/version_0/gradwatch")):
            print(finding)
    """
    return Diagnoser().catch_up(as_history(history))
