"""The measurements that a rollback makes for itself, so that it decides alike whatever is measured for the history."""

import math
from dataclasses import replace

import numpy as np

from lightning_gradwatch.diagnosis.checkup import Checkup
from lightning_gradwatch.guard.step import Step
from lightning_gradwatch.measure.measurement import Measurement, Meter
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.records.options import Options
from lightning_gradwatch.records.problems import Failures
from lightning_gradwatch.records.stats import SKILL


class Checkups:
    """Measures the weights and the activations of the steps that the rollback asks for. Nothing is logged or stored.

    Attributes:
        next_step: The first step that is to be measured. The rollback sets it, alike on every rank.
        measurement: That of the open step, if it is measured.
    """

    def __init__(self, host: Host, layers: Layers, options: Options, failures: Failures) -> None:
        self.next_step: float = math.inf
        self.measurement: Measurement | None = None
        self._layers, self._failures = layers, failures
        self._meter = Meter(host, layers, replace(options, sources=("weight", "act"), histograms=False), failures)

    def open(self) -> None:
        self.measurement = Measurement(self._meter, whole=True)

    def finish(self, step: Step) -> Checkup | None:
        """The checkup of the open step, if it was measured. Every rank must call it."""
        measurement, self.measurement = self.measurement, None
        if measurement is None:
            return None
        measured = measurement.finish(step.overflowed)
        with self._failures.contained("measure a step"), np.errstate(all="ignore"):
            layers, order = self._layers.table()
            values = {stat: column.values[order] for stat, column in measured.stats.items()}
            values["grad_l2"] = np.max([reading.norms for reading in step.readings], axis=0)[order]
            loss = max((abs(reading.loss or 0) for reading in step.readings), default=math.nan)
            return Checkup.of(step.position.step, layers, values, loss, measured.curves.get(SKILL, math.nan))
        return None
