"""Which kernel is used, and what happens when it cannot be."""

import pytest
import torch

from lightning_gradwatch import GradWatchWarning
from lightning_gradwatch.measure.kernels import accumulate, choice, cpu
from lightning_gradwatch.measure.kernels.spans import spans_of
from lightning_gradwatch.measure.kernels.table import Depth, Table
from tests.measure.kernels.test_conformance import randn, table_of
from tests.support.backends import CPU, use_backend
from tests.support.reference import assert_true_row
from tests.support.runs import python


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(choice, "_chosen", {})


def test_each_kernel_passes_its_own_check(device):
    if kernel := choice.kernel_for(device):
        choice._check(kernel, device)
    assert_true_row(table_of([randn(9)], device).moments[0], [randn(9)])


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("fault", ["does not compile", "drops a value", "drops a NaN"])
def test_a_kernel_that_fails_or_is_wrong_costs_one_warning(fault, monkeypatch):
    def faulty(spans, table, add=cpu.add_many):
        if fault == "does not compile":
            raise OSError("no compiler")
        spans = spans.copy()
        spans["size"] -= fault == "drops a value"
        add(spans, table)
        table.moments.nan_to_num_()

    monkeypatch.setattr(cpu, "add_many", faulty)
    with pytest.warns(GradWatchWarning, match="could not use its numba kernel.*plain torch") as warned:
        tables = [table_of([randn(9)], CPU) for _ in range(2)]
    assert len(warned) == 1
    assert_true_row(tables[0].moments[0], [randn(9)])


@pytest.mark.usefixtures("first_use")
def test_without_the_package_the_reference_serves_in_silence(monkeypatch):
    monkeypatch.setitem(choice.FUSED, "cpu", ("not_installed", "cpu"))
    assert choice.kernel_for(CPU) is None


@pytest.mark.usefixtures("first_use")
def test_the_check_holds_under_the_users_defaults_and_draws_no_random_number():
    before = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert choice.kernel_for(CPU) is cpu
    assert torch.equal(torch.get_rng_state(), before)


def test_large_tensors_are_shared_among_torchs_threads(monkeypatch):
    monkeypatch.setattr(cpu, "_LEAST_FOR_A_THREAD", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    calls, add_spans = [], cpu._add_spans
    monkeypatch.setattr(
        cpu, "_add_spans", lambda spans, *rest: (calls.append(spans["size"].sum()), add_spans(spans, *rest))
    )
    tensors, table = [randn(200_001), randn(5), randn(70_000) / 0], Table(4, Depth.FULL, CPU, True, found_inf=3)
    choice.kernel_for(CPU)
    calls.clear()
    accumulate(tensors, [3, 3, 1], table)
    assert calls == pytest.approx([90_000] * 3, rel=0.1)
    assert_true_row(table.moments[3], tensors[:2])
    assert table.histograms.sum(1).tolist() == pytest.approx([0, 70_000, 0, 200_006])
    assert table.found_inf.tolist() == [0, 0, 1]


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.heavy), 90])
def test_triton_compiles_with_wide_loads_and_keeps_subnormals(architecture):
    pytest.importorskip("triton")
    result = python("-m", "tests.measure.kernels.compile_for_cuda", architecture, env={"TRITON_INTERPRET": "0"})
    assert result.stdout.splitlines() == ["True False"] * 4, result.stderr


def test_tritons_plan_is_uploaded_only_when_it_changes(monkeypatch):
    use_backend("triton", monkeypatch)
    from lightning_gradwatch.measure.kernels import cuda

    plans, tensors = [], [torch.ones(5), torch.ones(7), torch.ones(7)]
    monkeypatch.setattr(cuda, "_launch", lambda kernel, programs, work, table: plans.append(work[0]))
    for read in (tensors[:2], tensors[:2], tensors[::2]):
        cuda.add_many(spans_of(read, [0, 1], [0, 1], [1.0, 1.0])[0], Table(2, Depth.NORM, torch.device("cpu")))
    assert plans[0] is plans[1]
    assert plans[2][:, 0].tolist() == [tensors[0].data_ptr(), tensors[2].data_ptr()]
