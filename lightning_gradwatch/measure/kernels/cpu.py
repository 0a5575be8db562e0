"""The back end for the CPU: one numba loop over each tensor's memory, with sums in float64.

It works on addresses, because ``Tensor.numpy`` leaves a storage unable to be resized, which FSDP needs.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from lightning_gradwatch.history import bins
from lightning_gradwatch.measure.kernels.spans import BFLOAT16, FLOAT32, SPAN, Span, chunks
from lightning_gradwatch.measure.kernels.table import BEYOND, COUNT, MAGNITUDE, MEAN, PEAK, RMS, STD, Depth, Table
from lightning_gradwatch.measure.kernels.window import BINS, POSITION_BITS, SUMS

# Starting threads and merging their tables takes about a millisecond, which is what this many values take.
_LEAST_FOR_A_THREAD = 2**22
# A sample is binned in rounds of this many values, so that one integer can hold all three sums of a bin: the count in
# its top 13 bits, then 21 for the positions, which are taken to 9 bits, and 30 for their squares.
_ROUND, _POSITION, _COUNT_SHIFT, _POSITIONS_SHIFT = 2**11, 9, 51, 30
# Values that are in no bin are spread over this many spare ones, or each would wait for the one before.
_SPARE = 8
# Before each strip of values, the memory this many bytes ahead is asked for. That saves a third of the time.
_STRIP, _AHEAD = 512, 4096
_NORM, _FULL = int(Depth.NORM), int(Depth.FULL)

# numba compiles these in, and compiles again only when this file changes.
assert (BINS, SUMS, POSITION_BITS, _NORM, _FULL) == (128, 3, 50, 3, 7)

f4, f8, i4, i8 = np.float32, np.float64, np.int32, np.int64
_compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_entry = numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
# Sums may be reordered, which lets them be vectorised. Nothing may assume that values are finite.
_vectorised = numba.njit(fastmath={"reassoc", "contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def add_one(span: Span, table: Table) -> None:
    if span[1] < 2 * _LEAST_FOR_A_THREAD:
        _add_span(*span, *table.addresses)
    else:
        add_many(np.array([span], SPAN), table)


def add_many(spans: np.ndarray, table: Table) -> None:
    """Add the spans into the table, on as many threads as torch is set to use."""
    total = sum(spans["size"].tolist())
    if total < 2 * _LEAST_FOR_A_THREAD or (threads := min(torch.get_num_threads(), total // _LEAST_FOR_A_THREAD)) == 1:
        _add_spans(spans, *table.addresses)
        return
    records = chunks(spans, total // (16 * threads))
    rows, records["row"] = np.unique(records["row"], return_inverse=True)
    shares = np.split(records, records["size"].cumsum().searchsorted(np.arange(1, threads) * total / threads))
    index = torch.from_numpy(rows)
    limits = None if table.limits is None else table.limits[index]
    tables = [
        Table(len(rows), table.depth, table.device, table.histograms is not None, table.scale, limits) for _ in shares
    ]
    addresses = [own.addresses._replace(found_inf=table.addresses.found_inf) for own in tables]
    with ThreadPoolExecutor(threads) as pool:  # numba's own threads would not survive a DataLoader's fork
        list(pool.map(lambda share, where: _add_spans(share, *where), shares, addresses))
    for own in tables:
        table.add_rows(own, index)


@intrinsic
def _pointer(_: Any, address: Any, dtype: Any) -> Any:
    kind = numba.types.CPointer(dtype.dtype)
    return kind(address, dtype), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def _as(_: Any, value: Any, dtype: Any) -> Any:
    """The same bits as another type."""
    kind = dtype.dtype
    return kind(value, dtype), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(kind))


@intrinsic
def _scratch(_: Any, dtype: Any) -> Any:
    """Room on the stack for the values of one round."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(dtype.dtype), _ROUND)

    return numba.types.CPointer(dtype.dtype)(dtype), emit


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Ask for a line of memory. Any address is allowed."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer, word = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], pointer), word(0), word(2), word(1)])

    return numba.void(address), emit


