"""The Triton program behind ``cuda.py``.

Each program reduces one chunk to a partial row in scratch memory. The last program of a row to finish merges the row's
partials into the table, in their fixed order, so the same values always give the same moments.
"""

import triton
import triton.language as tl
from triton.language import tensor

from lightning_gradwatch.history import bins
from lightning_gradwatch.measure.kernels import spans as fields
from lightning_gradwatch.measure.kernels import table as columns
from lightning_gradwatch.measure.kernels import window

# A kernel sees a global only as a constexpr.
COUNT, RMS, PEAK, MEAN, STD, MAGNITUDE, BEYOND = map(tl.constexpr, range(columns.BEYOND + 1))
FLOAT32, BFLOAT16 = tl.constexpr(fields.FLOAT32), tl.constexpr(fields.BFLOAT16)
BINS, SUMS, POSITION_BITS = map(tl.constexpr, (window.BINS, window.SUMS, window.POSITION_BITS))
LOWEST_EXPONENT, PER_SIGN, BIN_COUNT = map(tl.constexpr, (bins.LOWEST_EXPONENT, bins.PER_SIGN, bins.BIN_COUNT))
BLOCK, SAMPLE_BLOCK, MERGE_BLOCK, WINDOW_BLOCK = map(tl.constexpr, (2048, 512, 256, 16))
# A partial row is the columns of the moments, how many values each sampled one stands for, and for FULL a window.
WEIGHT, WINDOW = tl.constexpr(7), tl.constexpr(8)
MOST_SAMPLED = 2**12
"""A chunk's sums of this many squares of 20 bits are exact in float64, so the order of its atomics does not matter."""

_PLAIN = ["address", "size", "code", "stride", "row", "place", "length"]
_PARTS = list(columns.Addresses._fields)


