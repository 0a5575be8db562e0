"""An optimizer whose gradients are computed and never applied."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import Baseline, Batch, SetupCheck, excerpt, optimizer_in, spread_over
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.layout import Layout

# Gradients that are thrown away for so many batches are not being gathered for a later step.
_FEW, _MANY = 10, 50
# Those that are kept may be, and one of several optimizers may start late. They are judged at the end of the run, or
# after this many batches and two epochs.
_VERY_MANY = 1000


@dataclass
class _Waiting:
    """An optimizer that has applied no gradient yet."""

    reached: list[Tensor]
    since: int
    baseline: Baseline | None = None
    empty_steps: int = 0


class SteppingCheck(SetupCheck):
    """Looks for an optimizer that never steps.

    Where it is shown no batches, it counts backward passes in their place, and waits for the end of the run.
    """

    kinds = ("optimizer_never_steps",)
    needs_batches = False

    def begin(self) -> None:
        self._stepped: set[int] = set()
        self._waiting: dict[int, _Waiting] = {}
        self._batches = self._backwards = 0
        self._first_epoch: int | None = None
        self._has_loss = self._is_thrown_away = False

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        self._batches, self._has_loss = self._batches + self._has_loss, False
        self._first_epoch = batch.position.epoch if self._first_epoch is None else self._first_epoch
        is_late = self._batches >= _VERY_MANY and batch.position.epoch >= self._first_epoch + 2
        if is_late or (self._batches == _MANY and self._is_thrown_away and not self._stepped):
            self.on_run_end()

    def on_loss(self, graph: LossGraph) -> None:
        self._backwards += 1
        if self._first_epoch is None:
            self._batches, self._has_loss = self._backwards - 1, False
        if self._batches.bit_count() <= 1:  # a walk takes milliseconds
            for index, optimizer in enumerate(self.adapter.optimizers()):
                is_new = index not in self._stepped and index not in self._waiting
                if is_new and (
                    reached := [p for p in self.adapter.layout.parameters(optimizer) if id(p) in graph.leaves]
                ):
                    self._waiting[index] = _Waiting(reached, self.step)
        for waiting in self._waiting.values() if self._batches else ():
            waiting.baseline = waiting.baseline or Baseline(waiting.reached)
        if self._batches == _FEW - 1 and not (self._stepped or self._has_loss):
            self._look_for_gradients()
        self._has_loss = True

    def on_update(self, optimizer: int) -> None:
        waiting = self._waiting.get(optimizer)
        if waiting and type(self.adapter.layout) is Layout and all(p.grad is None for p in waiting.reached):
            waiting.empty_steps += 1
            if waiting.empty_steps < _FEW:
                return
            if waiting.baseline and not waiting.baseline.has_moved():
                return self._report(optimizer, waiting, how="empty")
        self._rule_out(optimizer)

    def on_refusal(self, optimizer: int) -> None:
        self._rule_out(optimizer)

    def on_run_end(self) -> None:
        self.is_done, self._batches = True, self._batches + self._has_loss
        is_thrown_away = self._is_thrown_away and not self._stepped
        if self.adapter.is_dev_run or self._batches < (_FEW if is_thrown_away else _MANY):
            return self.cannot_judge(self.kinds[0], f"too few steps: it needs {_MANY}")
        for index, waiting in self._waiting.items():
            if waiting.baseline and not waiting.baseline.has_moved():  # they may be updated by hand
                return self._report(index, waiting, how="cleared" if is_thrown_away else "kept")
        self.note(self.kinds[0])

    def _rule_out(self, optimizer: int) -> None:
        self._waiting.pop(optimizer, None)
        self._stepped.add(optimizer)
        if len(self._stepped) == len(self.adapter.optimizers()):
            self.is_done = True
            self.note(self.kinds[0])

    def _look_for_gradients(self) -> None:
        parameters = spread_over([p for waiting in self._waiting.values() for p in waiting.reached])
        kept = [excerpt(p.grad).to(self.ranks.device) for p in parameters if p.grad is not None]
        self._is_thrown_away = type(self.adapter.layout) is Layout and not (kept and torch.cat(kept).any())

    def _report(self, index: int, waiting: _Waiting, how: str) -> None:
        self.is_done, optimizers = True, self.adapter.optimizers()
        facts = {"optimizer": type(optimizers[index]).__name__, "index": index if optimizers[1:] else None}
        self.note(self.kinds[0], waiting.since, how=how, backwards=self._backwards, **facts)


class OptimizerNeverSteps(NoteRule):
    kind = "optimizer_never_steps"
    setup_check = SteppingCheck
    title = "An optimizer that never steps"
    remedy = "call optimizer.step() after the backward pass, and zero_grad() after that."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        name, passes = optimizer_in(facts), f"{facts['backwards']:,} backward passes"
        evidence = {
            "cleared": f"Gradients were computed and cleared in {passes}, and {name} never stepped.",
            "kept": f"The parameters of {name} get gradients, but it did not step once in {passes}.",
            "empty": f"The gradients were gone each time that {name} stepped, in {passes}, so it applied none.",
        }[facts["how"]]
        return detected(step, facts, f"{evidence} Its weights have not moved.")
