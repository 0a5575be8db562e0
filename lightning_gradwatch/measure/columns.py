"""From merged partial sums to the statistics of a row."""

import numpy as np
from torch import Tensor

from lightning_gradwatch.measure import moments, samples
from lightning_gradwatch.records.bins import NONFINITE_BIN
from lightning_gradwatch.records.row import Column


def first_copies(tables: Tensor, tensor_parallel: int) -> Tensor:
    """For each rank and slot, 0 if its values only repeat those of the first rank with the same batch, and else 1.

    Under tensor parallelism a plain output may be a shard or a replica, and nothing on it says which. Replicas give
    the same partial sums to the last bit.
    """
    stack = tables.unflatten(0, (-1, tensor_parallel))
    repeats = ((stack == stack[:, :1]) | (stack.isnan() & stack[:, :1].isnan())).all(-1)
    repeats[:, 0] = False
    return (~repeats).flatten(0, 1).to(stack.dtype)


def source_columns(source: str, table: np.ndarray, sums: np.ndarray) -> dict[str, Column]:
    present = table[:, moments.COUNT] > 0
    rms = table[:, moments.RMS]
    finite = np.isfinite(rms)  # a sample can miss the one bad value, which must not be hidden
    with np.errstate(all="ignore"):
        values = {
            "l2": moments.l2_norms(table),
            "inf": table[:, moments.PEAK],
            "rms": rms,
            "mean": table[:, moments.MEAN],
            "std": table[:, moments.STD],
            "abs_mean": np.where(finite, sums[:, samples.MAGNITUDE] / sums[:, samples.SEEN], rms),
            "near_zero": np.where(finite, sums[:, samples.ZEROS] / sums[:, samples.SEEN], np.nan),
        }
        columns = {f"{source}_{measure}": Column.where(present, column) for measure, column in values.items()}
        if source == "act":
            bounded = sums[:, samples.BOUNDED]
            columns["act_saturated"] = Column.where(bounded > 0, sums[:, samples.SATURATED] / bounded)
    return columns


def with_nonfinite_counted(counts: np.ndarray, table: np.ndarray) -> np.ndarray:
    """At least one, wherever the exact sums saw a value that the sample missed."""
    counts[:, NONFINITE_BIN] = np.maximum(counts[:, NONFINITE_BIN], ~np.isfinite(table[:, moments.RMS]))
    return counts.astype(np.float32)


def update_ratios(changes: np.ndarray, weights: np.ndarray, applies: np.ndarray) -> Column:
    size = moments.l2_norms(weights)
    with np.errstate(all="ignore"):
        return Column.where(applies & (size != 0), moments.l2_norms(changes) / size)
