"""Layers that get gradients which no optimizer applies."""

import numpy as np

from lightning_gradwatch.diagnosis.context import has
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule, detected
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Flag, Note


class NotInOptimizer(Rule):
    """It is judged from many measured steps, or from the note that the check before a long run makes of one."""

    kind = "not_in_optimizer"
    title = "Parameters that no optimizer holds"
    remedy = "add them in configure_optimizers, or set requires_grad=False if they are meant to stay fixed."
    needs = Needs(stats=(stats.FLAGS, "weight_l2"), topics=(kind,))

    _note: Note | None = None

    def on_note(self, note: Note) -> None:
        self._note = note

    def check(self) -> Detection | None:
        seen = self.seen
        if self._note and (facts := self._note.facts):
            return detected(self._note.step, facts, "They get gradients, and no optimizer applies them.")
        if not (recent := seen.recent(stats.FLAGS)):
            return None
        left_out = has(recent.values, Flag.LEFT_OUT)
        forgotten = left_out[-1] & (left_out.sum(axis=0) > len(left_out) / 2)
        if weights := seen.recent("weight_l2"):  # an optimizer that we were not shown may be moving them
            forgotten &= ~(np.ptp(weights.values, axis=0) > 0) | seen.ever(Flag.IN_OPTIMIZER)
        if not forgotten.any():
            return None
        times = left_out[:, forgotten].any(axis=1).sum()
        evidence = f"They had gradients at {times} recent measured steps, and no optimizer to apply them."
        return Detection(seen.names(forgotten), recent.first_step(left_out[:, forgotten]), evidence)
