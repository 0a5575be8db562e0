"""The back end for CUDA: one Triton launch for any list of tensors, with sums in float64."""

from collections.abc import Sequence
from operator import itemgetter
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.kernels import window
from lightning_gradwatch.kernels.cuda_program import add_many, add_one
from lightning_gradwatch.kernels.spans import RECORD, ROW, SIZE, Span, chunk_length, chunks
from lightning_gradwatch.kernels.table import Depth, Table, moved

# Enough programs to keep the memory of a large card busy, and few enough for one program to merge.
_PROGRAMS_FOR_ONE, _PROGRAMS_FOR_MANY = 256, 2048
_SHORTEST_CHUNK = 2**14
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


_arrivals: WeakKeyDictionary[Table, Tensor] = WeakKeyDictionary()
"""For each row of a table, how many programs of the running launch are done. The last one sets it back to 0."""


def add(spans: Sequence[Span], table: Table) -> None:
    """Launch on the current stream. A table must not be added to on two streams at once."""
    device = table.device
    if table not in _arrivals:
        _arrivals[table] = torch.zeros(len(table.moments), dtype=torch.int32, device=device)
    if len(spans) == 1:  # its description fits in the arguments, which spares a hook the upload
        length = chunk_length(spans[0], max(spans[0][SIZE] // _PROGRAMS_FOR_ONE, _SHORTEST_CHUNK))
        kernel, programs, work = add_one, -(-spans[0][SIZE] // length), (*spans[0], length)
    else:
        length = max(sum(span[SIZE] for span in spans) // _PROGRAMS_FOR_MANY, _SHORTEST_CHUNK)
        records = np.array(list(chunks(sorted(spans, key=itemgetter(ROW)), length)), RECORD)
        first, end = (records["row"].searchsorted(records["row"], side) for side in ("left", "right"))  # type: ignore[call-overload]
        plan = np.column_stack([records.view(np.int64).reshape(len(records), -1), first, end - first])
        kernel, programs, work = add_many, len(plan), (moved(torch.from_numpy(plan), device, torch.int64),)  # type: ignore[assignment]
    is_full = table.depth is Depth.FULL
    # A partial is 8 float64 moments, and then for FULL its window in float32.
    partials = torch.empty(programs, 8 + window.BINS * is_full, dtype=torch.float64, device=device)
    with torch.cuda.device_of(partials):
        kernel[(programs,)](*work, partials, _arrivals[table], *table.addresses, FULL=is_full, **OPTIONS)
