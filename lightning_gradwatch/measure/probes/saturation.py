"""The share of a layer's output that lies in the flat ends of a bounded activation."""

from collections.abc import Mapping, Sequence

import numpy as np
from typing_extensions import override

from lightning_gradwatch.history.row import Column
from lightning_gradwatch.measure.kernels.table import BEYOND
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.totals import Totals, shares_above
from lightning_gradwatch.runtime.distributed import Parts, Received


class Saturation(Probe):
    """Gives ``act_saturated``.

    The kernels count the values beyond the ends that were known when the step began.

    That a layer feeds a functional activation is learnt only after its first measured forward. For that one step the
    share comes from the bins of magnitude, which is possible because those ends are symmetric.
    """

    stats, source = ("act_saturated",), "act"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._known = set(run.nonlinearities.flat_ends)

    @override
    def notes(self) -> Parts:
        ends = self.run.nonlinearities.flat_ends.items()
        return {"ends": np.array([(layer, high, layer in self._known) for layer, (_, high) in ends]).reshape(-1, 3)}

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        outputs, (layers, highs, was_known) = totals["act"], np.concatenate([rank["ends"] for rank in notes]).T
        layers, share = layers.astype(int), outputs.moments[:, BEYOND].copy()
        ends = np.full(len(share), np.nan)
        ends[layers] = highs
        if (new := layers[was_known == 0]).size:
            share[new] = shares_above([outputs], ends[None])[0, new]
        return {"act_saturated": Column.where(outputs.present & ~np.isnan(ends), share)}
