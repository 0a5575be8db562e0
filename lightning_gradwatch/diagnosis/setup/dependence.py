"""What the outputs depend on, which takes an extra pass to learn."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.setup.check import Batch, SetupCheck
from lightning_gradwatch.diagnosis.setup.influence import Influence
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.diagnosis.setup.node_sites import NodeSites
from lightning_gradwatch.diagnosis.setup.samples_mixed import OtherAxis, find_mixing, sample_counts
from lightning_gradwatch.diagnosis.setup.target_leak import find_leak

_NO_AXIS = "no axis could be told to run over two or more samples, from the model's input to its output"
_OTHER_AXIS = "the step makes an axis of its own and keeps that apart, so the loader's samples may be meant to mix"
# As from `x.numpy()` or `x.requires_grad = True` in a forward.
_REFUSAL = re.compile(r"requires.grad|leaf variable")


class DependenceCheck(SetupCheck):
    """Looks for mixed samples and leaking labels, in one extra pass."""

    kinds = ("samples_mixed", "target_leak")

    def begin(self) -> None:
        self._influence: Influence | None = None
        self._counts: list[int] = []
        self._batch: list[Tensor] = []
        self._found: dict[str, dict[str, Any]] = {}
        self._obstacle = "the first step had no loss"

    @contextmanager
    def following(self, batch: Batch) -> Iterator[None]:
        """Around the extra pass."""
        samples, self._influence = self.adapter.samples(), Influence(self.adapter.module)
        self._counts = sample_counts(batch.tensors, samples and len(samples.indices))
        self._batch = batch.tensors
        try:
            with self._influence.following(), NodeSites(self.adapter.module).recording():
                yield
        except RuntimeError as error:
            if not _REFUSAL.search(str(error)):
                raise
            self._obstacle = "the model cannot run on inputs that want gradients"
        finally:
            self._influence, self._batch = None, []

    def in_pass(self, graph: LossGraph) -> None:
        """In place of each backward pass."""
        assert self._influence is not None
        self._obstacle = _NO_AXIS
        with torch.autocast(self.ranks.device.type, enabled=False):
            if not self._found.get("samples_mixed"):
                self._look_for_mixing(graph, self._influence)
            if not self._found.get("target_leak"):
                self._found["target_leak"] = find_leak(graph, self._influence)

    def after_pass(self, why_none: str | None) -> None:
        self.is_done = True
        for kind in self.kinds:
            if kind in self._found:
                self.note(kind, **self._found[kind])
            else:
                self.cannot_judge(kind, why_none or self._obstacle)

    def _look_for_mixing(self, graph: LossGraph, influence: Influence) -> None:
        try:
            facts = find_mixing(graph, influence, self.adapter.module, self._counts, self._batch)
        except OtherAxis:
            self._obstacle = _OTHER_AXIS
            return
        if facts is not None:
            self._found["samples_mixed"] = facts
