"""Outputs that have become the same for every sample."""

import math
from collections.abc import Mapping

import numpy as np

from lightning_gradwatch.diagnosis.context import LOSS, Recent, RuleContext
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule
from lightning_gradwatch.diagnosis.trend import TREND_STEPS, Onset, Trend
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Row

# The model's outputs differ between samples by at most this share of their size, and by this many times less than at
# first. That alone is healthy where targets have an offset, or while a language model learns which tokens are common.
ALIKE = 0.3
MORE_ALIKE = 2
# So an inner layer must also tell samples apart this many times less than at first,
SHRUNK = 8
# or the last one this many times less, which small targets do not explain,
VANISHED = 1000
# or the loss must be the same for every batch, to this share of itself, without having fallen far.
PINNED = 2e-3
_PINNED_ROWS, _FALLEN = 5, 3
# Outputs with this much skill still follow their targets.
_FITS = 0.2
# A healthy model often gives the mean for a while, before it learns to use its input. So it gets this many steps,
# and as many more as its loss goes on falling.
_LEAST_STEPS = 150


class OutputsCollapsed(Rule):
    kind = "outputs_collapsed"
    title = "Collapsed outputs"
    remedy = (
        "weaken the term of the loss that a constant satisfies, such as a KL term that is summed beside a mean error. "
        "If the loss compares two views, add negatives or a stop-gradient."
    )
    needs = Needs(sources=("act",), stats=(stats.SPREAD, stats.RELATIVE_SPREAD), steps=_LEAST_STEPS)
    caused_by = (
        *("gradients_not_cleared", "loss_broadcasts", "samples_mixed", "batches_sorted", "inputs_not_scaled"),
        *("activations_growing", "attention_collapsed"),
    )
    follows_from = ("inputs_constant", "exploding_gradients", "update_too_large", "dead_units", "saturated_units")

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._first, self._first_relative = seen.per_layer(), seen.per_layer()
        self._shrinking, self._aligning = Onset(seen), Onset(seen)
        self._trends: dict[str, Trend] = {}

    def on_curves(self, step: int, curves: Mapping[str, float]) -> bool:
        is_due = False
        for name, loss in curves.items():
            if name[:4] == "loss" and name != "loss_scale" and math.isfinite(loss):
                if name not in self._trends:
                    self._trends[name] = Trend(self.seen)
                is_due |= self._trends[name].note(loss)
        return is_due

    def on_row(self, row: Row) -> None:
        for stat, first, onset in (
            (stats.SPREAD, self._first, self._shrinking),
            (stats.RELATIVE_SPREAD, self._first_relative, self._aligning),
        ):
            if (values := self.seen.current.get(stat)) is not None:
                first.keep_first(values)
                onset.note(values < first.values / 2)

    def check(self) -> Detection | None:
        if self._why_too_early() or (found := self._sign()) is None:
            return None
        # A loss that has a skill is one of torch's, and has no term that a constant satisfies.
        return found if math.isnan(self.seen.skill) else found.advised(self.seen.course.advice())

    def why_unchecked(self) -> str | None:
        if reason := super().why_unchecked():
            return reason
        if np.isnan(self._first_relative.values).all():
            return "no layer gave four samples or more along its first dimension, with four values each"
        return self._why_too_early() if self._sign() else None

    def _why_too_early(self) -> str | None:
        trends = self._trends.values()
        if trends and not any(trend.is_known for trend in trends):
            return f"the outputs are alike, and it takes {TREND_STEPS} steps to tell whether the loss still falls"
        if any(trend.is_known and _still_falls(trend) for trend in trends):
            return "the outputs are alike, but the loss is still falling"
        return None

    def _sign(self) -> Detection | None:
        seen, first, first_relative = self.seen, self._first.values, self._first_relative.values
        spread, relative = seen.recent(stats.SPREAD), seen.recent(stats.RELATIVE_SPREAD)
        if not (spread and relative) or seen.step - seen.first_step < _LEAST_STEPS or seen.skill >= _FITS:
            return None
        if not (known := np.flatnonzero(~np.isnan(first_relative))).size:
            return None
        last, places, share, now = known[-1], np.arange(len(first)), _settled(relative), _settled(spread)
        if not share[last] < min(ALIKE, first_relative[last] / MORE_ALIKE):
            return None
        outputs = (
            f"outputs differ between samples by {share[last]:.1%} of their size, and by {first_relative[last]:.0%} "
            "at first."
        )
        family = next(family for family in seen.families if family[last])
        shrunk = family & (now * np.where(places < last, SHRUNK, VANISHED) < first)
        if shrunk.any():
            at = self._shrinking.earliest(shrunk)
            inner = f"The deviation between samples there has fallen from {first[at]:.2g} to {now[at]:.2g}."
            return self._shrinking.sign(shrunk, f"{inner} The model's {outputs}")
        if (losses := seen.recent(LOSS)) and self._is_pinned(losses):
            evidence = f"Its {outputs} The loss is {losses.median[0]:.3g} for every batch."
            return self._aligning.sign(places == last, evidence)
        return None

    def _is_pinned(self, losses: Recent) -> bool:
        """Where there is a skill, the rules on the loss say more."""
        latest, first = losses.values[-_PINNED_ROWS:], self.seen.first_loss or 0
        loss = np.median(latest)
        has_fallen = 0 <= loss < first / _FALLEN
        return bool(np.isnan(self.seen.skill) and not has_fallen and np.ptp(latest) < PINNED * abs(loss))


def _still_falls(trend: Trend) -> bool:
    """The last fifth of the trend against its middle fifth. A longer run thus shows a slower fall."""
    fifth = len(trend.stretches) // 5
    return trend.is_lower_than(stretches_ago=2 * fifth, width=fifth)


def _settled(recent: Recent) -> np.ndarray:
    """The higher of the typical value and the latest, so that a layer that is recovering does not count."""
    return np.maximum(recent.median, recent.values[-1])
