"""Quicker ways for the guard, which needs only norms. Each takes the ordinary tensors, and leaves the rest."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import arrays, kernels
from lightning_gradwatch.measure.bundle import CPU_CHUNK, CPU_STACK, Group, Scratch, as_real, chunks
from lightning_gradwatch.measure.moments import Partials
from lightning_gradwatch.model.layout import Shard
from lightning_gradwatch.model.private import foreach_norm

# Up to this size, copying a tensor into a stack costs less than the operator that it saves.
_CHEAPER_STACKED = 2**13
# The strips of all tensors wait together, so a tensor with more than this is left to be reduced in chunks.
_MOST_STRIPS = 2**12


def cpu_norms(owners: Sequence[int], shards: Sequence[Shard | None]) -> tuple[Partials, list[int]]:
    """The norms of strips, added up for all tensors in one go. Returns the rows, and the places that it has left."""
    strips, taken, left = [], [], []
    layouts = []  # for each batch: the size of one tensor, its number of strips, and the number of tensors
    for places, size, batch in _batches([shard and shard[0] for shard in shards]):
        strip = kernels.strip_length(size)
        if 0 < size <= strip * _MOST_STRIPS and batch is not None and _is_ordinary(batch):
            strips.append(kernels.strip_norms(batch, strip))
            taken += places
            layouts.append((size, size // strip, len(places)))
        else:
            left += places
    by_batch = np.array(layouts, np.intp).reshape(-1, 3)
    sizes, lengths, _ = by_batch.repeat(by_batch[:, 2], 0).T
    weights = np.array([shards[at][1] for at in taken])  # type: ignore[index]
    with np.errstate(all="ignore"):
        squares = np.square(torch.cat(strips).numpy() if strips else (), dtype=float)
        power = np.add.reduceat(squares, lengths.cumsum() - lengths) / sizes
        rows = Partials(np.array([sizes * weights, np.sqrt(power)]).T, np.array([owners[at] for at in taken], np.intp))
        trusted = kernels.is_trusted(power, variance=power)  # no mean is taken out
    if trusted.all():
        return rows, left
    return Partials(rows.table[trusted], rows.owners[trusted]), left + np.array(taken)[~trusted].tolist()


def suits_foreach(tensor: Tensor) -> bool:
    """Squares of these dtypes can neither overflow nor underflow in float64, so one pass is enough."""
    narrow = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return narrow and not arrays.takes_cpu_path(tensor.device) and arrays.wide_dtype(tensor.device) is torch.float64


def foreach_norms(groups: list[Group], device: torch.device) -> Partials:
    """For an accelerator. The groups share a dtype and a device, since a mixed list leaves torch's fused path."""
    norms = torch.stack(list(foreach_norm([t for group in groups for t in group.tensors], torch.float64)))
    sizes, weights = np.repeat([(g.tensors[0].numel(), g.weight) for g in groups], [len(g.owners) for g in groups], 0).T
    counts, roots = arrays.placed(np.array([sizes * weights, np.sqrt(sizes)]), device)
    table = arrays.library(counts).stack([counts, arrays.beside(norms, counts) / roots], 1)
    return Partials(table, np.concatenate([group.owners for group in groups]))


def surely_finite(tensors: Sequence[Tensor]) -> bool:
    """For the CPU, at a third of the cost of norms: if a sum is finite, so are its terms."""
    if not tensors or not arrays.takes_cpu_path(tensors[0].device):
        return not tensors
    total = 0.0
    for _, size, batch in _batches(tensors):
        if batch is None or batch.layout is not torch.strided or not batch.is_cpu:
            return False
        if batch.is_floating_point() or batch.is_complex():
            for part in (batch,) if size <= CPU_CHUNK else chunks(batch, CPU_CHUNK):
                total += as_real(part).sum().item()
    return math.isfinite(total)


def _batches(tensors: Sequence[Tensor | None]) -> Iterator[tuple[list[int], int, Tensor | None]]:
    """Float32 stacks of small tensors, and the others as they are, with their places and the size of one.

    Sorting by shape alone is three times as fast as ``grouped``. What then cannot be stacked is given as ``None``.
    """
    by_shape: dict[torch.Size, list[int]] = defaultdict(list)
    present, scratch = cast(Sequence[Tensor], tensors), Scratch()
    for at, tensor in enumerate(tensors):
        if tensor is not None:
            by_shape[tensor.shape].append(at)
    for shape, places in by_shape.items():
        if present[places[0]].is_nested:  # its shape has no size
            yield places, 0, None
            continue
        size = shape.numel()
        rows = CPU_STACK // size if 0 < size <= _CHEAPER_STACKED else 1
        for start in range(0, len(places), rows):
            chosen = places[start : start + rows]
            alike = [present[at] for at in chosen]
            try:
                batch = alike[0] if len(alike) == 1 else torch.stack(alike, out=scratch.out(alike[0], torch.float32))
            except (RuntimeError, TypeError):  # one is sparse, complex or on another device
                batch = None
            yield chosen, size, batch


def _is_ordinary(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
    return is_dense and tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous()
