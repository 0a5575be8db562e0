"""Collects one source's tensors during a step, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import moments
from lightning_gradwatch.measure.arrays import Array, to_device
from lightning_gradwatch.measure.bundle import SMALL, Block, Group, Scratch, as_real, dense_parts, has_values, stacks
from lightning_gradwatch.measure.moments import Depth, Partials, joined
from lightning_gradwatch.measure.reduce import Reducer
from lightning_gradwatch.measure.tally import FlatEnds, Tally
from lightning_gradwatch.model.private import outside_modes, plain_arithmetic

# Four megabytes in float32. Samples wait for the layer's final RMS, which `near_zero` is relative to. Once this many
# values wait, they are tallied against the RMS so far, which differs only if the layer has more calls or ranks.
MOST_HELD = 2**20


class Pool:
    """Small tensors wait and are reduced together; a large one is reduced at once and leaves only its sample.

    Args:
        slots: The number of rows of the result.
        device: Where the partial sums are collected.
        histograms: Whether to count values into bins.
        scale: Gives the factor to take out of the values at the time of a flush, as a tensor that stays as it is.
        flat_ends: The saturating values of the slots that have any. It may be filled in during the step.
    """

    def __init__(
        self,
        slots: int,
        device: torch.device,
        histograms: bool,
        scale: Callable[[], Tensor | None] = lambda: None,
        flat_ends: Mapping[int, FlatEnds] | None = None,
    ) -> None:
        self.tally = Tally(slots, device, histograms)
        self._slots, self._device, self._scale = slots, device, scale
        self._flat_ends = {} if flat_ends is None else flat_ends
        self._reducer = Reducer(Depth.ALL, device)
        self._copies: dict[tuple[Any, ...], tuple[list[Tensor], list[int]]] = {}
        """Small tensors and samples that can be stacked, with their owners."""
        self._table: Array | None = None
        self._waiting: deque[tuple[Block | Group, Tensor | None]] = deque()
        """What is reduced and not yet tallied, with the factor that is still in its values."""
        self._held = 0

    def add(self, owner: int, tensor: Tensor, weight: float = 1.0) -> None:
        """Add a detached tensor, which may change or be freed right after."""
        if tensor.layout is not torch.strided or tensor.is_nested:
            for part, part_weight in dense_parts(tensor, weight):
                self.add(owner, part, part_weight)
            return
        if self._held > MOST_HELD:
            self.settle(self.flush()[:, moments.RMS])
        size = tensor.numel()
        if is_sample := size > SMALL and has_values(tensor):
            copy, weight = self._reducer.add_and_sample(owner, tensor, weight)
            size = copy.numel()
        else:
            copy = tensor.clone()
        key = copy.shape, copy.dtype, copy.get_device(), weight, is_sample
        copies, owners = self._copies.get(key) or self._copies.setdefault(key, ([], []))
        copies.append(copy)
        owners.append(owner)
        self._held += size

    def fill(self, table: Array, samples: Iterable[Block]) -> "Pool":
        """Take partial sums that are known already, without the loss scale, and copies to use as their samples."""
        self._table = table
        scale = self._scale()
        for block in samples:
            self._waiting.append((block, scale))
            self._held += block.matrix.numel()
            if self._held > MOST_HELD:
                self.settle(table[:, moments.RMS])
        return self

    def flush(self) -> Array:
        """Reduce what waits. Returns the partial sums of all that was added, a row for each slot."""
        if self._table is None or self._copies:
            with outside_modes(), plain_arithmetic():
                reducer, self._reducer = self._reducer, Reducer(Depth.ALL, self._device)
                scale = self._scale()
                while self._copies:
                    (*_, weight, is_sample), (copies, owners) = self._copies.popitem()
                    if is_sample:
                        self._waiting.append((Group(copies, owners, weight), scale))
                    elif has_values(copies[0]):
                        for block in stacks(Group(copies, owners, weight)):
                            reducer.add_block(block)
                            self._waiting.append((block, scale))
                parts = [reducer.result()]
                moments.unscale(parts[0].table, scale)
                if self._table is not None:
                    parts.append(Partials(self._table, np.arange(self._slots)))
                self._table = joined(parts).merged(self._slots)
        return self._table

    def settle(self, rms: Array) -> None:
        """Tally the flushed samples against each slot's RMS, and let go of them."""
        if owners := [owner for part, _ in self._waiting for owner in part.owners]:
            with outside_modes(), plain_arithmetic():
                self.tally.add(self._unscaled_blocks(), owners, rms, self._flat_ends)
        self._held = 0

    def _unscaled_blocks(self) -> Iterator[Block]:
        """Each is made just before its use, which then finds it in the cache."""
        scratch = Scratch()
        while self._waiting:
            part, scale = self._waiting.popleft()
            for block in [part] if isinstance(part, Block) else stacks(part, scratch):
                if scale is not None:
                    matrix = as_real(block.matrix)
                    block = block._replace(matrix=matrix.div_(to_device(scale, matrix.device, matrix.dtype)))
                yield block
