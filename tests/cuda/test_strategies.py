"""Two ranks on NCCL in 16 bits. `tests/integrations/test_distributed.py` has float32."""

import numpy as np
import pytest
import torch

from tests.cuda.sixteen_bits import BAD, PRECISIONS, has
from tests.integrations.distributed_run import Net
from tests.support.ranks import run_on_loopback, torchrun
from tests.support.reference import Reference, statistics
from tests.support.runs import assert_identical, data, fit


@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp2", "zero-1", "zero-2", "zero-3"])
def test_true_numbers_an_unchanged_run_and_a_skip(name, tmp_path):
    if name.startswith("zero"):
        pytest.importorskip("deepspeed")
    run_on_loopback(tmp_path, *torchrun(), "-m", "tests.cuda.sixteen_bits", name)
    for precision in (each for each in PRECISIONS if has(name, each)):
        first, second = (torch.load(f"{precision}.{rank}.pt", "cpu", weights_only=False) for rank in (0, 1))
        for rank in (first, second):
            assert [(each.step, each.action) for each in rank["incidents"]] == [(BAD, "skipped")], precision
            assert_identical(rank["states"][:BAD], rank["unwatched"])
            assert_identical(rank["states"][BAD], rank["states"][BAD - 1])
        # Until a scaler has found its scale, the weights are the first ones.
        step = np.isfinite(first["history"]["grad_l2"].values).all(1).argmax()
        batch = data(BAD).dataset[first["history"]["grad_l2"].steps[step]]
        fit(Net(), iter([batch]), reference := Reference(), precision="64-true")
        for source in ("grad", "weight", "act", "act_grad"):
            series, seen = first["history"][f"{source}_l2"], reference.seen[source][0]
            expected = [statistics(seen[layer])["l2"] for layer in series.layers]
            at = series.steps.tolist().index(first["history"]["grad_l2"].steps[step])
            assert series.values[at] == pytest.approx(expected, rel=0.05), (precision, source)
