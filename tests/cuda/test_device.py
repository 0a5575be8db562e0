"""Streams, waits, and sizes that only a real device has."""

import math
import warnings
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn

from lightning_gradwatch import GradWatch
from lightning_gradwatch.measure.kernels import accumulate
from lightning_gradwatch.measure.kernels.table import COUNT, PEAK, RMS, Depth, Table
from tests.support.reference import Reference, assert_true_row
from tests.support.runs import Manual, Memory, Regressor, data, fit

CUDA = torch.device("cuda", 0)


class Waits(L.Callback):
    """Counts how often each batch waits for the device."""

    def __init__(self, caught):
        self.caught, self.marks = caught, []

    def on_train_batch_start(self, *_):
        torch.cuda.set_sync_debug_mode("warn")
        self.marks.append(sum("synchronizing" in str(warning.message) for warning in self.caught))

    def on_train_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("make", [Regressor, Manual])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_one_wait_on_a_plain_step_and_two_on_a_measured_one(make, precision):
    def waits(*callbacks):
        module = make(optimizer=partial(torch.optim.AdamW, fused=True), loss=lambda a, b: (a - b).square().mean() / 99)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(module, data(10), counter := Waits(caught), *callbacks, precision=precision, logger=Memory())
        return torch.tensor(counter.marks).diff()

    assert (waits(GradWatch(every_n_steps=3, histograms=True)) - waits()).tolist()[3:] == [1, 1, 2, 1, 1, 2]


class OnTwoStreams(nn.Module):
    """The side stream is held up, so whatever does not wait for it reads too early."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right, self.stream = nn.Linear(6, 3), nn.Linear(6, 3), torch.cuda.Stream()

    def forward(self, x):
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(50_000_000)
            right = self.right(x)
            right.register_hook(lambda _: torch.cuda._sleep(50_000_000))
        left = self.left(x)
        torch.cuda.current_stream().wait_stream(self.stream)
        return left + right


def test_layers_that_run_on_a_side_stream():
    for callback in (reference := Reference(), watch := GradWatch(every_n_steps=1)):
        fit(Regressor(OnTwoStreams()), data(3), callback)
    reference.check(watch.history)


@pytest.mark.parametrize("depth", Depth)
@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_tensor_of_more_values_than_an_int32_counts(depth, in_a_list):
    values, table = torch.ones(2**31 + 1001, dtype=torch.bfloat16, device=CUDA), Table(2, depth, CUDA)
    values[-1] = 2**16
    accumulate([values, values[:5]][: 1 + in_a_list], [0, 1][: 1 + in_a_list], table)
    expected = [len(values), math.sqrt((len(values) - 1 + 2**32) / len(values)), 2**16]
    assert table.moments[0, [COUNT, RMS, PEAK]].tolist() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("depth", Depth)
def test_thousands_of_programs_merge_without_a_race(depth):
    torch.manual_seed(0)
    tensors = [torch.randn(size, device=CUDA) * size for size in (20_000_000, 3, 70_000, 5_000_000, 40_000)]
    tables = [Table(3, depth, CUDA) for _ in range(200)]
    for table in tables:
        accumulate(tensors, [0, 1, 1, 0, 1], table)
        accumulate(tensors[3:4], [2], table)
    assert all(torch.equal(table.moments, tables[0].moments) for table in tables)
    assert depth is Depth.NORM or all(torch.equal(table.window, tables[0].window) for table in tables)
    assert_true_row(tables[0].moments[1], [tensors[1], tensors[2], tensors[4]])
    assert_true_row(tables[0].moments[2], tensors[3:4])
