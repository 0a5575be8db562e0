"""How large a run's targets are, which its activations and gradients may be too."""

import numpy as np

from lightning_gradwatch.diagnosis.checkup import overshoot_of
from lightning_gradwatch.diagnosis.recollection import Recollection
from lightning_gradwatch.records.row import Row

# Outputs with this much skill are of the size of their targets.
_FITS = 0.5
# So are those whose overshoot is outside these bounds, for they are several times as large as their error. Outputs that
# have blown up give 1 or 2, and values that feed on themselves stay far behind their targets.
_LAGGING, _AHEAD = -6, 3
# Outputs are catching up once the loss is this many times lower than it was while they were too small.
_CATCHING_UP = 2


class TargetSize:
    """Follows the size of the targets, as the losses and the outputs show it. Its rule needs ``CHECKUP_STATS``.

    Attributes:
        first_loss: The magnitude of the first measured loss. Of several optimizers, the largest.
        size: The highest RMS of outputs that were no larger than their targets.
    """

    def __init__(self, seen: Recollection) -> None:
        self.first_loss = self.size = 0.0
        self._seen, self._highest_loss_behind = seen, 0.0

    def note_row(self, row: Row) -> None:
        seen = self._seen
        loss = float(np.fmax(seen.largest_loss, abs(row.loss or 0)))
        if not np.isfinite(loss):
            return
        self.first_loss = self.first_loss or loss
        overshoot = overshoot_of(seen.current, loss)
        if overshoot < 0:
            self._highest_loss_behind = max(self._highest_loss_behind, loss)
        is_catching_up = _CATCHING_UP * loss < self._highest_loss_behind
        fits = seen.skill >= _FITS or overshoot < _LAGGING or overshoot > _AHEAD
        if (fits or is_catching_up) and "act_rms" in seen.current:
            self.size = float(np.fmax.reduce(seen.current["act_rms"][seen.outputs], initial=self.size))
