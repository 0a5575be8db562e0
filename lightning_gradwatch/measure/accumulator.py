"""One source's table, for tensors that come from any device and stream."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure.kernels import accumulate
from lightning_gradwatch.measure.kernels.choice import Kernel, kernel_for
from lightning_gradwatch.measure.kernels.spans import SMALL, in_memory_order, segment_spans, span_of, spans_of
from lightning_gradwatch.measure.kernels.table import Depth, Table
from lightning_gradwatch.runtime.layout import Shards
from lightning_gradwatch.runtime.private import no_grad_no_autocast
from lightning_gradwatch.runtime.readable import PLAIN_OR_ABSENT, is_freed

_layout, _form = attrgetter("layout"), attrgetter("dtype", "device")

# How many values of small tensors may wait for the reference to reduce them together: 4 MB in float32.
_MOST_WAITING = 2**20


class ReadPlan:
    """Describes a list of tensors to a fused kernel. Checking that it still holds takes no Python call for a tensor.

    Attributes:
        kernel: That of the tensors' device.
    """

    kernel: Kernel
    device: torch.device

    def __init__(self) -> None:
        self._signature: tuple[Any, ...] = ()
        self._spans: np.ndarray | None = None
        self._addresses: list[int] = []
        self._is_read: list[bool] = []

    def spans(self, tensors: Sequence[Any], rows: Sequence[int], multiplicities: Sequence[float]) -> np.ndarray | None:
        """``None`` if the list needs the general way: it has odd tensors, several devices, or no fused kernel."""
        types = list(map(type, tensors))
        held = list(compress(tensors, map(is_not, tensors, repeat(None))))
        if not PLAIN_OR_ABSENT.issuperset(types) or not {torch.strided}.issuperset(map(_layout, held)):
            return None
        if any(map(attrgetter("is_nested"), held)) or any(map(Tensor.is_neg, held)):
            return None
        sizes, strides = list(map(Tensor.numel, held)), list(map(Tensor.stride, held))
        signature = types, list(map(_form, held)), sizes, strides, rows, multiplicities
        addresses = list(map(Tensor.data_ptr, held))
        if signature != self._signature:
            self._signature, self._addresses = signature, addresses
            self._work_out(tensors, rows, multiplicities)
        elif addresses != self._addresses:
            self._addresses = addresses
            # Only a null address shows that a storage was freed, and an offset hides that.
            is_sound = all(compress(addresses, self._is_read)) and not any(map(Tensor.storage_offset, held))
            if self._spans is not None and is_sound:
                self._spans["address"] = list(compress(addresses, self._is_read))
            elif self._spans is not None:
                self._work_out(tensors, rows, multiplicities)
        return self._spans

    def _work_out(self, tensors: Sequence[Any], rows: Sequence[int], multiplicities: Sequence[float]) -> None:
        held = [(place, tensor) for place, tensor in enumerate(tensors) if tensor is not None]
        self._is_read = [(t.is_floating_point() or t.is_complex()) and t.numel() > 0 for _, t in held]
        self._spans, read = None, list(compress(held, self._is_read))
        devices = {tensor.device for _, tensor in read}
        if len(devices) != 1 or any(is_freed(tensor) for _, tensor in read):
            return
        self.device = devices.pop()
        if (kernel := kernel_for(self.device)) is None:
            return
        # A tensor in another memory format, such as channels-last, is read in the order of its memory.
        views = [tensor if tensor.is_contiguous() else in_memory_order(tensor.detach()) for _, tensor in read]
        places = [place for place, _ in read]
        spans, left = spans_of(views, [rows[at] for at in places], places, [multiplicities[at] for at in places])
        if not left and list(map(Tensor.numel, views)) == [tensor.numel() for _, tensor in read]:
            self.kernel, self._spans = kernel, spans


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
        if plan is not None and (spans := plan.spans(tensors, rows, multiplicities)) is not None:
            plan.kernel.add_many(spans, self._table_on(plan.device))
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
