"""One small rule for each kind of finding.

A false alarm is worse than a miss, so each bound lies far from the healthy runs whose figures docs/diagnosis.md gives.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.diagnosis.evidence import LOSS, SHORTEST_SPAN, TOTAL_NORM, Evidence, has
from lightning_gradwatch.records import stats
from lightning_gradwatch.records.row import Flag

# The first quarter of the matrices over the last, in gradient RMS. Healthy runs go down to 0.07.
FADING = 1e-3
# Without a steady fade it must be this low, since a gate that starts at zero also makes one sharp drop.
CUT_OFF = 1e-6
# The total norm for a loss that is a mean. Healthy T5 reaches 360.
HUGE_NORM = 1e3
# The same without activation gradients, which tell a mean from a sum or from targets in the thousands.
HUGE_NORM_OF_ANY_LOSS = 1e6
# Over the run's calmest window. A healthy norm spans up to three orders of magnitude, but ends low.
GROWTH = 1e3
# Healthy ReLU layers are up to 0.82 dead on one batch, and less over several.
DEAD = 0.9
# A GAN's output tanh is healthy at 0.4.
SATURATED = 0.8
# Healthy layers stay under 0.08 once they have left zero.
RESTLESS = 0.25
# The typical matrix's largest update of the whole run. In healthy fine-tuning that is 1e-4 or so.
STILL = 5e-6
# Up to here it also counts, if the loss has stayed within FLAT_LOSS of where it began.
NEARLY_STILL = 2e-5
FLAT_LOSS = 0.05
# One matrix on its own. The slowest healthy layer has 2e-6.
STUCK = 2e-7
# Even a short warm-up must have had time to show.
STILL_FOR_STEPS = 50


class Sign(NamedTuple):
    layers: tuple[str, ...]
    step: int
    evidence: str


def vanishing_gradients(seen: Evidence) -> Sign | None:
    if not (trace := seen.trace("grad_rms")):
        return None
    usual = trace.median
    chain = np.flatnonzero(seen.matrices & (usual > 0))
    if len(chain) < 3:
        return None
    quarter = max(len(chain) // 4, 1)
    first, middle, last = (
        np.median(usual[part]) for part in (chain[:quarter], chain[quarter:-quarter], chain[-quarter:])
    )
    fades = first < FADING * last and first < middle / 3 and middle < last / 3
    faint = (usual > 0) & (usual < FADING * last) & (np.arange(len(usual)) < chain[-quarter])
    latest = trace.values[-1]
    is_recovering = np.count_nonzero(latest[chain[:quarter]] > 10 * usual[chain[:quarter]]) > quarter / 2
    if not (fades or first < CUT_OFF * last) or is_recovering:
        return None
    return Sign(
        seen.names(faint),
        trace.first_step(trace.values[:, faint] < FADING * last),
        f"The gradient RMS is {first:.2g} in the first layers and {last:.2g} in the last.",
    )


def exploding_gradients(seen: Evidence) -> Sign | None:
    if not (trace := seen.trace(TOTAL_NORM)):
        return None
    norm, size = float(trace.median[0]), _size_of_loss(seen)
    bound = HUGE_NORM_OF_ANY_LOSS if size is None else HUGE_NORM * size
    if norm > max(GROWTH * seen.usual_norm, HUGE_NORM):
        bound, evidence = HUGE_NORM, f"The total gradient norm has grown from {seen.usual_norm:.3g} to {norm:.3g}."
    elif norm > bound:
        evidence = f"The total gradient norm stays near {norm:.3g}, where healthy runs are below {bound:.3g}."
    else:
        return None
    layers = seen.trace("grad_l2")
    largest = seen.names(layers.median >= norm / 30) if layers else ()
    return Sign(largest, trace.first_step(trace.values > bound), evidence)


def dead_units(seen: Evidence) -> Sign | None:
    if not (trace := seen.trace("act_dead")):
        return None
    share = seen.latest(stats.LONG_DEAD)
    # A layer before a functional ReLU is judged by its gradient, which is also zero if something later blocks it.
    is_module = np.array([layer.type.endswith(("ReLU", "ReLU6")) for layer in seen.layers], bool)
    is_negative = seen.latest("act_mean") < -seen.latest("act_abs_mean") / 2
    dead = (share >= DEAD) & (is_module | is_negative)
    if not dead.any():
        return None
    evidence = f"Up to {share[dead].max():.0%} of the units were off for every sample of the last measured steps."
    return Sign(seen.names(dead), trace.first_step(trace.values[:, dead] >= DEAD), evidence)


def saturated_units(seen: Evidence) -> Sign | None:
    if not (trace := seen.trace("act_saturated")):
        return None
    share = trace.median
    flat = share >= SATURATED
    # An output that saturates as the loss falls is a model that has become sure of itself.
    is_output = np.arange(len(share)) >= np.flatnonzero(seen.matrices).max(initial=0)
    began_flat = (seen.remembered("first_saturation") >= SATURATED) & (seen.first_step == 0)
    losses = seen.trace(LOSS)
    no_better = bool(
        losses and seen.first_loss is not None and seen.first_step == 0 and losses.median[0] > seen.first_loss
    )
    flat &= ~is_output | began_flat | no_better
    if not flat.any():
        return None
    evidence = f"Up to {share[flat].max():.0%} of the values lie in the flat ends of the activation."
    return Sign(seen.names(flat), trace.first_step(trace.values[:, flat] >= SATURATED), evidence)


def no_gradient(seen: Evidence) -> Sign | None:
    highest, since = seen.remembered("highest_gradient"), seen.remembered("trained_since")
    if not seen.trace("grad_l2"):
        return None
    starved = ~(highest > 0) & (seen.step - since >= SHORTEST_SPAN) & has(seen.latest(stats.FLAGS), Flag.STEPPED)
    starved &= seen.ever(Flag.RAN) & ~seen.ever(Flag.HELD_STILL)
    if starved.any() and (weights := seen.trace("weight_l2")):  # a teacher follows its student without gradients
        starved &= ~(np.isnan(highest) & (np.ptp(weights.values, axis=0) > 0))
    if starved.any() and (highest > 0).any():  # an expert that is computed, but that the router never weighs in
        fed = {_family(name) for name in seen.names(highest > 0)}
        has_fed_twin = np.array([_family(layer.name) in fed for layer in seen.layers], bool)
        starved &= ~((highest == 0) & has_fed_twin & (np.cumsum(highest > 0) > 0))
    if not starved.any():
        return None
    step = int(since[starved].min())
    kind = "a gradient of exactly zero" if (highest[starved] == 0).all() else "no gradient"
    return Sign(
        seen.names(starved), step, f"They run and are trainable, but had {kind} in all {seen.step - step + 1} steps."
    )


def not_in_optimizer(seen: Evidence) -> Sign | None:
    if not (trace := seen.trace(stats.FLAGS)):
        return None
    left_out = has(trace.values, Flag.LEFT_OUT)
    forgotten = left_out[-1] & (left_out.sum(axis=0) > len(left_out) / 2)
    if weights := seen.trace("weight_l2"):  # an optimizer that we were not shown may be moving them
        forgotten &= ~(np.ptp(weights.values, axis=0) > 0) | seen.ever(Flag.IN_OPTIMIZER)
    if not forgotten.any():
        return None
    times = left_out[:, forgotten].any(axis=1).sum()
    evidence = f"They had gradients at {times} recent measured steps, and no optimizer to apply them."
    return Sign(seen.names(forgotten), trace.first_step(left_out[:, forgotten]), evidence)


def update_too_large(seen: Evidence) -> Sign | None:
    if not (trace := seen.trace("weight_update_ratio")):
        return None
    losses, jump = seen.trace(LOSS), seen.jump
    # A bold first step that the loss is the better for has done no harm.
    if jump and (jump.loss is None or (losses and (losses.values[losses.steps > jump.step] > jump.loss).any())):
        return Sign(jump.layers, jump.step, f"One step changed the weights by {jump.ratio:.2g} times their own norm.")
    ratio = trace.median
    restless = seen.matrices & (ratio >= RESTLESS)
    if not restless.any():
        return None
    evidence = f"Each step changes the weights by up to {ratio[restless].max():.2g} of their norm, where 1e-3 is usual."
    return Sign(seen.names(restless), trace.first_step(trace.values[:, restless] >= RESTLESS), evidence)


def update_too_small(seen: Evidence) -> Sign | None:
    trace, rates = seen.trace("weight_update_ratio"), seen.trace(stats.LEARNING_RATE)
    if not trace:
        return None
    flags, highest = seen.latest(stats.FLAGS), seen.remembered("highest_update")
    trained = (
        seen.matrices & has(flags, Flag.STEPPED) & (seen.step - seen.remembered("trained_since") >= STILL_FOR_STEPS)
    )
    trained &= ~np.isnan(trace.median)
    if gradients := seen.trace("grad_l2"):
        trained &= gradients.median > 0
    if rates:
        lowered, constant = has(flags, Flag.RATE_LOWERED), np.ptp(rates.values, axis=0) == 0
        warming_up = rates.values[-1] > rates.values[0]
        # A schedule that moves once an epoch has not shown its direction yet, and a resumed one may be in its tail.
        unknown = lowered & ((constant & (seen.epoch == seen.first_epoch)) | (seen.first_step > 0))
        frozen_by_rate = (rates.values[-1] == 0) & (rates.values[-1] > 0).any()
        trained &= ~(warming_up | unknown | frozen_by_rate)
    if not trained.any():
        return None
    losses = seen.trace(LOSS)
    is_flat = bool(losses and seen.first_loss and (abs(losses.values / seen.first_loss - 1) < FLAT_LOSS).all())
    bound = NEARLY_STILL if is_flat else STILL
    still = trained & (highest < (bound if np.median(highest[trained]) < bound else STUCK))
    if not still.any():
        return None
    rate = f" The learning rate is {np.fmax.reduce(rates.values[-1][still]):.2g}." if rates else ""
    evidence = (
        f"No step has changed the weights by more than {highest[still].max():.2g} of their norm, where 1e-3 is usual."
    )
    return Sign(seen.names(still), int(seen.remembered("trained_since")[still].min()), evidence + rate)


def _size_of_loss(seen: Evidence) -> float | None:
    """How much larger than a mean of errors near 1 the loss is, from the summed gradient at the model's output."""
    l2, rms, magnitude = (seen.trace(f"act_grad_{measure}") for measure in ("l2", "rms", "abs_mean"))
    if not (l2 and rms and magnitude):
        return None
    sums = magnitude.median * (l2.median / rms.median) ** 2
    # The last matrix's output, and not a loss module's, whose gradient is always 1.
    outputs = sums[seen.matrices & ~np.isnan(sums)]
    return max(float(outputs[-1]) / 2, 1.0) if outputs.size else None


