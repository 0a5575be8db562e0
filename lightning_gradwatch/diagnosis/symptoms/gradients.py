"""Gradients that fade on their way to the first layers, or grow."""

import math
from collections import deque

import numpy as np

from lightning_gradwatch.diagnosis.checkup import CHECKUP_STATS, TargetSize
from lightning_gradwatch.diagnosis.context import TOTAL_NORM, WINDOW, Recent, RuleContext
from lightning_gradwatch.diagnosis.course import LOWER_THE_RATE
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Row

# The first quarter of the matrices over the last, in gradient RMS. Healthy runs go down to 0.07.
FADING = 1e-3
# Without a steady fade it must be this low, since a gate that starts at zero also makes one sharp drop.
CUT_OFF = 1e-6
# Where any early layer has this share, the gradient does get there. Queries and keys get very little of it at first.
ARRIVES = 0.03
# The run began well if the first layers' share of the gradient was within its bound, and this many times higher.
_BEGAN_WELL = 5
_UNBOUND = "use ReLU or GELU in place of the sigmoid or tanh, and initialise the matrices with kaiming_normal_."
# A fade needs a first, a middle and a last matrix.
_SHORTEST_CHAIN = 3
# The total norm for a loss that is a mean. Healthy T5 reaches 360.
HUGE_NORM = 1e3
# The same without activation gradients, which tell a mean from a sum or from targets in the thousands.
HUGE_NORM_OF_ANY_LOSS = 1e6
# Over the run's calmest window, beyond the growth of the loss since then.
# A healthy norm spans up to three orders of magnitude, but ends low.
GROWTH = 1e3
# A loss this many times a mean of errors near 1 has large targets. As the weights grow to meet them, a norm that began
# within its bound may grow as far as the first loss. Any may grow as far as the square of outputs that fit.
LARGE_TARGETS = 100


class VanishingGradients(Rule):
    kind = "vanishing_gradients"
    title = "Vanishing gradients"
    remedy = "initialise the matrices with kaiming_normal_, which keeps the size of a gradient from layer to layer."
    needs = Needs(sources=("grad",), stats=("grad_rms", "act_saturated"))
    caused_by = ("wrong_mode", "inputs_constant", "inputs_not_scaled", "activations_growing", "attention_collapsed")
    follows_from = ("dead_units", "saturated_units")

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._first = seen.per_layer()

    def on_row(self, row: Row) -> None:
        if "grad_rms" in self.seen.current:
            self._first.keep_first(self.seen.current["grad_rms"])

    def check(self) -> Detection | None:
        """Each network is judged on its own, since the gradients of two losses have no common scale."""
        recent = self.seen.recent("grad_rms")
        if recent is None or not self._knows_networks():
            return None
        signs = (self._judge(recent, network) for network in self.seen.networks)
        return next(filter(None, signs), None)

    def why_unchecked(self) -> str | None:
        seen = self.seen
        if reason := super().why_unchecked():
            return reason
        if not self._knows_networks():
            return "there are several optimizers, and it is not known which layers share a loss"
        deepest = max(np.count_nonzero(network & seen.matrices) for network in seen.networks)
        if deepest < _SHORTEST_CHAIN <= np.count_nonzero(seen.matrices):
            return f"no {_SHORTEST_CHAIN} matrices feed the same losses"
        return None

    def _knows_networks(self) -> bool:
        return stats.NETWORK in self.seen.current or not self.seen.has_several_optimizers

    def _judge(self, recent: Recent, network: np.ndarray) -> Detection | None:
        seen, usual = self.seen, np.where(network, recent.median, np.nan)
        chain = np.flatnonzero(seen.matrices & (usual > 0))
        if len(chain) < _SHORTEST_CHAIN:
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
        shown = recent.values[:, faint] < FADING * last
        evidence = f"The gradient RMS is {first:.2g} in the first layers and {last:.2g} in the last."
        first_then, last_then = (np.median(self._first.values[part]) for part in (chain[:quarter], chain[-quarter:]))
        if first_then > max(FADING, _BEGAN_WELL * first / last) * last_then:
            step = recent.first_step(shown & (recent.steps > seen.first_step)[:, None])
            evidence += f" The first layers began with {first_then:.2g}."
            return Detection(seen.names(faint), step, evidence).advised(seen.course.advice())
        is_bounded = np.count_nonzero(network & ~np.isnan(seen.latest("act_saturated"))) >= len(chain) / 2
        return Detection(seen.names(faint), recent.first_step(shown), evidence, remedy=_UNBOUND if is_bounded else None)


class ExplodingGradients(Rule):
    kind = "exploding_gradients"
    title = "Exploding gradients"
    remedy = "use a smaller initialisation, since the norm was as large from the start."
    needs = Needs(stats=("act_grad_l2", "act_grad_rms", "act_grad_abs_mean", *CHECKUP_STATS))
    caused_by = ("gradients_not_cleared", "schedule_misfit", "wrong_mode", "inputs_not_scaled")
    is_warning_sign = True

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._usual = math.inf
        """The lowest total gradient norm that a whole window has had as its median."""
        self._usual_loss = self._first_norm = math.nan
        self._targets = TargetSize(seen)
        self._losses: deque[float] = deque(maxlen=WINDOW)

    def on_row(self, row: Row) -> None:
        self._targets.note_row(row)
        if math.isnan(self._first_norm):
            self._first_norm = self.seen.latest(TOTAL_NORM)[0]
        self._losses.append(self.seen.largest_loss)
        if (norms := self.seen.recent(TOTAL_NORM)) and 0 < norms.median[0] < self._usual:
            self._usual, self._usual_loss = float(norms.median[0]), float(np.median(self._losses))

    def check(self) -> Detection | None:
        seen = self.seen
        if not (recent := seen.recent(TOTAL_NORM)):
            return None
        norm, size = float(recent.median[0]), _size_of_loss(seen)
        bound = HUGE_NORM_OF_ANY_LOSS if size is None else HUGE_NORM * size
        if size and size > LARGE_TARGETS and norm <= self._room_of_targets(bound):
            return None
        explained = np.fmax(1, np.median(self._losses) / self._usual_loss)
        if norm > max(GROWTH * self._usual * explained, HUGE_NORM):
            bound, evidence = HUGE_NORM, f"The total gradient norm has grown from {self._usual:.3g} to {norm:.3g}."
        elif norm > bound:
            evidence = f"The total gradient norm stays near {norm:.3g}, where healthy runs are below {bound:.3g}."
        else:
            return None
        layers = seen.recent("grad_l2")
        largest = seen.names(layers.median >= norm / 30) if layers else ()
        remedy = None if self._first_norm > bound else LOWER_THE_RATE
        return Detection(largest, recent.first_step(recent.values > bound), evidence, remedy=remedy)

    def _room_of_targets(self, bound: float) -> float:
        return max(self._targets.first_loss if self._usual <= bound else 0, self._targets.size**2)


def _size_of_loss(seen: RuleContext) -> float | None:
    """How much larger than a mean of errors near 1 the loss is, from the summed gradient at the model's outputs."""
    l2, rms, magnitude = (seen.recent(f"act_grad_{measure}") for measure in ("l2", "rms", "abs_mean"))
    if not (l2 and rms and magnitude):
        return None
    sums = magnitude.median * (l2.median / rms.median) ** 2
    # A matrix's output, and not a loss module's, whose gradient is always 1. The last stands in for those not seen.
    known = seen.matrices & ~np.isnan(sums)
    outputs = sums[known & seen.outputs] if (known & seen.outputs).any() else sums[known][-1:]
    return max(float(outputs.max()) / 2, 1.0) if outputs.size else None
