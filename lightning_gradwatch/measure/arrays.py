"""Where partial sums are kept: in NumPy for a run on the CPU, and in tensors for one on an accelerator.

Once a forward or backward pass has emptied the caches, a small torch operator takes about 20 µs, and one of NumPy a
fraction of that. Only tensors of our own are ever handed to NumPy: ``numpy()`` leaves a storage unable to be resized,
which FSDP and quantization observers need.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_gradwatch.model.ranks import Ranks

Array = Any
"""A NumPy array or a tensor. Code that takes one uses only what the two have in common."""

_CPU = torch.device("cpu")


def takes_cpu_path(device: torch.device) -> bool:
    """On the other path nothing is read to the host, except by ``read`` and ``gather``."""
    return device == _CPU  # `device.type` builds a string, which takes 8 µs in a hook


def library(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np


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


def on_host(values: Tensor | ArrayLike) -> np.ndarray:
    """A tensor with dimensions must be one of our own."""
    if not isinstance(values, Tensor):
        return np.asarray(values, float)
    if values.ndim == 0:  # the loss, or its scale: no tensor of ours
        return np.array(values.item(), float)
    return (
        (values if values.is_cpu and values.dtype is torch.float32 else to_device(values, _CPU)).numpy().astype(float)
    )


def placed(values: Tensor | ArrayLike, device: torch.device) -> Array:
    """Wide floats, in the form in which a run on this device keeps its sums."""
    return on_host(values) if takes_cpu_path(device) else to_device(values, device)


def beside(values: Tensor | ArrayLike, other: Array) -> Array:
    """Wide floats, in the form and the place of ``other``."""
    return to_device(values, other.device) if isinstance(other, Tensor) else on_host(values)


def indices(values: ArrayLike, table: Array) -> Array:
    return to_device(values, table.device, torch.int64) if isinstance(table, Tensor) else np.asarray(values, np.intp)


def zeros(shape: tuple[int, ...], device: torch.device) -> Array:
    return np.zeros(shape) if takes_cpu_path(device) else torch.zeros(shape, dtype=wide_dtype(device), device=device)


def add_rows(table: Array, rows: Array, values: Array) -> None:
    """``table[rows] += values``, where a row may be named more than once."""
    if isinstance(table, Tensor):
        table.index_add_(0, rows, values)
    else:
        np.add.at(table, rows, values)


def totals(values: Array, owners: Array, slots: int) -> Array:
    if isinstance(values, Tensor):
        return values.new_zeros(slots).index_add_(0, owners, values)
    return np.bincount(owners, values, slots).astype(float, copy=False)  # it gives integers for no values


def maxima(values: Array, owners: Array, slots: int) -> Array:
    if isinstance(values, Tensor):
        return values.new_zeros(slots).scatter_reduce_(0, owners, values, "amax")
    highest = np.zeros(slots)
    np.maximum.at(highest, owners, values)
    return highest


def read(arrays: Sequence[Array], device: torch.device) -> list[np.ndarray]:
    """Bring several arrays to the host in one read, as float64."""
    if takes_cpu_path(device) or not arrays:
        return [on_host(array) for array in arrays]
    flat = torch.cat([to_device(array, device).flatten() for array in arrays])
    return [part[0] for part in _split(flat[None].cpu().double().numpy(), arrays)]


def gather(arrays: Sequence[Array], ranks: Ranks) -> list[np.ndarray]:
    """Every rank's arrays, stacked along a new first dimension, in one collective and one read."""
    if ranks.size == 1:
        return [array[None] for array in read(arrays, ranks.device)]
    flat = torch.cat([to_device(array, ranks.device).flatten() for array in arrays])
    return _split(ranks.gather(flat).cpu().double().numpy(), arrays)


def _split(rows: np.ndarray, arrays: Sequence[Array]) -> list[np.ndarray]:
    parts = np.split(rows, np.cumsum([np.prod(array.shape) for array in arrays[:-1]], dtype=int), axis=1)
    return [part.reshape(len(rows), *array.shape) for part, array in zip(parts, arrays, strict=True)]
