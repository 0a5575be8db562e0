"""Tables on the host, merged over all ranks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.history.bins import NONFINITE_BIN
from lightning_gradwatch.measure.kernels import window
from lightning_gradwatch.measure.kernels.table import COUNT, PEAK, RMS, Table, merge
from lightning_gradwatch.runtime.devices import to_device, wide_dtype
from lightning_gradwatch.runtime.distributed import Ranks, Received, read

# Bins are a hundred times the size of moments. Beyond this many bytes from all ranks together, they are not gathered
# but added up on the way, which takes a collective of its own.
MOST_GATHERED = 2**24
_BINS = ("window", "histograms")


class Totals(NamedTuple):
    """What all ranks together added to each row. The fields are those of ``Table``."""

    moments: np.ndarray
    window: np.ndarray | None = None
    histograms: np.ndarray | None = None

    @property
    def present(self) -> np.ndarray:
        return self.moments[:, COUNT] > 0

    @property
    def l2(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.moments[:, RMS] * np.sqrt(self.moments[:, COUNT])

    def counts(self) -> np.ndarray | None:
        """The histograms as they are stored, if there are any."""
        if self.histograms is None or not self.present.any():
            return None
        counts = self.histograms.astype(np.float32)
        # A sample can miss the one bad value, which must not be hidden.
        counts[:, NONFINITE_BIN] = np.maximum(counts[:, NONFINITE_BIN], ~np.isfinite(self.moments[:, RMS]))
        return counts


def shares_above(tables: Sequence[Totals], thresholds: np.ndarray) -> np.ndarray:
    """For each table and row, the estimated share of its values with a magnitude above its threshold."""
    moments = np.array([own.moments for own in tables])
    windows = [own.window for own in tables if own.window is not None]
    counts = window.count_above(windows, moments[..., PEAK].copy(), thresholds)
    with np.errstate(all="ignore"):
        return np.minimum(counts / moments[..., COUNT], 1)


def merged_moments(by_rank: Sequence[np.ndarray]) -> np.ndarray:
    if len(by_rank) == 1:
        return by_rank[0].astype(float, copy=False)
    rows = len(by_rank[0])
    owners = torch.from_numpy(np.tile(np.arange(rows), len(by_rank)))
    return merge(torch.from_numpy(np.concatenate(by_rank, dtype=float)), owners, rows).numpy()


class Merger:
    """Merges one step's tables over the ranks.

    Args:
        ranks: The ranks of the run.
        bin_bytes: The most that one rank's bins can take. It must be the same on every rank.
        per_batch: The tables whose values may be replicas on the ranks that work on one batch.
    """

    def __init__(self, ranks: Ranks, bin_bytes: int, per_batch: Sequence[str]) -> None:
        self._ranks, self._per_batch = ranks, per_batch
        self._gathers_bins = ranks.size == 1 or ranks.size * bin_bytes <= MOST_GATHERED

    def parts(self, tables: Mapping[str, Table]) -> dict[str, Tensor]:
        """What this rank has to send."""
        fields = ("moments", *_BINS) if self._gathers_bins else ("moments",)
        parts = {f"{name}.{field}": getattr(table, field) for name, table in tables.items() for field in fields}
        return {name: part for name, part in parts.items() if part is not None}

    def totals(self, tables: Mapping[str, Table], by_rank: Sequence[Received]) -> dict[str, Totals]:
        """The totals of the tables that every rank sent. Every rank must call it."""
        totals: dict[str, Totals] = {}
        to_add: dict[tuple[str, str], Tensor] = {}
        for name, table in tables.items():
            if not all(f"{name}.moments" in parts for parts in by_rank):
                continue
            if len(by_rank) == 1:
                own_bins = (by_rank[0].get(f"{name}.{field}") for field in _BINS)
                totals[name] = Totals(merged_moments([by_rank[0][f"{name}.moments"]]), *own_bins)
                continue
            stack = np.array([parts[f"{name}.moments"] for parts in by_rank], float)
            if name in self._per_batch:
                stack[:, :, COUNT] *= _is_first_copy(stack, self._ranks.tensor_parallel)
            moments, sums = merged_moments(list(stack)), {}
            for field in (field for field in _BINS if getattr(table, field) is not None):
                if self._gathers_bins:
                    each = (torch.from_numpy(parts[f"{name}.{field}"]) for parts in by_rank)
                    aligned = (_aligned(field, bins, own, moments) for bins, own in zip(each, stack, strict=True))
                    sums[field] = sum(bins.numpy() for bins in aligned)
                else:
                    to_add[name, field] = _aligned(field, getattr(table, field), stack[self._ranks.rank], moments)
            totals[name] = Totals(moments, **sums)  # type: ignore[arg-type]
        if to_add:
            flat = self._ranks.sum(torch.cat([bins.float().flatten() for bins in to_add.values()]))
            added = np.split(read({"bins": flat})["bins"], np.cumsum([bins.numel() for bins in to_add.values()]))
            for ((name, field), bins), values in zip(to_add.items(), added, strict=False):
                totals[name] = totals[name]._replace(**{field: values.reshape(bins.shape)})
        return totals


def _aligned(field: str, bins: Tensor, own: np.ndarray, merged: np.ndarray) -> Tensor:
    """One rank's bins, ready to be added to the others'."""
    columns = torch.from_numpy(np.array([own[:, COUNT] > 0, own[:, PEAK], merged[:, PEAK]]))
    counts, old_peaks, new_peaks = to_device(columns, bins.device, wide_dtype(bins.device))
    if field == "window":
        return window.slid(bins, old_peaks, new_peaks).mul_(counts[:, None, None])
    return bins * counts[:, None]


def _is_first_copy(stack: np.ndarray, tensor_parallel: int) -> np.ndarray:
    """For each rank and row, whether its values are more than a repeat of the first rank's with the same batch.

    Under tensor parallelism a plain output may be a shard or a replica, and nothing on it says which. Replicas give
    the same moments to the last bit.
    """
    groups = stack.reshape(-1, tensor_parallel, *stack.shape[1:])
    repeats = ((groups == groups[:, :1]) | (np.isnan(groups) & np.isnan(groups[:, :1]))).all(-1)
    repeats[:, 0] = False
    return ~repeats.reshape(len(stack), -1)
