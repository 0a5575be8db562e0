"""The back end for the CPU: one numba loop over each tensor's memory, with sums in float64.

It works on addresses, because ``Tensor.numpy`` leaves a storage unable to be resized, which FSDP needs.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from lightning_gradwatch.kernels.spans import BFLOAT16, FLOAT32, RECORD, SIZE, Span, chunks
from lightning_gradwatch.kernels.table import BEYOND, COUNT, MAGNITUDE, MEAN, PEAK, RMS, STD, Depth, Table
from lightning_gradwatch.kernels.window import BINS, POSITION_BITS
from lightning_gradwatch.records import bins

# Starting threads and merging their tables takes about a millisecond, which is what this many values take.
_LEAST_FOR_A_THREAD = 2**22
# One integer holds a bin's count above this many bits, and below them the sum of its positions, each in half as many.
_COUNT_SHIFT = 40
# Before each strip of values, the memory this many bytes ahead is asked for. That saves a third of the time.
_STRIP, _AHEAD = 512, 4096
_NORM, _FULL = int(Depth.NORM), int(Depth.FULL)

f4, f8, i4, i8 = np.float32, np.float64, np.int32, np.int64
_compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Sums may be reordered, which lets them be vectorised. Nothing may assume that values are finite.
_vectorised = numba.njit(fastmath={"reassoc", "contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def add(spans: Sequence[Span], table: Table) -> None:
    """Add the spans into the table, on as many threads as torch is set to use."""
    total = sum([span[SIZE] for span in spans])
    if total < 2 * _LEAST_FOR_A_THREAD or (threads := min(torch.get_num_threads(), total // _LEAST_FOR_A_THREAD)) == 1:
        _add_spans(np.array(spans, RECORD), *table.addresses)
        return
    records = np.array(list(chunks(spans, total // (16 * threads))), RECORD)
    rows, records["row"] = np.unique(records["row"], return_inverse=True)
    shares = np.split(records, records["size"].cumsum().searchsorted(np.arange(1, threads) * total / threads))
    index = torch.from_numpy(rows)
    limits = None if table.limits is None else table.limits[index]
    tables = [
        Table(len(rows), table.depth, table.device, table.histograms is not None, table.scale, limits) for _ in shares
    ]
    addresses = [own.addresses._replace(marks=table.addresses.marks) for own in tables]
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
def _scratch(_: Any) -> Any:
    """One integer on the stack for each bin, and one for the values that are in none."""
    kind = numba.types.CPointer(numba.int64)
    return kind(), lambda _, builder, *__: cgutils.alloca_once(builder, ir.IntType(64), BINS + 1)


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
def _count_window(span: Any, factor: float, window: Any, old_peak: float, peak: float, weight: float) -> None:
    old, top, packed = _as(old_peak, i8) >> POSITION_BITS, _as(peak, i8) >> POSITION_BITS, _scratch()
    for at in range(BINS + 1):
        packed[at] = 0
    lowest, half = top - BINS if top > BINS else 0, _COUNT_SHIFT // 2
    for at in range(0, span.size, span.stride):
        bits = _as(abs(f8(_as(_bits(span.address, span.code, at), f4)) * factor), i8)
        level = bits >> POSITION_BITS
        position = (bits >> (POSITION_BITS - half)) & ((1 << half) - 1)
        packed[level & (BINS - 1) if level > lowest else BINS] += (1 << _COUNT_SHIFT) + position
    for at in range(BINS):
        kept = f4(((old - at) & (BINS - 1)) < BINS - (top - old))
        positions = (packed[at] & ((1 << _COUNT_SHIFT) - 1)) / (1 << half)
        window[at] = window[at] * kept + (packed[at] >> _COUNT_SHIFT) * weight
        window[BINS + at] = window[BINS + at] * kept + positions * weight


@_compiled
def _count_histogram(span: Any, factor: float, counts: Any, weight: float) -> None:
    for at in range(0, span.size, span.stride):
        value, index = f8(_as(_bits(span.address, span.code, at), f4)) * factor, bins.NONFINITE_BIN
        if abs(value) < math.inf:
            bits = _as(abs(value), i8)
            mantissa = _as(bits & (2**52 - 1) | 1023 << 52, f8)
            level = ((bits >> 52) - 1023 - bins.LOWEST_EXPONENT) * bins.PER_OCTAVE + 1
            level += (mantissa >= 2**0.25) + (mantissa >= 2**0.5) + (mantissa >= 2**0.75)
            level = 0 if level < 0 else bins.PER_SIGN if level > bins.PER_SIGN else level
            index = bins.ZERO_BIN + (level if value > 0 else -level)
        counts[index] += weight


@_compiled
def _count_beyond(span: Any, factor: float, low: float, high: float) -> int:
    count = 0
    for at in range(0, span.size, span.stride):
        value = f8(_as(_bits(span.address, span.code, at), f4)) * factor
        count += (value <= low) | (value >= high)
    return count


@numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
def _add_spans(spans: Any, moments: int, window: int, histograms: int, scale: int, limits: int, marks: int) -> None:
    full, factor = window != 0, 1 / f8(_pointer(scale, f4)[0]) if scale else 1.0
    for index in range(len(spans)):
        span = spans[index]
        # Sums are taken about one of the values, so that a small deviation is not lost beside a large mean.
        first = f8(_as(_bits(span.address, span.code, i8(0)), f4))
        pivot = first if full and abs(first) < math.inf else 0.0
        total, squares, magnitudes, peak = _sums(span.address, span.code, span.size, full, pivot)
        offset = total / span.size
        mean, variance = (pivot + offset) * factor, abs(squares / span.size - offset * offset) * factor * factor
        if marks and not peak < math.inf:
            _pointer(marks, f4)[span.place] = 1

        row, count = _pointer(moments + 8 * span.row * (_FULL if full else _NORM), f8), span.weight * span.size
        share = count / (row[COUNT] + count)
        rest, old_peak, peak = row[COUNT] / (row[COUNT] + count), row[PEAK], abs(peak * factor)
        peak = peak if _as(peak, i8) > _as(abs(old_peak), i8) else old_peak
        unit = peak if 0 < peak < math.inf else 1.0
        old_rms, old_std = row[RMS] / unit, row[STD] / unit if full else 0.0
        power = rest * old_rms * old_rms + share * (variance + mean * mean) / unit / unit
        row[COUNT], row[PEAK] = row[COUNT] + count, peak
        row[RMS] = math.sqrt(power) * unit if peak < math.inf else peak
        if full:
            gap = mean / unit - row[MEAN] / unit
            row[STD] = math.sqrt(rest * (old_std * old_std + share * gap * gap) + share * variance / unit / unit) * unit
            row[MEAN] = rest * row[MEAN] + share * mean
            row[MAGNITUDE] = rest * row[MAGNITUDE] + share * magnitudes * factor / span.size
            sampled = (span.size + span.stride - 1) // span.stride
            _count_window(span, factor, _pointer(window + 8 * BINS * span.row, f4), old_peak, peak, count / sampled)
            if histograms:
                _count_histogram(
                    span, factor, _pointer(histograms + 8 * bins.BIN_COUNT * span.row, f8), count / sampled
                )
            ends = _pointer(limits + 8 * span.row, f4)
            if limits and ends[1] == ends[1]:
                beyond = _count_beyond(span, factor, f8(ends[0]), f8(ends[1]))
                row[BEYOND] = rest * row[BEYOND] + share * beyond / sampled
