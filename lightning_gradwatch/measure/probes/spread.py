"""How much the samples of a batch differ, in the first layer and in those that end the model's larger parts."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradwatch.history.row import Column, Layer
from lightning_gradwatch.history.stats import RELATIVE_SPREAD, SPREAD
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.modules import ancestors

# Each layer costs launches of its own, so only a few are chosen.
_MOST_LAYERS = 12
_MOST_FEATURES = 64
_FEWEST_SAMPLES = 4
# A few numbers may well be nearly the same for all samples, as a learnt variance is.
_FEWEST_FEATURES = 4


class Spread(Probe):
    """Gives the spread and the relative spread of a few layers.

    The spread is the RMS of each feature's deviation over the batch. The relative one is over the features' RMS.
    """

    stats, source = (SPREAD, RELATIVE_SPREAD), "act"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        if not run.memory.get(Spread):
            layers, slots = run.layers.table()
            run.memory[Spread] = {int(slots[place]) for place in _chosen(layers)}
        self._waiting = set(run.memory[Spread])
        self._moments: dict[str, Tensor] = {}

    @override
    def on_output(self, layer: int, output: Tensor) -> None:
        if layer not in self._waiting or output.is_nested or output.layout is not torch.strided or output.ndim < 2:
            return
        if len(output) >= _FEWEST_SAMPLES and output.numel() and not output.is_complex():
            self._waiting.remove(layer)
            most = max(round(_MOST_FEATURES ** (1 / (output.ndim - 1))), 1)
            strides = (-(-size // most) for size in output.shape[1:])
            sample = output.detach()[(slice(None), *(slice(stride // 2, None, stride) for stride in strides))]
            self._moments[f"{layer} std"], self._moments[f"{layer} mean"] = torch.std_mean(sample.float(), 0)

    @override
    def notes(self) -> Parts:
        return self._moments

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        spread, relative = np.full((2, len(totals["act"].moments)), np.nan)
        for rank in notes:
            for layer in {int(name.split()[0]) for name in rank}:
                variance, square = (_mean_square(rank[f"{layer} {part}"]) for part in ("std", "mean"))
                spread[layer] = np.fmax(spread[layer], variance**0.5)
                if rank[f"{layer} std"].size >= _FEWEST_FEATURES:
                    relative[layer] = np.fmax(relative[layer], (variance / (variance + square or 1)) ** 0.5)
        return {SPREAD: Column(spread, ~np.isnan(spread)), RELATIVE_SPREAD: Column(relative, ~np.isnan(relative))}


def _mean_square(values: np.ndarray) -> np.float64:
    return np.vdot(wide := values.astype(float), wide) / wide.size


def _chosen(layers: Sequence[Layer]) -> list[int]:
    """The first matrix, and the last of each module, with the outermost modules first."""
    matrices = [place for place, layer in enumerate(layers) if layer.holds == "matrix"]
    last_of = {module: place for place in matrices for module in (*ancestors(layers[place].name), layers[place].name)}
    by_depth = sorted(last_of, key=lambda module: (len(ancestors(module)), -last_of[module]))
    return list(dict.fromkeys([*matrices[:1], *map(last_of.__getitem__, by_depth)]))[:_MOST_LAYERS]
