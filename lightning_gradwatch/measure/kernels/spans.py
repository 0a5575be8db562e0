"""Brings tensors of any layout into the form that is reduced: stretches of memory, each with its sample."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter, mul
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.history.errors import pass_on_if_not_ours
from lightning_gradwatch.runtime.devices import wide_dtype
from lightning_gradwatch.runtime.private import is_zero_tensor
from lightning_gradwatch.runtime.readable import PLAIN, why_unreadable

SMALL = 3 * 2**14
"""Up to this size a tensor is its own sample."""
SAMPLE_SIZE = 2**14
PARTS = 4
"""A temporary of a large tensor is made in this many parts. It is fixed, so that operators do not grow with size."""

FLOAT32, BFLOAT16, FLOAT16 = range(3)
_CODES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

Span = tuple[int, int, int, int, int, int, float]
SPAN = np.dtype(
    [
        *((name, np.int64) for name in ("address", "size", "code", "stride", "row", "place")),
        ("multiplicity", np.float64),
    ]
)
"""A ``Span`` as a record. ``stride`` is that of the sample, and ``place`` the tensor's index in ``found_inf``."""


def contiguous_parts(tensor: Tensor, multiplicity: float) -> Iterator[tuple[Tensor, float]]:
    """The floating-point values of a tensor in any order, each part with how many values one of its own stands for."""
    if why_unreadable(tensor) or not (tensor.is_floating_point() or tensor.is_complex()) or tensor.numel() == 0:
        return
    if tensor.is_nested:
        for part in tensor.unbind():
            yield from contiguous_parts(part, multiplicity)
    elif tensor.layout is not torch.strided:
        values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        yield from contiguous_parts(values, multiplicity)
        if zeros := tensor.numel() - values.numel():
            yield values.new_zeros(1), multiplicity * zeros
    elif is_zero_tensor(tensor):
        yield torch.zeros(1, dtype=tensor.dtype, device=tensor.device), multiplicity * tensor.numel()
    elif tensor.is_contiguous():
        yield tensor, multiplicity
    else:
        kept = in_memory_order(tensor)
        multiplicity *= tensor.numel() // kept.numel()
        # Only values with gaps between them are copied.
        is_copied_in_parts = not kept.is_contiguous() and kept.numel() > 2**22
        for part in kept.chunk(PARTS, max(range(kept.ndim), key=kept.size)) if is_copied_in_parts else [kept]:
            yield part.contiguous(), multiplicity


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view with the longest stride first, and without the dimensions that only repeat values."""
    dimensions = sorted((pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[0]), reverse=True)
    return tensor.as_strided([size for _, size in dimensions], [stride for stride, _ in dimensions])


@lru_cache(maxsize=4096)
def sample_stride(size: int) -> int:
    """The longest stride that leaves a whole sample. It shares no factor with the size, so it meets every channel."""
    strides = range(size // SAMPLE_SIZE, 1, -1) if size > SMALL else ()
    return next((stride for stride in strides if math.gcd(stride, size) == 1), 1)


def real_values(tensor: Tensor) -> Tensor:
    """The values in float32 or float64. Complex ones count by their modulus."""
    if tensor.is_complex():
        return torch.hypot(*(part.to(wide_dtype(tensor.device)) for part in (tensor.real, tensor.imag)))
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def span_of(tensor: Any, row: int, place: int, multiplicity: float) -> Span | None:
    """``None`` unless the values fill one stretch of memory, in any order, and have a dtype that the kernels read."""
    code = _CODES.get(tensor.dtype)
    if code is None or type(tensor) not in PLAIN or tensor.layout is not torch.strided:
        return None
    if not tensor.is_contiguous() and (tensor.is_nested or not _has_no_gaps(tensor.shape, tensor.stride())):
        return None
    # A tensor of zeros may have no memory, and a negated view holds its values with the other sign.
    if not ((size := tensor.numel()) and (address := tensor.data_ptr())) or tensor.is_neg():
        return None
    return address, size, code, sample_stride(size), row, place, multiplicity


@lru_cache(maxsize=4096)
def _has_no_gaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether each value of a stretch of memory occurs once, as in a transposed or a channels-last tensor."""
    dimensions = sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1)
    lengths = itertools.accumulate((size for _, size in dimensions), mul, initial=1)
    return all(stride == length for (stride, _), length in zip(dimensions, lengths, strict=False))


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
