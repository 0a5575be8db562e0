"""The numbers that are kept of every step. The guard has read them already, so they cost no read of their own."""

import math

from lightning_gradwatch.guard.gradients import Reading
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.optimizers import learning_rate
from lightning_gradwatch.watcher.step import Step


class Curves:
    """Collects one step's. With several optimizers, each has the losses that were made since the update before it."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._points: dict[str, float] = {}
        self._rates: dict[int, float] = {}
        self._told = 0
        """How many of the step's readings an optimizer has been given."""

    def note_update(self, step: Step, optimizer: int) -> None:
        """An optimizer's gradients have been judged. Its scheduler may move the rate before the step is over."""
        if optimizer not in self._rates:  # LBFGS comes back many times in one update
            self._rates[optimizer] = self._rate(optimizer)
            self._note([reading for reading, _ in step.judged[self._told :]], self._suffix(optimizer))
        self._told = len(step.judged)

    def note_measured(self, points: dict[str, float]) -> None:
        self._points |= points

    def close(self, step: Step, lr_factor: float) -> dict[str, float]:
        if step.judged and not self._rates and not self._suffix(0):  # the gradients wait for a later step, or were bad
            self.note_update(step, 0)
        points, rates = self._points, self._rates
        self.discard()
        points |= {f"lr{self._suffix(at)}": rate * lr_factor for at, rate in rates.items() if not math.isnan(rate)}
        return points if step.scale is None else points | {"loss_scale": step.scale}

    def discard(self) -> None:
        self._points, self._rates, self._told = {}, {}, 0

    def _note(self, readings: list[Reading], suffix: str) -> None:
        if losses := [reading.loss for reading in readings if reading.loss is not None]:
            self._points[f"loss{suffix}"] = sum(losses)
        if readings[-1].present.any():
            self._points[f"grad_l2{suffix}"] = readings[-1].total

    def _rate(self, optimizer: int) -> float:
        optimizers = self._host.optimizers()
        groups = optimizers[optimizer].param_groups if optimizers else []
        return learning_rate(groups[0]) if groups else math.nan

    def _suffix(self, optimizer: int) -> str:
        return f"/opt{optimizer}" if len(self._host.optimizers()) > 1 else ""
