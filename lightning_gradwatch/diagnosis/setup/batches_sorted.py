"""Batches that each hold one class."""

from collections import Counter
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import FIRST_BATCHES, Batch, SetupCheck
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.runtime.graph import operator_of
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.private import node_shape

_OF_CLASSES = ("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")
# How much of the way from chance to certainty it is that two samples of a step share their class. Shuffled data stay
# within 0.05 of 0, and a sampler that draws two classes for each batch gives 0.5.
_SORTED = 0.6
_FEWEST_GROUPS, _FEWEST_SAMPLES = 3, 8
_MOST_SAMPLES, _MOST_BATCHES = 4096, 50_000


class OrderCheck(SetupCheck):
    """Looks for batches that are sorted by class.

    The labels are the tensor of the batch that a classification loss was given, so an id or a length is none.

    While only one class has come, it goes on looking, at ever fewer steps, until the first epoch is over.
    """

    kinds = ("batches_sorted",)

    def begin(self) -> None:
        self._pending_batch: Batch | None = None
        self._place: int | None = None
        self._waiting: list[tuple[int, Tensor]] = []
        self._groups: list[Counter[float]] = []
        self._first_step = self._first_epoch = 0
        self._due = FIRST_BATCHES

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        if self._place is None:
            self._pending_batch, self._first_step, self._first_epoch = batch, self.step, batch.position.epoch
            return
        is_new_epoch = self._groups and batch.position.epoch > self._first_epoch
        if not is_new_epoch and self.step % (self._due // FIRST_BATCHES) == 0:
            self._keep(batch)
        if is_new_epoch or batch.number >= _MOST_BATCHES:
            self.on_run_end()
        elif batch.number + 1 >= self._due:
            self._due *= 2
            self._read()
            if len(sum(self._groups, Counter())) > 1 and len(self._groups) >= _FEWEST_GROUPS:
                self.on_run_end()

    def on_loss(self, graph: LossGraph) -> None:
        if self._pending_batch is not None:
            batch, self._pending_batch = self._pending_batch, None
            self._place = place_of_labels(batch.tensors, graph)
            if self._place is not None:
                self._keep(batch)

    def on_step_end(self) -> None:
        if self._place is None and self._pending_batch is None:
            self.is_done = True
            self.note(self.kinds[0])

    def on_run_end(self) -> None:
        self.is_done = True
        self._read()
        if len(self._groups) < _FEWEST_GROUPS:
            return self.cannot_judge(self.kinds[0], f"too few steps: it needs {_FEWEST_GROUPS}")
        within, chance = _agreement(self._groups), _agreement([sum(self._groups, Counter())])
        if within - chance >= _SORTED * (1 - chance) > 0:
            self.note(self.kinds[0], self._first_step, within=within, chance=chance)
        self.note(self.kinds[0])

    def _keep(self, batch: Batch) -> None:
        is_there = self._place is not None and self._place < len(batch.tensors)
        if is_there and (classes := _classes(batch.tensors[self._place or 0])) is not None:
            self._waiting.append((self.step, classes[:_MOST_SAMPLES].to(torch.float32, copy=True)))

    def _read(self) -> None:
        """Batches that are accumulated count as one, and so do tiny ones that follow each other."""
        waiting, self._waiting = self._waiting, []
        values = iter(torch.cat([classes for _, classes in waiting]).tolist() if waiting else ())
        group = Counter[float]()
        for _, batches in groupby(waiting, itemgetter(0)):
            labels = [next(values) for _, classes in batches for _ in range(len(classes))]
            group.update(label for label in labels if label.is_integer() and label != -100)
            if group.total() >= _FEWEST_SAMPLES:
                self._groups.append(group)
                group = Counter()


def _classes(tensor: Tensor) -> Tensor | None:
    """One number for each sample, if the tensor could hold labels. A row that is not one-hot gives a fraction."""
    tensor = tensor.detach()
    if tensor.is_complex() or tensor.ndim == 0:
        return None
    if tensor.numel() == len(tensor):
        return tensor.reshape(-1)
    if tensor.ndim != 2:
        return None
    rows = tensor.float()
    return rows.argmax(1) + 0.5 * ((rows.amax(1) < 0.5) | ((rows.sum(1) - 1).abs() > 0.01))


def place_of_labels(tensors: list[Tensor], graph: LossGraph) -> int | None:
    targets = [call.operands[1] for call, _ in graph.calls if call.name in _OF_CLASSES]
    if not targets:  # a loss that is written by hand
        vectors = [at for at, tensor in enumerate(tensors) if tensor.ndim == 1 and not tensor.is_floating_point()]
        is_by_hand = not graph.calls and any(operator_of(node) in ("LogSoftmax", "Softmax") for node in graph.head)
        picks = any(operator_of(node) in ("Gather", "Index", "Mul") for node in graph.head)
        return vectors[0] if is_by_hand and picks and len(vectors) == 1 and _has_classes(graph, tensors) else None
    if (place := next((at for at, t in enumerate(tensors) if any(t is each for each in targets)), None)) is not None:
        return place if _classes(tensors[place]) is not None else None
    for target in targets:
        for at, tensor in enumerate(tensors):
            if target.shape[:1] == tensor.shape[:1] and (tensor.numel() == len(tensor) or tensor.shape == target.shape):
                given, used = _classes(tensor), _classes(target)
                if given is not None and used is not None and torch.equal(given.float().cpu(), used.float().cpu()):
                    return at
    return None


def _has_classes(graph: LossGraph, tensors: list[Tensor]) -> bool:
    """Whether the loss's softmax runs over classes, and not over the other samples as a contrastive one does."""
    shapes = [node_shape(node) for node in graph.head if operator_of(node) in ("LogSoftmax", "Softmax")]
    return all(len(shape) == 2 and shape[0] == len(tensors[0]) and shape[1] % shape[0] for shape in shapes)


def _agreement(groups: list[Counter[float]]) -> float:
    """The share of the pairs within a group that are of one class."""
    same = sum(count * (count - 1) for group in groups for count in group.values())
    return same / sum(group.total() * (group.total() - 1) for group in groups)


class BatchesSorted(NoteRule):
    kind = "batches_sorted"
    setup_check = OrderCheck
    title = "Batches sorted by class"
    remedy = "pass shuffle=True to the loader, or shuffle a stream through a buffer that spans many classes."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        evidence = (
            f"Two samples of one step have the same label {facts['within']:.0%} of the time, where shuffled data "
            f"would give {facts['chance']:.0%}. So each class overwrites the one before."
        )
        return detected(step, facts, evidence)