@triton.jit(do_not_specialize=_PLAIN + _PARTS)
def add_one(
    address: tl.int64,
    size: tl.int64,
    code: tl.int64,
    stride: tl.int64,
    row: tl.int64,
    place: tl.int64,
    multiplicity: tensor,
    length: tl.int64,
    partials: tensor,
    arrivals: tensor,
    moments: tl.int64,
    window: tl.int64,
    histograms: tl.int64,
    scale: tl.int64,
    limits: tl.int64,
    found_inf: tl.int64,
    FULL: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * length
    address = address + start * tl.where(code == FLOAT32, 4, 2)
    _add_chunk(
        address,
        tl.minimum(length, size - start),
        code,
        stride,
        row,
        place,
        tl.cast(multiplicity, tl.float64),
        0,
        tl.num_programs(0),
        partials,
        arrivals,
        moments,
        window,
        histograms,
        scale,
        limits,
        found_inf,
        FULL,
    )


@triton.jit(do_not_specialize=_PARTS)
def add_many(
    plan: tensor,
    partials: tensor,
    arrivals: tensor,
    moments: tl.int64,
    window: tl.int64,
    histograms: tl.int64,
    scale: tl.int64,
    limits: tl.int64,
    found_inf: tl.int64,
    FULL: tl.constexpr,
) -> None:
    """A line of the plan is a ``SPAN``, then the first program of its row and their number."""
    line = plan + tl.program_id(0) * 9
    _add_chunk(
        tl.load(line),
        tl.load(line + 1),
        tl.load(line + 2),
        tl.load(line + 3),
        tl.load(line + 4),
        tl.load(line + 5),
        tl.load(line + 6).to(tl.float64, bitcast=True),
        tl.load(line + 7),
        tl.load(line + 8).to(tl.int32),
        partials,
        arrivals,
        moments,
        window,
        histograms,
        scale,
        limits,
        found_inf,
        FULL,
    )


@triton.jit
def _add_chunk(
    address: tensor,
    size: tensor,
    code: tensor,
    stride: tensor,
    row: tensor,
    place: tensor,
    multiplicity: tensor,
    first: tensor,
    programs: tensor,
    partials: tensor,
    arrivals: tensor,
    moments: tensor,
    window: tensor,
    histograms: tensor,
    scale: tensor,
    limits: tensor,
    found_inf: tensor,
    FULL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = WINDOW + SUMS * BINS * FULL
    own = partials + tl.program_id(0) * WIDTH
    factor = 1 / tl.load(_pointer(scale, tl.float32), scale != 0, 1.0).to(tl.float64)
    if code == FLOAT32:
        peak = _reduce(address, size, factor, own, tl.float32, 4, FULL)
    elif code == BFLOAT16:
        peak = _reduce(address, size, factor, own, tl.int16, 2, FULL)
    else:
        peak = _reduce(address, size, factor, own, tl.float16, 2, FULL)
    tl.store(own + COUNT, multiplicity * size)
    tl.store(_pointer(found_inf, tl.float32) + place, 1.0, (found_inf != 0) & ~_is_finite(peak))
    if FULL:
        _sample(address, size, code, stride, row, multiplicity, factor, peak, own, histograms, limits)
    tl.debug_barrier()  # every thread's part of the partial is written before the arrival says so
    if tl.atomic_add(arrivals + row, 1, sem="acq_rel") == programs - 1:
        tl.store(arrivals + row, 0)
        _merge(partials + first * WIDTH, programs, moments, window, row, WIDTH, FULL)


@triton.jit
def _reduce(
    address: tensor,
    size: tensor,
    factor: tensor,
    own: tensor,
    STORED: tl.constexpr,
    BYTES: tl.constexpr,
    FULL: tl.constexpr,
) -> tensor:
    """Write the moments of a chunk, and return its peak."""
    at, start = tl.arange(0, BLOCK), _pointer(address, STORED)
    # Sums are taken about one of the values, so that a small deviation is not lost beside a large mean.
    pivot = _widened(tl.load(start)).to(tl.float64)
    pivot = tl.where(_is_finite(pivot), pivot, 0.0)
    total, squares, magnitudes = (
        tl.zeros([BLOCK], tl.float64),
        tl.zeros([BLOCK], tl.float64),
        tl.zeros([BLOCK], tl.float64),
    )
    peak = tl.zeros([BLOCK], tl.int32)
    # Loads are vectorised only in an unmasked loop over an aligned body. The hint is lost on the result of a call.
    head = tl.minimum((16 - address % 16) % 16 // BYTES, size)
    blocks = (size - head) // BLOCK
    body = tl.multiple_of((address + head * BYTES).to(tl.pointer_type(STORED)), 16)
    for block in tl.range(0, blocks, loop_unroll_factor=4):
        total, squares, magnitudes, peak = _add(
            tl.load(body + block * BLOCK + at), True, pivot, total, squares, magnitudes, peak, FULL
        )
    for end in tl.static_range(2):
        places = at + end * (head + blocks * BLOCK)
        inside = places < head + end * (size - head)
        total, squares, magnitudes, peak = _add(
            tl.load(start + places, inside, 0), inside, pivot, total, squares, magnitudes, peak, FULL
        )
    top = tl.max(peak, 0).to(tl.float32, bitcast=True).to(tl.float64) * factor
    power = tl.sum(squares, 0) / size
    if FULL:
        offset = tl.sum(total, 0) / size
        variance = tl.abs(power - offset * offset)
        power = variance + (pivot + offset) * (pivot + offset)
        tl.store(own + MEAN, (pivot + offset) * factor)
        tl.store(own + STD, tl.sqrt(variance) * factor)
        tl.store(own + MAGNITUDE, tl.sum(magnitudes, 0) / size * factor)
    tl.store(own + RMS, tl.sqrt(power) * factor)
    tl.store(own + PEAK, top)
    return top


@triton.jit
def _add(
    stored: tensor,
    inside: tensor,
    pivot: tensor,
    total: tensor,
    squares: tensor,
    magnitudes: tensor,
    peak: tensor,
    FULL: tl.constexpr,
) -> tensor:
    narrow = _widened(stored)
    value = narrow.to(tl.float64)
    if FULL:
        magnitudes += tl.abs(value)
        value = tl.where(inside, value - pivot, 0.0)
        total += value
    # As integers, NaN > infinity > every finite magnitude. The maximum of floats would drop a NaN.
    return total, squares + value * value, magnitudes, tl.maximum(peak, narrow.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit
def _sample(
    address: tensor,
    size: tensor,
    code: tensor,
    stride: tensor,
    row: tensor,
    multiplicity: tensor,
    factor: tensor,
    peak: tensor,
    own: tensor,
    histograms: tensor,
    limits: tensor,
) -> None:
    """Write the window and the share beyond the limits of a chunk, and add to the row's histogram."""
    sampled, every = (size + stride - 1) // stride, tl.arange(0, 4 * BINS)
    each, lowest = multiplicity * size / sampled, tl.maximum(_level(peak) - BINS, 0)
    ends = _pointer(limits, tl.float32) + 2 * row
    low, high = tl.load(ends, limits != 0, 0.0).to(tl.float64), tl.load(ends + 1, limits != 0, 0.0).to(tl.float64)
    tl.store(own + WINDOW + every, 0.0, every < SUMS * BINS)
    tl.debug_barrier()  # the window is empty before any thread adds to it
    beyond = tl.zeros([SAMPLE_BLOCK], tl.int32)
    for start in range(0, sampled, SAMPLE_BLOCK):
        inside = start + tl.arange(0, SAMPLE_BLOCK) < sampled
        at = (start + tl.arange(0, SAMPLE_BLOCK)) * stride
        if code == FLOAT32:
            narrow = tl.load(_pointer(address, tl.float32) + at, inside, 0)
        elif code == BFLOAT16:
            narrow = _widened(tl.load(_pointer(address, tl.int16) + at, inside, 0))
        else:
            narrow = _widened(tl.load(_pointer(address, tl.float16) + at, inside, 0))
        value = narrow.to(tl.float64) * factor
        level = _level(value)
        position = ((_magnitude_bits(value) >> (POSITION_BITS - 20)) & 0xFFFFF).to(tl.float64) / 0x100000
        bins, in_window = own + WINDOW + (level & (BINS - 1)), inside & (level > lowest)
        tl.atomic_add(bins, tl.full([SAMPLE_BLOCK], 1, tl.float64), in_window, sem="relaxed")
        tl.atomic_add(bins + BINS, position, in_window, sem="relaxed")
        tl.atomic_add(bins + 2 * BINS, _square(position), in_window, sem="relaxed")
        beyond += (inside & ((value <= low) | (value >= high))).to(tl.int32)
        if histograms != 0:
            counted = _pointer(histograms, tl.float64) + row * BIN_COUNT + _histogram_bin(value)
            tl.atomic_add(counted, tl.zeros([SAMPLE_BLOCK], tl.float64) + each, inside, sem="relaxed")
    tl.store(own + BEYOND, tl.where(limits != 0, tl.sum(beyond, 0).to(tl.float64) / sampled, 0.0))
    tl.store(own + WEIGHT, each)


@triton.jit
def _histogram_bin(value: tensor) -> tensor:
    bits = _magnitude_bits(value)
    mantissa = bits & 0xFFFFFFFFFFFFF  # these are the mantissas of 2 to the powers 1/4, 1/2 and 3/4
    quarter = (mantissa >= 0x306FE0A31B715).to(tl.int32) + (mantissa >= 0x6A09E667F3BCD) + (mantissa >= 0xAE89F995AD3AD)
    level = tl.minimum(tl.maximum(((bits >> 52) - 1023 - LOWEST_EXPONENT) * 4 + quarter + 1, 0), PER_SIGN)
    return tl.where(_is_finite(value), PER_SIGN + tl.where(value > 0, level, -level), BIN_COUNT - 1)


@triton.jit
def _merge(
    partials: tensor,
    programs: tensor,
    moments: tensor,
    window: tensor,
    row: tensor,
    WIDTH: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    """Merge a row's partials into it. Other processors wrote them, so they are read past this one's cache."""
    out, at = _pointer(moments, tl.float64) + row * (3 + 4 * FULL), tl.arange(0, MERGE_BLOCK)
    old_count, old_rms, old_peak = tl.load(out + COUNT), tl.load(out + RMS), tl.load(out + PEAK)
    counts, sums = tl.zeros([MERGE_BLOCK], tl.float64), tl.zeros([MERGE_BLOCK], tl.float64)
    peaks = tl.zeros([MERGE_BLOCK], tl.int64)
    for start in range(0, programs, MERGE_BLOCK):
        lines, inside = partials + (start + at) * WIDTH, start + at < programs
        counts += _fresh(lines + COUNT, inside)
        peaks = tl.maximum(peaks, _magnitude_bits(_fresh(lines + PEAK, inside)))
        if FULL:
            sums += _fresh(lines + COUNT, inside) * _fresh(lines + MEAN, inside)
    count = old_count + tl.sum(counts, 0)
    peak = tl.maximum(tl.max(peaks, 0), _magnitude_bits(old_peak)).to(tl.float64, bitcast=True)
    divisor, rest = tl.where((peak > 0) & _is_finite(peak), peak, 1.0), old_count / count
    powers, variances = tl.zeros([MERGE_BLOCK], tl.float64), tl.zeros([MERGE_BLOCK], tl.float64)
    magnitudes, beyond = tl.zeros([MERGE_BLOCK], tl.float64), tl.zeros([MERGE_BLOCK], tl.float64)
    if FULL:
        old_mean, old_std = tl.load(out + MEAN), tl.load(out + STD)
        old_magnitude, old_beyond = tl.load(out + MAGNITUDE), tl.load(out + BEYOND)
        mean = rest * old_mean + tl.sum(sums, 0) / count
    for start in range(0, programs, MERGE_BLOCK):
        lines, inside = partials + (start + at) * WIDTH, start + at < programs
        share = _fresh(lines + COUNT, inside) / count
        powers += share * _square(_fresh(lines + RMS, inside) / divisor)
        if FULL:
            offset = _fresh(lines + MEAN, inside) / divisor - mean / divisor
            variances += share * (_square(_fresh(lines + STD, inside) / divisor) + _square(offset))
            magnitudes += share * _fresh(lines + MAGNITUDE, inside)
            beyond += share * _fresh(lines + BEYOND, inside)
    rms = tl.sqrt(rest * _square(old_rms / divisor) + tl.sum(powers, 0)) * divisor
    tl.debug_barrier()  # every thread has read the old row
    tl.store(out + COUNT, count)
    tl.store(out + RMS, tl.where(_is_finite(peak), rms, peak))
    tl.store(out + PEAK, peak)
    if FULL:
        old_variance = _square(old_std / divisor) + _square(old_mean / divisor - mean / divisor)
        tl.store(out + MEAN, mean)
        tl.store(out + STD, tl.sqrt(rest * old_variance + tl.sum(variances, 0)) * divisor)
        tl.store(out + MAGNITUDE, rest * old_magnitude + tl.sum(magnitudes, 0))
        tl.store(out + BEYOND, rest * old_beyond + tl.sum(beyond, 0))
        _merge_windows(partials, programs, _pointer(window, tl.float32) + row * SUMS * BINS, old_peak, peak, WIDTH)


@triton.jit
def _merge_windows(
    partials: tensor, programs: tensor, window: tensor, old_peak: tensor, peak: tensor, WIDTH: tl.constexpr
) -> None:
    at, every = tl.arange(0, WINDOW_BLOCK)[:, None], tl.arange(0, 4 * BINS)
    old = tl.load(window + every, _stays(every, _level(old_peak), _level(peak)), 0.0)
    new = tl.zeros([WINDOW_BLOCK, 4 * BINS], tl.float32)
    for start in range(0, programs, WINDOW_BLOCK):
        lines, inside = partials + (start + at) * WIDTH, start + at < programs
        sums = _fresh(lines + WINDOW + every[None, :], inside & (every[None, :] < SUMS * BINS))
        stays = _stays(every[None, :], _level(_fresh(lines + PEAK, inside)), _level(peak))
        new += tl.where(stays, sums * _fresh(lines + WEIGHT, inside), 0.0).to(tl.float32)
    tl.store(window + every, old + tl.sum(new, 0), every < SUMS * BINS)


@triton.jit
def _pointer(address: tensor, DTYPE: tl.constexpr) -> tensor:
    return tl.cast(address, tl.int64).to(tl.pointer_type(DTYPE))


@triton.jit
def _widened(stored: tensor) -> tensor:
    """Float32 from what was loaded. A bfloat16 is loaded as an integer, which every card and the interpreter can."""
    if stored.dtype == tl.int16:
        narrow = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        narrow = stored.to(tl.float32)
    return narrow


@triton.jit
def _fresh(pointers: tensor, inside: tensor) -> tensor:
    return tl.load(pointers, inside, 0.0, cache_modifier=".cg")


@triton.jit
def _magnitude_bits(value: tensor) -> tensor:
    return value.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF


@triton.jit
def _is_finite(value: tensor) -> tensor:
    return _magnitude_bits(value) < 0x7FF0000000000000


@triton.jit
def _level(value: tensor) -> tensor:
    return (_magnitude_bits(value) >> POSITION_BITS).to(tl.int32)


@triton.jit
def _stays(index: tensor, old_top: tensor, new_top: tensor) -> tensor:
    """Whether there is such a place in a window, and its bin is still in it after the peak has risen."""
    return (index < SUMS * BINS) & (((old_top - index) & (BINS - 1)) < BINS - (new_top - old_top))


@triton.jit
def _square(value: tensor) -> tensor:
    return value * value
