"""Quicker ways for the guard, which needs only norms. Each takes the ordinary tensors, and leaves the rest."""

import cmath
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import arrays, kernels
from lightning_gradwatch.measure.bundle import CPU_CHUNK, Group, Scratch, as_real, chunks, has_values
from lightning_gradwatch.measure.moments import Partials
from lightning_gradwatch.measure.sorter import Batch, Sorter
from lightning_gradwatch.model.layout import Shards
from lightning_gradwatch.model.private import foreach_norm

# The strips of all tensors wait together, so a tensor with more than this is left to be reduced in chunks.
_MOST_STRIPS = 2**12
# What joining raises if one tensor is sparse, complex, on another device, or no longer what it was when sorted.
_UNALIKE = (RuntimeError, TypeError)


def cpu_norms(owners: Sequence[int], shards: Shards, sorter: Sorter) -> tuple[Partials, list[int]]:
    """The norms of strips, added up for all tensors in one go. Returns the rows, and the places that it has left."""
    strips, taken, left, scratch = [], [], [], Scratch()
    layouts = []  # for each batch: the size of one tensor, its number of strips, and the number of tensors
    for batch, alike in sorter.batches(shards.tensors):
        strip = kernels.strip_length(batch.size)
        values = _stack(alike, scratch, sorter) if 0 < batch.size <= strip * _MOST_STRIPS else None
        if values is not None and _is_ordinary(values):
            strips.append(kernels.strip_norms(values, strip))
            taken += batch.places
            layouts.append((batch.size, batch.size // strip, len(alike)))
        else:
            left += batch.places
    by_batch, places = np.array(layouts, np.intp).reshape(-1, 3), np.array(taken, np.intp)
    sizes, lengths, _ = by_batch.repeat(by_batch[:, 2], 0).T
    with np.errstate(all="ignore"):
        squares = np.square(torch.cat(strips).numpy() if strips else (), dtype=float)
        power = np.add.reduceat(squares, lengths.cumsum() - lengths) / sizes
        table = np.array([sizes * np.array(shards.weights)[places], np.sqrt(power)]).T
        trusted = kernels.is_trusted(power, variance=power)  # no mean is taken out
    if not trusted.all():
        table, places, left = table[trusted], places[trusted], left + places[~trusted].tolist()
    return Partials(table, np.asarray(owners, np.intp)[places]), left


def suits_foreach(tensor: Tensor) -> bool:
    """Squares of these dtypes can neither overflow nor underflow in float64, so one pass is enough."""
    narrow = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return narrow and not arrays.takes_cpu_path(tensor.device) and arrays.wide_dtype(tensor.device) is torch.float64


def foreach_norms(groups: list[Group], device: torch.device) -> Partials:
    """For an accelerator. The groups share a dtype and a device, since a mixed list leaves torch's fused path."""
    norms = torch.stack(list(foreach_norm([t for group in groups for t in group.tensors], 2, torch.float64)))
    sizes, weights = np.repeat([(g.tensors[0].numel(), g.weight) for g in groups], [len(g.owners) for g in groups], 0).T
    counts, roots = arrays.placed(np.array([sizes * weights, np.sqrt(sizes)]), device)
    table = arrays.library(counts).stack([counts, arrays.beside(norms, counts) / roots], 1)
    return Partials(table, np.concatenate([group.owners for group in groups]))


def surely_finite(tensors: Sequence[Tensor], sorter: Sorter) -> bool:
    """For the CPU, at a third of the cost of norms: if a sum is finite, so are its terms."""
    if not tensors or not arrays.takes_cpu_path(tensors[0].device):
        return not tensors
    scratch = Scratch()
    try:
        return cmath.isfinite(sum(_sum(batch, alike, scratch) for batch, alike in sorter.batches(tensors)))
    except _UNALIKE:
        sorter.forget()
        return False


def _sum(batch: Batch, alike: list[Tensor], scratch: Scratch) -> complex:
    """NaN for what has to take the slow way."""
    first = alike[0]
    if batch.shape is None or first.layout is not torch.strided or not first.is_cpu:
        return cmath.nan
    if not batch.shape:  # optimizers count steps in these, and joining would give each a dimension first
        return sum(map(Tensor.item, alike))
    values = first if len(alike) == 1 else torch.cat(alike, out=scratch.out(first, torch.float32))
    if not has_values(values):
        return 0
    return sum(
        as_real(part).sum().item() for part in ([values] if batch.size <= CPU_CHUNK else chunks(values, CPU_CHUNK))
    )


def _stack(alike: list[Tensor], scratch: Scratch, sorter: Sorter) -> Tensor | None:
    try:
        return alike[0] if len(alike) == 1 else torch.stack(alike, out=scratch.out(alike[0], torch.float32))
    except _UNALIKE:
        sorter.forget()
        return None


def _is_ordinary(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
    return is_dense and tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()
