"""Samples that are in more spikes than chance gives."""

import math
from collections import Counter, defaultdict, deque

from lightning_gradwatch.diagnosis.context import RuleContext
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule
from lightning_gradwatch.history.spikes import MOST_SPIKES, Spike, SpikeRecord
from lightning_gradwatch.history.wording import counted, listing

# How many samples of the whole run would be in as many spikes by chance. Once one is named, others need less.
BY_CHANCE, _BESIDE_ANOTHER = 0.01, 0.2
_FEWEST_SPIKES = 3
# A sample must make most of its steps spike.
_MOST_OF_THEM = 0.6
# A model that has learnt the rest spikes on its hardest samples, and that is healthy. So one sample's loss must be this
# many times the run's first, or the norm this many times the highest usual one.
OVER_FIRST_LOSS, OVER_USUAL_NORM = 1.5, 5
# Such a sample is also learnt in time, which a wild one is not: its later spikes keep this share of the earlier ones.
_LASTING = 0.5
_TOGETHER = "the same samples always share a batch, so none can be told from its neighbours"


class SpikingSamples(Rule):
    """A sample's first spike only makes it a suspect. Each later step that it is in is a trial."""

    kind = "spiking_samples"
    title = "Samples that make the run spike"
    remedy = "look at those samples, and mend or drop them."
    needs = Needs()

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._spikes: deque[SpikeRecord] = deque(maxlen=MOST_SPIKES)
        self._count, self._epoch, self._highest_usual_norm = 0, 0, 0.0
        self._suspected_in: int | None = None
        """The epoch in which the first sample was singled out. The others have their turn until its end."""
        self._obstacle: str | None = None

    @property
    def _steps(self) -> int:
        return max((last - first + 1 for first, last in self.seen.curve_spans.values()), default=1)

    def on_spike(self, record: SpikeRecord) -> None:
        spike, self._epoch = record.spike, record.epoch
        self._highest_usual_norm = max(self._highest_usual_norm, spike.usual_grad_l2 or 0)
        if record.is_aftershock or not self._is_large(spike):
            return
        self._count += 1
        if spike.samples:
            self._spikes.append(record)
        else:
            self._obstacle = "the loader does not show which samples a batch holds"
        if self._suspected_in is None and record.calm_steps and self._guilty():
            self._suspected_in = record.epoch

    def check(self) -> Detection | None:
        if self._suspected_in is None or not (self.seen.is_over or self._epoch > self._suspected_in):
            return None
        if not (guilty := self._guilty()):
            self._suspected_in = None
            return None
        samples = sorted(guilty)
        spikes = {record.spike.step: record.spike for records in guilty.values() for record in records}
        times = sorted({len(records) for records in guilty.values()})
        how_often = counted(times[0], "spike") if len(times) == 1 else f"{times[0]} to {times[-1]} spikes"
        who = "Samples {} of the data set were" if samples[1:] else "Sample {} of the data set was"
        evidence = (
            f"{who.format(listing(samples, 12))} in {how_often}{' each' * (len(samples) > 1)}, "
            f"where only {self._count:,} of "
            f"{self._steps:,} steps had one as large. {_in_numbers(max(spikes.values(), key=_excess))}"
        )
        remedy = "look at that sample, and mend or drop it." if len(samples) == 1 else None
        return Detection((), min(spikes), evidence, remedy=remedy, samples=tuple(samples))

    def why_unchecked(self) -> str | None:
        return self._obstacle

    def _is_large(self, spike: Spike) -> bool:
        if (spike.grad_l2 or 0) >= OVER_USUAL_NORM * max(self._highest_usual_norm, self.seen.course.first_norm) > 0:
            return True
        own_loss = (spike.usual_loss or 0) + _excess(spike) * max(len(spike.samples), 1)
        return own_loss >= OVER_FIRST_LOSS * abs(self.seen.course.first_loss)

    def _guilty(self) -> dict[int, list[SpikeRecord]]:
        """Each with its spikes. Those of a guilty sample are explained, and count no more against its neighbours."""
        by_sample: dict[int, list[SpikeRecord]] = defaultdict(list)
        counts = Counter(sample for record in self._spikes for sample in record.spike.samples)
        for record in self._spikes:
            for sample in record.spike.samples:
                if counts[sample] >= _FEWEST_SPIKES:
                    by_sample[sample].append(record)
        guilty: dict[int, list[SpikeRecord]] = {}
        left = self._count
        while by_sample:
            rate = min(left / self._steps, 1)
            odds = {sample: len(counts) * _by_chance(sample, records, rate) for sample, records in by_sample.items()}
            sample = min(odds, key=odds.__getitem__)
            if odds[sample] > (_BESIDE_ANOTHER if guilty else BY_CHANCE):
                break
            records = by_sample.pop(sample)
            if any(own == records and odds[other] == odds[sample] for other, own in by_sample.items()):
                self._obstacle = _TOGETHER
            else:
                guilty[sample] = records
            explained, left = {record.spike.step for record in records}, left - len(records)
            rest = {at: [each for each in own if each.spike.step not in explained] for at, own in by_sample.items()}
            by_sample = {at: own for at, own in rest.items() if len(own) >= _FEWEST_SPIKES}
        return guilty


def _by_chance(sample: int, records: list[SpikeRecord], rate: float) -> float:
    """The chance of as many later spikes, or infinity if the sample does not look guilty."""
    hits = len(records) - 1
    trials = hits + max(record.calm_steps.get(sample, 0) for record in records)
    sizes, half = [_excess(record.spike) for record in records], len(records) // 2
    if hits < _MOST_OF_THEM * trials or sum(sizes[-half:]) < _LASTING * sum(sizes[:half]):
        return math.inf
    ways = math.lgamma(trials + 1) - math.lgamma(hits + 1) - math.lgamma(trials - hits + 1)
    return math.exp(min(ways + hits * math.log(rate), 0))


def _excess(spike: Spike) -> float:
    return 0.0 if spike.loss is None or spike.usual_loss is None else max(spike.loss - spike.usual_loss, 0)


def _in_numbers(spike: Spike) -> str:
    pairs = {"loss": (spike.loss, spike.usual_loss), "gradient norm": (spike.grad_l2, spike.usual_grad_l2)}
    parts = [f"the {name} was {a:.3g} where {b:.3g} is usual" for name, (a, b) in pairs.items() if None not in (a, b)]
    return f"At step {spike.step} {', and '.join(parts)}."
