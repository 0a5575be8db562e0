"""Finds a finite gradient that is too large for its optimizer to square.

The square would leave an infinity in the optimizer's second moment, and that weight would never move again.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, optim

from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.kernels.table import PEAK, Depth
from lightning_gradwatch.runtime.distributed import read
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.layout import Layout
from lightning_gradwatch.runtime.modules import optimizer_state
from lightning_gradwatch.runtime.private import no_grad_no_autocast

ALWAYS_SQUARABLE = 255.0
"""The square of this fits every float that training uses."""
_SQUARABLE_IN_FLOAT32 = 1.8e19

# Where torch's optimizers keep their squares. Others are known by these names once they have stepped.
_SECOND_MOMENTS: dict[type, str] = {
    **dict.fromkeys((optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.SparseAdam), "exp_avg_sq"),
    **dict.fromkeys((optim.RMSprop, optim.Adadelta), "square_avg"),
    optim.Adagrad: "sum",
    optim.Adafactor: "variance",
}
_OTHER_NAMES = ("exp_avg_sq", "exp_avg_sq_row", "exp_avg_var", "square_avg")


class TooLarge(NamedTuple):
    """One parameter's gradient, and the state that could not hold its square."""

    name: str
    layer: str | None
    peak: float
    optimizer: str
    state: str
    dtype: str


class _Limit(NamedTuple):
    largest: float
    state: str
    dtype: torch.dtype


class SquareCheck:
    """Holds the gradients that an optimizer is about to get against what it can square."""

    def __init__(self, layers: Layers, layout: Layout) -> None:
        self._layers, self._layout = layers, layout

    def too_large(self, optimizer: Any, bound: float, scale: Tensor | None) -> list[TooLarge]:
        """Every rank must call it. It reads from the device only if ``bound``, which no value exceeds, is too large."""
        parameters = self._layout.parameters(optimizer)
        has_float16 = any(parameter.dtype is torch.float16 for parameter in parameters)
        if self._layout.has_master_weights or (bound <= _SQUARABLE_IN_FLOAT32 and not has_float16):
            return []
        holder = getattr(optimizer, "optim", optimizer)  # inside ZeroRedundancyOptimizer
        states = optimizer_state(optimizer)
        limits = {
            parameter: limit
            for group, members in self._layout.groups(optimizer)
            for parameter in members
            if (limit := _limit(holder, group, parameter, states.get(parameter, {})))
        }
        is_suspect = any(limit.largest < bound for limit in limits.values())
        if not any(self._layout.ranks.all_gather_object(is_suspect)):
            return []
        names, found = self._layers.parameter_names(), []
        for parameter, peak in zip(parameters, self._peaks(parameters, scale).tolist(), strict=True):
            if (limit := limits.get(parameter)) and peak > limit.largest:
                slot = self._layers.owners.get(id(parameter))
                layer = None if slot is None else self._layers.entries[slot].name
                name, dtype = names.get(id(parameter), "a parameter"), str(limit.dtype).removeprefix("torch.")
                found.append(TooLarge(name, layer, peak, type(holder).__name__, limit.state, dtype))
        return sorted(
            (each for own in self._layout.ranks.all_gather_object(found) for each in own), key=lambda each: -each.peak
        )

    def _peaks(self, parameters: Sequence[Tensor], scale: Tensor | None) -> np.ndarray:
        with no_grad_no_autocast():
            accumulator = Accumulator(len(parameters), Depth.NORM, scale=lambda: scale)
            accumulator.add_all(self._layout.gradients(parameters), range(len(parameters)))
            return read({"peaks": accumulator.merged(self._layout.ranks.device).moments[:, PEAK]})["peaks"]


def _limit(optimizer: Any, group: dict[str, Any], parameter: Tensor, state: Any) -> _Limit | None:
    """``None`` if the optimizer squares nothing for this parameter."""
    name = next((name for name in _OTHER_NAMES if isinstance(state, dict) and name in state), None)
    name = name or next((name for cls, name in _SECOND_MOMENTS.items() if isinstance(optimizer, cls)), None)
    if name is None:
        return None
    dtype = getattr(state.get(name), "dtype", parameter.dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        return None
    # The square is taken in float32 or wider, and the state then holds only its share of it.
    decay = group["betas"][1] if "betas" in group else group.get("alpha", group.get("rho", 0.0))
    widest = max(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return _Limit(math.sqrt(min(widest, torch.finfo(dtype).max / max(1 - float(decay), 1e-9))), name, dtype)
