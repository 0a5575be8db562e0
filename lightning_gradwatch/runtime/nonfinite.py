"""The non-finite numbers in any structure of tensors, arrays and floats. It is slow, and meant for failures."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.modules import is_a, is_real
from lightning_gradwatch.runtime.nested import Path, children_of
from lightning_gradwatch.runtime.readable import PLAIN, can_be_read, local_part

_DEEPEST = 10


class Counts(NamedTuple):
    nan: int
    infinite: int


class NonFinite(NamedTuple):
    """One tensor, array or float that is not finite, and where it is."""

    path: Path
    counts: Counts
    size: int
    dtype: str


def find_nonfinite_values(value: Any) -> Iterator[NonFinite]:
    return _found(value, (), {})


def count_nonfinite(value: Any) -> Counts:
    found = [each.counts for each in find_nonfinite_values(value)]
    return Counts(sum(counts.nan for counts in found), sum(counts.infinite for counts in found))


def are_infinities_meant(name: str, has_positive: bool, has_other_values: bool, finite_count: int) -> bool:
    """For a tensor of a state dict: a mask holds zeros and minus infinity, and an observer begins with its extremes."""
    is_mask = not (has_positive or has_other_values) and finite_count > 0
    return is_mask or name.endswith(("min_val", "max_val"))


def _found(value: Any, path: Path, opened: dict[int, Any]) -> Iterator[NonFinite]:
    if isinstance(value, float | np.floating):
        if not math.isfinite(value):
            yield NonFinite(path, Counts(int(math.isnan(value)), int(math.isinf(value))), 1, "float")
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "fc" and not np.isfinite(value).all():
            counts = Counts(int(np.isnan(value).sum()), int(np.isinf(value).sum()))
            yield NonFinite(path, counts, value.size, str(value.dtype))
    elif isinstance(value, Tensor):
        if sum(counts := _counts_in(value)):
            yield NonFinite(path, counts, value.shape.numel(), str(value.dtype).removeprefix("torch."))
    elif len(path) < _DEEPEST and id(value) not in opened and not is_a(value, "Trainer"):
        opened[id(value)] = value
        for key, child in children_of(value, objects=True):
            yield from _found(child, (*path, key), opened)


def _counts_in(tensor: Tensor) -> Counts:
    with private.outside_modes(), private.no_grad_no_autocast():
        is_plain = type(tensor) in PLAIN or not private.has_own_operators(type(tensor)) or is_a(tensor, "DTensor")
        if not (is_real(tensor) and is_plain and can_be_read(tensor)):
            return Counts(0, 0)
        values = local_part(tensor)
        values = values if values.layout is torch.strided else private.stored_sparse_values(values)
        is_float = (values.is_floating_point() or values.is_complex()) and values.element_size() > 1
        if not is_float or values.is_meta or values.is_nested or values.sum().isfinite():
            return Counts(0, 0)
        return Counts(int(values.isnan().sum()), int(values.isinf().sum()))
