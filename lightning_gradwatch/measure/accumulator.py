"""One source's table, for tensors that come from any device and stream."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from lightning_gradwatch.measure.kernels import accumulate
from lightning_gradwatch.measure.kernels.choice import kernel_for
from lightning_gradwatch.measure.kernels.spans import SMALL, segment_spans, span_of
from lightning_gradwatch.measure.kernels.table import Depth, Table
from lightning_gradwatch.measure.read_plan import ReadPlan
from lightning_gradwatch.runtime.layout import Shards
from lightning_gradwatch.runtime.private import no_grad_no_autocast

# How many values of small tensors may wait for the reference to reduce them together: 4 MB in float32.
_MOST_WAITING = 2**20


class Accumulator:
    """Keeps a table for each device and stream that adds to it, and merges them when it is asked.

    The arguments are those of ``Table``, except that ``scale`` may be a function, which is called for each new
    table. Calls must come one at a time.
    """

    def __init__(
        self,
        rows: int,
        depth: Depth,
        histograms: bool = False,
        scale: Tensor | Callable[[], Tensor | None] | None = None,
        limits: Tensor | None = None,
        found_inf: int = 0,
    ) -> None:
        self._form, self._scale, self._extras = (rows, depth), scale, (histograms, limits, found_inf)
        self._has_found_inf = found_inf > 0
        self._tables: list[Table] = []
        self._open: dict[Hashable, Table] = {}
        self._waiting: dict[Table, list[tuple[Tensor, int]]] = defaultdict(list)
        self._waiting_values = 0

    def add(self, tensor: Tensor, row: int) -> None:
        """Add one tensor, which may change or be freed right after."""
        table, kernel = self._table_on(device := tensor.device), kernel_for(device)
        if kernel is not None and (span := span_of(tensor, row, 0, 1.0)):
            kernel.add_one(span, table)
        # A copy is one operator, where the reference takes a hundred. On CUDA it might be read from another stream.
        elif kernel is None and tensor.numel() <= SMALL and not tensor.is_cuda:
            self._waiting[table].append((tensor.detach().clone(), row))
            self._waiting_values += tensor.numel()
            if self._waiting_values > _MOST_WAITING:
                self._add_waiting()
        else:
            accumulate((tensor,), (row,), table)

    def add_all(self, shards: Shards, rows: Sequence[int], plan: ReadPlan | None = None) -> "Accumulator":
        """Add many tensors, in the order of ``found_inf``. A caller who adds such a list often keeps a ``plan``."""
        places, (tensors, multiplicities) = range(len(rows)), shards
        if plan is not None and self.add_planned(shards, rows, plan):
            return self
        with no_grad_no_autocast():
            devices = [None if tensor is None else tensor.device for tensor in tensors]
            for device in filter(None, distinct := dict.fromkeys(devices)):
                if len(distinct) == 1:
                    accumulate(tensors, rows, self._table_on(device), multiplicities)
                else:
                    own = [at for at in places if devices[at] == device]
                    tensors, multiplicities = shards.take(own)
                    accumulate(tensors, [rows[at] for at in own], self._table_on(device), multiplicities, own)
        return self

    def add_planned(self, shards: Shards, rows: Sequence[int], plan: ReadPlan) -> bool:
        """``add_all``, if the plan can serve the list. Returns whether it can, and so that all of it is readable."""
        launches = plan.launches(shards, rows)
        for kernel, device, spans, _ in launches or ():
            kernel.add_many(spans, self._table_on(device))
        return launches is not None

    def add_segments(
        self, flat: Tensor, sizes: Sequence[int], rows: Sequence[int], multiplicities: Sequence[float]
    ) -> None:
        """``add_all`` for the parts of ``flat.split(sizes)``."""
        if (kernel := kernel_for(flat.device)) and (whole := span_of(flat, 0, 0, 1.0)):
            kernel.add_many(segment_spans(whole, sizes, rows, multiplicities), self._table_on(flat.device))
        else:
            self.add_all(Shards(flat.split(list(sizes)), multiplicities), rows)

    def absorb(self, other: "Accumulator") -> None:
        """Take over the tables of an accumulator with the same rows. Its ``found_inf`` is of other tensors."""
        self._tables += other.tables()

    def close_tables(self) -> None:
        """Start new tables for whatever comes later, as is needed when the scale changes."""
        self._add_waiting()
        self._open = {}

    def tables(self) -> list[Table]:
        self.close_tables()
        return self._tables

    def merged(self, device: torch.device) -> Table:
        """All that was added, in one table on this device."""
        if len(self._tables) == 1 and not self._waiting and self._tables[0].device == device:
            self._open = {}
            return self._tables[0]
        with no_grad_no_autocast():
            table = next((table for table in self.tables() if table.device == device), None) or self._new_table(device)
            for other in self._tables:
                if other is not table:
                    table.add_rows(other)
                    if self._has_found_inf and table.found_inf is not None and other.found_inf is not None:
                        table.found_inf += other.found_inf.to(device)
        self._tables = [table]
        return table

    def take(self, device: torch.device) -> Table:
        """``merged``, which is then kept no longer."""
        table, self._tables = self.merged(device), []
        return table

    def _new_table(self, device: torch.device) -> Table:
        histograms, limits, found_inf = self._extras
        scale = self._scale() if callable(self._scale) else self._scale
        return Table(*self._form, device, histograms, scale, limits, found_inf)

    def _table_on(self, device: torch.device) -> Table:
        # Kernels on two streams may run at the same time, so they must not share a table.
        key = device if device.index is None or device.type != "cuda" else torch.cuda.current_stream(device)
        if (table := self._open.get(key)) is None:
            table = self._open[key] = self._new_table(device)
            self._tables.append(table)
        return table

    def _add_waiting(self) -> None:
        self._waiting_values = 0
        while self._waiting:
            table, entries = self._waiting.popitem()
            accumulate([tensor for tensor, _ in entries], [row for _, row in entries], table)
