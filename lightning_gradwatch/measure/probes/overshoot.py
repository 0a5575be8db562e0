"""Whether the loss would fall if the outputs were smaller, which can be told of any loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.stats import OVERSHOOT
from lightning_gradwatch.measure.probes.networks import Networks
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.runtime.distributed import Parts, Received

# Each layer costs launches of its own.
_MOST_LAYERS = 4
# A weight is copied, so a larger one is sampled.
_MOST_VALUES = 2**20


class Overshoot(Probe):
    """Gives the cosine between the weights of each output layer and their gradient.

    Times both norms, it is the slope of the loss against the logarithm of the outputs' size. That is positive where the
    outputs are too large, and negative where they chase larger targets. Clipping and a loss scale leave a cosine alone.
    """

    stats, source = (OVERSHOOT,), "weight"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._products: dict[str, Tensor] = {}

    @override
    def before_update(self, optimizer: Any, parameters: Sequence[Tensor]) -> None:
        layout, held = self.run.adapter.layout, set(map(id, parameters))
        for slot in self._output_layers():
            own = [p for p in self.run.layers.entries[slot].parameters if id(p) in held and p.requires_grad]
            weights, gradients = layout.weights(own).tensors, layout.gradients(own).tensors
            pairs = [pair for pair in zip(weights, gradients, strict=True) if pair[0] is not None and pair[0].numel()]
            if pairs and all(_can_multiply(*pair) for pair in pairs):
                rows = [_sample(part) for side in zip(*pairs, strict=True) for part in side]
                both = torch.cat(rows).float().view(2, -1)
                self._products[str(slot)] = both @ both.T

    @override
    def notes(self) -> Parts:
        return self._products

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        products = np.zeros((self.run.layers.slots, 2, 2))
        for rank in notes:
            for slot, product in rank.items():
                products[int(slot)] += product
        cosines = products[:, 0, 1] / np.sqrt(products[:, 0, 0] * products[:, 1, 1])
        return {OVERSHOOT: Column.where(np.isfinite(products).all((1, 2)) & np.isfinite(cosines), cosines)}

    def _output_layers(self) -> list[int]:
        """Where no graph has shown them, the last matrix stands in."""
        layers, slots = self.run.layers.table()
        matrices = [slot for layer, slot in zip(layers, slots.tolist(), strict=True) if layer.holds == "matrix"]
        outputs = [slot for slot in matrices if slot in self.run.memory[Networks].outputs]
        return outputs[-_MOST_LAYERS:] or matrices[-1:]


def _can_multiply(weight: Any, gradient: Any) -> bool:
    """A rank may hold another part of a gradient than of its weight, or none."""
    if not {type(weight), type(gradient)} <= {Tensor, torch.nn.Parameter}:
        return False
    is_dense = weight.layout is gradient.layout is torch.strided
    return is_dense and weight.is_floating_point() and weight.shape == gradient.shape


def _sample(tensor: Tensor) -> Tensor:
    """Some of the input features, for all outputs. The gradient of a classifier's head lies in a few of its rows."""
    if tensor.numel() <= _MOST_VALUES:
        return tensor.flatten()
    stride = -(-tensor.numel() // _MOST_VALUES)
    return (tensor[:, ::stride] if tensor.ndim > 1 else tensor[::stride]).flatten()
