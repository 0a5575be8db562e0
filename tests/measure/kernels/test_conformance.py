"""What every back end must give, against float64."""

import math

import numpy as np
import pytest
import torch

from lightning_gradwatch.history import bins
from lightning_gradwatch.measure.kernels import accumulate, window
from lightning_gradwatch.measure.kernels.spans import SAMPLE_SIZE, SMALL, sample_stride
from lightning_gradwatch.measure.kernels.table import BEYOND, COUNT, MEAN, PEAK, RMS, Depth, Table
from tests.support.reference import assert_true_row, statistics

FUSED = [torch.float32, torch.bfloat16, torch.float16]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape))).to(dtype)


def table_of(tensors, device, depth=Depth.FULL, **settings):
    table = Table(1, depth, device, **settings)
    accumulate([tensor.to(device) for tensor in tensors], [0] * len(tensors), table)
    return table


def share_above(table, threshold):
    moments = table.moments.cpu().double().numpy()
    counts = window.count_above([table.window.cpu().numpy()], moments[None, :, PEAK].copy(), np.full((1, 1), threshold))
    return (counts / moments[:, COUNT]).item()


ODD = {
    "constant": lambda **on: torch.full((300_001,), 0.1, **on),
    "squares overflow float16": lambda **on: torch.full((100,), 3000.0, dtype=torch.float16, **on),
    "the largest floats": lambda **on: torch.full((70_000,), 3e38, **on),
    "subnormal": lambda **on: (randn(500) * 1e-42).to(**on),
    "subnormal float16": lambda **on: (randn(500) * 1e-6).half().to(**on),
    "subnormal bfloat16": lambda **on: (randn(500) * 1e-39).bfloat16().to(**on),
    "huge float64": lambda **on: (randn(500).double() * 1e300).to(**on),
    "tiny float64": lambda **on: (randn(60_000).double() * 1e-300).to(**on),
    "nearly one": lambda **on: (randn(1000) * 1e-4 + 1).to(**on),
    "one but for the last bit": lambda **on: (randn(70_000) * 1e-7 + 1).to(**on),
    "an outlier comes first": lambda **on: torch.cat([torch.tensor([1e6]), randn(70_000)]).to(**on),
    "zeros": lambda **on: torch.zeros(70, **on),
    "one value": lambda **on: torch.tensor(-2.5, **on),
    "expanded": lambda **on: randn(30, 1).to(**on).expand(30, 900),
    "channels last": lambda **on: randn(2, 16, 64, 64).to(memory_format=torch.channels_last, **on),
    "transposed": lambda **on: randn(7, 1, 30, 5).to(**on)[2:].permute(2, 1, 3, 0),
    "transposed, with gaps": lambda **on: randn(30, 8).to(**on)[:, :5].T,
    "with gaps": lambda **on: randn(300, 400).to(**on)[:, ::2],
    "overlapping": lambda **on: randn(100).to(**on).unfold(0, 10, 3),
    "negated view": lambda **on: torch._neg_view(randn(9).to(**on) + 1),
    "complex": lambda **on: torch.complex(randn(60), randn(6, 10).flatten() + 3).to(**on).conj(),
    "sparse": lambda **on: torch.sparse_coo_tensor([[0, 0, 3]], [1.0, 2.0, 4.0], (50,), **on),
    "compressed rows": lambda **on: torch.eye(5, **on).to_sparse_csr(),
    "float8": lambda **on: randn(50).to(torch.float8_e4m3fn).to(**on),
}


@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("depth", Depth)
def test_tensors_that_fool_a_plain_norm(device, name, depth):
    tensor = ODD[name](device=device)
    assert_true_row(table_of([tensor], device, depth).moments[0], [tensor])


@pytest.mark.parametrize("dtype", FUSED, ids=str)
def test_every_misaligned_start_and_length(device, dtype):
    values = randn(9000, dtype=dtype).to(device)
    tensors = [values[start : start + size] for start in range(8) for size in (1, 3, 4096, 8200 + start)]
    table = Table(len(tensors), Depth.NORM, device)
    accumulate(tensors, range(len(tensors)), table)
    for row, tensor in zip(table.moments, tensors, strict=True):
        assert_true_row(row, [tensor])


@pytest.mark.parametrize("dtype", FUSED, ids=str)
@pytest.mark.parametrize("depth", Depth)
def test_nan_and_infinity_in_head_body_and_tail(device, dtype, depth):
    cases = [(bad, place) for bad in (math.nan, -math.nan, -math.inf) for place in (0, 1, 2000, -1)]
    tensors = [torch.ones(4200, dtype=dtype, device=device)[1:] for _ in range(len(cases) + 1)]
    for tensor, (bad, place) in zip(tensors, cases, strict=False):
        tensor[place] = bad
    table = Table(len(tensors), depth, device, found_inf=len(tensors))
    accumulate(tensors, range(len(tensors)), table)
    expected = [[abs(bad)] * 2 for bad, _ in cases] + [[1, 1]]
    np.testing.assert_allclose(table.moments[:, [RMS, PEAK]].cpu(), expected)
    assert table.found_inf.bool().tolist() == [True] * len(cases) + [False]


@pytest.mark.parametrize("depth", Depth)
@pytest.mark.parametrize("size", [5, 70_000])
def test_nothing_that_comes_later_hides_a_bad_value(device, depth, size):
    ones, infinite, nan = torch.ones(3, size, device=device)
    infinite[-1], nan[-1] = -math.inf, math.nan
    table = Table(2, depth, device)
    for row, tensor in ((0, ones), (0, infinite), (0, ones), (1, infinite), (1, nan), (1, infinite), (1, ones)):
        accumulate([tensor], [row], table)
    np.testing.assert_equal(table.moments[:, [RMS, PEAK]].cpu().numpy(), [[math.inf] * 2, [math.nan] * 2])


