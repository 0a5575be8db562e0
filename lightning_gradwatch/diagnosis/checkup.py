"""What one measured step says of the model as a whole, and how that has changed since an earlier one."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.diagnosis.context import RuleContext, outputs_of
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Flag, Layer, Row

# Outputs with this much skill are of the size of their targets.
_FITS = 0.5
# So are those whose overshoot is outside these bounds, for they are several times as large as their error. Outputs that
# have blown up give 1 or 2, and values that feed on themselves stay far behind their targets.
_LAGGING, _AHEAD = -6, 3
# Outputs are catching up once the loss is this many times lower than it was while they were too small.
_CATCHING_UP = 2

CHECKUP_STATS = (
    *("weight_rms", "weight_l2", "weight_update_ratio", "grad_l2", "act_rms"),
    *(stats.NETWORK, stats.IS_OUTPUT, stats.OVERSHOOT),
)


class TargetSize:
    """Follows the size of the targets, as the losses and the outputs show it. Its rule needs ``CHECKUP_STATS``.

    Attributes:
        first_loss: The magnitude of the first measured loss. Of several optimizers, the largest.
        size: The highest RMS of outputs that were no larger than their targets.
    """

    def __init__(self, seen: RuleContext) -> None:
        self.first_loss = self.size = 0.0
        self._seen, self._highest_loss_behind = seen, 0.0

    def note_row(self, row: Row) -> None:
        seen = self._seen
        loss = float(np.fmax(seen.largest_loss, abs(row.loss or 0)))
        if not np.isfinite(loss):
            return
        self.first_loss = self.first_loss or loss
        overshoot = overshoot_of(seen.current, loss)
        if overshoot < 0:
            self._highest_loss_behind = max(self._highest_loss_behind, loss)
        is_catching_up = _CATCHING_UP * loss < self._highest_loss_behind
        fits = seen.skill >= _FITS or overshoot < _LAGGING or overshoot > _AHEAD
        if (fits or is_catching_up) and "act_rms" in seen.current:
            self.size = float(np.fmax.reduce(seen.current["act_rms"][seen.outputs], initial=self.size))


class Checkup(NamedTuple):
    """The sizes of a model's matrices at one step, as an RMS by name. What was not measured is missing, or NaN."""

    step: int
    weights: dict[str, float]
    """Without the frozen ones."""
    activations: dict[str, float]
    """Of the inner layers, without the frozen ones."""
    outputs: dict[str, float]
    update: float
    """Of the middle matrix."""
    skill: float
    overshoot: float

    @classmethod
    def of(
        cls, step: int, layers: Sequence[Layer], values: Mapping[str, np.ndarray], loss: float, skill: float
    ) -> "Checkup":
        """``values`` has the statistics of ``CHECKUP_STATS``, as far as they were measured."""
        absent = np.full(len(layers), np.nan)
        weights, activations = values.get("weight_rms", absent), values.get("act_rms", absent)
        updates = values.get("weight_update_ratio", absent) * weights
        matrices = np.array([layer.holds == "matrix" for layer in layers], bool)
        outputs = outputs_of(values, matrices)
        trainable = matrices
        if stats.FLAGS in values:
            trainable = matrices & (np.nan_to_num(values[stats.FLAGS]).astype(int) & Flag.TRAINABLE.value != 0)

        def by_name(sizes: np.ndarray, chosen: np.ndarray) -> dict[str, float]:
            places = np.flatnonzero(chosen & np.isfinite(sizes) & (sizes > 0))
            return dict(zip([layers[at].name for at in places.tolist()], sizes[places].tolist(), strict=True))

        return cls(
            step=step,
            weights=by_name(weights, trainable),
            activations=by_name(activations, trainable & ~outputs),
            outputs=by_name(activations, outputs),
            update=_middle(list(by_name(updates, trainable).values())),
            skill=skill,
            overshoot=overshoot_of(values, loss),
        )


class Growth(NamedTuple):
    """By what factor a model's sizes have grown. It is NaN for what was not measured."""

    since: int
    weights: float = math.nan
    """Of the middle matrix, since a single one may have begun near zero."""
    fastest_weights: float = math.nan
    activations: float = math.nan
    """Of the middle matrix too."""
    largest_activations: float = math.nan
    outputs: float = math.nan
    """Of the output layer that grew most. One that is new is compared with the largest of the others."""

    @classmethod
    def between(cls, before: Checkup, now: Checkup) -> "Growth":
        def factors(old: dict[str, float], new: dict[str, float]) -> list[float]:
            return [size / old[name] for name, size in new.items() if name in old]

        def largest(sizes: Iterable[float]) -> float:
            return max(sizes, default=math.nan)

        weights = factors(before.weights, now.weights)
        known = [size for name, size in now.activations.items() if name in before.activations]
        usual_output = largest(before.outputs.values())
        return cls(
            since=before.step,
            weights=_middle(weights),
            fastest_weights=largest(weights),
            activations=_middle(factors(before.activations, now.activations)),
            largest_activations=largest(known) / largest(before.activations.values()),
            outputs=largest(size / before.outputs.get(name, usual_output) for name, size in now.outputs.items()),
        )


def overshoot_of(values: Mapping[str, np.ndarray], loss: float) -> float:
    """By how many percent the loss would rise if the outputs were one percent larger. NaN if that is not known.

    Outputs that dwarf their targets give a steady 2 under a squared error, and 1 under a cross-entropy. Outputs that
    chase larger targets give a negative number, and those that fit them give either sign.
    """
    if not (loss and all(stat in values for stat in (stats.OVERSHOOT, "grad_l2", "weight_l2"))):
        return math.nan
    slopes = values[stats.OVERSHOOT] * values["grad_l2"] * values["weight_l2"]
    slopes = slopes[np.isfinite(slopes)]
    return float(slopes.sum()) / abs(loss) if slopes.size else math.nan


def _middle(values: list[float]) -> float:
    return statistics.median_low(values) if values else math.nan
