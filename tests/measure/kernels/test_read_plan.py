"""A plan that is kept from step to step must read each list as it is now."""

import pytest
import torch

from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.kernels.table import COUNT, Depth
from lightning_gradwatch.measure.read_plan import ReadPlan
from lightning_gradwatch.runtime.layout import Shards
from tests.measure.kernels.test_conformance import randn
from tests.support.reference import assert_true_row

CHANGES = {
    "values": lambda t: t.mul_(3),
    "address": lambda t: t * 3,
    "dtype": lambda t: t.bfloat16(),
    "size": lambda t: t[:2],
    "order": lambda t: t.T.contiguous().T,
    "expanded": lambda t: t[:1].expand_as(t),
    "gaps": lambda t: torch.cat([t, -t], 1)[:, ::2],
    "negated": lambda t: torch._neg_view(t + 1),
    "negated at its address": lambda t: torch._neg_view(t.add_(1)),
    "sparse": lambda t: t.relu().to_sparse(),
    "host": lambda t: t.cpu() * 3,
}


def read(plan, tensors, device):
    return Accumulator(3, Depth.FULL).add_all(Shards.alike(tensors), [0, 1, 2], plan).merged(device).moments.cpu()


@pytest.mark.parametrize("change", CHANGES)
def test_after_any_change(device, change):
    if change == "sparse" and device.type not in ("cpu", "cuda"):
        pytest.skip("this device has no sparse tensors")
    plan, first, second = ReadPlan(), randn(5).to(device), randn(4, 6).to(device)
    for step in range(3):
        second = CHANGES[change](second) if step == 1 else second
        moments = read(plan, [first, None, second], device)
        assert_true_row(moments[0], [first.cpu()])
        assert_true_row(moments[2], [second.cpu().to_dense().resolve_neg()])
        assert moments[1, COUNT] == 0


@pytest.mark.parametrize("offset", [0, 2])
def test_a_tensor_whose_storage_was_freed_is_not_planned(offset):
    plan, tensors = ReadPlan(), [randn(5), randn(9)[offset:]]
    assert plan.launches(Shards.alike(tensors), [0, 1]) is not None
    tensors[1].untyped_storage().resize_(0)
    assert plan.launches(Shards.alike(tensors), [0, 1]) is None
