"""Merging the tables of several ranks, without starting any."""

import numpy as np
import pytest
import torch

from lightning_gradwatch.measure.kernels import accumulate
from lightning_gradwatch.measure.kernels.table import Depth, Table
from lightning_gradwatch.measure.totals import Merger, shares_above
from lightning_gradwatch.runtime.distributed import Ranks, read

CPU = torch.device("cpu")


@pytest.mark.parametrize("octaves", [3, 32, 40])
def test_a_share_holds_however_far_apart_the_ranks_values_are(octaves):
    """The bins wrap around every 32 octaves, so a rank's small values could pass for large ones."""
    merger, tables = Merger(Ranks(CPU, size=2), 0, ()), [Table(1, Depth.FULL, CPU) for _ in range(2)]
    for table, values in zip(tables, (torch.ones(10), torch.ones(30) / 2**octaves), strict=True):
        accumulate([values], [0], table)
    totals = merger.totals({"act": tables[0]}, [read(merger.parts({"act": table})) for table in tables])
    assert shares_above([totals["act"]], np.array([[0.2]])).tolist() == [[0.25]]