@pytest.mark.parametrize("size", [1000, 200_000])
def test_a_mean_that_cancels_is_still_exact(device, size):
    values = randn(size) - randn(size).mean()
    assert table_of([values], device).moments[0, MEAN].item() == pytest.approx(
        values.double().mean().item(), rel=1e-5, abs=0
    )


def test_empty_and_integer_tensors_count_for_nothing(device):
    assert not table_of([torch.zeros(0, 3), torch.arange(4)], device).moments.any()


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors(device, layout):
    parts = [randn(1, 2), randn(7, 2)]
    assert_true_row(table_of([torch.nested.nested_tensor(parts, layout=layout)], device).moments[0], parts)


def test_calls_lists_dtypes_and_rows_add_up(device):
    tensors = [
        randn(40_000) + 5,
        randn(30, dtype=torch.float64),
        randn(7, dtype=torch.bfloat16) * 9,
        randn(7),
        randn(8),
    ]
    table, rows = Table(3, Depth.FULL, device), [2, 2, 0, 2, 0]
    accumulate([tensor.to(device) for tensor in tensors], rows, table)
    accumulate([tensors[0].to(device) * -2], [2], table, multiplicities=[3.0])
    assert_true_row(table.moments[0], [tensors[2], tensors[4]])
    assert not table.moments[1].any()
    assert_true_row(table.moments[2], [tensors[0], tensors[1], tensors[3], *[tensors[0] * -2] * 3])


def test_the_tables_of_two_half_batches_merge_into_that_of_the_batch(device):
    batch = randn(64, 30) * torch.arange(64.0)[:, None].square()
    first, second, whole = (table_of([part], device, histograms=True) for part in (batch[:20], batch[20:], batch))
    first.add_rows(second)
    for part in ("moments", "window", "histograms"):
        torch.testing.assert_close(getattr(first, part), getattr(whole, part), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("factor", [1e-12, 1e-3, 1, 1e3, 1e12])
@pytest.mark.parametrize("size", [1e-26, 1, 1e22])
def test_a_share_holds_whichever_way_the_scale_moves_between_calls(device, factor, size):
    tensors = [randn(3000) * size, randn(1000).relu() * size * factor]
    table, expected = Table(1, Depth.FULL, device), statistics(tensors)
    for tensor in tensors:
        accumulate([tensor.to(device)], [0], table)
    assert 1 - share_above(table, 0.01 * expected["rms"]) == pytest.approx(expected["near_zero"], abs=0.002)


def test_a_lone_value_is_on_the_right_side_of_a_threshold(device):
    table = table_of([torch.tensor([0.0, -0.3, 100.0, 7.0])], device)
    assert [share_above(table, threshold) for threshold in (1e-30, 0.2999, 0.3001, 99.9, 200.0)] == [
        0.75,
        0.75,
        0.5,
        0.25,
        0,
    ]


def test_histograms_and_limits_with_a_scale(device):
    values = torch.cat([randn(3000) * 5, torch.tensor([0, 1e-30, 3e30, 6, -math.inf, math.nan])])
    settings = {"histograms": True, "scale": torch.tensor(3.0), "limits": torch.tensor([[-1.0, 2.0]])}
    table, true = table_of([values], device, **settings), values.double().numpy() / 3
    finite = true[np.isfinite(true)].clip(max=bins.EDGES[-1])
    assert table.histograms[0].tolist() == [*np.histogram(finite, bins.EDGES)[0], 2]
    table = table_of([values[:-2]], device, **settings)
    assert_true_row(table.moments[0], [values[:-2].double() / 3])
    assert table.moments[0, BEYOND].item() == pytest.approx(((finite <= -1) | (finite >= 2)).mean())


@pytest.mark.parametrize(("shape", "dim"), [((128, 1024), 1), ((2, 64, 32, 32), 1), ((50, 3000), 1)])
def test_a_sample_is_large_enough_and_covers_all_channels(device, shape, dim):
    channels = torch.arange(shape[dim]).view([-1 if at == dim else 1 for at in range(len(shape))]).expand(shape)
    size, stride = channels.numel(), sample_stride(channels.numel())
    assert size > SMALL and size / stride >= SAMPLE_SIZE
    assert len(channels.flatten()[::stride].unique()) == shape[dim]
    table = table_of([(channels % 4 == 1).float()], device, histograms=True)
    assert share_above(table, 0.5) == pytest.approx(0.25, abs=0.005)
    assert table.histograms.sum().item() == pytest.approx(size)


def test_the_same_values_give_the_same_bits(device):
    """Replicas under tensor parallelism are known by that."""
    values = randn(100_000)
    assert torch.equal(table_of([values], device).moments, table_of([values.clone()], device).moments)


@pytest.mark.parametrize("values", [[1.1, 1.22], [1.2] * 500, [1.2 + at / 2e4 for at in range(500)]], ids=len)
def test_two_values_or_a_tight_cluster_in_one_bin(device, values):
    table = table_of([torch.tensor(values)], device)
    for threshold in (1.05, 1.15, 1.21, 1.3, 1.45):
        assert share_above(table, threshold) == pytest.approx(np.mean(np.array(values) > threshold), abs=0.005)
