"""Brings a tensor of any layout into the one form that is reduced: contiguous values, and their sample."""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from lightning_gradwatch.kernels.devices import wide_dtype
from lightning_gradwatch.model.private import is_zero_tensor
from lightning_gradwatch.model.readable import why_unreadable

SMALL = 3 * 2**14
"""Up to this size a tensor is its own sample."""
SAMPLE_SIZE = 2**14
PARTS = 4
"""A temporary of a large tensor is made in this many parts. It is fixed, so that operators do not grow with size."""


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
