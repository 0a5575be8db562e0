"""Describes tensors to a fused kernel, as stretches of memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradwatch.kernels.forms import sample_stride

FLOAT32, BFLOAT16, FLOAT16 = range(3)
_CODES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
_PLAIN = (Tensor, nn.Parameter)

Span = tuple[int, int, int, int, int, int, float]
"""The fields of ``RECORD``. ``stride`` is that of the sample, and ``place`` the tensor's among those of the call."""
RECORD = np.dtype(
    [*((name, np.int64) for name in ("address", "size", "code", "stride", "row", "place")), ("weight", np.float64)]
)
ADDRESS, SIZE, CODE, STRIDE, ROW, PLACE, WEIGHT = range(7)


def span_of(tensor: Any, row: int, place: int, weight: float) -> Span | None:
    """``None`` unless the tensor's values lie in memory, one after another, in a dtype that the kernels read."""
    code = _CODES.get(tensor.dtype)
    if code is None or type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    # A tensor of zeros may have no memory, and a negated view holds its values with the other sign.
    if not (tensor.is_contiguous() and (size := tensor.numel()) and (address := tensor.data_ptr())) or tensor.is_neg():
        return None
    return address, size, code, sample_stride(size), row, place, weight


def chunk_length(span: Span, least: int) -> int:
    """The next length at which a span can be cut without moving its sample or the alignment of its start."""
    step = 8 * span[STRIDE]
    return -(-least // step) * step


def chunks(spans: Sequence[Span], least: int) -> Iterator[Span]:
    """The spans, cut into pieces of about this length."""
    for span in spans:
        address, size, code, stride, row, place, weight = span
        length, width = chunk_length(span, least), 4 if code == FLOAT32 else 2
        for start in range(0, size, length):
            yield address + start * width, min(length, size - start), code, stride, row, place, weight
