"""Two ways from a real matrix to the partial sums of its rows, without the count.

The careful way has no branch and is right on any device. The fast way is for the CPU, where looking at a result costs
nothing: it reduces short strips in float32, adds those up in float64, and hands what looks suspect to the careful way.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from lightning_gradwatch.measure.arrays import wide_dtype
from lightning_gradwatch.measure.moments import Depth, usable_unit

# A float32 norm of this many values is within 3e-7. One of 65,536 can be 2e-4 off.
_STRIP = 256
# Shorter strips cost too much.
_SHORTEST_STRIP = 16
# Below this mean square, the squares of float32 values lose digits to underflow.
_LOWEST_SAFE_POWER = 1e-30
# Variance from raw sums loses the ratio of mean square to variance in precision. 16 times 6e-7 is within 1e-5.
_MOST_CANCELLATION = 16
# A float32 sum is off by a few 1e-7 of the L2 norm. Below this share of that norm, it is taken again in float64.
_SMALLEST_SAFE_SUM = 0.05


def careful(matrix: Tensor, depth: Depth) -> Tensor:
    """Each row is widened, and divided by its largest magnitude."""
    peak = torch.maximum(matrix.amax(1), matrix.amin(1).neg_()).abs_().to(wide_dtype(matrix.device))
    unit = usable_unit(peak)
    scaled = matrix.to(peak.dtype, copy=True).div_(unit[:, None])
    root_size = matrix.shape[1] ** 0.5
    columns = [vector_norm(scaled, dim=1) / root_size * unit, peak]
    if depth is Depth.ALL:
        mean = scaled.mean(1)
        columns += [mean * unit, vector_norm(scaled.sub_(mean[:, None]), dim=1) / root_size * unit]
    return torch.stack(columns[: depth - 1], 1)


def fast(matrix: Tensor, depth: Depth) -> np.ndarray:
    """The matrix must be a copy of our own, since NumPy gets to see it."""
    size = matrix.shape[1]
    rows = np.empty((len(matrix), depth - 1))
    with np.errstate(all="ignore"):
        variance = power = _squares(matrix) / size
        rows[:, 0] = np.sqrt(power)
        if depth >= Depth.PEAK:
            rows[:, 1] = _peaks(matrix)
        if depth is Depth.ALL:
            mean = matrix.sum(1).numpy().astype(float) / size
            if (cancelled := _has_cancelled(mean, power, size)).any():
                mean[cancelled] = np.einsum("ij->i", matrix.numpy()[cancelled], dtype=float) / size
            variance = power - mean * mean
            rows[:, 2], rows[:, 3] = mean, np.sqrt(variance)
        trusted = is_trusted(power, variance)
    if not trusted.all():
        # All zeros is the common suspect, and the fast result for it is right.
        suspect = ~trusted & ((rows[:, 1] if depth >= Depth.PEAK else _peaks(matrix)) != 0)
        if suspect.any():
            rows[suspect] = careful(torch.from_numpy(matrix.numpy()[suspect]), depth).numpy()
    return rows


def fast_single(values: Tensor, depth: Depth) -> list[float]:
    """``fast`` for one large contiguous tensor. It runs in hooks, with cold caches, so it makes few calls."""
    size = values.numel()
    if size % _STRIP:
        squares = float(_squares(values.view(-1)))
    else:
        squares = vector_norm(strip_norms(values, _STRIP), dtype=torch.float64).item() ** 2
    variance = power = squares / size
    row = [math.sqrt(power)]
    if depth >= Depth.PEAK or power == 0:
        low, high = torch.aminmax(values)
        row.append(abs(max(high.item(), -low.item())))
    if depth is Depth.ALL:
        mean = values.sum().item() / size
        if _has_cancelled(mean, power, size):
            mean = values.sum(dtype=torch.float64).item() / size
        variance = power - mean * mean
        row += mean, math.sqrt(max(variance, 0))
    if is_trusted(power, variance) or row[1:2] == [0]:
        return row[: depth - 1]
    return list(careful(values.view(1, -1), depth)[0].tolist())


def strip_length(size: int) -> int:
    """One that divides the size, or 0 if there is no suitable one."""
    if size <= _STRIP:
        return size
    return strip if (strip := math.gcd(size, _STRIP)) >= _SHORTEST_STRIP else 0


def strip_norms(values: Tensor, strip: int) -> Tensor:
    """Of a contiguous tensor whose size is a multiple of the strip."""
    return vector_norm(values.as_strided((values.numel() // strip, strip), (strip, 1)), dim=1)


def _has_cancelled(mean: Any, power: Any, size: int) -> Any:
    return mean * mean * size < _SMALLEST_SAFE_SUM**2 * power


def is_trusted(power: Any, variance: Any) -> Any:
    return (power > _LOWEST_SAFE_POWER) & (power < math.inf) & (variance * _MOST_CANCELLATION > power)


def _squares(values: Tensor) -> np.ndarray:
    """The sums of squares along the last dimension, in float64."""
    *rows, size = values.shape
    if not (strip := strip_length(size)):
        whole, rest = values.split([size - size % _STRIP, size % _STRIP], -1)
        with np.errstate(all="ignore"):
            return _squares(whole) + _squares(rest)
    strips = vector_norm(values.view(*rows, -1, strip), dim=-1).numpy().astype(float)
    return np.einsum("...i,...i", strips, strips)


def _peaks(matrix: Tensor) -> np.ndarray:
    # `aminmax` is 20 times slower along a dimension.
    return np.abs(np.maximum(matrix.amax(1).numpy(), -matrix.amin(1).numpy()))
