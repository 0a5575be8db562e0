"""Steps that overwrite the weights, or hardly move them."""

from typing import NamedTuple

import numpy as np

from lightning_gradwatch.diagnosis.context import LOSS, RuleContext, has
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Flag, Row

# One step that changes a matrix by its own size, and by this much a value, has overwritten it. The second bound
# spares layers that start at or near zero: usual weights are 0.01 to 0.3, and usual steps 1e-5 to 1e-2.
JUMP_RATIO = 1.0
JUMP_SIZE = 0.2
# Healthy layers stay under 0.08 once they have left zero.
RESTLESS = 0.25
# The typical matrix's largest update of the whole run. In healthy fine-tuning that is 1e-4 or so.
STILL = 5e-6
# Up to here it also counts, if the loss has stayed within FLAT_LOSS of where it began.
NEARLY_STILL = 2e-5
FLAT_LOSS = 0.05
# One matrix on its own. The slowest healthy layer has 2e-6.
STUCK = 2e-7
# The largest share of a 16-bit parameter's values that any step has moved. Below it, the steps round away.
ROUNDED = 0.01
# Even a short warm-up must have had time to show.
STILL_FOR_STEPS = 50


class Jump(NamedTuple):
    """One step that overwrote some layers."""

    step: int
    layers: tuple[str, ...]
    ratio: float
    loss: float | None


class UpdateTooLarge(Rule):
    kind = "update_too_large"
    title = "Updates too large"
    remedy = "lower the learning rate tenfold or more."
    needs = Needs(sources=("weight",), stats=("weight_update_ratio", "weight_rms"))
    caused_by = ("gradients_not_cleared", "schedule_misfit", "inputs_not_scaled")
    is_warning_sign = True

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._jump: Jump | None = None

    def on_row(self, row: Row) -> None:
        seen, values = self.seen, self.seen.current
        if self._jump is None and "weight_update_ratio" in values and "weight_rms" in values:
            ratio = values["weight_update_ratio"]
            jumped = seen.matrices & (ratio >= JUMP_RATIO) & (ratio * values["weight_rms"] >= JUMP_SIZE)
            if jumped.any():
                self._jump = Jump(row.step, seen.names(jumped), float(ratio[jumped].max()), row.loss)

    def check(self) -> Detection | None:
        seen = self.seen
        if not (recent := seen.recent("weight_update_ratio")):
            return None
        losses, jump = seen.recent(LOSS), self._jump
        # A bold first step that the loss is the better for has done no harm.
        if jump and (jump.loss is None or (losses and (losses.values[losses.steps > jump.step] > jump.loss).any())):
            return Detection(
                jump.layers, jump.step, f"One step changed the weights by {jump.ratio:.2g} times their own norm."
            )
        ratio = recent.median
        restless = seen.matrices & (ratio >= RESTLESS)
        if not restless.any():
            return None
        evidence = (
            f"Each step changes the weights by up to {ratio[restless].max():.2g} of their norm, where 1e-3 is usual."
        )
        return Detection(seen.names(restless), recent.first_step(recent.values[:, restless] >= RESTLESS), evidence)


class UpdateTooSmall(Rule):
    kind = "update_too_small"
    title = "Updates too small"
    remedy = "raise the learning rate a hundredfold."
    needs = Needs(
        sources=("weight",),
        stats=("weight_update_ratio", "grad_l2", stats.LEARNING_RATE, stats.MOVED),
        steps=STILL_FOR_STEPS,
    )
    caused_by = ("optimizer_never_steps", "schedule_misfit", "inputs_constant", "inputs_not_scaled")
    follows_from = ("dead_units", "saturated_units", "vanishing_gradients")

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._highest, self._most_moved = seen.per_layer(), seen.per_layer()

    def on_row(self, row: Row) -> None:
        if "weight_update_ratio" in self.seen.current:
            self._highest.keep_highest(self.seen.current["weight_update_ratio"])
        if stats.MOVED in self.seen.current:
            self._most_moved.keep_highest(self.seen.current[stats.MOVED])

    def check(self) -> Detection | None:
        if not (recent := self.seen.recent("weight_update_ratio")):
            return None
        trained = self._trained() & ~np.isnan(recent.median)
        return self._rounded_away(trained) or self._still(trained & self.seen.matrices)

    def _trained(self) -> np.ndarray:
        """The layers that have had gradients for long enough, at a rate that is meant to move them."""
        seen = self.seen
        flags = seen.latest(stats.FLAGS)
        trained = has(flags, Flag.STEPPED) & (seen.step - seen.trained_since.values >= STILL_FOR_STEPS)
        if gradients := seen.recent("grad_l2"):
            trained &= gradients.median > 0
        if rates := seen.recent(stats.LEARNING_RATE):
            lowered, constant = has(flags, Flag.RATE_LOWERED), np.ptp(rates.values, axis=0) == 0
            warming_up = rates.values[-1] > rates.values[0]
            # A schedule that moves once an epoch has not shown its direction yet, and a resumed one may be in its tail.
            unknown = lowered & ((constant & (seen.epoch == seen.first_epoch)) | (seen.first_step > 0))
            frozen_by_rate = (rates.values[-1] == 0) & (rates.values[-1] > 0).any()
            trained &= ~(warming_up | unknown | frozen_by_rate)
        return trained

    def _rounded_away(self, trained: np.ndarray) -> Detection | None:
        moved = self._most_moved.values
        # A step moves only those rows of an embedding that its batch has used.
        is_sparse = np.array([layer.holds == "embedding" for layer in self.seen.layers], bool)
        if not (stuck := trained & np.where(is_sparse, moved == 0, moved < ROUNDED)).any():
            return None
        most = moved[stuck].max()
        share = f"more than {most:.2%}" if most else "any"
        evidence = f"Steps round away in a 16-bit parameter: no measured step has changed {share} of its values."
        remedy = (
            'keep the weights in float32, as precision="bf16-mixed" does, or use an optimizer that keeps such a copy.'
        )
        return self._sign(stuck, evidence, remedy)

    def _still(self, trained: np.ndarray) -> Detection | None:
        seen, highest = self.seen, self._highest.values
        if not trained.any():
            return None
        losses = seen.recent(LOSS)
        is_flat = bool(losses and seen.first_loss and (abs(losses.values / seen.first_loss - 1) < FLAT_LOSS).all())
        bound = NEARLY_STILL if is_flat else STILL
        still = trained & (highest < (bound if np.median(highest[trained]) < bound else STUCK))
        if not still.any():
            return None
        most = highest[still].max()
        evidence = f"No step has changed the weights by more than {most:.2g} of their norm, where 1e-3 is usual."
        rates = seen.latest(stats.LEARNING_RATE)
        if most == 0 and (trained & (highest >= bound) & (rates <= rates[still].min())).any():
            remedy = "look for code that clears their gradient before the update. Other layers move at this rate."
            return self._sign(still, evidence, remedy)
        if has(seen.latest(stats.FLAGS), Flag.RATE_LOWERED)[still].all():
            remedy = "look at the schedule, which holds the rate below the configured one. A LambdaLR returns a factor."
            return self._sign(still, evidence, remedy)
        return self._sign(still, evidence)

    def _sign(self, layers: np.ndarray, evidence: str, remedy: str | None = None) -> Detection:
        seen = self.seen
        if rates := seen.recent(stats.LEARNING_RATE):
            evidence += f" The learning rate is {np.fmax.reduce(rates.values[-1][layers]):.2g}."
        return Detection(seen.names(layers), int(seen.trained_since.values[layers].min()), evidence, remedy=remedy)