@_compiled
def _bits(address: int, code: int, at: int) -> Any:
    """One value as the bits of a float32. The compiler takes the test of the code out of any loop around this."""
    if code == FLOAT32:
        return _pointer(address, i4)[at]
    half = i4(_pointer(address, np.uint16)[at])
    if code == BFLOAT16:
        return i4(half << 16)
    rest = i4((half & 0x7FFF) << 13)
    normal = i4(rest + (112 << 23)) if rest < 0x1F << 23 else i4(rest | 0xFF << 23)
    subnormal = _as(_as(i4(rest + (113 << 23)), f4) - f4(2.0**-14), i4)
    return i4((subnormal if rest < 1 << 23 else normal) | i4(half >> 15 << 31))


@_vectorised
def _sums(address: int, code: int, size: int, full: bool, pivot: float) -> tuple[float, float, float, float]:
    """The sum and the squares of the values less the pivot, the sum of their magnitudes, and the largest of those."""
    total = squares = magnitudes = 0.0
    peak = i4(0)  # as integers, NaN > infinity > every finite magnitude
    width = 4 if code == FLOAT32 else 2
    for start in range(0, size, _STRIP):
        strip, length = address + start * width, size - start if size - start < _STRIP else _STRIP
        for line in range(0, length * width, 64):
            _prefetch(strip + line + _AHEAD)
        if full:
            for at in range(length):
                bits = _bits(strip, code, at)
                value, magnitude = f8(_as(bits, f4)), i4(bits & 0x7FFFFFFF)
                total += value - pivot
                squares += (value - pivot) * (value - pivot)
                magnitudes += abs(value)
                peak = magnitude if magnitude > peak else peak
        else:
            for at in range(length):
                bits = _bits(strip, code, at)
                value, magnitude = f8(_as(bits, f4)), i4(bits & 0x7FFFFFFF)
                squares += value * value
                peak = magnitude if magnitude > peak else peak
    return total, squares, magnitudes, f8(_as(peak, f4))


@_compiled
def _take(address: int, code: int, start: int, stride: int, length: int, factor: float, values: Any) -> None:
    """Copy one round of a sample."""
    for at in range(length):
        values[at] = f8(_as(_bits(address, code, (start + at) * stride), f4)) * factor


@_compiled
def _count_window(values: Any, length: int, window: Any, top: int, multiplicity: float) -> None:
    """Add one round of a sample to a window whose peak is at the level ``top``."""
    indices, terms, packed, lowest = _scratch(i8), _scratch(i8), _scratch(i8), top - BINS if top > BINS else 0
    for at in range(length):  # this loop is vectorised, and the one that adds cannot be
        bits = _as(abs(values[at]), i8)
        level, position = bits >> POSITION_BITS, (bits >> (POSITION_BITS - _POSITION)) & (2**_POSITION - 1)
        indices[at] = level & (BINS - 1) if level > lowest else BINS + (at & (_SPARE - 1))
        terms[at] = 2**_COUNT_SHIFT + (position << _POSITIONS_SHIFT) + position * position
    for at in range(BINS + _SPARE):
        packed[at] = 0
    for at in range(length):
        packed[indices[at]] += terms[at]
    for at in range(BINS):
        count, squares = f8(i4(packed[at] >> _COUNT_SHIFT)), f8(i4(packed[at] & (2**_POSITIONS_SHIFT - 1)))
        positions = f8(i4((packed[at] & (2**_COUNT_SHIFT - 1)) >> _POSITIONS_SHIFT))
        # Each position was rounded down, so it gets half a step back.
        window[at] += count * multiplicity
        window[BINS + at] += (positions + count / 2) * (multiplicity / 2**_POSITION)
        window[2 * BINS + at] += (squares + positions + count / 4) * (multiplicity / 4**_POSITION)


