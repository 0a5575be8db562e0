"""The back end in plain torch. It is the specification, and serves every device and dtype. It reads nothing back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.history import bins
from lightning_gradwatch.measure.kernels import window
from lightning_gradwatch.measure.kernels.spans import PARTS, SMALL, real_values, sample_stride
from lightning_gradwatch.measure.kernels.table import BEYOND, COUNT, MAGNITUDE, PEAK, RMS, Depth, Table, merge
from lightning_gradwatch.runtime.devices import to_device, wide_dtype
from lightning_gradwatch.runtime.private import foreach_norm

# An operator costs microseconds however small its tensor, so small tensors of one shape are stacked, up to this size.
_STACK = 2**19
# On an accelerator the guard pays for launches on every step, so it stacks larger tensors, and more of them.
_GUARDS_STACK = 2**23
# The integer that holds a float, the bits of its exponent, and the largest power of two with a normal reciprocal.
_EXPONENTS = {torch.float32: (torch.int32, 0xFF << 23, 2.0**126), torch.float64: (torch.int64, 0x7FF << 52, 2.0**1022)}


class Item(NamedTuple):
    """A contiguous tensor with values, and what ``accumulate`` was told about it."""

    tensor: Tensor
    row: int
    place: int
    multiplicity: float


def add(items: Sequence[Item], table: Table) -> None:
    """Reduce the items into a table of their own, and merge that into ``table``."""
    device, groups = table.device, list(_groups(items, table))
    tensors, rows, places, multiplicities = zip(*(item for group in groups for item in group), strict=True)
    owners = {row: at for at, row in enumerate(dict.fromkeys(rows))}
    indices = torch.tensor([*map(owners.get, rows), *places, *owners], device="cpu")
    local, marked, targets = to_device(indices, device, torch.int64).split([len(rows), len(rows), len(owners)])
    counts = [multiplicity * tensor.numel() for tensor, multiplicity in zip(tensors, multiplicities, strict=True)]

    moments = torch.zeros(len(rows), table.depth, dtype=table.moments.dtype, device=device)
    moments[:, COUNT] = to_device(torch.tensor(counts, dtype=torch.float64, device="cpu"), device)
    own, lengths = Table(len(owners), table.depth, device, table.histograms is not None), list(map(len, groups))
    for group, out in zip(groups, moments.split(lengths), strict=True):
        out[:, RMS:BEYOND] = _norms(group) if _suits_foreach(group[0].tensor, table) else _moments(group, table)
    if table.found_inf is not None:
        table.found_inf.index_add_(0, marked, (~moments[:, RMS].isfinite()).float())
    if table.scale is not None:
        moments[:, RMS : MAGNITUDE + 1] /= table.scale
    if table.depth is Depth.FULL:
        peaks = moments.new_zeros(len(owners)).scatter_reduce_(0, local, moments[:, PEAK], "amax")
        for group, out, at in zip(groups, moments.split(lengths), local.split(lengths), strict=True):
            sample = _matrix(group)[:, :: sample_stride(group[0].tensor.numel())]
            sample = real_values(sample).to(moments.dtype) / (1 if table.scale is None else table.scale)
            if table.limits is not None:
                low, high = table.limits[targets[at]].T[:, :, None]
                out[:, BEYOND] = ((sample <= low) | (sample >= high)).mean(1, dtype=out.dtype)
            _count(sample, out[:, COUNT, None] / sample.shape[1], peaks[at, None], at[:, None], own)
    own.moments = moments if len(owners) == len(rows) else merge(moments, local, len(owners))
    table.add_rows(own, targets)


def _groups(items: Sequence[Item], table: Table) -> Iterator[list[Item]]:
    """The items that are reduced together: a large one alone, small ones of one shape, or all that suit foreach."""
    alike: dict[Any, list[Item]] = defaultdict(list)
    for item in items:
        alike[item.tensor.dtype, None if _suits_foreach(item.tensor, table) else item.tensor.shape].append(item)
    for (_, shape), group in alike.items():
        largest, room = _stack_limits(table)
        most = len(group) if shape is None else room // shape.numel() if shape.numel() <= largest else 1
        yield from (group[at : at + most] for at in range(0, len(group), most))


def _stack_limits(table: Table) -> tuple[int, int]:
    """The size of the largest tensor that is stacked with others, and that of the largest stack."""
    is_guard = table.depth is Depth.NORM and table.device.type != "cpu"
    return (_GUARDS_STACK, _GUARDS_STACK) if is_guard else (SMALL, _STACK)


def _suits_foreach(tensor: Tensor, table: Table) -> bool:
    """On an accelerator torch fuses these norms. Their squares can neither overflow nor underflow in float64."""
    is_wanted = table.depth is Depth.NORM and not tensor.is_cpu and table.moments.dtype is torch.float64
    return is_wanted and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)


def _norms(group: list[Item]) -> Tensor:
    tensors = [item.tensor for item in group]
    l2, peak = (torch.stack(list(foreach_norm(tensors, order, torch.float64))) for order in (2, torch.inf))
    sizes = torch.tensor([tensor.numel() for tensor in tensors], dtype=torch.float64, device="cpu")
    return torch.stack([l2 / to_device(sizes.sqrt(), l2.device), peak], 1)


def _moments(group: list[Item], table: Table) -> Tensor:
    """Each tensor's columns from RMS to MAGNITUDE. Only the results of sums are widened, and the mean's sum itself."""
    matrix = _matrix(group)
    matrix = real_values(matrix) if matrix.is_complex() or matrix.element_size() == 1 else matrix
    wide, size = wide_dtype(matrix.device), matrix.shape[1]
    peak = real_values(torch.maximum(matrix.amax(1, keepdim=True), matrix.amin(1, keepdim=True).neg_()).abs_())
    integer, exponent, largest = _EXPONENTS[peak.dtype]
    # Dividing by the power of two below the peak is exact, and keeps every square in range.
    divisor = (peak.view(integer) & exponent).view(peak.dtype).clamp_(1 / largest, largest)
    parts = matrix.tensor_split(1 if size <= _stack_limits(table)[0] else PARTS, 1)

    def mean_of(term: Any) -> Tensor:
        return torch.stack([term(part / divisor) for part in parts]).sum(0, dtype=wide)[:, None] / size

    if table.depth is Depth.NORM:
        return torch.cat([mean_of(lambda x: x.square_().sum(1)).sqrt_() * divisor, peak.to(wide)], 1)
    mean, magnitude = mean_of(lambda x: x.sum(1, dtype=wide)), mean_of(lambda x: x.abs_().sum(1))
    centre = mean.to(divisor.dtype)
    variance = (mean_of(lambda x: x.sub_(centre).square_().sum(1)) - (mean - centre).square_()).clamp_(min=0)
    rms = torch.where(peak.isfinite(), (variance + mean.square()).sqrt_(), magnitude)
    return torch.cat([rms, peak.to(wide) / divisor, mean, variance.sqrt_(), magnitude], 1) * divisor


def _count(sample: Tensor, multiplicities: Tensor, peaks: Tensor, rows: Tensor, table: Table) -> None:
    """Add each row of the sample to the bins of the table's row that ``rows`` names."""
    assert table.window is not None
    magnitudes = sample.abs()
    levels = window.levels(magnitudes)
    counted = (levels > (window.levels(peaks) - window.BINS).clamp_(min=0)) * multiplicities.float()
    index = ((levels & (window.BINS - 1)) + rows * (window.SUMS * window.BINS)).flatten()
    positions = window.positions(magnitudes)
    for power in range(window.SUMS):
        terms = counted.mul_(positions) if power else counted
        table.window.view(-1)[power * window.BINS :].scatter_add_(0, index, terms.flatten())
    if table.histograms is not None:
        index = magnitudes.log2_().sub_(bins.LOWEST_EXPONENT).mul_(bins.PER_OCTAVE).floor_().add_(1)
        index = index.clamp_(0, bins.PER_SIGN).copysign_(sample).add_(bins.ZERO_BIN)
        index = torch.where(sample.isfinite(), index, bins.NONFINITE_BIN).long().add_(rows * bins.BIN_COUNT)
        table.histograms.view(-1).scatter_add_(0, index.flatten(), multiplicities.expand_as(sample).flatten())


def _matrix(group: list[Item]) -> Tensor:
    return (group[0].tensor if len(group) == 1 else torch.stack([item.tensor for item in group])).view(len(group), -1)
