"""A run's incidents, summed up."""

from collections import Counter
from collections.abc import Sequence

from lightning_gradwatch.records.events import Incident
from lightning_gradwatch.records.wording import counted, listing

_MOST_SAMPLES = 8


def failing_samples(incidents: Sequence[Incident]) -> Counter[int]:
    """How many incidents each sample of the data set was guilty of."""
    return Counter(sample for incident in incidents for sample in set(incident.samples))


def tally_of_samples(incidents: Sequence[Incident]) -> str | None:
    """Such as "Of the data set, samples 7, 33 and 70 failed 12 times." Of many, the most frequent are named."""
    if not (counts := failing_samples(incidents)):
        return None
    named = sorted(sample for sample, _ in counts.most_common(_MOST_SAMPLES))
    samples = listing([*named, *counts.keys() - set(named)], _MOST_SAMPLES)
    times = sum(bool(incident.samples) for incident in incidents)
    sentence = f"Of the data set, sample{'s' * (len(counts) > 1)} {samples} failed "
    sentence += "once." if times == 1 else f"{times:,} times."
    if others := len(incidents) - times:
        sentence += f" In {counted(others, 'other incident')}, no sample was singled out."
    return sentence
