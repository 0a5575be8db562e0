"""Activations that pass no gradient."""

import numpy as np

from lightning_gradwatch.diagnosis.context import LOSS, RuleContext
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Flag, Row

# Healthy ReLU layers are up to 0.82 dead on one batch, and less over several.
DEAD = 0.9
# A GAN's output tanh is healthy at 0.4.
SATURATED = 0.8
_CAUSES = (
    *("gradients_not_cleared", "schedule_misfit", "squashed_twice", "wrong_loss_input", "loss_broadcasts"),
    *("batches_sorted", "inputs_constant", "inputs_not_scaled"),
)


class DeadRelus(Rule):
    kind = "dead_units"
    title = "Dead units"
    remedy = "use LeakyReLU or GELU, which pass a gradient on both sides."
    needs = Needs(sources=("act",), stats=("act_dead", "act_mean", "act_abs_mean", stats.LONG_DEAD))
    caused_by = _CAUSES

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._first = seen.per_layer()

    def on_row(self, row: Row) -> None:
        if "act_dead" in self.seen.current:
            self._first.keep_first(self.seen.current["act_dead"])

    def check(self) -> Detection | None:
        seen = self.seen
        if not (recent := seen.recent("act_dead")):
            return None
        share = seen.latest(stats.LONG_DEAD)
        # A layer before a functional ReLU is judged by its gradient, which is also zero if something later blocks it.
        is_named = np.array([layer.type.endswith(("ReLU", "ReLU6")) for layer in seen.layers], bool)
        is_module = seen.ever(Flag.RECTIFIES) | is_named  # a history of format 1 has only the name
        is_negative = seen.latest("act_mean") < -seen.latest("act_abs_mean") / 2
        gets_only_zeros = np.roll(seen.latest("act_l2"), 1) == 0  # the fault lies before it
        dead = (share >= DEAD) & (is_module | is_negative) & ~gets_only_zeros
        if not dead.any():
            return None
        evidence = f"Up to {share[dead].max():.0%} of the units were off for every sample of the last measured steps."
        found = Detection(seen.names(dead), recent.first_step(recent.values[:, dead] >= DEAD), evidence)
        return found if (self._first.values[dead] >= DEAD).any() else found.advised(seen.course.advice())


class SaturatedUnits(Rule):
    kind = "saturated_units"
    title = "Saturated units"
    remedy = "put a norm layer before the activation."
    needs = Needs(sources=("act",), stats=("act_saturated",))
    caused_by = _CAUSES

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._first = seen.per_layer()

    def on_row(self, row: Row) -> None:
        if "act_saturated" in self.seen.current:
            self._first.keep_first(self.seen.current["act_saturated"])

    def check(self) -> Detection | None:
        seen = self.seen
        if not (recent := seen.recent("act_saturated")):
            return None
        share = recent.median
        flat = share >= SATURATED
        # An output that saturates as the loss falls is a model that has become sure of itself.
        # It is an output layer, or follows one with no other matrix in between.
        places = np.arange(len(share))
        last_matrix = np.maximum.accumulate(np.where(seen.matrices, places, 0))
        is_output = seen.outputs[last_matrix] | (places >= last_matrix[-1])
        began_flat = (self._first.values >= SATURATED) & (seen.first_step == 0)
        losses = seen.recent(LOSS)
        no_better = bool(
            losses and seen.first_loss is not None and seen.first_step == 0 and losses.median[0] > seen.first_loss
        )
        flat &= ~is_output | began_flat | no_better
        if not flat.any():
            return None
        evidence = f"Up to {share[flat].max():.0%} of the values lie in the flat ends of the activation."
        found = Detection(seen.names(flat), recent.first_step(recent.values[:, flat] >= SATURATED), evidence)
        return found if (self._first.values[flat] >= SATURATED / 2).any() else found.advised(seen.course.advice())
