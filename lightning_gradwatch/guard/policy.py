"""Decides what happens to a step, and keeps the counters."""

import math
import statistics
from collections import deque
from dataclasses import asdict, dataclass
from itertools import dropwhile
from operator import not_
from typing import Any, Literal, NamedTuple

from lightning_gradwatch.history.events import Action, Incident
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.row import StepStatus
from lightning_gradwatch.history.stats import SUMMARY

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
    """The totals of a run that a checkpoint keeps."""

    nonfinite_steps: int = 0
    skipped_steps: int = 0
    scaler_overflows: int = 0
    bad_in_a_row: int = 0


class Spike(NamedTuple):
    """A gradient norm far above the normal one."""

    norm: float
    usual: float
    sigmas: float


class Trend(NamedTuple):
    """The gradient norm over the steps before an incident."""

    shape: Literal["climbing", "steady", "uneven"]
    usual: float
    """A norm that a step of the earlier half had."""
    latest: float


class Past(NamedTuple):
    """The steps before an incident: how many since the first recent one that failed, and how many of those failed."""

    steps: int
    failures: int
    trend: Trend | None
    """``None`` if too few are known to say."""


class Policy:
    """Chooses the action for each bad step, from the options and from what came before."""

    def __init__(self, options: Options, state: dict[str, Any] | None = None) -> None:
        self.counters = Counters(**state["counters"]) if state else Counters()
        self._options, self._has_seen_updates = options, False
        self._failed: deque[bool] = deque(maxlen=FEWEST_STEPS)
        self._recent = [deque(norms, RECENT_STEPS) for norms in (state["recent_norms"] if state else [])]

    def state(self) -> dict[str, Any]:
        return {"counters": asdict(self.counters), "recent_norms": [list(norms) for norms in self._recent]}

    def summary(self, scale: float | None) -> dict[str, float]:
        counts: dict[str, float] = vars(self.counters).copy()
        names = ["nonfinite_steps", "skipped_steps"]
        if scale is not None:
            counts["loss_scale"] = scale
            names += ["loss_scale", "scaler_overflows"]
        return {f"{SUMMARY}{name}": counts[name] for name in names}

    @property
    def protects(self) -> bool:
        """False if the run is to go on exactly as it would without the guard."""
        return self._options.on_nonfinite != "warn"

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
        while len(self._recent) <= optimizer:
            self._recent.append(deque(maxlen=RECENT_STEPS))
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

    def count(self, status: StepStatus, incident: Incident | None) -> None:
        counters, overflowed = self.counters, status is StepStatus.OVERFLOWED
        nonfinite = incident is not None and incident.kind == "nonfinite"
        self._failed.append(nonfinite)
        counters.nonfinite_steps += nonfinite
        counters.skipped_steps += incident is not None and incident.action == "skipped"
        counters.scaler_overflows += overflowed
        self._has_seen_updates |= status not in (StepStatus.UNUSED, StepStatus.DROPPED)
        if incident is not None and incident.action == "rolled_back":
            counters.bad_in_a_row = 0
        elif nonfinite:
            counters.bad_in_a_row += 1
        elif status is StepStatus.APPLIED or not self._has_seen_updates:  # any other step proves nothing either way
            counters.bad_in_a_row = 0

    def past(self, optimizer: int) -> Past:
        norms = list(self._recent[optimizer]) if optimizer < len(self._recent) else []
        failed = list(dropwhile(not_, self._failed))
        return Past(len(failed), sum(failed), _trend(norms) if len(norms) > 1 else None)


def _trend(norms: list[float]) -> Trend:
    usual, latest, last = statistics.median_low(norms[: len(norms) // 2]), norms[-1], norms[-FEWEST_STEPS:]
    if latest > _CLIMB * usual:
        return Trend("climbing", usual, latest)
    is_steady = max(last) <= _CLIMB * min(usual, statistics.median(last)) and latest * _CLIMB >= statistics.median(last)
    return Trend("steady" if is_steady else "uneven", usual, latest)
