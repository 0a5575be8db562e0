"""What every view says of a run's spikes, its loss terms and its clipping."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.history.reader import HistoryReader, read_rows, read_spikes
from lightning_gradwatch.history.spikes import MOST_SPIKES, Spike
from lightning_gradwatch.history.stats import CLIPPED_SHARE, TERM_STATS, shown_name
from lightning_gradwatch.history.wording import counted, listing

_LISTED_SPIKES, _LISTED_SAMPLES, _TERM_ROWS = 5, 6, 10


class Term(NamedTuple):
    """A term of the loss, with the median of each of ``TERM_STATS`` over the last measured steps, if it has any."""

    name: str
    values: list[float | None]


@dataclass(frozen=True)
class Trouble:
    """The troubles of a run that is finite.

    Attributes:
        largest_spikes: The few that stood out most, in the order of their steps.
        clipped: For each curve of ``clipped_share``, its mean over all steps and its last value.
    """

    spikes: list[Spike]
    largest_spikes: list[Spike]
    terms: list[Term]
    clipped: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, history: HistoryReader, steps: list[int], stats: list[str], curves: dict[str, Curve]) -> "Trouble":
        records = read_spikes(history)
        largest = sorted(sorted(records, key=lambda record: -record.size)[:_LISTED_SPIKES], key=lambda r: r.spike.step)
        clipped = {
            name: (float(np.average(curve.values, weights=np.diff(curve.steps, prepend=curve.steps[0] - 1))), last)
            for name, curve in curves.items()
            if name.startswith(CLIPPED_SHARE)
            for last in curve.values[-1:].tolist()
        }
        terms = _terms(history, steps[-_TERM_ROWS:]) if TERM_STATS[0] in stats else []
        return cls([record.spike for record in records], [record.spike for record in largest], terms, clipped)

    @property
    def spike_count(self) -> str:
        count, listed = len(self.spikes), len(self.largest_spikes)
        sentence = f"{counted(count, 'step')}{' or more' * (count >= MOST_SPIKES)} stood far out."
        return sentence + f" These are the {listed} largest." * (listed < count)

    @property
    def spike_lines(self) -> list[str]:
        return list(map(spike_in_words, self.largest_spikes))

    @property
    def clipping(self) -> list[str]:
        whose = {name: name.removeprefix(CLIPPED_SHARE).replace("/opt", " of optimizer ") for name in self.clipped}
        return [
            f"Clipping acted on {overall:.0%} of the steps{whose[name]}, and on {last:.0%} most recently."
            for name, (overall, last) in self.clipped.items()
        ]


def spike_in_words(spike: Spike) -> str:
    pairs = {"loss": (spike.loss, spike.usual_loss), "gradient norm": (spike.grad_l2, spike.usual_grad_l2)}
    numbers = [f"{name} {a:.3g} (usually {b:.3g})" for name, (a, b) in pairs.items() if None not in (a, b)]
    where = f", mostly in {listing(map(shown_name, spike.layers), 2)}" if spike.layers else ""
    samples = f" Samples: {listing(spike.samples, _LISTED_SAMPLES)}." if spike.samples else ""
    return f"Step {spike.step}: {', '.join(numbers)}{where}.{samples}"


def _terms(history: HistoryReader, steps: list[int]) -> list[Term]:
    seen: dict[str, dict[str, list[float]]] = {}
    for row in read_rows(history, TERM_STATS, steps=steps):
        for stat, column in row.stats.items():
            for at in np.flatnonzero(column.present):
                seen.setdefault(row.layers[at].name, {}).setdefault(stat, []).append(column.values[at])
    return [
        Term(name, [float(np.median(own[stat])) if stat in own else None for stat in TERM_STATS])
        for name, own in seen.items()
    ]
