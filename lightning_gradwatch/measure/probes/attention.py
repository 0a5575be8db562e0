"""The largest attention logit of each module that attends, and how sharp its attention is.

The logits are computed again for a sample of the queries, from what autograd has saved. Reading the graph leaves the
model's code alone, so the same kernels run however the attention was called.
"""

import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_gradwatch.history.row import Layer
from lightning_gradwatch.history.stats import ATTENDS, FOCUS
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.pseudo_layers import PseudoLayer
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.graph import VIEWS, Unreadable, nodes_behind, operator_of, parents_of, saved
from lightning_gradwatch.runtime.private import next_node_number, no_grad_no_autocast, node_number, node_shape

# The sample of one call has at most this many logits and this many values of keys, unless one sequence needs more.
_MOST_LOGITS, _MOST_KEY_VALUES = 2**18, 2**20
_FEWEST_QUERIES = 8

_SOFTMAX = ("Softmax", "SafeSoftmax")
_PRODUCTS = {"Bmm": ("self", "mat2"), "Baddbmm": ("batch1", "batch2")}
_OTHER_KERNEL = re.compile("attention|attn", re.IGNORECASE)
# What may stand between the product and its softmax. The first kind leaves an unmasked logit as it is, or adds a bias.
_KEEPS = {*VIEWS, "Permute", "MaskedFill", "Where", "Add", "Sub", "Maximum"}
_CHANGES = {"Mul", "Div", "Tanh"}
_LONGEST_WAY = 12

Reader = Callable[[], Tensor]
"""Gives the largest unmasked logit, and the mean share of its attention that a query gives to its favourite key."""


def reader_of(node: Any) -> Reader | None:
    """``None`` unless the node is one of attention. The reader may raise ``Unreadable``."""
    name = operator_of(node)
    if name in _SOFTMAX:
        way = _way_to_product(node, _LONGEST_WAY) if _is_over_last_dimension(node) else None
        return partial(_written_out, node, way) if way and node_shape(way[0])[-1] == node_shape(node)[-1] else None
    return partial(_fused, node) if _OTHER_KERNEL.search(name) else None


def _fused(node: Any) -> Tensor:
    """The kernels of ``scaled_dot_product_attention`` save their arguments. Those of other libraries do not say."""
    if not operator_of(node).startswith("ScaledDotProduct"):
        raise Unreadable
    query, key = saved(node, "query"), saved(node, "key")
    mask = saved(node, "attn_mask", default=None)
    mask = saved(node, "attn_bias", default=None) if mask is None else mask
    (_, heads, length, _), (_, key_heads, keys, width) = query.shape, key.shape
    batch, queries = _sample(len(query), length, heads * keys, key_heads * keys * width)
    sample = query[batch, :, queries].float() * (saved(node, "scale") or width**-0.5)
    logits = sample.reshape(len(sample), key_heads, -1, width) @ key[batch].float().mT
    logits = logits.view(*sample.shape[:-1], keys)
    if mask is not None:
        logits += mask.expand(len(query), heads, length, -1)[batch, :, queries, :keys]
    if saved(node, "is_causal"):
        positions = torch.arange(max(length, keys), device=logits.device)
        logits.masked_fill_(positions[:keys] > positions[:length][queries, None], -math.inf)
    return torch.stack([logits.amax(), logits.softmax(-1).amax(-1).nanmean()])


def _written_out(softmax: Any, way: list[Any]) -> Tensor:
    """A softmax saves only its result. That shows each query's favourite key, which no mask can have hidden."""
    product, shape = way[0], node_shape(softmax)
    query, key = (saved(product, name) for name in _PRODUCTS[operator_of(product)])
    (count, length, width), keys, heads = query.shape, shape[-1], max(len(query) // shape[0], 1)
    batch, queries = _sample(count // heads, length, heads * keys, heads * keys * width)
    rows = slice(batch.stop * heads), queries
    shares = saved(softmax, "result").view(count, length, keys)[rows]
    top, favourite = shares.max(-1)
    chosen = key[rows[0]].mT.gather(1, favourite[..., None].expand(-1, -1, width))
    logits = (query[rows].float() * chosen).sum(-1) * saved(product, "alpha", default=1)
    for node in way[1:]:
        if (operator := operator_of(node)) == "Tanh":
            logits = logits.tanh()
        elif operator in _CHANGES:
            factor = saved(node, "other" if parents_of(node)[0] in way else "self")
            if isinstance(factor, Tensor) and factor.ndim and factor.shape[-1] > 1:
                continue  # a mask of ones and zeros
            if isinstance(factor, Tensor) and factor.numel() > 1:
                factor = factor.expand(*node_shape(node)[:-1], 1).reshape(count, length)[rows]
            logits = logits / factor if operator == "Div" else logits * factor
    # A query whose keys are all masked attends to them evenly.
    is_even = top == shares.amin(-1)
    return torch.stack([logits.masked_fill(is_even & ~is_even.all(), -math.inf).amax(), top.float().nanmean()])


def _sample(batch: int, length: int, logits_per_query: int, key_values: int) -> tuple[slice, slice]:
    """The first sequences, and evenly spaced queries that end with the last."""
    sequences = max(min(batch, _MOST_KEY_VALUES // key_values, _MOST_LOGITS // logits_per_query // _FEWEST_QUERIES), 1)
    stride = math.ceil(length / max(_MOST_LOGITS // logits_per_query // sequences, _FEWEST_QUERIES))
    return slice(sequences), slice((length - 1) % stride, None, stride)


def _is_over_last_dimension(softmax: Any) -> bool:
    return saved(softmax, "dim") in (-1, len(node_shape(softmax)) - 1)


def _way_to_product(node: Any, reach: int) -> list[Any] | None:
    """The nodes from a batched product of matrices up to this one, if they keep its values in their order."""
    shape = node_shape(node)
    for parent in filter(None, parents_of(node)):
        name = operator_of(parent)
        if not (name in _PRODUCTS or name in _KEEPS or name in _CHANGES):
            continue
        if math.prod(own := node_shape(parent)) != math.prod(shape) or 0 in own:
            continue
        if name in _PRODUCTS:
            return [parent]
        if name == "Permute":
            order = [dim % len(own) for dim, size in zip(saved(parent, "dims"), own, strict=True) if size > 1]
            if order != sorted(order):
                continue
        if reach and (way := _way_to_product(parent, reach - 1)):
            return [*way, parent]
    return None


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
                with suppress(Unreadable), no_grad_no_autocast():
                    values.append(read())

    @override
    def notes(self) -> Parts:
        chosen = {name: values for name, values in self._values.items() if self.run.layers.is_selected(name)}
        return {name: torch.stack(values) if values else np.zeros((0, 2)) for name, values in chosen.items()}

    @override
    def pseudo_layers(self, notes: Sequence[Received]) -> list[PseudoLayer]:
        by_name = defaultdict(list)
        for rank in notes:
            for name, values in rank.items():
                by_name[name].append(values)
        pseudo_layers = []
        for name, by_rank in by_name.items():
            logits, focus = np.concatenate(by_rank).T
            stats = {"attn_logit_max": logits.max(), FOCUS: focus.mean()} if logits.size else {}
            layers = self.run.layers
            type_name = type(layers.module_named(name)).__name__ if name in layers.targets else ""
            pseudo_layers.append(PseudoLayer(Layer(name, type_name, "nothing"), stats | {ATTENDS: 1}, {}))
        return pseudo_layers


def _may_attend(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.") or isinstance(module, nn.MultiheadAttention)
