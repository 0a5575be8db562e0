"""Gradients that an optimizer has applied, and that are still there when it steps again."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import SetupCheck, excerpt, optimizer_in, spread_over
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph

# One update without a `zero_grad` may be meant, as in the second half of a sharpness-aware step.
_UPDATES = 4


@dataclass
class _Applied:
    """The gradients of an optimizer's first update, as far as they are still the same objects."""

    gradients: list[tuple[Tensor, int]]
    """Each parameter, with its gradient's ``id``. A weak reference would keep ``Module.to`` from swapping it."""
    step: int
    total: int
    updates: int = 1
    backwards: int = 0
    """Since the last update."""
    excerpts: dict[int, Tensor] = field(default_factory=dict)
    is_stale: dict[int, Tensor] = field(default_factory=dict)
    """By the parameter's ``id``, on its device: whether no backward pass has found its gradient cleared."""

    def kept(self) -> list[Tensor]:
        self.gradients = [(p, old) for p, old in self.gradients if p.grad is not None and id(p.grad) == old]
        return [parameter for parameter, _ in self.gradients]


class ClearingCheck(SetupCheck):
    """Looks for gradients that are never cleared.

    A gradient may be cleared at any time before the backward pass that counts, so it looks before each of them.
    """

    kinds = ("gradients_not_cleared",)
    needs_batches = False

    def begin(self) -> None:
        self._applied: dict[int, _Applied] = {}
        self._cleared: set[int] = set()
        self._has_loss = False

    def on_loss(self, graph: LossGraph) -> None:
        self._has_loss = True
        for index, applied in list(self._applied.items()):
            self._before_backward(index, applied)

    def on_update(self, optimizer: int) -> None:
        if optimizer in self._cleared or not self._has_loss:
            return
        if (applied := self._applied.get(optimizer)) is None:
            parameters = self.adapter.layout.parameters(self.adapter.optimizers()[optimizer])
            gradients = [(p, id(p.grad)) for p in parameters if p.grad is not None]
            self._applied[optimizer] = _Applied(gradients, self.step, len(gradients))
        elif not (kept := applied.kept()):
            self._rule_out(optimizer)
        elif applied.backwards:
            applied.updates, applied.backwards = applied.updates + 1, 0
            if applied.updates == _UPDATES:
                return self._judge(optimizer, applied, kept)
            probes = [p for p in kept if id(p) in applied.excerpts] or spread_over(kept)
            applied.excerpts = {id(p): excerpt(p.grad) for p in probes if p.grad is not None}

    def on_run_end(self) -> None:
        self.cannot_judge(self.kinds[0], f"too few steps: it needs {_UPDATES} updates")

    def _before_backward(self, index: int, applied: _Applied) -> None:
        if not (kept := applied.kept()):
            return self._rule_out(index)
        for parameter in kept:
            if (then := applied.excerpts.get(key := id(parameter))) is not None and parameter.grad is not None:
                now = excerpt(parameter.grad)
                is_stale = now.any() if applied.backwards else now.any() & (now == then).all()
                applied.is_stale[key] = is_stale & applied.is_stale.get(key, True)
        applied.backwards += 1

    def _judge(self, index: int, applied: _Applied, kept: list[Tensor]) -> None:
        probes = [p for p in kept if id(p) in applied.is_stale]
        flags = torch.stack([applied.is_stale[id(p)].to(self.ranks.device) for p in probes]).tolist() if probes else []
        if not any(flags):
            return self._rule_out(index)
        stale = kept if all(flags) else [p for p, flag in zip(probes, flags, strict=True) if flag]
        optimizers, self.is_done = self.adapter.optimizers(), True
        self.note(
            self.kinds[0],
            applied.step,
            layers=self.layers_of(stale) if len(stale) < applied.total or optimizers[1:] else [],
            optimizer=type(optimizers[index]).__name__,
            index=index if optimizers[1:] else None,
            updates=applied.updates,
        )

    def _rule_out(self, index: int) -> None:
        del self._applied[index]
        self._cleared.add(index)
        self.is_done = len(self._cleared) == len(self.adapter.optimizers())
        self.note(self.kinds[0])


class GradientsNotCleared(NoteRule):
    kind = "gradients_not_cleared"
    setup_check = ClearingCheck
    title = "Gradients that are not cleared"
    remedy = "call optimizer.zero_grad() after each step, or before the next backward pass."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        evidence = (
            f"Nothing cleared the gradients between the first {facts['updates']} updates of {optimizer_in(facts)}, "
            "so each applied the sum of all before it."
        )
        return detected(step, facts, evidence)
