"""Attention logits, computed again for a sample of the queries from what autograd has saved.

Reading the graph leaves the model's code alone, so the same kernels run however the attention was called.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.model.graph import VIEWS, operator_of, parents_of
from lightning_gradwatch.model.private import node_shape
from lightning_gradwatch.model.saved import Unreadable, saved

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
