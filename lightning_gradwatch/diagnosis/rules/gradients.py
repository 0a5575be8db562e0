"""Gradients that fade on their way to the first layers, or grow."""

import math

import numpy as np

from lightning_gradwatch.diagnosis.recollection import TOTAL_NORM, Recollection
from lightning_gradwatch.diagnosis.rule import Needs, Rule, Sign
from lightning_gradwatch.records.row import Row

# The first quarter of the matrices over the last, in gradient RMS. Healthy runs go down to 0.07.
FADING = 1e-3
# Without a steady fade it must be this low, since a gate that starts at zero also makes one sharp drop.
CUT_OFF = 1e-6
# Where any early layer has this share, the gradient does get there. Queries and keys get very little of it at first.
ARRIVES = 0.03
# The total norm for a loss that is a mean. Healthy T5 reaches 360.
HUGE_NORM = 1e3
# The same without activation gradients, which tell a mean from a sum or from targets in the thousands.
HUGE_NORM_OF_ANY_LOSS = 1e6
# Over the run's calmest window. A healthy norm spans up to three orders of magnitude, but ends low.
GROWTH = 1e3
# A loss this many times a mean of errors near 1 has large targets. As the weights grow to meet them, a norm that began
# within its bound may grow as far as the first loss.
LARGE_TARGETS = 100


class VanishingGradients(Rule):
    kind = "vanishing_gradients"
    title = "Vanishing gradients"
    remedy = "use ReLU or GELU with a matching initialisation, and add normalisation layers or residual connections."
    needs = Needs(sources=("grad",), stats=("grad_rms",))
    caused_by = ("wrong_mode", "inputs_constant", "inputs_not_scaled", "activations_growing", "attention_collapsed")
    follows_from = ("dead_units", "saturated_units")

    def check(self) -> Sign | None:
        seen = self.seen
        if not (recent := seen.recent("grad_rms")):
            return None
        usual = recent.median
        chain = np.flatnonzero(seen.matrices & (usual > 0))
        if len(chain) < 3:
            return None
        quarter = max(len(chain) // 4, 1)
        first, middle, last = (
            np.median(usual[part]) for part in (chain[:quarter], chain[quarter:-quarter], chain[-quarter:])
        )
        fades = first < FADING * last and first < middle / 3 and middle < last / 3
        fades &= np.fmax.reduce(usual[: chain[quarter - 1] + 1]) < ARRIVES * last
        faint = (usual > 0) & (usual < FADING * last) & (np.arange(len(usual)) < chain[-quarter])
        latest = recent.values[-1]
        is_recovering = np.count_nonzero(latest[chain[:quarter]] > 10 * usual[chain[:quarter]]) > quarter / 2
        if not (fades or first < CUT_OFF * last) or is_recovering:
            return None
        return Sign(
            seen.names(faint),
            recent.first_step(recent.values[:, faint] < FADING * last),
            f"The gradient RMS is {first:.2g} in the first layers and {last:.2g} in the last.",
        )


class ExplodingGradients(Rule):
    kind = "exploding_gradients"
    title = "Exploding gradients"
    remedy = "use a smaller initialisation or learning rate, add normalisation layers, and clip the gradients."
    needs = Needs(stats=("grad_l2", "act_grad_l2", "act_grad_rms", "act_grad_abs_mean"))
    caused_by = ("gradients_not_cleared", "schedule_misfit", "wrong_mode", "inputs_not_scaled")
    is_warning_sign = True

    def __init__(self, seen: Recollection) -> None:
        super().__init__(seen)
        self._usual = math.inf
        """The lowest total gradient norm that a whole window has had as its median."""

    def on_row(self, row: Row) -> None:
        if (norms := self.seen.recent(TOTAL_NORM)) and norms.median[0] > 0:
            self._usual = min(self._usual, float(norms.median[0]))

    def check(self) -> Sign | None:
        seen = self.seen
        if not (recent := seen.recent(TOTAL_NORM)):
            return None
        norm, size = float(recent.median[0]), _size_of_loss(seen)
        bound = HUGE_NORM_OF_ANY_LOSS if size is None else HUGE_NORM * size
        if size and size > LARGE_TARGETS and self._usual <= bound and norm <= abs(seen.first_loss or 0):
            return None
        if norm > max(GROWTH * self._usual, HUGE_NORM):
            bound, evidence = HUGE_NORM, f"The total gradient norm has grown from {self._usual:.3g} to {norm:.3g}."
        elif norm > bound:
            evidence = f"The total gradient norm stays near {norm:.3g}, where healthy runs are below {bound:.3g}."
        else:
            return None
        layers = seen.recent("grad_l2")
        largest = seen.names(layers.median >= norm / 30) if layers else ()
        return Sign(largest, recent.first_step(recent.values > bound), evidence)


def _size_of_loss(seen: Recollection) -> float | None:
    """How much larger than a mean of errors near 1 the loss is, from the summed gradient at the model's output."""
    l2, rms, magnitude = (seen.recent(f"act_grad_{measure}") for measure in ("l2", "rms", "abs_mean"))
    if not (l2 and rms and magnitude):
        return None
    sums = magnitude.median * (l2.median / rms.median) ** 2
    # The last matrix's output, and not a loss module's, whose gradient is always 1.
    outputs = sums[seen.matrices & ~np.isnan(sums)]
    return max(float(outputs[-1]) / 2, 1.0) if outputs.size else None
