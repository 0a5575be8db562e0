"""The one place that reduces tensors to partial sums, with a path for the CPU and one for accelerators."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import arrays, kernels, moments
from lightning_gradwatch.measure.arrays import Array, to_device
from lightning_gradwatch.measure.bundle import (
    CPU_CHUNK,
    CPU_STACK,
    Block,
    Group,
    as_real,
    chunk_size,
    chunks,
    flat_view,
    stacked,
    stacks,
)
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.samples import Samples, sample_of, sample_pieces
from lightning_gradwatch.model.layout import Shard
from lightning_gradwatch.model.private import foreach_norm

# Copying more values than this into a stack costs more than the operator that it saves.
_CHEAPER_STACKED = 2**13


class Partials(NamedTuple):
    """A table in the place where sums are collected, and the owner of each of its rows."""

    table: Array
    owners: np.ndarray

    def merged(self, slots: int) -> Array:
        return moments.merge(self.table, self.owners, slots)


def reduce(groups: Iterable[Group], depth: Depth, device: torch.device, samples: Samples | None = None) -> Partials:
    """Partial sums that are within 2e-6 for any dtype and magnitude. ``samples`` is filled on the way."""
    reducer = Reducer(depth, device)
    fused: dict[tuple[object, ...], list[Group]] = {}
    for group in groups:
        first = group.tensors[0]
        if samples is not None:
            for piece in sample_pieces(group):
                reducer.add_sampled(piece, samples)
        elif depth is Depth.NORM and _suits_foreach(first):
            fused.setdefault((first.dtype, first.device), []).append(group)  # a mixed list leaves torch's fused path
        else:
            reducer.add_group(group)
    return joined([reducer.result(), *(_foreach_norms(alike, device) for alike in fused.values())])


class Reducer:
    """``reduce``, for tensors that come one at a time."""

    def __init__(self, depth: Depth, device: torch.device) -> None:
        self._depth, self._device = depth, device
        self._on_host: list[np.ndarray] = []
        self._singles: list[list[float]] = []
        self._on_device: list[Tensor] = []
        # The owners and the counts of the rows in each of those three.
        self._owners: tuple[list[int], ...] = ([], [], [])
        self._counts: tuple[list[float], ...] = ([], [], [])

    def add_group(self, group: Group) -> None:
        if group.is_small:
            for block in stacks(group):
                self.add_block(block)
        else:
            for owner, tensor in zip(group.owners, group.tensors, strict=True):
                self.add_large(owner, tensor, group.weight)

    def add_sampled(self, piece: Group, samples: Samples) -> None:
        """Takes the samples while the values are in the cache, which saves a second pass over memory."""
        if not samples.has_room:
            self.add_group(piece)
            samples.take_later(piece)
        elif piece.is_small:
            samples.keep(block := stacked(piece))
            self.add_block(block)
        else:
            taken = [self.add_and_sample(*pair, piece.weight) for pair in zip(piece.owners, piece.tensors, strict=True)]
            samples.keep(stacked(Group([sample for sample, _ in taken], piece.owners, taken[0][1])))

    def add_block(self, block: Block) -> None:
        """The matrix must be a copy of our own, if it is on the CPU."""
        matrix = as_real(block.matrix)
        if on_host := arrays.takes_cpu_path(matrix.device):
            self._on_host.append(kernels.fast(matrix, self._depth))
        else:
            self._on_device.append(to_device(kernels.careful(matrix, self._depth), self._device))
        self._owners[0 if on_host else 2].extend(block.owners)
        self._counts[0 if on_host else 2].extend([block.weight * matrix.shape[1]] * len(block.owners))

    def add_large(self, owner: int, tensor: Tensor, weight: float) -> None:
        on_host = arrays.takes_cpu_path(tensor.device)
        for chunk in chunks(tensor, chunk_size(tensor)):
            if on_host:
                self._singles.append(kernels.fast_single(as_real(chunk), self._depth))
                self._owners[1].append(owner)
                self._counts[1].append(weight * chunk.numel())
            else:
                self.add_block(Block(chunk[None], (owner,), weight))

    def add_and_sample(self, owner: int, tensor: Tensor, weight: float) -> Shard:
        """``add_large``, which returns a copy of the tensor's sample."""
        tensor = tensor if (flat := flat_view(tensor)) is None else flat
        self.add_large(owner, tensor, weight)
        sample, weight = sample_of(tensor, weight)
        return sample.clone(), weight

    def result(self) -> Partials:
        on_host = np.concatenate([*self._on_host, np.array(self._singles).reshape(-1, self._depth - 1)])
        values = arrays.placed(on_host, self._device)
        library = arrays.library(values)
        if self._on_device:
            values = library.concatenate([values, arrays.beside(torch.cat(self._on_device), values)])
        counts = arrays.beside([*self._counts[0], *self._counts[1], *self._counts[2]], values)
        owners = np.array([*self._owners[0], *self._owners[1], *self._owners[2]], np.intp)
        return Partials(library.concatenate([counts[:, None], values], 1), owners)


def joined(parts: Sequence[Partials]) -> Partials:
    if len(parts) == 1:
        return parts[0]
    tables, owners = zip(*parts, strict=True)
    return Partials(arrays.library(tables[0]).concatenate(tables), np.concatenate(owners))


def surely_finite(tensors: Sequence[Tensor]) -> bool:
    """A shortcut for the CPU, at a third of the cost of norms: if a sum is finite, so are its terms."""
    if not tensors or not arrays.takes_cpu_path(tensors[0].device):
        return not tensors
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_shape[tensor.shape].append(tensor)
    total = 0.0
    try:
        for shape, alike in by_shape.items():
            if (size := shape.numel()) <= _CHEAPER_STACKED:
                rows = CPU_STACK // max(size, 1)
                parts: Iterable[Tensor] = (torch.stack(alike[at : at + rows]) for at in range(0, len(alike), rows))
            else:
                parts = alike if size <= CPU_CHUNK else (part for whole in alike for part in chunks(whole, CPU_CHUNK))
            total += sum(as_real(part).sum().item() for part in parts)
    except RuntimeError:  # layouts, dtypes or devices that cannot be joined
        return False
    return math.isfinite(total)


def _suits_foreach(tensor: Tensor) -> bool:
    """Squares of these dtypes can neither overflow nor underflow in float64, so one pass is enough."""
    narrow = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return narrow and not arrays.takes_cpu_path(tensor.device) and arrays.wide_dtype(tensor.device) is torch.float64


def _foreach_norms(groups: list[Group], device: torch.device) -> Partials:
    norms = torch.stack(list(foreach_norm([t for group in groups for t in group.tensors], torch.float64)))
    facts = np.repeat([(g.tensors[0].numel(), g.weight) for g in groups], [len(g.owners) for g in groups], 0)
    counts, roots = arrays.placed(np.array([facts[:, 0] * facts[:, 1], np.sqrt(facts[:, 0])]), device)
    table = arrays.library(counts).stack([counts, arrays.beside(norms, counts) / roots], 1)
    return Partials(table, np.concatenate([group.owners for group in groups]))
