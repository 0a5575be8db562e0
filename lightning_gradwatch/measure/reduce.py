"""The one place that reduces tensors to partial sums, with a path for the CPU and one for accelerators."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import kernels, moments
from lightning_gradwatch.measure.bundle import (
    CPU_CHUNK,
    CPU_STACK,
    SMALL,
    Block,
    Group,
    as_real,
    chunk_size,
    chunks,
    stacks,
)
from lightning_gradwatch.measure.moments import Depth, to_device, wide_dtype
from lightning_gradwatch.model.private import foreach_norm, joined_values


class Partials(NamedTuple):
    """A table on the collecting device, and the owner of each of its rows."""

    table: Tensor
    owners: list[int]

    def merged(self, slots: int) -> Tensor:
        return moments.merge(self.table, to_device(self.owners, self.table.device, torch.int64), slots)


def takes_cpu_path(tensor: Tensor) -> bool:
    """On the other path nothing is read to the host."""
    return tensor.is_cpu


def reduce(groups: Iterable[Group], depth: Depth, device: torch.device) -> Partials:
    """Partial sums that are within 2e-6 for any dtype and magnitude."""
    reducer = Reducer(depth, device)
    fused: dict[tuple[object, ...], list[Group]] = {}
    for group in groups:
        first = group.tensors[0]
        if depth is Depth.NORM and _suits_foreach(first):
            fused.setdefault((first.dtype, first.device), []).append(group)  # a mixed list leaves torch's fused path
        elif group.is_small:
            for block in stacks(group):
                reducer.add_block(block)
        else:
            for owner, tensor in zip(group.owners, group.tensors, strict=True):
                reducer.add_large(owner, tensor, group.weight)
    return joined([reducer.result(), *(_foreach_norms(alike, device) for alike in fused.values())])


class Reducer:
    """``reduce``, for tensors that come one at a time."""

    def __init__(self, depth: Depth, device: torch.device) -> None:
        self._depth, self._device = depth, device
        self._on_host: list[np.ndarray] = []
        self._singles: list[list[float]] = []
        self._on_device: list[Tensor] = []
        # The owners and counts of the rows in each of those three.
        self._rows: tuple[list[tuple[Sequence[int], float]], ...] = ([], [], [])

    def add_block(self, block: Block) -> None:
        matrix = as_real(block.matrix)
        rows = block.owners, block.weight * matrix.shape[1]
        if takes_cpu_path(matrix):
            self._on_host.append(kernels.fast(matrix, self._depth))
            self._rows[0].append(rows)
        else:
            self._on_device.append(to_device(kernels.careful(matrix, self._depth), self._device))
            self._rows[2].append(rows)

    def add_large(self, owner: int, tensor: Tensor, weight: float) -> None:
        for chunk in chunks(tensor, chunk_size(tensor)):
            if takes_cpu_path(chunk):
                self._singles.append(kernels.fast_single(as_real(chunk), self._depth))
                self._rows[1].append(((owner,), weight * chunk.numel()))
            else:
                self.add_block(Block(chunk[None], (owner,), weight))

    def result(self) -> Partials:
        rows = [*self._rows[0], *self._rows[1], *self._rows[2]]
        counts = np.repeat([count for _, count in rows], [len(owners) for owners, _ in rows] or 0)
        on_host = np.concatenate([*self._on_host, np.reshape(self._singles, (-1, self._depth - 1))])
        values = torch.cat([to_device(on_host, self._device), *self._on_device])
        table = torch.cat([to_device(counts, self._device)[:, None], values], 1)
        return Partials(table, [owner for owners, _ in rows for owner in owners])


def joined(parts: Sequence[Partials]) -> Partials:
    if len(parts) == 1:
        return parts[0]
    return Partials(torch.cat([part.table for part in parts]), [owner for part in parts for owner in part.owners])


def surely_finite(tensors: Sequence[Tensor]) -> bool:
    """A shortcut for the CPU, at a third of the cost of norms: if a sum is finite, so are its terms."""
    if not tensors or not takes_cpu_path(tensors[0]):
        return not tensors
    sizes = np.array(list(map(Tensor.numel, tensors)))
    small = np.flatnonzero(sizes <= SMALL)
    runs = np.split(small, np.flatnonzero(np.diff(sizes[small].cumsum() // CPU_STACK)) + 1)
    pieces = (joined_values([tensors[at] for at in run.tolist()]) for run in runs if run.size)
    large = (chunk for at in np.flatnonzero(sizes > SMALL).tolist() for chunk in chunks(tensors[at], CPU_CHUNK))
    try:
        return math.isfinite(sum(as_real(piece).sum().item() for piece in chain(pieces, large)))
    except RuntimeError:  # layouts, dtypes or devices that cannot be joined
        return False


def _suits_foreach(tensor: Tensor) -> bool:
    """Squares of these dtypes can neither overflow nor underflow in float64, so one pass is enough."""
    narrow = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return narrow and not takes_cpu_path(tensor) and wide_dtype(tensor.device) is torch.float64


def _foreach_norms(groups: list[Group], device: torch.device) -> Partials:
    norms = torch.stack(list(foreach_norm([t for group in groups for t in group.tensors], torch.float64)))
    heights = [len(group.owners) for group in groups]
    sizes = to_device(np.repeat([group.tensors[0].numel() for group in groups], heights), device)
    weights = to_device(np.repeat([group.weight for group in groups], heights), device)
    table = torch.stack([sizes * weights, to_device(norms, device) / sizes.sqrt()], 1)
    return Partials(table, [owner for group in groups for owner in group.owners])
