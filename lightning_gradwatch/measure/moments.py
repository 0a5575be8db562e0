"""Partial sums that merge: over the chunks of a tensor, the calls of a layer, and the ranks of a run.

A table has one row for each set of values. Its columns are averages and not sums, and nothing in it is squared, so a
finite value never overflows, and a row can be given any weight by changing its count alone.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

COUNT, RMS, PEAK, MEAN, STD = range(5)


class Depth(IntEnum):
    """How much to compute. The value is the number of columns."""

    NORM = 2
    PEAK = 3
    ALL = 5


def wide_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def to_device(values: Tensor | ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Sends host values without waiting for the device's queue, as a plain copy would."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))
    if tensor.device == device:
        return tensor.to(dtype or wide_dtype(device))
    if tensor.is_mps:  # it cannot widen, so it is moved first
        tensor = tensor.to(device)
    return tensor.to(dtype or wide_dtype(device)).to(device, non_blocking=device.type == "cuda")


def usable_unit(magnitude: Tensor) -> Tensor:
    """What to divide by to bring values near 1. Zeros, infinities and NaN are left as they are."""
    return magnitude.nan_to_num(1.0, 1.0).masked_fill_(magnitude == 0, 1.0)


def merge(table: Tensor, owners: Tensor, slots: int) -> Tensor:
    """One row for each slot, from the rows that it owns. A slot that owns none is all zeros."""

    def total(values: Tensor) -> Tensor:
        return table.new_zeros(slots).index_add_(0, owners, values)

    def highest(values: Tensor) -> Tensor:
        return table.new_zeros(slots).scatter_reduce_(0, owners, values, "amax")

    columns = table.unbind(1)
    count = total(columns[COUNT])
    share = columns[COUNT] / usable_unit(count)[owners]
    unit = usable_unit(highest(columns[RMS]))
    row_unit = unit[owners]
    rms = total((columns[RMS] / row_unit).square_() * share).sqrt_() * unit
    merged = [count, rms]
    if len(columns) >= Depth.PEAK:
        merged.append(torch.where(rms.isnan(), rms, highest(columns[PEAK])))
    if len(columns) == Depth.ALL:
        mean = total(columns[MEAN] * share)
        offset = columns[MEAN] / row_unit - (mean / unit)[owners]
        merged += [mean, total(((columns[STD] / row_unit).square() + offset.square()) * share).sqrt_() * unit]
    return torch.stack(merged, 1)


def merge_tables(tables: Tensor) -> Tensor:
    """Merge a stack of tables with the same slots, slot by slot."""
    count, slots, _ = tables.shape
    if count == 1:
        return tables[0]
    return merge(tables.flatten(0, 1), torch.arange(slots, device=tables.device).repeat(count), slots)


def unscale(table: Tensor, scale: Tensor | None) -> Tensor:
    if scale is not None:
        table[:, RMS:] /= to_device(scale, table.device)
    return table


def l2_norms(table: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return table[:, RMS] * np.sqrt(table[:, COUNT])


def total_norm(norms: np.ndarray) -> float:
    top = float(norms.max(initial=0.0))
    return top * float(np.linalg.norm(norms / top)) if 0 < top < np.inf else top


def read(tensors: Sequence[Tensor], device: torch.device) -> list[np.ndarray]:
    """Bring several tensors to the host in one read, as float64."""
    if not tensors:
        return []
    flat = torch.cat([to_device(tensor, device).flatten() for tensor in tensors]).cpu().double().numpy()
    parts = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors[:-1]], dtype=int))
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
