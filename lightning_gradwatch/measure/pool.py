"""Collects one source's tensors during a step, in bounded memory."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from lightning_gradwatch.measure import moments
from lightning_gradwatch.measure.bundle import SMALL, Block, as_real, dense_parts, grouped, has_values, stacks
from lightning_gradwatch.measure.moments import Depth, to_device
from lightning_gradwatch.measure.reduce import Partials, Reducer, joined
from lightning_gradwatch.measure.samples import FlatEnds, Tally, sample_of
from lightning_gradwatch.model.layout import Shard
from lightning_gradwatch.model.private import outside_modes, plain_arithmetic

# Four megabytes in float32. Samples wait for the layer's final RMS, which `near_zero` is relative to. Once this many
# values wait, they are tallied against the RMS so far, which differs only if the layer has more calls or ranks.
_MOST_HELD = 2**20


class Pool:
    """Small tensors wait and are reduced together; a large one is reduced at once and leaves only its sample.

    Args:
        slots: The number of rows of the result.
        device: Where the partial sums are collected.
        histograms: Whether to count values into bins.
        scale: Gives the factor to take out of the values at the time of a flush.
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
        self._small: tuple[list[int], list[Shard]] = [], []
        self._sampled: tuple[list[int], list[Shard]] = [], []
        self._table: Tensor | None = None
        self._waiting: list[Block] = []
        self._held = 0

    def add(self, owner: int, tensor: Tensor, weight: float = 1.0) -> None:
        """Add a detached tensor, which may change or be freed right after."""
        if tensor.layout is not torch.strided or tensor.is_nested:
            for part, part_weight in dense_parts(tensor, weight):
                self.add(owner, part, part_weight)
            return
        if self._held > _MOST_HELD:
            self.settle(self.flush()[:, moments.RMS])
        queue = self._small
        if tensor.numel() > SMALL and has_values(tensor):
            with plain_arithmetic():
                self._reducer.add_large(owner, tensor, weight)
            (tensor, weight), queue = sample_of(tensor, weight), self._sampled
        queue[0].append(owner)
        queue[1].append((tensor.clone(), weight))
        self._held += tensor.numel()

    def fill(self, table: Tensor, samples: Iterable[Block]) -> "Pool":
        """Take partial sums that are known already, without the loss scale, and copies to use as their samples."""
        self._table = table
        for block in self._unscaled(samples):
            self._waiting.append(block)
            self._held += block.matrix.numel()
            if self._held > _MOST_HELD:
                self.settle(table[:, moments.RMS])
        return self

    def flush(self) -> Tensor:
        """Reduce what waits. Returns the partial sums of all that was added, a row for each slot."""
        if self._table is None or self._small[0] or self._sampled[0]:
            with outside_modes(), plain_arithmetic():
                small, sampled = ([b for g in grouped(*q) for b in stacks(g)] for q in (self._small, self._sampled))
                reducer, self._reducer = self._reducer, Reducer(Depth.ALL, self._device)
                self._small, self._sampled = ([], []), ([], [])
                for block in small:
                    reducer.add_block(block)
                parts = [reducer.result()]
                moments.unscale(parts[0].table, self._scale())
                if self._table is not None:
                    parts.append(Partials(self._table, list(range(self._slots))))
                self._table = joined(parts).merged(self._slots)
                self._waiting += self._unscaled(small + sampled)
        return self._table

    def settle(self, rms: Tensor) -> None:
        """Tally the flushed samples against each slot's RMS, and let go of them."""
        with outside_modes(), plain_arithmetic():
            self.tally.add(self._waiting, to_device(rms, self._device), self._flat_ends)
        self._waiting, self._held = [], 0

    def _unscaled(self, blocks: Iterable[Block]) -> Iterable[Block]:
        scale = self._scale()
        for block in blocks:
            matrix = as_real(block.matrix)
            yield block._replace(
                matrix=matrix if scale is None else matrix.div_(to_device(scale, matrix.device, matrix.dtype))
            )
