"""The back end for CUDA: one Triton launch for any list of tensors, with sums in float64."""

from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure.kernels import cuda_program, window
from lightning_gradwatch.measure.kernels.spans import SPAN, Span, chunk_length, chunks
from lightning_gradwatch.measure.kernels.table import Depth, Table

# Enough programs to keep the memory of a large card busy, and few enough for one program to merge.
_PROGRAMS_FOR_ONE, _PROGRAMS_FOR_MANY = 256, 2048
_SHORTEST_CHUNK = 2**14
# A program reads its sample a value at a time, so a small tensor that is its own sample is shared among several.
_MOST_SAMPLED = {Depth.NORM: 2**31, Depth.FULL: cuda_program.MOST_SAMPLED}
# A measured step reads a handful of lists, and the allocator hands gradients the same few addresses in turn.
_MOST_PLANS = 32
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


_arrivals: WeakKeyDictionary[Table, Tensor] = WeakKeyDictionary()
"""For each row of a table, how many programs of the running launch are done. The last one sets it back to 0."""
_compiled: dict[tuple[str, Depth, torch.device], Any] = {}
"""No argument is specialised on, so a launch can go past Triton's search for the kernel that fits them."""


def add_one(span: Span, table: Table) -> None:
    """One tensor's description fits in the arguments, which spares a hook the upload."""
    _, size, _, stride, *_ = span
    length = max(size // _PROGRAMS_FOR_ONE, _SHORTEST_CHUNK)
    length = chunk_length(stride, min(length, stride * _MOST_SAMPLED[table.depth]))
    _launch(cuda_program.add_one, -(-size // length), [*span, length], table)


def add_many(spans: np.ndarray, table: Table) -> None:
    stream = torch.cuda.current_stream(table.device) if table.moments.is_cuda else None
    plan = _plan(spans.tobytes(), table.depth, table.device, stream)
    _launch(cuda_program.add_many, len(plan), [plan], table)


@lru_cache(maxsize=_MOST_PLANS)
def _plan(packed_spans: bytes, depth: Depth, device: torch.device, stream: object) -> Tensor:
    """Each program's work, on the device. Only the ``stream`` that uploads it is sure to find it there."""
    spans = np.frombuffer(packed_spans, SPAN)
    by_row = spans[spans["row"].argsort(kind="stable")]
    length = max(int(spans["size"].sum()) // _PROGRAMS_FOR_MANY, _SHORTEST_CHUNK)
    pieces = chunks(by_row, np.minimum(length, by_row["stride"] * _MOST_SAMPLED[depth]))
    first, end = pieces["row"].searchsorted(pieces["row"]), pieces["row"].searchsorted(pieces["row"], "right")
    plan = torch.from_numpy(np.column_stack([pieces.view(np.int64).reshape(len(pieces), -1), first, end - first]))
    return (plan.pin_memory() if device.type == "cuda" else plan).to(device, non_blocking=True)


def _launch(kernel: Any, programs: int, work: list[Any], table: Table) -> None:
    """Launch on the current stream. A table must not be added to on two streams at once."""
    if table not in _arrivals:
        _arrivals[table] = torch.zeros(len(table.moments), dtype=torch.int32, device=table.device)
    is_full = table.depth is Depth.FULL
    width = cuda_program.WINDOW.value + window.SUMS * window.BINS * is_full
    partials = torch.empty(programs, width, dtype=torch.float64, device=table.device)
    arguments = *work, partials, _arrivals[table], *table.addresses, is_full
    key = kernel.__name__, table.depth, table.device
    with torch.cuda.device_of(partials):
        if (compiled := _compiled.get(key)) is None:
            _compiled[key] = kernel[(programs,)](*arguments, **OPTIONS)
        else:  # before Triton 3.3, a constexpr is no part of the signature
            compiled[programs, 1, 1](*arguments[: len(compiled.src.signature)])
