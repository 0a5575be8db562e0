"""A run's history as its user gets it."""

from lightning_gradwatch.diagnosis.diagnoser import diagnosis_of
from lightning_gradwatch.history.reader import HistoryReader
from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.report.digest import as_card


@pickled_by_name
class History(HistoryReader):
    """Every statistic of every measured step of a run, and its incidents.

    It holds no data and no open file. Each access reads the file, so it shows a running fit's latest step.

    Example::

        history = History.load("lightning_logs/version_0/gradwatch")
        history["grad_l2"].values
    """

    @property
    def unchecked(self) -> dict[str, str]:
        """The kinds of finding that could not be judged in this run, each with the reason."""
        return diagnosis_of(self).unchecked

    def _repr_html_(self) -> str:
        return as_card(self)