def _family(name: str) -> str:
    return re.sub(r"\d+", "#", name)


class Rule(NamedTuple):
    check: Callable[[Evidence], Sign | None]
    title: str
    remedy: str
    follows_from: tuple[str, ...] = ()
    """The kinds that would cause this one, and so stand in for it."""


RULES = {
    "not_in_optimizer": Rule(
        not_in_optimizer,
        "Parameters that no optimizer holds",
        "add them in configure_optimizers, or set requires_grad=False if they are meant to stay fixed.",
    ),
    "exploding_gradients": Rule(
        exploding_gradients,
        "Exploding gradients",
        "use a smaller initialisation or learning rate, add normalisation layers, and clip the gradients.",
    ),
    "update_too_large": Rule(update_too_large, "Updates too large", "lower the learning rate tenfold or more."),
    "dead_units": Rule(
        dead_units,
        "Dead units",
        "centre and scale the inputs, lower the learning rate, or use LeakyReLU or GELU.",
    ),
    "saturated_units": Rule(
        saturated_units,
        "Saturated units",
        "scale the inputs to about unit variance, use a smaller initialisation, or normalise before the activation.",
    ),
    "no_gradient": Rule(
        no_gradient,
        "No gradient",
        "look for a detach(), no_grad() or round() on the way to the loss. If it is meant, set requires_grad=False.",
        follows_from=("dead_units", "saturated_units"),
    ),
    "vanishing_gradients": Rule(
        vanishing_gradients,
        "Vanishing gradients",
        "use ReLU or GELU with a matching initialisation, and add normalisation layers or residual connections.",
        follows_from=("dead_units", "saturated_units"),
    ),
    "update_too_small": Rule(
        update_too_small,
        "Updates too small",
        "raise the learning rate. Check that the schedule returns a factor, and that 16-bit weights can hold the step.",
        follows_from=("dead_units", "saturated_units", "vanishing_gradients"),
    ),
}
