"""Notices the finite steps whose loss or gradient norm stands far out. It needs no read of its own."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.history.spikes import Spike, SpikeRecord
from lightning_gradwatch.measure.gradients import GradNormResult
from lightning_gradwatch.runtime.distributed import Ranks
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.step import Step

# What is usual is first worked out after so many steps, and then anew every few.
_FEWEST_STEPS, _EVERY = 16, 8
# The median is of the last few. The spread is of the changes between more steps, which no trend inflates.
_LEVEL_STEPS, _KEPT_STEPS = 24, 128
_CHANGE_TO_SIGMA = 1.4826 / math.sqrt(2)
# A spike is this many robust standard deviations above the median. Positive values are compared by their logarithms.
_SIGMAS = 3.5
# A value that barely varies must not make a rise of a few percent a spike. Gradients vary more than losses do.
_LEAST_SIGMA = {"loss": 0.025, "grad_l2": 0.25}
_AFTERSHOCK_STEPS = 2
_LAYER_SHARE, _MOST_LAYERS = 0.9, 8
_MOST_FOLLOWED = 2**16


class _Usual(NamedTuple):
    """A curve's median and spread, and the value above which it spikes."""

    median: float
    sigma: float
    is_logarithmic: bool
    bound: float

    @classmethod
    def of(cls, values: Sequence[float], least_sigma: float) -> "_Usual":
        """It runs on every eighth step, and so makes no call for each value."""
        kept = np.array(values)
        latest, is_logarithmic = np.sort(kept[-_LEVEL_STEPS:]), kept.min() > 0
        scaled = np.log(kept) if is_logarithmic else kept
        median, change = float(latest[len(latest) // 2]), np.sort(abs(scaled[1:] - scaled[:-1]))[len(kept) // 2]
        sigma = max(_CHANGE_TO_SIGMA * float(change), least_sigma * (1 if is_logarithmic else abs(median)))
        bound = median * math.exp(min(_SIGMAS * sigma, 700)) if is_logarithmic else median + _SIGMAS * sigma
        return cls(median, sigma, bool(is_logarithmic), bound if sigma else math.inf)

    def sigmas(self, value: float) -> float:
        return (math.log(value / self.median) if self.is_logarithmic else value - self.median) / self.sigma


class SpikeFinder:
    """All ranks have the same losses and norms, and so find the same spikes."""

    def __init__(self, layers: Layers, ranks: Ranks) -> None:
        self._layers, self._ranks = layers, ranks
        self._recent: dict[str, deque[float]] = {}
        self._usual: dict[str, _Usual] = {}
        self._counts: dict[str, int] = {}
        self._last_spike = -math.inf
        self._followed: set[int] = set()
        """The samples that have been in a spike."""
        self._calm = Counter[int]()
        """In how many other steps this rank has seen each since."""

    def check(self, step: Step, curves: Mapping[str, float], samples: Sequence[int]) -> SpikeRecord | None:
        """For a finite step. Every rank must call it."""
        sizes, usual = {}, dict(self._usual)
        for name, value in curves.items():
            if (least_sigma := _LEAST_SIGMA.get(name.partition("/")[0])) is None or not math.isfinite(value):
                continue
            if name in usual and value > usual[name].bound:
                sizes[name] = usual[name].sigmas(value)
            self._recent.setdefault(name, deque(maxlen=_KEPT_STEPS)).append(value)
            count = self._counts[name] = self._counts.get(name, 0) + 1
            if count >= _FEWEST_STEPS and count % _EVERY == 0:
                self._usual[name] = _Usual.of(self._recent[name], least_sigma)
        if sizes or step.incident is not None:
            return self._record(step, curves, usual, sizes, samples)
        if self._followed:
            for sample in self._followed.intersection(samples):
                self._calm[sample] = self._calm.get(sample, 0) + 1
        return None

    def _record(
        self,
        step: Step,
        curves: Mapping[str, float],
        usual: Mapping[str, _Usual],
        sizes: Mapping[str, float],
        own_samples: Sequence[int],
    ) -> SpikeRecord:
        """A step that ``spike_threshold`` has skipped is one too, whatever its size."""
        _, slash, optimizer = max(sizes, key=sizes.__getitem__, default="").partition("/")
        curves = {name: value for name, value in curves.items() if math.isfinite(value)}
        loss, norm = (f"{name}{slash}{optimizer}" for name in ("loss", "grad_l2"))
        reading = next((each for each in step.readings if each.total == curves.get(norm)), step.readings[-1])
        samples = tuple(dict.fromkeys(at for own in self._ranks.all_gather_object(list(own_samples)) for at in own))
        calm = {sample: self._calm[sample] for sample in samples if sample in self._followed}
        if calm:
            by_rank = self._ranks.all_gather_object(calm)
            calm = {sample: sum(own[sample] for own in by_rank) for sample in calm}
        if len(self._followed) > _MOST_FOLLOWED:
            self._followed, self._calm = set(), Counter()
        self._followed.update(samples)
        spike = Spike(
            step=step.position.step,
            loss=curves.get(loss),
            usual_loss=usual[loss].median if loss in usual else None,
            grad_l2=curves.get(norm),
            usual_grad_l2=usual[norm].median if norm in usual else None,
            layers=tuple(carrying_layers(reading, self._layers)[:_MOST_LAYERS]),
            samples=samples,
        )
        is_aftershock, self._last_spike = spike.step - self._last_spike <= _AFTERSHOCK_STEPS, spike.step
        return SpikeRecord(spike, step.position.epoch, max(sizes.values(), default=_SIGMAS), is_aftershock, calm)


def carrying_layers(reading: GradNormResult, layers: Layers) -> list[str]:
    """The fewest layers that hold most of the squared norm, largest first."""
    if not 0 < reading.total < math.inf:
        return []
    shares = (reading.norms / reading.total) ** 2
    largest = np.argsort(-shares)
    slots = largest[: np.searchsorted(shares[largest].cumsum(), _LAYER_SHARE) + 1]
    return [layers.entries[slot].name for slot in slots if slot != layers.outside]
