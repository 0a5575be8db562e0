"""What the diagnosis needs to know of each layer: whether it ran and in which order, who trains it, and how fast."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from lightning_gradwatch.history.row import Column, Flag
from lightning_gradwatch.history.stats import FLAGS, LEARNING_RATE
from lightning_gradwatch.measure.nonlinearities import RECTIFIERS
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.modules import learning_rate


class Roles(Probe):
    """Gives each layer's flags and learning rate."""

    stats = (FLAGS, LEARNING_RATE)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._flags = np.zeros(run.layers.slots, int)
        self._rates = np.full(run.layers.slots, np.nan)
        self._calls: dict[int, None] = {}

    @override
    def on_call(self, layer: int, is_held_still: bool) -> None:
        self._calls[layer] = None
        if is_held_still:
            self._mark(layer, Flag.HELD_STILL)

    @override
    def before_update(self, optimizer: Any, parameters: Sequence[Tensor]) -> None:
        """Look while the gradients are there, since a module may clear them all right after its step."""
        layers, adapter = self.run.layers, self.run.adapter
        groups = [(holder, *group) for holder in adapter.optimizers() for group in adapter.layout.groups(holder)]
        for holder, group, members in groups:
            slots = layers.slots_of(members)
            self._mark(slots, Flag.IN_OPTIMIZER)
            if holder is optimizer:
                trained, rate = slots[_trainable(members)], learning_rate(group)
                lowered = Flag.RATE_LOWERED if rate < learning_rate(group, "initial_lr") else 0
                self._mark(trained, Flag.STEPPED | Flag.TRAINABLE | lowered)
                self._rates[trained] = np.fmax(self._rates[trained], rate)
        if unheld := layers.owners.keys() - map(id, chain.from_iterable(members for *_, members in groups)):
            left_out = [p for p in layers.parameters if id(p) in unheld and p.requires_grad and p.grad is not None]
            self._mark(layers.slots_of(left_out), Flag.LEFT_OUT)

    @override
    def notes(self) -> Parts:
        """Look after the batch, when ``toggle_optimizer`` has given the other optimizers' parameters back."""
        layers, calls = self.run.layers, np.array(list(self._calls), int)
        slots = np.fromiter(layers.owners.values(), int)
        unknown = np.flatnonzero((self._flags[slots] & Flag.TRAINABLE.value) == 0)
        self._mark(slots[unknown[_trainable([layers.parameters[at] for at in unknown.tolist()])]], Flag.TRAINABLE)
        self._mark(calls, Flag.RAN)
        self._mark([at for at in self._calls if isinstance(layers.entries[at].module, RECTIFIERS)], Flag.RECTIFIES)
        return {"flags": self._flags, "calls": calls}

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        for rank in notes:
            self.run.layers.note_calls(rank["calls"].tolist())
        flags = np.bitwise_or.reduce([rank["flags"] for rank in notes])
        return {
            FLAGS: Column(flags.astype(float), flags > 0),
            LEARNING_RATE: Column(self._rates, ~np.isnan(self._rates)),
        }

    def _mark(self, slots: Any, flag: Flag) -> None:
        self._flags[slots] |= flag.value


def _trainable(parameters: Sequence[Tensor]) -> np.ndarray:
    return np.array([parameter.requires_grad for parameter in parameters], bool)
