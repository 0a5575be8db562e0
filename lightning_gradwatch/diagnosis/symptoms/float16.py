"""Values that near either end of float16's range."""

import math

import numpy as np

from lightning_gradwatch.diagnosis.context import LOSS, RuleContext
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule
from lightning_gradwatch.diagnosis.trend import Onset
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Row
from lightning_gradwatch.history.wording import counted

LIMIT = 65504
# A layer's largest value counts from here, if it is climbing. What overflows first is often inside a layer, and unseen.
NEAR = 2000
# It climbs if it has doubled over three measured steps, and is this many times what it was at first.
CLIMBED = 8
# The limit must be within this many steps, or within three intervals if that is more.
HORIZON = 100
# The size of the values that carry a gradient, in multiples of float16's smallest number. This leaves two bits.
FAINT = 4
# A scaler at this scale or above is doing its work, and raises the scale by itself.
_WORKING_SCALE = 1024
# A loss that has fallen to this share of its start has small gradients because nothing is left to learn.
_CONVERGED = 0.02
# Under a loss this small, a gradient of exactly zero has been flushed and not cut off.
_TINY_LOSS = 1e-4


class OverflowAhead(Rule):
    kind = "overflow_ahead"
    title = "Values at the end of float16's range"
    remedy = "lower the learning rate, or train in bfloat16. A GradScaler does not protect the forward pass."
    needs = Needs(sources=("act",), stats=("act_inf", stats.FLOAT16_FLOOR, "act_grad_rms", "act_grad_abs_mean"))
    is_warning_sign = True

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._first, self._high, self._low = seen.per_layer(), Onset(seen), Onset(seen)

    def on_row(self, row: Row) -> None:
        values = self.seen.current
        if stats.FLOAT16_FLOOR in values and "act_inf" in values:
            self._first.keep_first(np.where(values["act_inf"] > 0, values["act_inf"], np.nan))
            self._high.note(values["act_inf"] >= NEAR / 4)
            if "act_grad_rms" in values:
                self._low.note(self._over_floor(values["act_grad_rms"], values["act_grad_abs_mean"]) <= FAINT)

    def check(self) -> Detection | None:
        return self._closing_in() or self._flushing() if stats.FLOAT16_FLOOR in self.seen.current else None

    def why_unchecked(self) -> str | None:
        seen = self.seen
        if stats.FLOAT16_FLOOR in seen.current and "act_grad" not in seen.sources:
            return super().why_unchecked() or "the source 'act_grad' was not measured"
        return super().why_unchecked()

    def _closing_in(self) -> Detection | None:
        seen, first = self.seen, self._first.values
        if not (recent := seen.recent("act_inf")):
            return None
        (before, between, peak), span = recent.values[-3:], recent.steps[-1] - recent.steps[-3]
        climbs = (before < between) & (between < peak) & (peak >= np.fmax(2 * before, CLIMBED * first))
        pace = np.where(climbs, np.log(peak / before) / span, np.log(peak / first) / (seen.step - seen.first_step))
        left = np.log(LIMIT / peak) / pace
        is_close = climbs & (peak >= NEAR) & (left <= max(HORIZON, 1.5 * span))
        has_crept = recent.held >= np.fmax(LIMIT / 2, 2 * first)
        if not (closing := (is_close | has_crept) & (seen.current[stats.FLOAT16_FLOOR] > 0)).any():
            return None
        at = np.flatnonzero(closing)[left[closing].argmin()]
        evidence = (
            f"The largest value of {stats.shown_name(seen.layers[at].name)!r} has grown from {first[at]:.2g} to "
            f"{peak[at]:,.0f} at step {seen.step}. At this pace it overflows at {LIMIT:,} in about "
            f"{counted(max(math.ceil(left[at]), 1), 'step')}."
        )
        return self._high.sign(closing, evidence)

    def _flushing(self) -> Detection | None:
        seen = self.seen
        rms, magnitude, losses = map(seen.recent, ("act_grad_rms", "act_grad_abs_mean", LOSS))
        loss = abs(losses.median[0]) if losses else math.nan
        if not (rms and magnitude) or self._scale >= _WORKING_SCALE or loss <= _CONVERGED * abs(seen.first_loss or 0):
            return None
        sizes = self._over_floor(rms.median, magnitude.median)
        flushed = seen.matrices & (sizes <= FAINT) & ~np.isnan(self._low.steps)
        if not (flushed & ((sizes > 0) | (loss < _TINY_LOSS))).any():
            return None
        most = sizes[flushed].max()
        size = f"at most {most:.2g} times the smallest float16 number" if most else "too small for float16"
        evidence = (
            f"The activation gradients are typically {size}, at a loss scale of {self._scale:g}, and flush to zero."
        )
        return self._low.sign(
            flushed, evidence, 'use a GradScaler, as precision="16-mixed" does, or train in bfloat16.'
        )

    @property
    def _scale(self) -> float:
        return self.seen.points.get("loss_scale", 1.0)

    def _over_floor(self, rms: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
        """The mean magnitude, weighted by itself so that a sparse gradient does not look faint, over the floor."""
        sizes = np.where(magnitude == 0, 0, rms**2 / magnitude)
        return sizes * self._scale / self.seen.current[stats.FLOAT16_FLOOR]
