"""Partial sums that merge: over the chunks of a tensor, the calls of a layer, and the ranks of a run.

A table has one row for each set of values. Its columns are averages and not sums, and nothing in it is squared, so a
finite value never overflows, and a row can be given any weight by changing its count alone.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradwatch.measure import arrays
from lightning_gradwatch.measure.arrays import Array

COUNT, RMS, PEAK, MEAN, STD = range(5)


class Depth(IntEnum):
    """How much to compute. The value is the number of columns."""

    NORM = 2
    PEAK = 3
    ALL = 5


class Partials(NamedTuple):
    """A table in the place where sums are collected, and the owner of each of its rows."""

    table: Array
    owners: np.ndarray

    def merged(self, slots: int) -> Array:
        return merge(self.table, self.owners, slots)


def joined(parts: Sequence[Partials]) -> Partials:
    if len(parts) == 1:
        return parts[0]
    tables, owners = zip(*parts, strict=True)
    return Partials(arrays.library(tables[0]).concatenate(tables), np.concatenate(owners))


def usable_unit(magnitude: Array) -> Array:
    """What to divide by to bring values near 1. Zeros, infinities and NaN are left as they are."""
    return arrays.library(magnitude).where((magnitude > 0) & (magnitude < math.inf), magnitude, 1.0)


def merge(table: Array, owners: np.ndarray, slots: int) -> Array:
    """One row for each slot, from the rows that it owns. A slot that owns none is all zeros."""
    library, index, columns = arrays.library(table), arrays.indices(owners, table), list(table.T)

    def total(values: Array) -> Array:
        return arrays.totals(values, index, slots)

    with np.errstate(all="ignore"):
        count = total(columns[COUNT])
        share = columns[COUNT] / usable_unit(count)[index]
        unit = usable_unit(arrays.maxima(columns[RMS], index, slots))
        row_unit = unit[index]
        rms = library.sqrt(total((columns[RMS] / row_unit) ** 2 * share)) * unit
        merged = [count, rms]
        if len(columns) >= Depth.PEAK:
            merged.append(library.where(library.isnan(rms), rms, arrays.maxima(columns[PEAK], index, slots)))
        if len(columns) == Depth.ALL:
            mean = total(columns[MEAN] * share)
            offset = columns[MEAN] / row_unit - (mean / unit)[index]
            merged += [mean, library.sqrt(total(((columns[STD] / row_unit) ** 2 + offset**2) * share)) * unit]
    return library.stack(merged, 1)


def merge_tables(tables: Sequence[Array] | np.ndarray) -> Array:
    """Merge tables with the same slots, slot by slot."""
    if len(tables) == 1:
        return tables[0]
    slots, rows = len(tables[0]), arrays.library(tables[0]).concatenate(list(tables))
    return merge(rows, np.tile(np.arange(slots), len(tables)), slots)


def unscale(table: Array, scale: Tensor | None) -> Array:
    if scale is not None:
        with np.errstate(all="ignore"):
            table[:, RMS:] /= arrays.beside(scale, table)
    return table


def l2_norms(table: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return table[:, RMS] * np.sqrt(table[:, COUNT])


def total_norm(norms: np.ndarray) -> float:
    top = float(norms.max(initial=0.0))
    return top * float(np.linalg.norm(norms / top)) if 0 < top < np.inf else top
