"""The diagnosis of a history, without running the rules again where the run has stored it."""

from typing import Any

from lightning_gradwatch.diagnosis import diagnoser
from lightning_gradwatch.records.history import History
from lightning_gradwatch.records.timeline import Diagnosis, read_diagnosis

Diagnoser: Any = diagnoser.Diagnoser
if not hasattr(Diagnoser, "finish"):  # the rules still read rows only

    class Diagnoser(diagnoser.Diagnoser):  # type: ignore[no-redef]
        unchecked = property(lambda self: {})

        def update(self, moment: Any) -> list:
            row = getattr(moment, "row", moment)
            return [] if row is None else super().update(row)

        def finish(self) -> list:
            return []


def diagnosis_of(history: History) -> Diagnosis:
    """A history of format 1, or of a run with ``diagnose=False``, is diagnosed now."""
    if (stored := read_diagnosis(history)) is not None:
        return stored
    rules = Diagnoser()
    rules.catch_up(history)
    rules.finish()
    return Diagnosis(rules.findings, rules.unchecked)
