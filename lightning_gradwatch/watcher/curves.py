"""The numbers that are kept of every step. The guard has read them already, so they cost no read of their own."""

import math

from lightning_gradwatch.guard.step import Step
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.optimizers import learning_rate


class Curves:
    """Collects a step's loss, total norm and rate. Each optimizer has the losses since the last update."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._points: dict[str, float] = {}
        self._rates: dict[str, float] = {}
        self._updated: set[int] = set()
        self._told = 0
        """How many of the step's readings an optimizer has been given."""

    def note_update(self, step: Step, optimizer: int) -> None:
        """An optimizer's gradients have been checked. Its scheduler may move the rate before the step is over."""
        if optimizer not in self._updated:  # LBFGS comes back many times in one update
            self._updated.add(optimizer)
            optimizers, readings = self._host.optimizers(), step.readings[self._told :]
            suffix = f"/opt{optimizer}" if len(optimizers) > 1 else ""
            for reading in readings:
                if reading.loss is not None:
                    self._points[f"loss{suffix}"] = self._points.get(f"loss{suffix}", 0) + reading.loss
            if readings[-1].has_gradients:
                self._points[f"grad_l2{suffix}"] = readings[-1].total
            groups = optimizers[optimizer].param_groups if optimizers else []
            if groups and not math.isnan(rate := learning_rate(groups[0])):
                self._rates[f"lr{suffix}"] = rate
        self._told = len(step.readings)

    def note_measured(self, points: dict[str, float]) -> None:
        self._points |= points

    def close(self, step: Step, lr_factor: float) -> dict[str, float]:
        """The step's points. Nothing more is noted until ``discard``."""
        # The gradients may wait for a later step, or may have been bad.
        if step.readings and not self._updated and len(self._host.optimizers()) <= 1:
            self.note_update(step, 0)
        for name, rate in self._rates.items():
            self._points[name] = rate * lr_factor
        if step.scale is not None:
            self._points["loss_scale"] = step.scale
        return self._points

    def discard(self) -> None:
        self._points, self._rates, self._updated, self._told = {}, {}, set(), 0
