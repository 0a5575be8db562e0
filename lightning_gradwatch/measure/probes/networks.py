"""Which layers form one network, and which of them give the outputs that a loss reads."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.stats import FAMILY, IS_OUTPUT, NETWORK
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.graph import nodes_behind, operator_of, parents_of
from lightning_gradwatch.runtime.private import node_number

# One node stands for a whole compiled function, so it does not show which of its layers comes last.
_COMPILED = "CompiledFunction"
_APPLIES_MATRIX = re.compile(f"Addmm|^Mm$|Bmm|Baddbmm|^Mv$|Linear|Conv|Embedding|Rnn|{_COMPILED}")


@dataclass
class Wiring:
    """What the losses of a run have shown so far. Rank 0 reads them, and tells the others the result."""

    ends_fed: dict[int, int] = field(default_factory=dict)
    """For each slot, a bit for each end that it has fed. Networks may take turns, so each reading adds its own."""
    ends_missed: dict[int, int] = field(default_factory=dict)
    """Likewise, the ends of the steps in which it did not run. They say nothing of where it belongs."""
    end_count: int = 0
    groups: list[tuple[int, int, int]] = field(default_factory=list)
    """Each slot with its network and its family."""
    outputs: set[int] = field(default_factory=set)
    called: set[int] = field(default_factory=set)
    measured_steps: int = 0


class Networks(Probe):
    """Gives each layer's network and family, and whether it is an output layer.

    An end is a product with a matrix whose result reaches a loss through no other such product. Layers that feed the
    same ends are one network. So an actor and its critic are two, and so are a GAN's networks, whoever optimizes them.
    A trunk with two heads is three. Networks that feed a common end are one family, as those three are.

    Reading a graph takes milliseconds. So it is done on the 1st, 2nd, 4th, 8th measured step and so on, and whenever
    a layer runs for the first time.
    """

    stats = (NETWORK, FAMILY, IS_OUTPUT)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._wiring: Wiring = run.memory.setdefault(Networks, Wiring())
        self._wiring.measured_steps += 1
        self._is_due = self._wiring.measured_steps.bit_count() == 1
        self._outputs: set[int] = set()
        self._ran: set[int] = set()
        self._first_end = self._wiring.end_count

    @override
    def on_call(self, layer: int, is_held_still: bool) -> None:
        self._ran.add(layer)
        if layer not in self._wiring.called:
            self._wiring.called.add(layer)
            self._is_due = True

    @override
    def on_loss(self, loss: Tensor) -> None:
        if not self._is_due or self.run.adapter.layout.ranks.rank != 0:
            return
        wiring = self._wiring
        ends = [node for node in _up_to_matrices([loss.grad_fn]) if _applies_matrix(node)]
        fed: dict[Any, int] = defaultdict(int)
        for end in ends:
            fed[end] = 1 << wiring.end_count
            wiring.end_count += 1
            if operator_of(end) != _COMPILED:
                self._outputs.update(self._slots(_up_to_matrices(parents_of(end))).values())
        nodes = list(nodes_behind([loss]))
        for node in sorted(nodes, key=node_number, reverse=True):  # a node is made after those that it reads
            for parent in parents_of(node):
                fed[parent] |= fed[node]
        for leaf, slot in self._slots(nodes).items():
            if fed[leaf]:
                wiring.ends_fed[slot] = wiring.ends_fed.get(slot, 0) | fed[leaf]

    @override
    def notes(self) -> Parts:
        wiring = self._wiring
        if new_ends := (1 << wiring.end_count) - (1 << self._first_end):
            for slot in set(range(self.run.layers.slots)) - self._ran:
                wiring.ends_missed[slot] = wiring.ends_missed.get(slot, 0) | new_ends
            wiring.groups = _groups(wiring)
        return {"groups": np.array(wiring.groups, int), "outputs": np.array(sorted(self._outputs), int)}

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        self._wiring.outputs.update(notes[0]["outputs"].tolist())
        slots, *numbers = notes[0]["groups"].reshape(-1, 3).T
        values = np.full((3, self.run.layers.slots), np.nan)
        values[:2, slots] = numbers
        values[2, list(self._wiring.outputs)] = 1
        return {stat: Column(row, ~np.isnan(row)) for stat, row in zip(self.stats, values, strict=True)}

    def _slots(self, nodes: Iterable[Any]) -> dict[Any, int]:
        """The slot of each node that stands for a parameter of the model."""
        owners = self.run.layers.owners
        leaves = (node for node in nodes if hasattr(node, "variable"))
        return {leaf: owners[id(leaf.variable)] for leaf in leaves if id(leaf.variable) in owners}


def _groups(wiring: Wiring) -> list[tuple[int, int, int]]:
    """A layer that sat out some steps, as under stochastic depth, joins the network that it matches on the others."""
    widest_first = sorted(dict.fromkeys(wiring.ends_fed.values()), key=int.bit_count, reverse=True)

    def network_of(slot: int, ends: int) -> int:
        missed = wiring.ends_missed.get(slot, 0) & ~ends if slot in wiring.called else 0
        return next(network for network in widest_first if network & ~missed == ends)

    homes = {slot: network_of(slot, ends) for slot, ends in wiring.ends_fed.items()}
    families = _families(dict.fromkeys(homes.values()))
    numbers = {ends: number for number, ends in enumerate(families)}
    return [(slot, numbers[ends], families[ends]) for slot, ends in homes.items()]


def _families(networks: Collection[int]) -> dict[int, int]:
    """The number of each network's family. A network is given as the bits of the ends that it feeds."""
    families: list[int] = []
    for ends in networks:
        joined = sum(family for family in families if family & ends) | ends  # families have no bit in common
        families = [*(family for family in families if not family & ends), joined]
    return {ends: next(at for at, family in enumerate(families) if family & ends) for ends in networks}


def _applies_matrix(node: Any) -> bool:
    return _APPLIES_MATRIX.search(operator_of(node)) is not None


def _up_to_matrices(nodes: Sequence[Any]) -> list[Any]:
    """These nodes and what they depend on, as far as the first product with a matrix on each path."""
    stack = list(nodes)
    found: dict[Any, None] = {}
    while stack:
        node = stack.pop()
        if node is not None and node not in found:
            found[node] = None
            if not _applies_matrix(node):
                stack += parents_of(node)
    return list(found)
