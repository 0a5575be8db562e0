"""Norm layers whose statistics move between training steps, as in an evaluation without ``eval()``."""

from torch import Tensor

from lightning_gradwatch.diagnosis.setup.check import SetupCheck, spread_over
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.modules import inner_modules, is_real
from lightning_gradwatch.runtime.readable import all_can_be_read

# Drawing a sample at the end of an epoch takes one or two batches, which the next few steps make up for.
_FEWEST_BATCHES = 3


class NormUpdateCheck(SetupCheck):
    """Counts the writes to some norm layers' ``num_batches_tracked``, which needs no read from the device.

    ``mark`` and ``has_moved`` run on every step, and so are called directly.
    """

    kinds = ("wrong_mode",)
    _counters: list[Tensor] = []  # noqa: RUF012
    _marked: list[int] | None = None

    def begin(self) -> None:
        norms = {
            name: module.num_batches_tracked
            for name, module in inner_modules(self.adapter.module).items()
            if isinstance(module, private.NORM_WITH_STATISTICS) and is_real(module.num_batches_tracked)
        }
        self._names = spread_over(list(norms))
        counters: list[Tensor] = [counter for name in self._names if (counter := norms[name]) is not None]
        self._counters = counters if self.ranks.rank == 0 and all_can_be_read(counters) else []
        self._offsets, self._was_quiet, self.is_done = self._values_minus_writes(), False, True

    def mark(self) -> None:
        """A step has ended."""
        self._marked = private.tensor_versions(self._counters) if self._counters else None

    def has_moved(self) -> bool:
        """Before a forward: whether anything has written to the counters since the last step's end."""
        if self._marked is not None and private.tensor_versions(self._counters) == self._marked:
            self._marked, self._was_quiet = None, True
        return self._marked is not None

    def judge(self) -> None:
        """What runs between all steps is a part of training, as a teacher's pass is."""
        marked, was_quiet, self._marked, self._was_quiet = self._marked or [], self._was_quiet, None, False
        writes = [now - then for now, then in zip(private.tensor_versions(self._counters), marked, strict=True)]
        if not was_quiet or max(writes) < _FEWEST_BATCHES:
            return
        # Each batch adds one. Statistics that were reset to be made anew, or were put back, break that count.
        before, self._offsets = self._offsets, self._values_minus_writes()
        rows = zip(self._names, writes, before, self._offsets, strict=True)
        if moved := {name: count for name, count, then, now in rows if count >= _FEWEST_BATCHES and then == now}:
            self.note(self.kinds[0], layers=list(moved), batches=max(moved.values()))
            self._counters = []

    def on_last_look(self) -> None:
        if self.has_moved():
            self.judge()

    def _values_minus_writes(self) -> list[int]:
        writes = private.tensor_versions(self._counters)
        return [int(counter) - count for counter, count in zip(self._counters, writes, strict=True)]
