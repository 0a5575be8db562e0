"""Describes tensors to a fused kernel, as stretches of memory."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.kernels.forms import sample_stride
from lightning_gradwatch.model.readable import PLAIN
from lightning_gradwatch.records.problems import pass_on_if_not_ours

FLOAT32, BFLOAT16, FLOAT16 = range(3)
_CODES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

Span = tuple[int, int, int, int, int, int, float]
SPAN = np.dtype(
    [
        *((name, np.int64) for name in ("address", "size", "code", "stride", "row", "place")),
        ("multiplicity", np.float64),
    ]
)
"""A ``Span`` as a record. ``stride`` is that of the sample, and ``place`` that of the tensor's mark."""


def span_of(tensor: Any, row: int, place: int, multiplicity: float) -> Span | None:
    """``None`` unless the values lie in memory one after another, in a dtype that the kernels read."""
    code = _CODES.get(tensor.dtype)
    if code is None or type(tensor) not in PLAIN or tensor.layout is not torch.strided:
        return None
    # A tensor of zeros may have no memory, and a negated view holds its values with the other sign.
    if not (tensor.is_contiguous() and (size := tensor.numel()) and (address := tensor.data_ptr())) or tensor.is_neg():
        return None
    return address, size, code, sample_stride(size), row, place, multiplicity


def spans_of(
    tensors: Sequence[Tensor], rows: Sequence[int], places: Sequence[int], multiplicities: Sequence[float]
) -> tuple[np.ndarray, Sequence[int]]:
    """``span_of`` for a list, a field at a time, which is three times faster. Also returns which tensors it left."""
    spans = np.empty(len(tensors), SPAN)
    if not PLAIN.issuperset(map(type, tensors)):
        return spans[:0], range(len(tensors))
    try:
        spans["address"] = list(map(Tensor.data_ptr, tensors))
    except RuntimeError as error:  # one is sparse
        pass_on_if_not_ours(error)
        return spans[:0], range(len(tensors))
    spans["size"] = sizes = list(map(Tensor.numel, tensors))
    spans["code"] = [_CODES.get(dtype, -1) for dtype in map(attrgetter("dtype"), tensors)]
    spans["stride"] = list(map(sample_stride, sizes))
    spans["row"], spans["place"], spans["multiplicity"] = rows, places, multiplicities
    in_order, negated = (np.fromiter(map(ask, tensors), bool) for ask in (Tensor.is_contiguous, Tensor.is_neg))
    is_span = in_order & ~negated & (spans["code"] >= 0) & (spans["size"] > 0) & (spans["address"] != 0)
    return (spans, ()) if is_span.all() else (spans[is_span], np.flatnonzero(~is_span).tolist())


def segment_spans(
    whole: Span, sizes: Sequence[int], rows: Sequence[int], multiplicities: Sequence[float]
) -> np.ndarray:
    """A span, cut into consecutive segments that are not empty. It spares a tensor object for each."""
    spans = np.array([whole], SPAN).repeat(len(sizes))
    spans["size"], spans["row"], spans["multiplicity"] = sizes, rows, multiplicities
    spans["stride"] = list(map(sample_stride, sizes))
    spans["address"] += (spans["size"].cumsum() - spans["size"]) * np.where(spans["code"] == FLOAT32, 4, 2)
    return spans


def chunk_length(stride: Any, least: Any) -> Any:
    """The next length at which a span can be cut without moving its sample or the alignment of its start."""
    return -(-least // (8 * stride)) * 8 * stride


def chunks(spans: np.ndarray, least: int | np.ndarray) -> np.ndarray:
    """The spans, cut into pieces of about this length."""
    lengths = chunk_length(spans["stride"], least)
    counts = -(-spans["size"] // lengths)
    pieces, lengths = spans.repeat(counts), lengths.repeat(counts)
    starts = (np.arange(len(pieces)) - (counts.cumsum() - counts).repeat(counts)) * lengths
    pieces["address"] += starts * np.where(pieces["code"] == FLOAT32, 4, 2)
    pieces["size"] = np.minimum(lengths, pieces["size"] - starts)
    return pieces
