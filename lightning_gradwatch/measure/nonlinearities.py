"""Which layers can die or saturate: activation modules, and layers that feed a functional activation."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lightning_gradwatch.runtime.layers import Layers

FlatEnds = tuple[float, float]
"""A value at or below the first, or at or above the second, is saturated."""

# A smooth activation is flat where its slope is under 2% of its steepest, which for tanh is beyond 0.99.
_TANH = 0.99
_TANH_INPUT = math.atanh(_TANH)

RECTIFIERS = (nn.ReLU, nn.ReLU6)
_FLAT_OUTPUTS: dict[type, Callable[[Any], FlatEnds]] = {
    nn.Tanh: lambda _: (-_TANH, _TANH),
    nn.Sigmoid: lambda _: ((1 - _TANH) / 2, (1 + _TANH) / 2),
    nn.Softsign: lambda _: (math.sqrt(1 - _TANH**2) - 1, 1 - math.sqrt(1 - _TANH**2)),
    nn.Hardsigmoid: lambda _: (0.0, 1.0),
    nn.ReLU6: lambda _: (-math.inf, 6.0),  # its lower end is a rectifier's, which counts as dead
    nn.Hardtanh: lambda module: (module.min_val, module.max_val),
}
_FLAT_INPUTS: dict[str, FlatEnds] = {
    "TanhBackward0": (-_TANH_INPUT, _TANH_INPUT),
    "SigmoidBackward0": (-2 * _TANH_INPUT, 2 * _TANH_INPUT),
    "HardsigmoidBackward0": (-3.0, 3.0),
}
# Nodes that may stand between a layer and its activation. The first kind passes the values on as they are, and the
# second at least passes a zero gradient back.
_KEEP_VALUES = ("View", "UnsafeView", "Reshape", "Transpose", "Permute", "Squeeze", "Unsqueeze", "ToCopy", "Clone")
_KEEP_ZEROS = (*_KEEP_VALUES, "AddBackward", "MaxPool", "NativeDropout")


class Nonlinearities:
    """Learns from the autograd graph, once for each layer, what its output goes into.

    Attributes:
        flat_ends: For each layer that can saturate, at which of its own output values.
        feed_relu: The layers whose output goes into a functional ReLU.
    """

    def __init__(self, layers: Layers) -> None:
        self.flat_ends: dict[int, FlatEnds] = {}
        self.feed_relu: set[int] = set()
        self._layers = layers
        self._known: set[int] = set()
        self._waiting: dict[Node, list[int]] = {}

    def limits(self) -> Tensor | None:
        """The flat ends that are known so far, as the limits of a table; ``None`` if there are none."""
        saturating = tuple(_FLAT_OUTPUTS)
        for index, entry in enumerate(self._layers.entries):
            if isinstance(entry.module, saturating):
                ends = next(ends for base, ends in _FLAT_OUTPUTS.items() if isinstance(entry.module, base))
                self.flat_ends[index] = ends(entry.module)
        if not self.flat_ends:
            return None
        ends_by_slot = [self.flat_ends.get(slot, (math.nan, math.nan)) for slot in range(self._layers.slots)]
        return torch.tensor(ends_by_slot, dtype=torch.float32, device="cpu")

    def note_output(self, index: int, output: Tensor) -> None:
        if index not in self._known and output.grad_fn is not None:
            self._waiting.setdefault(output.grad_fn, []).append(index)

    def learn(self, results: Iterable[Tensor] = ()) -> None:
        """Walk the graph that leads to ``results`` and to the outputs noted so far, and let go of it."""
        waiting, self._waiting = self._waiting, {}
        if not waiting:
            return
        stack = [*waiting, *(tensor.grad_fn for tensor in results if tensor.grad_fn is not None)]
        seen = set(stack)
        while stack:
            node = stack.pop()
            # A node that is the output of an activation module is measured there.
            if not any(self._is_activation(index) for index in waiting.get(node, ())):
                if node.name() == "ReluBackward0":
                    self.feed_relu.update(_producers(node, waiting, _KEEP_ZEROS))
                elif ends := _FLAT_INPUTS.get(node.name()):
                    for index in _producers(node, waiting, _KEEP_VALUES):
                        self.flat_ends.setdefault(index, ends)
            fresh = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= fresh
            stack += fresh
        self._known.update(index for indices in waiting.values() for index in indices)

    def _is_activation(self, index: int) -> bool:
        return isinstance(self._layers.entries[index].module, (*RECTIFIERS, *_FLAT_OUTPUTS))


def _producers(node: Node, outputs: dict[Node, list[int]], through: tuple[str, ...], reach: int = 4) -> list[int]:
    found = []
    for parent, _ in node.next_functions:
        if parent in outputs:
            found.append(outputs[parent][0])
        elif parent is not None and reach and parent.name().startswith(through):
            found += _producers(parent, outputs, through, reach - 1)
    return found