@_compiled
def _histogram_bin(value: float) -> int:
    if not abs(value) < math.inf:
        return bins.NONFINITE_BIN
    bits = _as(abs(value), i8)
    mantissa = _as(bits & (2**52 - 1) | 1023 << 52, f8)
    level = ((bits >> 52) - 1023 - bins.LOWEST_EXPONENT) * bins.PER_OCTAVE + 1
    level += (mantissa >= 2**0.25) + (mantissa >= 2**0.5) + (mantissa >= 2**0.75)
    level = 0 if level < 0 else bins.PER_SIGN if level > bins.PER_SIGN else level
    return bins.ZERO_BIN + (level if value > 0 else -level)


@_entry
def _add_span(
    address: int, size: int, code: int, stride: int, row: int, place: int, multiplicity: float,
    moments: int, window: int, histograms: int, scale: int, limits: int, found_inf: int,
) -> None:  # fmt: skip
    """The arguments are a ``Span``, and then the ``Addresses`` of a table."""
    full, factor = window != 0, 1 / f8(_pointer(scale, f4)[0]) if scale else 1.0
    # Sums are taken about one of the values, so that a small deviation is not lost beside a large mean.
    first = f8(_as(_bits(address, code, i8(0)), f4))
    pivot = first if full and abs(first) < math.inf else 0.0
    total, squares, magnitudes, peak = _sums(address, code, size, full, pivot)
    mean = (pivot + total / size) * factor
    variance = abs(squares / size - (total / size) * (total / size)) * factor * factor
    if found_inf and not peak < math.inf:
        _pointer(found_inf, f4)[place] = 1

    out, count = _pointer(moments + 8 * row * (_FULL if full else _NORM), f8), multiplicity * size
    rest, share = out[COUNT] / (out[COUNT] + count), count / (out[COUNT] + count)
    old, new = _as(abs(out[PEAK]), i8), _as(abs(peak * factor), i8)
    peak = _as(new if new > old else old, f8)
    divisor = peak if 0 < peak < math.inf else 1.0
    power = rest * (out[RMS] / divisor) * (out[RMS] / divisor) + share * (variance + mean * mean) / divisor / divisor
    out[COUNT], out[RMS], out[PEAK] = out[COUNT] + count, math.sqrt(power) * divisor if peak < math.inf else peak, peak
    if not full:
        return
    gap, old_std = mean / divisor - out[MEAN] / divisor, out[STD] / divisor
    out[STD] = (
        math.sqrt(rest * (old_std * old_std + share * gap * gap) + share * variance / divisor / divisor) * divisor
    )
    out[MEAN] = rest * out[MEAN] + share * mean
    out[MAGNITUDE] = rest * out[MAGNITUDE] + share * magnitudes * factor / size

    kept, old, top = _pointer(window + 4 * SUMS * BINS * row, f4), old >> POSITION_BITS, _as(peak, i8) >> POSITION_BITS
    for at in range(SUMS * BINS if 0 < old < top else 0):
        kept[at] *= f4(((old - at) & (BINS - 1)) < BINS - (top - old))
    counts, ends = _pointer(histograms + 8 * bins.BIN_COUNT * row, f8), _pointer(limits + 8 * row, f4)
    sampled, beyond, values = (size + stride - 1) // stride, 0, _scratch(f8)
    for start in range(0, sampled, _ROUND):
        length = sampled - start if sampled - start < _ROUND else _ROUND
        _take(address, code, start, stride, length, factor, values)
        _count_window(values, length, kept, top, count / sampled)
        for at in range(length if histograms else 0):
            counts[_histogram_bin(values[at])] += count / sampled
        for at in range(length if limits and ends[1] == ends[1] else 0):
            beyond += int((values[at] <= ends[0]) | (values[at] >= ends[1]))
    out[BEYOND] = rest * out[BEYOND] + share * beyond / sampled


@_entry
def _add_spans(spans: Any, moments: int, window: int, histograms: int, scale: int, limits: int, found_inf: int) -> None:
    for at in range(len(spans)):
        span = spans[at]
        _add_span(
            span.address, span.size, span.code, span.stride, span.row, span.place, span.multiplicity,
            moments, window, histograms, scale, limits, found_inf,
        )  # fmt: skip
