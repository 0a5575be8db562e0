"""The one function that reduces tensors to partial sums, with a path for the CPU and one for accelerators."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.measure import moments
from lightning_gradwatch.measure.bundle import Block, Bundle, Group, blocks_of
from lightning_gradwatch.measure.moments import Depth, to_device, usable_unit, wide_dtype
from lightning_gradwatch.model.private import foreach_norm

# A float32 norm of this many values is within 3e-7. One of 65,536 can be 2e-4 off.
_STRIP = 256
# Below this RMS the squares of float32 values lose digits to underflow.
_LOWEST_SAFE_RMS = 1e-15
# Variance from raw sums loses the ratio of mean square to variance in precision. 16 times 6e-7 is within 1e-5.
_MOST_CANCELLATION = 16


class Partials(NamedTuple):
    """A table on the collecting device, and the owner of each of its rows."""

    table: Tensor
    owners: list[int]

    def merged(self, slots: int) -> Tensor:
        return moments.merge(self.table, to_device(self.owners, self.table.device, torch.int64), slots)


def takes_cpu_path(tensor: Tensor) -> bool:
    """Looking at a result costs nothing on the CPU, so there we can try the fast way and check it."""
    return tensor.is_cpu


def reduce(source: Bundle | Iterable[Block], depth: Depth, device: torch.device) -> Partials:
    """Partial sums, within 1e-6 for any dtype and magnitude. For accelerators nothing is read to the host."""
    on_cpu = _CpuSums(depth)
    parts: list[Partials] = []
    blocks = source
    if isinstance(source, Bundle):
        groups: dict[bool, list[Group]] = {True: [], False: []}
        for group in source.groups():
            groups[depth is Depth.NORM and _suits_foreach(group.tensors[0])].append(group)
        parts += _foreach_norms(groups[True], device)
        blocks = (block for group in groups[False] for block in blocks_of(group))
    careful: list[Tensor] = []
    owners: list[int] = []
    counts: list[float] = []
    for block in blocks:  # type: ignore[union-attr]
        if takes_cpu_path(block.matrix):
            on_cpu.add(block)
        else:
            careful.append(to_device(_careful(block.matrix, depth), device))
            owners += block.owners
            counts += [block.weight * block.matrix.shape[1]] * len(block.owners)
    if careful:
        parts.append(Partials(torch.column_stack([to_device(counts, device), torch.cat(careful)]), owners))
    if on_cpu.owners or not parts:
        parts.append(Partials(to_device(on_cpu.table(), device), on_cpu.owners))
    return joined(parts)


def joined(parts: Sequence[Partials]) -> Partials:
    if len(parts) == 1:
        return parts[0]
    return Partials(torch.cat([part.table for part in parts]), [owner for part in parts for owner in part.owners])


def _careful(matrix: Tensor, depth: Depth) -> Tensor:
    """The columns after the count, without a branch: each row is widened, and divided by its largest magnitude."""
    peak = torch.maximum(matrix.amax(1), matrix.amin(1).neg_()).abs_().to(wide_dtype(matrix.device))
    unit = usable_unit(peak)
    scaled = matrix.to(peak.dtype, copy=True).div_(unit[:, None])
    root_size = matrix.shape[1] ** 0.5
    columns = [torch.linalg.vector_norm(scaled, dim=1) / root_size * unit, peak]
    if depth is Depth.ALL:
        mean = scaled.mean(1)
        columns += [mean * unit, torch.linalg.vector_norm(scaled.sub_(mean[:, None]), dim=1) / root_size * unit]
    return torch.stack(columns[: depth - 1], 1)


def _suits_foreach(tensor: Tensor) -> bool:
    """Squares of these dtypes can neither overflow nor underflow in float64, so one pass is enough."""
    narrow = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return narrow and not takes_cpu_path(tensor) and wide_dtype(tensor.device) is torch.float64


def _foreach_norms(groups: list[Group], device: torch.device) -> Iterator[Partials]:
    """One call for each dtype and device, since a mixed list leaves torch's fused path."""
    for kind in dict.fromkeys((group.tensors[0].dtype, group.tensors[0].device) for group in groups):
        alike = [group for group in groups if (group.tensors[0].dtype, group.tensors[0].device) == kind]
        norms = torch.stack(list(foreach_norm([t for group in alike for t in group.tensors], torch.float64)))
        sizes = to_device([group.tensors[0].numel() for group in alike for _ in group.owners], device)
        weights = to_device([group.weight for group in alike for _ in group.owners], device)
        table = torch.stack([sizes * weights, to_device(norms, device) / sizes.sqrt()], 1)
        yield Partials(table, [owner for group in alike for owner in group.owners])


class _CpuSums:
    """Reduces short strips in float32 and adds them up in float64. A row that looks suspect is done again."""

    def __init__(self, depth: Depth) -> None:
        self.owners: list[int] = []
        self._depth = depth
        self._rows: list[np.ndarray] = []

    def add(self, block: Block) -> None:
        matrix, depth = block.matrix, self._depth
        count, size = matrix.shape
        rows = np.empty((count, depth))
        rows[:, moments.COUNT] = block.weight * size
        strips = _strips(matrix)
        with np.errstate(all="ignore"):
            norms = [torch.linalg.vector_norm(strip, dim=2).numpy().astype(np.float64) for strip in strips]
            power: Any = sum(np.einsum("ij,ij->i", norm, norm) for norm in norms) / size
            rows[:, moments.RMS] = np.sqrt(power)
            trusted = (power > _LOWEST_SAFE_RMS**2) & (power < np.inf)
            if depth >= Depth.PEAK:
                rows[:, moments.PEAK] = _peaks(matrix)
            if depth is Depth.ALL:
                mean = sum(strip.sum(2).numpy().sum(1, np.float64) for strip in strips) / size
                variance = power - mean * mean
                rows[:, moments.MEAN], rows[:, moments.STD] = mean, np.sqrt(variance)
                trusted &= variance * _MOST_CANCELLATION > power
        if not trusted.all():
            # All zeros is the common suspect, and the fast result for it is right.
            again = ~trusted & ((rows[:, moments.PEAK] if depth >= Depth.PEAK else _peaks(matrix)) != 0)
            if again.any():
                rows[again, 1:] = _careful(matrix if again.all() else matrix[torch.from_numpy(again)], depth).numpy()
        self._rows.append(rows)
        self.owners += block.owners

    def table(self) -> Tensor:
        return torch.from_numpy(np.concatenate([np.empty((0, self._depth)), *self._rows]))


def _strips(matrix: Tensor) -> list[Tensor]:
    """Views of shape (rows, strips, values) that together cover the matrix."""
    count, size = matrix.shape
    if size <= _STRIP or size % _STRIP == 0:
        return [matrix.view(count, -1, min(size, _STRIP))]
    whole = size - size % _STRIP
    return [matrix[:, :whole].view(count, -1, _STRIP), matrix[:, None, whole:]]


def _peaks(matrix: Tensor) -> np.ndarray:
    if len(matrix) == 1:  # `aminmax` is one pass over a whole tensor, and 20 times slower along a dimension
        low, high = torch.aminmax(matrix)
        return np.abs([low.item(), high.item()]).max(keepdims=True)
    return np.abs(np.maximum(matrix.amax(1).numpy(), -matrix.amin(1).numpy()))
