"""The one place that reduces tensors to partial sums, with a path for the CPU and one for accelerators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import arrays, kernels, shortcuts
from lightning_gradwatch.measure.arrays import to_device
from lightning_gradwatch.measure.bundle import (
    ACCELERATOR_CHUNK,
    CPU_CHUNK,
    Block,
    Group,
    Scratch,
    as_real,
    chunks,
    grouped,
    stacked,
    stacks,
)
from lightning_gradwatch.measure.moments import Depth, Partials, joined
from lightning_gradwatch.measure.samples import Samples, sample_of, sample_pieces
from lightning_gradwatch.measure.sorter import Sorter
from lightning_gradwatch.model.layout import Shard, Shards


def reduce(
    owners: Sequence[int],
    shards: Shards,
    depth: Depth,
    device: torch.device,
    samples: Samples | None = None,
    sorter: Sorter | None = None,
) -> Partials:
    """Partial sums that are within 2e-6 for any dtype and magnitude. ``samples`` is filled on the way."""
    parts, only_norms = [], depth is Depth.NORM and samples is None
    if only_norms and arrays.takes_cpu_path(device):
        rows, left = shortcuts.cpu_norms(owners, shards, sorter or Sorter())
        if not left:
            return rows
        parts, owners, shards = [rows], [owners[at] for at in left], shards.take(left)
    reducer = Reducer(depth, device)
    fused: dict[tuple[torch.dtype, torch.device], list[Group]] = {}
    for group in grouped(owners, shards):
        first = group.tensors[0]
        if only_norms and shortcuts.suits_foreach(first):
            fused.setdefault((first.dtype, first.device), []).append(group)
        elif samples is None:
            reducer.add_group(group)
        else:
            for piece in sample_pieces(group):
                reducer.add_sampled(piece, samples)
    return joined([*parts, reducer.result(), *(shortcuts.foreach_norms(alike, device) for alike in fused.values())])


class _Rows(NamedTuple):
    """Results of one form, with the owner and the count of each of their rows."""

    values: list[Any]
    owners: list[int]
    counts: list[float]


class Reducer:
    """``reduce``, for tensors that come one at a time."""

    def __init__(self, depth: Depth, device: torch.device) -> None:
        self._depth, self._device, self._scratch = depth, device, Scratch()
        self._on_host, self._singles, self._on_device = _Rows([], [], []), _Rows([], [], []), _Rows([], [], [])

    def add_group(self, group: Group) -> None:
        if group.is_small:
            for block in stacks(group, self._scratch):
                self.add_block(block)
        else:
            for owner, tensor in zip(group.owners, group.tensors, strict=True):
                self.add_large(owner, tensor, group.weight)

    def add_sampled(self, piece: Group, samples: Samples) -> None:
        """On the CPU it takes the samples while the values are in the cache, which saves a second pass over memory."""
        if samples.has_room and piece.is_small:
            samples.keep(block := stacked(piece))
            self.add_block(block)
        elif samples.has_room and arrays.takes_cpu_path(piece.tensors[0].device):
            taken = [self.add_and_sample(*pair, piece.weight) for pair in zip(piece.owners, piece.tensors, strict=True)]
            samples.keep(stacked(Group([sample for sample, _ in taken], piece.owners, taken[0][1])))
        else:
            self.add_group(piece)
            samples.take_later(piece)

    def add_block(self, block: Block) -> None:
        """The matrix must be a copy of our own, if it is on the CPU."""
        matrix = as_real(block.matrix)
        if arrays.takes_cpu_path(matrix.device):
            rows = self._on_host
            rows.values.append(kernels.fast(matrix, self._depth))
        else:
            rows = self._on_device
            rows.values.append(to_device(kernels.careful(matrix, self._depth), self._device))
        rows.owners.extend(block.owners)
        rows.counts.extend([block.weight * matrix.shape[1]] * len(block.owners))

    def add_large(self, owner: int, tensor: Tensor, weight: float) -> None:
        if arrays.takes_cpu_path(tensor.device):
            for chunk in chunks(tensor, CPU_CHUNK):
                self._singles.values.append(kernels.fast_single(as_real(chunk), self._depth))
                self._singles.owners.append(owner)
                self._singles.counts.append(weight * chunk.numel())
        else:
            for chunk in chunks(tensor, ACCELERATOR_CHUNK):
                self.add_block(Block(chunk.view(1, -1), (owner,), weight))

    def add_and_sample(self, owner: int, tensor: Tensor, weight: float) -> Shard:
        """``add_large``, which returns a copy of the tensor's sample."""
        self.add_large(owner, tensor, weight)
        sample, weight = sample_of(tensor, weight)
        return sample.clone(), weight

    def result(self) -> Partials:
        on_host = np.concatenate([*self._on_host.values, np.array(self._singles.values).reshape(-1, self._depth - 1)])
        values = arrays.placed(on_host, self._device)
        library = arrays.library(values)
        if self._on_device.values:
            values = library.concatenate([values, arrays.beside(torch.cat(self._on_device.values), values)])
        counts = arrays.beside(self._on_host.counts + self._singles.counts + self._on_device.counts, values)
        owners = np.array(self._on_host.owners + self._singles.owners + self._on_device.owners, np.intp)
        return Partials(library.concatenate([counts[:, None], values], 1), owners)
