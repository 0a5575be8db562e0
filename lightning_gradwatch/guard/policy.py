"""Decides what happens to a step, and keeps the counters."""

import math
import statistics
from collections import deque
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from lightning_gradwatch.records.events import Action
from lightning_gradwatch.records.options import Options

RECENT_STEPS = 128
# Fewer than this give no trustworthy spread.
FEWEST_STEPS = 32
# Makes the median absolute deviation of a normal distribution equal to its standard deviation.
_MAD_TO_SIGMA = 1.4826
# A norm that barely varies (a full batch, an L1 loss) must not make a rise of a few percent a spike.
_LEAST_SIGMA = 0.02
# A healthy norm wanders within an order of magnitude, so it is climbing once it has left that.
_CLIMB = 10

_ACTIONS: dict[str, Action] = {"raise": "raised", "stop": "stopped", "skip": "skipped", "warn": "warned"}


@dataclass
class Counters:
    nonfinite_steps: int = 0
    skipped_steps: int = 0
    scaler_overflows: int = 0
    bad_in_a_row: int = 0


class Spike(NamedTuple):
    norm: float
    usual: float
    sigmas: float


class Trend(NamedTuple):
    """The gradient norm over the steps before an incident."""

    climbing: bool
    usual: float
    latest: float


Verdict = Literal["fine", "overflow", "nonfinite"]


class Policy:
    def __init__(self, options: Options, state: dict[str, Any] | None = None) -> None:
        self.counters = Counters(**state["counters"]) if state else Counters()
        self._options = options
        self._recent = [deque(norms, RECENT_STEPS) for norms in (state["recent_norms"] if state else [])]

    def state(self) -> dict[str, Any]:
        return {"counters": asdict(self.counters), "recent_norms": [list(norms) for norms in self._recent]}

    @staticmethod
    def judge(loss_is_finite: bool, gradients_are_finite: bool, scale: float | None) -> Verdict:
        """A scaler finds its scale by overflowing. Once that has fallen to 1, the scale is not the cause."""
        if loss_is_finite and gradients_are_finite:
            return "fine"
        return "overflow" if loss_is_finite and scale is not None and scale > 1 else "nonfinite"

    def action(self, can_skip: bool) -> Action:
        """What to do about a non-finite step. ``can_skip`` is false once the damage is done."""
        action = _ACTIONS[self._options.on_nonfinite]
        return "raised" if (action != "warned" and not can_skip) or self.out_of_skips else action

    @property
    def out_of_skips(self) -> bool:
        return self._options.on_nonfinite == "skip" and self.counters.bad_in_a_row >= self._options.max_skips

    def note_norm(self, optimizer: int, norm: float) -> Spike | None:
        """Remember a norm, and say whether it is a spike. Spikes count too, so a lasting rise becomes normal."""
        if not 0 < norm < math.inf:
            return None
        self._recent += [deque(maxlen=RECENT_STEPS) for _ in range(optimizer + 1 - len(self._recent))]
        recent, threshold = self._recent[optimizer], self._options.spike_threshold
        spike = None
        if threshold is not None and len(recent) >= FEWEST_STEPS:
            logs = [math.log(earlier) for earlier in recent]
            middle = statistics.median(logs)
            sigma = max(_MAD_TO_SIGMA * statistics.median(abs(log - middle) for log in logs), _LEAST_SIGMA)
            if (sigmas := (math.log(norm) - middle) / sigma) > threshold:
                spike = Spike(norm, math.exp(middle), sigmas)
        recent.append(norm)
        return spike

    def note_step(self, nonfinite: bool, skipped: bool, overflowed: bool) -> None:
        counters = self.counters
        counters.nonfinite_steps += nonfinite
        counters.skipped_steps += skipped
        counters.scaler_overflows += overflowed
        if nonfinite:
            counters.bad_in_a_row += 1
        elif not overflowed:  # an overflow proves nothing either way
            counters.bad_in_a_row = 0

    def trend(self, optimizer: int) -> Trend | None:
        """``None`` if too few steps are known to say."""
        norms = list(self._recent[optimizer]) if optimizer < len(self._recent) else []
        if len(norms) < 2:
            return None
        usual = statistics.median(norms[: len(norms) // 2])
        return Trend(norms[-1] > _CLIMB * usual, usual, norms[-1])
