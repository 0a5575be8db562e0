"""From merged partial sums to the statistics of a row."""

import numpy as np

from lightning_gradwatch.measure import moments, tally
from lightning_gradwatch.records.bins import NONFINITE_BIN
from lightning_gradwatch.records.row import Column, Flag


def first_copies(tables: np.ndarray, tensor_parallel: int) -> np.ndarray:
    """For each rank and slot, 0 if its values only repeat those of the first rank with the same batch, and else 1.

    Under tensor parallelism a plain output may be a shard or a replica, and nothing on it says which. Replicas give
    the same partial sums to the last bit.
    """
    stack = tables.reshape(-1, tensor_parallel, *tables.shape[1:])
    repeats = ((stack == stack[:, :1]) | (np.isnan(stack) & np.isnan(stack[:, :1]))).all(-1)
    repeats[:, 0] = False
    return (~repeats).reshape(len(tables), -1).astype(float)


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
            "abs_mean": np.where(finite, sums[:, tally.MAGNITUDE] / sums[:, tally.SEEN], rms),
            "near_zero": np.where(finite, sums[:, tally.ZEROS] / sums[:, tally.SEEN], np.nan),
        }
        columns = {f"{source}_{measure}": Column.where(present, column) for measure, column in values.items()}
        if source == "act":
            bounded = sums[:, tally.BOUNDED]
            columns["act_saturated"] = Column.where(bounded > 0, sums[:, tally.SATURATED] / bounded)
    return columns


def with_nonfinite_counted(counts: np.ndarray, table: np.ndarray) -> np.ndarray:
    """At least one, wherever the exact sums saw a value that the sample missed."""
    counts[:, NONFINITE_BIN] = np.maximum(counts[:, NONFINITE_BIN], ~np.isfinite(table[:, moments.RMS]))
    return counts.astype(np.float32)


def update_ratios(changes: np.ndarray, weights: np.ndarray, flags: np.ndarray) -> Column:
    # A layer that waits for another optimizer's turn has no update to speak of. A frozen one has none at all.
    could_step = Flag.IN_OPTIMIZER | Flag.TRAINABLE
    waits = (flags & (could_step | Flag.STEPPED).value) == could_step.value
    size = moments.l2_norms(weights)
    with np.errstate(all="ignore"):
        return Column.where(~waits & (size != 0), moments.l2_norms(changes) / size)
