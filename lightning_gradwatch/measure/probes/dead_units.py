"""The share of a ReLU's units that are off for every sample."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.stats import LONG_DEAD
from lightning_gradwatch.measure.nonlinearities import RECTIFIERS
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.runtime.devices import to_device
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.private import CONVOLUTION, NORM_WITH_STATISTICS

# A unit that fires for one sample in 20 stays off for 128 of them once in 700 tries.
_LONG_SILENCE = 128
# Samples of one batch are alike (the pixels of an image, the tokens of a text), so it takes three steps at least.
_MOST_PER_STEP = _LONG_SILENCE / 3 + 1
# A call takes one launch. Only this many calls of one layer take two more, to be merged.
_MOST_CALLS_KEPT = 16
# What follows these modules has its units in dimension 1, or in the last.
_UNITS_FIRST = (CONVOLUTION, NORM_WITH_STATISTICS, nn.GroupNorm)
_UNITS_LAST = (nn.Linear, nn.LayerNorm, nn.Embedding, nn.RNNBase)


class DeadUnits(Probe):
    """Gives ``act_dead``.

    A ReLU module is judged by its output, and a layer that feeds a functional ReLU by its output's gradient.
    """

    stats, source = ("act_dead", LONG_DEAD), "act"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_map: bool | None = None
        self._was_map: dict[int, bool | None] = {}
        self._calls: dict[tuple[int, int, bool], list[tuple[Tensor, int]]] = defaultdict(list)
        """By layer, number of units and whether it is a gradient: each unit's activity, and the number of samples."""

    @override
    def on_output(self, layer: int, output: Tensor) -> None:
        module = self.run.layers.entries[layer].module
        if isinstance(module, _UNITS_FIRST):
            self._is_map = True
        elif isinstance(module, _UNITS_LAST):
            self._is_map = False
        self._was_map[layer] = self._is_map
        if isinstance(module, RECTIFIERS):
            self._note(layer, output, is_gradient=False)

    @override
    def wants_gradient(self, layer: int) -> bool:
        return layer in self.run.nonlinearities.feed_relu

    @override
    def on_gradient(self, layer: int, gradient: Tensor) -> None:
        self._note(layer, gradient, is_gradient=True)

    @override
    def notes(self) -> Parts:
        calls = [(key, *call) for key, calls in self._calls.items() for call in calls]
        if not calls:
            return {}
        device, by_kind = self.run.adapter.layout.ranks.device, defaultdict(list)
        for call in calls:  # joining tensors of two dtypes would take a launch for each
            by_kind[call[1].dtype, call[1].device].append(call)
        joined = [
            to_device(torch.cat([call[1] for call in kind]) != 0, device, torch.bool) for kind in by_kind.values()
        ]
        heads = [(*key, samples) for kind in by_kind.values() for key, _, samples in kind]
        return {"heads": np.array(heads), "on": torch.cat(joined)}

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        silences = self.run.memory.setdefault(DeadUnits, {})
        units, dead, long_dead = np.zeros((3, len(totals["act"].moments)))
        for key, (on, samples) in self._pooled(notes, with_gradients="act_grad" in totals).items():
            silences[key] = np.where(on, 0, silences.get(key, 0) + min(samples, _MOST_PER_STEP))
            units[key[0]] += len(on)
            dead[key[0]] += np.count_nonzero(~on)
            long_dead[key[0]] += np.count_nonzero(silences[key] >= _LONG_SILENCE)
        present, divisor = units > 0, np.maximum(units, 1)
        return {
            "act_dead": Column.where(present, dead / divisor),
            LONG_DEAD: Column.where(present, long_dead / divisor),
        }

    def _pooled(self, notes: Sequence[Received], with_gradients: bool) -> dict[tuple[int, ...], tuple[np.ndarray, int]]:
        """Which units were on. Ranks with different batches see the same units, and those with one batch their own."""
        pooled: dict[tuple[int, ...], tuple[np.ndarray, int]] = {}
        for rank, seen in enumerate(notes):
            end = 0
            for layer, units, is_gradient, samples in seen["heads"].tolist() if seen else ():
                key, end = (layer, units, rank % self.run.adapter.layout.ranks.tensor_parallel), end + units
                if with_gradients or not is_gradient:
                    on, count = pooled.get(key, (np.False_, 0))
                    pooled[key] = on | seen["on"][end - units : end], count + samples
        return pooled

    def _note(self, layer: int, tensor: Tensor, is_gradient: bool) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.ndim == 0 or tensor.numel() == 0:
            return
        is_map = self._was_map.get(layer)
        unit_dim = 1 if tensor.ndim >= 3 and (tensor.ndim >= 4 if is_map is None else is_map) else tensor.ndim - 1
        units, others = tensor.shape[unit_dim], [dim for dim in range(tensor.ndim) if dim != unit_dim] or [0]
        values = tensor.detach() if tensor.ndim > 1 else tensor.detach()[None]
        if not is_gradient:
            activity = values.amax(others)
        elif values.is_cpu:  # where `any` is ten times slower
            activity = torch.maximum(values.amax(others), values.amin(others).neg_())
        else:
            activity = values.any(others)
        calls = self._calls[layer, units, is_gradient]
        calls.append((activity, tensor.numel() // units))
        if len(calls) == _MOST_CALLS_KEPT:
            calls[:] = [(torch.stack([call[0] for call in calls]).any(0), sum(call[1] for call in calls))]
