"""What the diagnosis needs to know of each layer's parameters: trained by whom, and how fast."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.layout import Layout, learning_rate
from lightning_gradwatch.records.row import Column, Flag


class Roles:
    def __init__(self, layers: Layers, layout: Layout) -> None:
        self._layers, self._layout = layers, layout
        self._flags = np.zeros(layers.slots, int)
        self._rates = np.full(layers.slots, np.nan)

    def note_step(self, optimizer: Any, optimizers: Sequence[Any]) -> None:
        """Called while the gradients are there, since a module may clear them all right after its step."""
        for holder in optimizers:
            for group, parameters in self._layout.groups(holder):
                slots = self._layers.slots_of(parameters)
                self._mark(slots, Flag.IN_OPTIMIZER)
                if holder is optimizer:
                    trained, rate = slots[_trainable(parameters)], learning_rate(group)
                    lowered = rate < learning_rate(group, "initial_lr")
                    self._mark(trained, Flag.STEPPED | Flag.RATE_LOWERED if lowered else Flag.STEPPED)
                    self._rates[trained] = np.fmax(self._rates[trained], rate)
        groups = (parameters for holder in optimizers for _, parameters in self._layout.groups(holder))
        if unheld := self._layers.owners.keys() - map(id, chain.from_iterable(groups)):
            left_out = [
                p for p in self._layers.parameters if id(p) in unheld and p.requires_grad and p.grad is not None
            ]
            self._mark(self._layers.slots_of(left_out), Flag.LEFT_OUT)

    def flags(self, held_still: Iterable[int]) -> np.ndarray:
        """Called after the batch, when ``toggle_optimizer`` has given the other optimizers' parameters back."""
        slots = np.fromiter(self._layers.owners.values(), int)
        # Where a layer has stepped, one of its parameters was trainable, and asking again is a pass over cold memory.
        self._mark((self._flags & Flag.STEPPED.value) != 0, Flag.TRAINABLE)
        others = np.flatnonzero((self._flags[slots] & Flag.TRAINABLE.value) == 0)
        self._mark(slots[others[_trainable([self._layers.parameters[at] for at in others.tolist()])]], Flag.TRAINABLE)
        self._mark(list(held_still), Flag.HELD_STILL)
        return self._flags

    def learning_rates(self) -> Column:
        return Column(self._rates, ~np.isnan(self._rates))

    def _mark(self, slots: Any, flag: Flag) -> None:
        self._flags[slots] |= flag.value


def _trainable(parameters: Sequence[Tensor]) -> np.ndarray:
    return np.array([parameter.requires_grad for parameter in parameters], bool)
