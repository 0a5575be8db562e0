"""Dead units: those that are off for every sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradwatch.measure.arrays import Array
from lightning_gradwatch.model.private import CONVOLUTION, NORM_WITH_STATISTICS
from lightning_gradwatch.records.row import Column

# A unit that fires for one sample in 20 stays off for 128 of them once in 700 tries.
_LONG_SILENCE = 128
# Samples of one batch are alike (the pixels of an image, the tokens of a text), so it takes three steps at least.
_MOST_PER_STEP = _LONG_SILENCE / 3 + 1

UnitKey = tuple[int, int]
"""A layer and a number of units: a shared ReLU module can be called at several widths."""


class Activity(NamedTuple):
    levels: Array
    """For each unit, zero if it was always off."""
    samples: int


def makes_maps(cls: type) -> bool | None:
    """Whether what follows such a module has its units in dimension 1, or ``None`` if the class does not tell."""
    if issubclass(cls, (CONVOLUTION, NORM_WITH_STATISTICS, nn.GroupNorm)):
        return True
    return False if issubclass(cls, nn.Linear | nn.LayerNorm | nn.Embedding | nn.RNNBase) else None


def note_activity(seen: dict[UnitKey, Activity], index: int, tensor: Tensor, is_map: bool | None, signed: bool) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.ndim == 0 or tensor.numel() == 0:
        return
    unit_dim = 1 if tensor.ndim >= 3 and (tensor.ndim >= 4 if is_map is None else is_map) else tensor.ndim - 1
    tensor = tensor[None]  # so that there is always a dimension to reduce
    others = [dim for dim in range(tensor.ndim) if dim != unit_dim + 1]
    levels = torch.maximum(tensor.amax(others), tensor.amin(others).neg_()) if signed else tensor.amax(others)
    key, samples = (index, len(levels)), tensor.numel() // len(levels)
    if key in seen:
        levels, samples = torch.maximum(levels, seen[key].levels), samples + seen[key].samples
    seen[key] = Activity(levels, samples)


class DeadUnits:
    """Turns each step's activity into shares, and remembers how long each unit has been silent."""

    def __init__(self) -> None:
        self._silence: dict[tuple[UnitKey, int], np.ndarray] = {}

    def update(
        self, by_rank: Sequence[dict[UnitKey, Activity]], tensor_parallel: int, slots: int
    ) -> tuple[Column, Column]:
        """The share of units that were off in this step, and the share that have been off for a long time."""
        # Ranks with different batches see the same units; ranks with the same batch may each see their own.
        pooled: dict[tuple[UnitKey, int], tuple[np.ndarray, int]] = {}
        for rank, activity in enumerate(by_rank):
            for key, (levels, samples) in activity.items():
                on, count = pooled.get((key, rank % tensor_parallel), (np.False_, 0))
                pooled[key, rank % tensor_parallel] = on | (levels != 0), count + samples
        units, dead, long_dead = np.zeros((3, slots))
        for place, (on, samples) in pooled.items():
            silence = np.where(on, 0, self._silence.get(place, 0) + min(samples, _MOST_PER_STEP))
            self._silence[place] = silence
            index = place[0][0]
            units[index] += len(on)
            dead[index] += np.count_nonzero(~on)
            long_dead[index] += np.count_nonzero(silence >= _LONG_SILENCE)
        present, divisor = units > 0, np.maximum(units, 1)
        return Column.where(present, dead / divisor), Column.where(present, long_dead / divisor)
