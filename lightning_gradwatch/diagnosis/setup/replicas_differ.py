"""Replicated weights that differ between ranks."""

from typing import Any

import numpy as np
import torch

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import FIRST_BATCHES, SetupCheck, excerpt
from lightning_gradwatch.history.wording import counted
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.layout import is_sharded
from lightning_gradwatch.runtime.modules import is_real

# Replicas are the same to the bit. This allows for devices of two kinds, which round differently.
_TOLERANCE = 1e-6
# Local SGD lets them differ and then averages them, so they must differ after each of this many steps.
_STEPS = 40
_VALUES = 32


class ReplicaCheck(SetupCheck):
    """Looks for replicas that differ.

    Compares after the first step and once more a little later. Every rank comes to the same end.
    """

    kinds = ("replicas_differ",)
    needs_batches = False

    def begin(self) -> None:
        self._steps = self._differing = 0
        self._facts: dict[str, Any] = {}
        self._since = 0

    def on_step_end(self) -> None:
        if self.ranks.size == 1:
            self.is_done = True
            return self.note(self.kinds[0])
        if not self._steps and (is_sharded(self.adapter.module) or self.adapter.layout.hides_weights):
            self.is_done = True
            return self.cannot_judge(self.kinds[0], "the model is sharded")
        self._steps += 1
        if not (self._differing or self._steps in (1, FIRST_BATCHES)):
            return
        mine: dict[str, np.ndarray] = {}
        self.attempt(lambda: mine.update(self._excerpts()))
        shared = self.ranks.all_gather_object(None if self.is_done else mine)
        if (first := shared[0]) is None or None in shared:
            self.is_done = True
            return
        gaps = {
            name: max(_gap(values, other[name]) for other in shared[1:] if other and name in other)
            for name, values in first.items()
            if any(other and name in other for other in shared[1:])
        }
        if names := [name for name, gap in gaps.items() if gap > _TOLERANCE]:
            self._since, self._differing = self._since if self._differing else self.step, self._differing + 1
            self._facts = {"layers": names, "of": len(gaps), "gap": max(gaps.values()), "steps": self._differing}
            if self._differing == _STEPS:
                self.on_run_end()
        else:
            self.is_done, self._facts = self._steps > 1, {}
            self.note(self.kinds[0])

    def on_run_end(self) -> None:
        self.is_done = True
        if self._facts:
            self.note(self.kinds[0], self._since, **self._facts)

    def _excerpts(self) -> dict[str, np.ndarray]:
        """By layer, in one read."""
        local, parts = private.left_out_by_ddp(self.adapter.module), {}
        for entry in self.layers.entries:
            trained = [p for p in entry.parameters if p.requires_grad and is_real(p) and id(p) not in local]
            if trained:
                parts[entry.name] = torch.cat([excerpt(p, _VALUES).to(self.ranks.device) for p in trained])
        if not parts:
            return {}
        values = torch.cat(list(parts.values())).cpu().split([len(part) for part in parts.values()])
        return {name: part.numpy().copy() for name, part in zip(parts, values, strict=True)}


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference, as a share of the largest value."""
    if a.shape != b.shape or not (finite := np.isfinite(a) & np.isfinite(b)).any():
        return 0.0
    a, b = a[finite].astype(float), b[finite].astype(float)
    return float(np.abs(a - b).max() / max(np.abs(a).max(), np.abs(b).max(), 1e-30))


class ReplicasDiffer(NoteRule):
    kind = "replicas_differ"
    setup_check = ReplicaCheck
    title = "Replicas that differ"
    remedy = (
        "do not convert, move or replace parameters after DDP has wrapped the model, call the model through that "
        "wrapper, and change weights by hand on all ranks alike."
    )

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        evidence = (
            f"The weights of {len(facts['layers'])} of {counted(facts['of'], 'layer')} have differed between ranks for "
            f"{counted(facts['steps'], 'step')}, now by up to {facts['gap']:.2g} of their size. "
            "So each rank trains a model of its own."
        )
        return detected(step, facts, evidence)
