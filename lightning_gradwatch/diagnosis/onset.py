"""Where and when a warning sign began, and the learning rate at the time."""

import math

import numpy as np

from lightning_gradwatch.diagnosis.recollection import Recollection
from lightning_gradwatch.diagnosis.rule import Sign
from lightning_gradwatch.records.stats import shown_name


class Onset:
    """Remembers for each layer the measured step since which a condition has held without a break."""

    def __init__(self, seen: Recollection) -> None:
        self._seen, self._steps, self._rates = seen, seen.per_layer(), seen.per_layer()

    @property
    def steps(self) -> np.ndarray:
        """NaN where the condition does not hold."""
        return self._steps.values

    def note(self, holds: np.ndarray) -> None:
        for memory, now in ((self._steps, self._seen.step), (self._rates, self._seen.rate)):
            memory.keep_first(np.full(len(holds), now))
            memory.values[~holds] = np.nan

    def earliest(self, chosen: np.ndarray) -> int:
        """The place of the chosen layer in which it began. Of several, it is the one that runs first."""
        return int(self._in_order(chosen)[0])

    def sign(self, chosen: np.ndarray, evidence: str, remedy: str | None = None) -> Sign:
        """The layers are in the order in which it reached them."""
        seen, places = self._seen, self._in_order(chosen)
        names, step = tuple(seen.layers[place].name for place in places), np.fmin(self.steps[places[0]], seen.step)
        where = (f" in {shown_name(names[0])!r}" if names[1:] else "") + at_rate(self._rates.values[places[0]])
        return Sign(names, int(step), f"It began{where}. {evidence}" if where else evidence, remedy=remedy)

    def _in_order(self, chosen: np.ndarray) -> np.ndarray:
        places = np.flatnonzero(chosen)
        return places[np.argsort(self.steps[places], kind="stable")]


def at_rate(rate: float) -> str:
    return "" if math.isnan(rate) else f" at a learning rate of {rate:.2g}"
