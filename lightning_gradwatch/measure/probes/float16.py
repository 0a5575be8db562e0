"""Which layers compute in float16, whose range is narrow at both ends."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.stats import FLOAT16_FLOOR
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.runtime.distributed import Parts, Received

_SMALLEST = 2.0**-24


class Float16(Probe):
    """Gives each such layer the smallest activation gradient that can be recorded of it, at a loss scale of 1."""

    stats, source = (FLOAT16_FLOOR,), "act"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_half = np.zeros(run.layers.slots, bool)

    @override
    def on_output(self, layer: int, output: Tensor) -> None:
        if output.dtype is torch.float16:
            self._is_half[layer] = True

    @override
    def notes(self) -> Parts:
        return {"is_half": self._is_half}

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        is_half = np.any([rank["is_half"] for rank in notes], axis=0)
        floor = _SMALLEST / self.run.adapter.layout.ranks.data_parallel
        return {FLOAT16_FLOOR: Column.where(is_half, np.full(len(is_half), floor))}
