"""Collects one source's tensors during a step, in bounded memory."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lightning_gradwatch.measure import moments
from lightning_gradwatch.measure.bundle import SMALL, Block, Bundle, as_real, dense_parts, has_values
from lightning_gradwatch.measure.moments import Depth, to_device
from lightning_gradwatch.measure.reduce import Partials, joined, reduce
from lightning_gradwatch.measure.samples import FlatEnds, Tally, sample_of
from lightning_gradwatch.model.private import outside_modes, plain_arithmetic

# Four megabytes in float32. Samples wait for the layer's final RMS, which `near_zero` is relative to. Once this many
# values wait, they are tallied against the RMS so far, which differs only for a layer that is called again.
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
        self._small = Bundle()
        self._fresh_partials: list[Partials] = []
        self._fresh_samples: list[Block] = []
        self._table = self.tally.sums.new_zeros(slots, Depth.ALL)
        self._samples: list[Block] = []
        self._held = 0
        self._last_owner = -1

    def add(self, owner: int, tensor: Tensor, weight: float, copy: bool) -> None:
        """Add a detached tensor. Without ``copy`` it must stay unchanged until the next flush."""
        if tensor.layout is not torch.strided or tensor.is_nested:
            for part, part_weight in dense_parts(tensor, weight):
                self.add(owner, part, part_weight, copy)
            return
        # A layer's parameters come in a row, and are kept together if they can be.
        if self._held > _MOST_HELD * (2 if owner == self._last_owner else 1):
            self.flush()
            self.settle(self._table[:, moments.RMS])
        self._last_owner = owner
        size = tensor.numel()
        if size <= SMALL:
            self._small.add(owner, tensor.clone() if copy else tensor, weight)
            self._held += size
        elif has_values(tensor):
            with plain_arithmetic():
                self._fresh_partials.append(
                    reduce(Bundle().extend([owner], [(tensor, weight)]), Depth.ALL, self._device)
                )
                sample, sample_weight = sample_of(tensor, weight)
                self._fresh_samples.append(Block(as_real(sample.clone()[None]), [owner], sample_weight))
            self._held += len(sample)

    def flush(self) -> Tensor:
        """Reduce what waits. Returns the partial sums of all that was added, a row for each slot."""
        if self._small or self._fresh_partials:
            with outside_modes(), plain_arithmetic():
                blocks = list(self._small.blocks())
                fresh = joined([reduce(blocks, Depth.ALL, self._device), *self._fresh_partials])
                blocks += self._fresh_samples
                self._small, self._fresh_partials, self._fresh_samples = Bundle(), [], []
                if (scale := self._scale()) is not None:
                    moments.unscale(fresh.table, scale)
                    for block in blocks:
                        block.matrix.div_(to_device(scale, block.matrix.device, block.matrix.dtype))
                self._table = joined([fresh, Partials(self._table, list(range(self._slots)))]).merged(self._slots)
                self._samples += blocks
        return self._table

    def settle(self, rms: Tensor) -> None:
        """Tally the flushed samples against each slot's RMS, and let go of them."""
        with plain_arithmetic():
            self.tally.add(self._samples, to_device(rms, self._device), self._flat_ends)
        self._samples, self._held = [], 0
