"""Samples that have the same input and different targets. That is no fault, but it explains a loss at chance."""

from collections import defaultdict

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.course import CONFLICTS
from lightning_gradwatch.diagnosis.setup.batches_sorted import place_of_labels
from lightning_gradwatch.diagnosis.setup.check import FIRST_BATCHES, Batch, SetupCheck
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.runtime.hooks import Hooks

_MOST_SAMPLES, _MOST_VALUES, _MOST_TENSORS = 32, 2**14, 4
# With random labels, this share of the samples has a twin with another label, as soon as the inputs repeat.
_MANY = 0.25


class ConflictCheck(SetupCheck):
    """Keeps one number for each tensor of each sample in the first batches. Larger inputs are left alone."""

    kinds = (CONFLICTS,)

    def begin(self) -> None:
        self._tensors: list[Tensor] = []
        self._place: int | None = None
        self._prints: list[Tensor] = []

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        if batch.number + 1 >= FIRST_BATCHES or (self._prints and self._place is None):
            return self.on_run_end()
        tensors = batch.tensors
        is_usable = 1 < len(tensors) <= _MOST_TENSORS and all(
            len(t) == len(tensors[0]) and t[0].numel() <= _MOST_VALUES and not t.is_complex() for t in tensors
        )
        if not is_usable or (self._prints and len(tensors) != self._prints[0].shape[1]):
            return self.on_run_end()
        self._tensors = tensors if self._place is None else []
        self._prints.append(torch.stack([_print_of(tensor).to(self.ranks.device) for tensor in tensors], 1))

    def on_loss(self, graph: LossGraph) -> None:
        if tensors := self._tensors:
            targets = [call.operands[1] for call, _ in graph.calls]
            given = (at for at, tensor in enumerate(tensors) if any(tensor is target for target in targets))
            self._tensors, self._place = [], next(given, place_of_labels(tensors, graph))

    def on_run_end(self) -> None:
        self.is_done, prints, self._prints, self._tensors = True, self._prints, [], []
        if self._place is None:
            return
        targets: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for row in (rows := torch.cat(prints).tolist()):
            target = row.pop(self._place)
            targets[tuple(row)].append(target)
        if (count := sum(len(each) for each in targets.values() if len(set(each)) > 1)) >= _MANY * len(rows):
            self.note(CONFLICTS, count=count, samples=len(rows))


def _print_of(tensor: Tensor) -> Tensor:
    """A checksum of each sample's bits. Integers add up alike in any order."""
    rows = tensor[:_MOST_SAMPLES].detach()
    bits = rows.reshape(len(rows), -1).float().contiguous().view(torch.int32).long()
    places = torch.arange(1, bits.shape[1] + 1, device=bits.device)
    return (bits * (places * places % 32_749 + 1)).sum(1)
