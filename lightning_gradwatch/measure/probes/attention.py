"""The largest attention logit of each module that attends, and how sharp its attention is."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_gradwatch.measure.exchange import Parts, Received
from lightning_gradwatch.measure.logits import reader_of
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.taps import Tap
from lightning_gradwatch.model.graph import nodes_behind
from lightning_gradwatch.model.private import next_node_number, node_number, plain_arithmetic
from lightning_gradwatch.model.saved import Unreadable
from lightning_gradwatch.records.row import Layer
from lightning_gradwatch.records.stats import ATTENDS, FOCUS


@dataclass
class _Known:
    version: int = -1
    candidates: list[str] = field(default_factory=list)
    searched: set[str] = field(default_factory=set)
    places: dict[str, dict[int, set[int]]] = field(default_factory=dict)
    """For each module that attends, and each number of autograd nodes that a call of it made: which were attention."""


class Attention(Probe):
    """Gives ``attn_logit_max``, and the share of attention that goes to one key.

    The innermost module that made an attention node is the one that attends. Each module is searched only once.
    """

    stats, source = ("attn_logit_max", FOCUS, ATTENDS), "act"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._known: _Known = run.memory.setdefault(Attention, _Known())
        self._claimed: set[tuple[int, int]] = set()
        """The attention nodes that have a module. Each thread numbers its own."""
        self._values: dict[str, list[Tensor]] = {}

    @override
    def wanted_modules(self) -> list[str]:
        known, layers = self._known, self.run.layers
        if known.version != layers.version:
            known.version = layers.version
            known.candidates = [name for name in layers.targets if _may_attend(layers.module_named(name))]
        return [name for name in known.candidates if name in known.places or name not in known.searched]

    @override
    def on_return(self, name: str, outputs: Sequence[Tensor], first_node: int) -> None:
        made = next_node_number() - first_node
        known = self._known.places.get(name, {}).get(made)
        for node in nodes_behind(outputs, since=first_node + min(known or [0])):
            self._known.searched.add(name)
            place = node_number(node) - first_node
            if known and place not in known:
                continue
            if (read := reader_of(node)) and (key := (threading.get_ident(), node_number(node))) not in self._claimed:
                self._claimed.add(key)
                self._known.places.setdefault(name, {}).setdefault(made, set()).add(place)
                values = self._values.setdefault(self.run.layers.layer_of(name), [])
                with suppress(Unreadable), plain_arithmetic():
                    values.append(read())

    @override
    def notes(self) -> Parts:
        chosen = {name: values for name, values in self._values.items() if self.run.layers.is_selected(name)}
        return {name: torch.stack(values) if values else np.zeros((0, 2)) for name, values in chosen.items()}

    @override
    def taps(self, notes: Sequence[Received]) -> list[Tap]:
        by_name = defaultdict(list)
        for rank in notes:
            for name, values in rank.items():
                by_name[name].append(values)
        taps = []
        for name, by_rank in by_name.items():
            logits, focus = np.concatenate(by_rank).T
            stats = {"attn_logit_max": logits.max(), FOCUS: focus.mean()} if logits.size else {}
            layers = self.run.layers
            type_name = type(layers.module_named(name)).__name__ if name in layers.targets else ""
            taps.append(Tap(Layer(name, type_name, "nothing"), stats | {ATTENDS: 1}, {}))
        return taps


def _may_attend(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.") or isinstance(module, nn.MultiheadAttention)
