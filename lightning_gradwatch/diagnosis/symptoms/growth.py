"""Activations and attention logits that grow, which is what comes before most loss spikes."""

import numpy as np

from lightning_gradwatch.diagnosis.checkup import CHECKUP_STATS, TargetSize
from lightning_gradwatch.diagnosis.context import RuleContext
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule
from lightning_gradwatch.diagnosis.trend import Onset
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Row
from lightning_gradwatch.history.wording import listing

# An activation's RMS. Growth alone says little, since healthy layers grow a thousandfold from a tiny start.
LARGE = 1e3
# Where the targets are large, the bound is this many times their size.
OVER_TARGETS = 10
# Over the layer's first RMS. A pretrained model may be large from the start.
GROWN = 100
# A layer is still growing if it came from a quarter of the bound within this many steps. Far above it, any pace counts.
GROWING_STEPS = 1000
FAR_ABOVE = 100
# The largest logit, and its growth since the first measured step.
LARGE_LOGIT = 500
GROWN_LOGIT = 10
# The mean share of its attention that a query gives to one key. Healthy layers that look something up have as much.
FROZEN = 0.9
_CAUSES = ("gradients_not_cleared", "schedule_misfit", "inputs_not_scaled", "update_too_large")


class ActivationsGrowing(Rule):
    kind = "activations_growing"
    title = "Activations that keep growing"
    remedy = "lower the learning rate to below the one at which it began."
    needs = Needs(sources=("act",), stats=CHECKUP_STATS)
    is_warning_sign = True
    caused_by = _CAUSES

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._first, self._onset = seen.per_layer(), Onset(seen)
        self._targets, self._bound = TargetSize(seen), LARGE

    def on_row(self, row: Row) -> None:
        seen = self.seen
        if (sizes := seen.current.get("act_rms")) is None:
            return
        self._first.keep_first(np.where(sizes > 0, sizes, np.nan))
        self._targets.note_row(row)
        self._bound = max(LARGE, OVER_TARGETS * max(self._targets.first_loss, self._targets.size))
        self._onset.note(sizes >= self._bound / 4)

    def check(self) -> Detection | None:
        seen, first = self.seen, self._first.values
        if not (recent := seen.recent("act_rms")):
            return None
        sizes = recent.held
        is_fast = recent.steps[-2] - self._onset.steps <= GROWING_STEPS
        grown = (sizes >= self._bound * np.where(is_fast, 1, FAR_ABOVE)) & (sizes >= GROWN * first)
        grown &= np.array([not layer.type.endswith("Loss") for layer in seen.layers], bool)
        if not grown.any():
            return None
        at = self._onset.earliest(grown)
        evidence = f"The RMS there has grown from {first[at]:.2g} to {recent.values[-1, at]:.2g} at step {seen.step}."
        return self._onset.sign(grown, evidence)


class AttentionCollapsed(Rule):
    kind = "attention_collapsed"
    title = "Collapsed attention"
    remedy = "lower the learning rate to below the one at which it began."
    needs = Needs(sources=("act",), stats=("attn_logit_max", stats.FOCUS, stats.ATTENDS))
    is_warning_sign = True
    caused_by = _CAUSES

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._first, self._onset = seen.per_layer(), Onset(seen)

    def on_row(self, row: Row) -> None:
        if (logits := self.seen.current.get("attn_logit_max")) is not None:
            self._first.keep_first(logits)
            self._onset.note(logits >= LARGE_LOGIT / 4)

    def check(self) -> Detection | None:
        seen, first = self.seen, self._first.values
        logits, focus = seen.recent("attn_logit_max"), seen.recent(stats.FOCUS)
        if not (logits and focus):
            return None
        frozen = (logits.held >= np.fmax(LARGE_LOGIT, GROWN_LOGIT * first)) & (focus.held >= FROZEN)
        if not frozen.any():
            return None
        at = self._onset.earliest(frozen)
        evidence = (
            f"The largest logit there has grown from {first[at]:.2g} to {logits.values[-1, at]:.2g} at step "
            f"{seen.step}. A query gives {focus.values[-1, at]:.0%} of its attention to one key, and a softmax as "
            "sharp as that passes almost no gradient."
        )
        return self._onset.sign(frozen, evidence)

    def why_unchecked(self) -> str | None:
        seen = self.seen
        if reason := super().why_unchecked():
            return reason
        unread = np.isnan(self._first.values)
        named = np.array(["attention" in layer.type.lower() for layer in seen.layers], bool)
        if (hidden := unread & (seen.latest(stats.ATTENDS) > 0)).any() or (hidden := named & unread.all()).any():
            return f"the attention logits of {listing(seen.names(hidden))} could not be read"
        return None
