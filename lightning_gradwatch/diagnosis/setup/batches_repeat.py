"""Batches that come several times in a row."""

import weakref
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import FIRST_BATCHES, Batch, SetupCheck, excerpt
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.snapshots.values import unexpanded

# Two workers that give the same batches make it 0.5, and healthy runs 0.
_REPEATED = 0.4
_FEWEST_PAIRS = 7
# A smaller batch may be a counter, or be the same by chance.
_FEWEST_VALUES = 16
_MOST_TENSORS = 6


class _Print(NamedTuple):
    """A batch's fingerprint, which begins with whether its values vary."""

    values: Tensor
    epoch: int
    is_reused: bool
    """Whether it lies in the same memory as the batch before it, which is how one is repeated on purpose."""


class RepeatCheck(SetupCheck):
    """Looks for batches that repeat.

    A cycle through a short data set does no more harm than another epoch, so only neighbours are compared.
    """

    kinds = ("batches_repeat",)

    def begin(self) -> None:
        self._prints: list[_Print] = []
        self._memory: Any = lambda: None
        self._first_step, self._knows_epochs, self._is_on_host = 0, False, False

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        if not (tensors := sorted(map(unexpanded, batch.tensors), key=Tensor.numel, reverse=True)[:_MOST_TENSORS]):
            self.is_done = True
            return self.cannot_judge(self.kinds[0], "the step was given no batch of tensors")
        largest, self._first_step = tensors[0], self._first_step if self._prints else self.step
        parts = [part for tensor in tensors for part in (excerpt(tensor), _total(tensor))]
        varies = (parts[0] != parts[0][0]).any()[None] & (largest.numel() >= _FEWEST_VALUES)
        values = torch.cat([part.to(largest.device) for part in (varies.float(), *parts)])
        self._prints.append(_Print(values, batch.position.epoch, self._memory() is largest.untyped_storage()))
        self._memory = weakref.ref(largest.untyped_storage())
        self._knows_epochs, self._is_on_host = batch.position.batch_idx >= 0, largest.is_cpu
        if len(self._prints) == FIRST_BATCHES:
            self.on_run_end()

    def on_run_end(self) -> None:
        self.is_done, prints, self._prints = True, self._prints, []
        pairs = [(a, b) for a, b in pairwise(prints) if a.epoch == b.epoch]
        if len(pairs) < _FEWEST_PAIRS and len(prints) < FIRST_BATCHES:
            return self.cannot_judge(self.kinds[0], f"too few steps: it needs {_FEWEST_PAIRS + 1}")
        # A loop may use one batch for several losses or updates.
        alike = [(a, b) for a, b in pairs if len(a.values) == len(b.values) and (self._knows_epochs or not b.is_reused)]
        same = [((a.values == b.values.to(a.values.device)).all() & (a.values[0] > 0)) for a, b in alike]
        repeats = int(torch.stack([flag.to(self.ranks.device) for flag in same]).sum()) if same else 0
        # One batch over and over is how a model is overfitted. On a device, its memory no longer shows that.
        is_meant = not (self._knows_epochs and self._is_on_host) or any(each.is_reused for each in prints)
        if (
            len(pairs) >= _FEWEST_PAIRS
            and repeats >= _REPEATED * len(pairs)
            and not (repeats == len(pairs) and is_meant)
        ):
            self.note(self.kinds[0], self._first_step, repeats=repeats, batches=len(pairs))
        self.note(self.kinds[0])


def _total(tensor: Tensor) -> Tensor:
    values = tensor.detach()
    return (values.real if values.is_complex() else values).sum(dtype=torch.float32)[None]


class BatchesRepeat(NoteRule):
    kind = "batches_repeat"
    setup_check = RepeatCheck
    title = "Batches that repeat"
    remedy = (
        "give each loader worker its own part of the data and its own seed, with get_worker_info(), "
        "and do not reseed for each batch."
    )

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        evidence = f"{facts['repeats']} of {facts['batches']} batches equalled the one before them."
        if facts["repeats"] < facts["batches"]:
            return detected(step, facts, evidence)
        remedy = "unless one sample is fitted on purpose, let the data set use its index, and do not reseed in it."
        return detected(step, facts, evidence, remedy)
