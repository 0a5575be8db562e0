"""What the diagnosis needs to know of each layer's parameters: trained by whom, and how fast."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lightning_gradwatch.measure.gradients import slots_of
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
        held: set[int] = set()
        for holder in optimizers:
            for group, parameters in self._layout.groups(holder):
                held.update(map(id, parameters))
                slots = np.array(slots_of(self._layers, parameters), int)
                self._flags[slots] |= Flag.IN_OPTIMIZER
                if holder is optimizer:
                    trained = slots[np.array([parameter.requires_grad for parameter in parameters], bool)]
                    rate = learning_rate(group)
                    lowered = rate < learning_rate(group, "initial_lr")
                    self._flags[trained] |= Flag.STEPPED | (Flag.RATE_LOWERED if lowered else 0)
                    self._rates[trained] = np.fmax(self._rates[trained], rate)
        for slot, entry in enumerate(self._layers.entries):
            for parameter in entry.parameters:
                if id(parameter) not in held and parameter.requires_grad and parameter.grad is not None:
                    self._flags[slot] |= Flag.LEFT_OUT

    def flags(self, held_still: Iterable[int]) -> np.ndarray:
        """Called after the batch, when ``toggle_optimizer`` has given the other optimizers' parameters back."""
        entries = enumerate(self._layers.entries)
        self._flags[[slot for slot, entry in entries for p in entry.parameters if p.requires_grad]] |= Flag.TRAINABLE
        self._flags[list(held_still)] |= Flag.HELD_STILL
        return self._flags

    def learning_rates(self) -> Column:
        return Column(self._rates, ~np.isnan(self._rates))
