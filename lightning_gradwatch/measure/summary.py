"""Turns the guard's gradient norms into the curves, the summary and the row. They cost no read of their own."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import compress, groupby

import numpy as np

from lightning_gradwatch.history.row import Column, Position, Row
from lightning_gradwatch.history.stats import CLIPPED_SHARE, SUMMARY
from lightning_gradwatch.measure.gradients import GradNormResult
from lightning_gradwatch.measure.measurement import Measured
from lightning_gradwatch.measure.pseudo_layers import PseudoLayers
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.modules import learning_rate
from lightning_gradwatch.step import Step, UpdateRequest

_ABSENT = -1.0
_MOST_WAITING = 64


class Curves:
    """Collects a step's loss, total norm and rate. Each optimizer has the losses since the last update."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._points: dict[str, float] = {}
        self._rates: dict[str, float] = {}
        self._updated: set[int] = set()
        self._told = 0
        """How many of the step's readings an optimizer has been given."""

    def note_update(self, step: Step, optimizer: int) -> None:
        """An optimizer's gradients have been checked. Its scheduler may move the rate before the step is over."""
        if optimizer not in self._updated:  # LBFGS comes back many times in one update
            self._updated.add(optimizer)
            optimizers, readings = self._adapter.optimizers(), step.readings[self._told :]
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
        if step.readings and not self._updated and len(self._adapter.optimizers()) <= 1:
            self.note_update(step, 0)
        for name, rate in self._rates.items():
            self._points[name] = rate * lr_factor
        if step.scale is not None:
            self._points["loss_scale"] = step.scale
        return self._points

    def discard(self) -> None:
        self._points, self._rates, self._updated, self._told = {}, {}, set(), 0


class PeakNorms:
    """The gradient norms that the guard has read since the last measured step."""

    def __init__(self, adapter: Adapter, layers: Layers, keeps_peaks: bool) -> None:
        self._adapter, self._layers, self._keeps_peaks = adapter, layers, keeps_peaks
        self._layer_peaks: dict[int, np.ndarray] = {}
        self._waiting: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        """The norms and the counts of the latest steps, whose peaks are taken together."""
        self._total_peaks: dict[int, float] = {}
        self._clipping: set[int] = set()
        self._with_share: set[int] = set()
        self._clipped: dict[int, tuple[int, int]] = {}
        """For each optimizer, its steps and how many of them were clipped."""
        self._pseudo_layers = PseudoLayers()

    def note(self, reading: GradNormResult, request: UpdateRequest) -> None:
        """Raise the peaks to this step's norms. A NaN stays a NaN."""
        if not reading.has_gradients:
            return
        optimizer = request.optimizer
        total, peak = reading.total, self._total_peaks.get(optimizer, 0.0)
        self._total_peaks[optimizer] = total if total > peak or math.isnan(total) else peak
        if self._keeps_peaks:
            (waiting := self._waiting[optimizer]).append((reading.norms, reading.counts))
            if len(waiting) == _MOST_WAITING:
                self._layer_peaks[optimizer] = self._take_peaks(optimizer)
        if reading.applied is not None and (request.clipped or abs(reading.applied.total - total) > 1e-5 * total):
            self._clipping.add(optimizer)
        if request.altered and reading.applied is not None:
            was_clipped = reading.applied.total < (1 - 1e-6) * total
        else:
            was_clipped = total > request.max_norm or reading.peak > request.max_value
        if was_clipped or min(request.max_norm, request.max_value) < math.inf:
            self._with_share.add(optimizer)
        if math.isfinite(total):
            steps, clipped = self._clipped.get(optimizer, (0, 0))
            self._clipped[optimizer] = steps + 1, clipped + was_clipped

    def totals(self, readings: Mapping[int, GradNormResult]) -> dict[str, float]:
        totals: dict[str, float] = {}
        for optimizer, reading in readings.items():
            if reading.has_gradients:
                values = {"grad_l2": reading.total, "grad_l2_peak": self._total_peaks[optimizer]}
                values["grad_inf"] = reading.peak
                if optimizer in self._clipping and reading.applied is not None:
                    values["grad_l2_clipped"] = reading.applied.total
                if optimizer in self._with_share and optimizer in self._clipped:
                    values[CLIPPED_SHARE] = self._clipped[optimizer][1] / self._clipped[optimizer][0]
                suffix = f"/opt{optimizer}" if len(self._adapter.optimizers()) > 1 else ""
                totals |= {f"{SUMMARY}{name}{suffix}": value for name, value in values.items()}
        return totals

    def row(
        self,
        position: Position,
        measured: Measured,
        optimizers: list[int],
        summary: dict[str, float],
        loss: float | None,
    ) -> Row:
        """Builds the row, and starts new peaks for the optimizers that are in it."""
        peaks = np.full(self._layers.slots, _ABSENT)  # the last is for tensors outside the model
        for optimizer in optimizers:
            self._total_peaks.pop(optimizer, None)
            self._clipped.pop(optimizer, None)
            peaks[:-1] = np.maximum(peaks[:-1], self._take_peaks(optimizer))
        stats = measured.stats | ({"grad_l2_peak": Column.where(peaks != _ABSENT, peaks)} if self._keeps_peaks else {})
        layers, order = self._layers.table()
        values, present = Column.stacked(stats.values(), order)
        columns = zip(stats, map(Column, values, present), strict=True)
        groups = [group for optimizer in self._adapter.optimizers() for group in optimizer.param_groups]
        row = Row(
            step=position.step,
            epoch=position.epoch,
            layers=layers,
            stats=dict(compress(columns, np.count_nonzero(present, 1).tolist())),
            histograms={source: counts[order] for source, counts in measured.histograms.items()},
            summary=summary,
            loss=loss,
            learning_rates=tuple(map(learning_rate, groups)),
        )
        return self._pseudo_layers.add_to(row, measured.pseudo_layers)

    def _take_peaks(self, optimizer: int) -> np.ndarray:
        """Of each layer, and forget them. Layers can be added in mid-run."""
        peaks, earlier = np.full(self._layers.outside, _ABSENT), self._layer_peaks.pop(optimizer, np.zeros(0))
        peaks[: len(earlier)] = earlier
        for _, readings in groupby(self._waiting.pop(optimizer, ()), lambda reading: len(reading[0])):
            norms, counts = np.array(list(readings)).swapaxes(0, 1)[:, :, :-1]
            highest = np.where(counts > 0, norms, _ABSENT).max(0)
            peaks[: len(highest)] = np.maximum(peaks[: len(highest)], highest)
        return peaks
