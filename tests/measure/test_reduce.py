import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_gradwatch.measure import moments
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.reduce import reduce
from lightning_gradwatch.measure.samples import SAMPLE_SIZE, sample_of
from lightning_gradwatch.model.layout import Shards
from tests.support.reference import statistics

pytestmark = pytest.mark.usefixtures("either_path")
CPU = torch.device("cpu")
EXPONENTS = {
    torch.float16: (-6, 3),
    torch.bfloat16: (-36, 36),
    torch.float32: (-42, 36),
    torch.float64: (-300, 300),
    torch.complex64: (-36, 36),
}


def sums(tensors, depth=Depth.ALL):
    return reduce([0] * len(tensors), Shards.alike(tensors), depth, CPU).merged(1)[0].tolist()


def assert_true_sums(tensors):
    expected = statistics(tensors)
    count, rms, peak, mean, std = sums(tensors)
    assert count == pytest.approx(sum(tensor.numel() for tensor in tensors))
    assert rms == pytest.approx(expected["rms"], rel=2e-6, abs=0)
    assert peak == pytest.approx(expected["inf"], rel=1e-7, abs=0)
    assert mean == pytest.approx(expected["mean"], rel=1e-5, abs=1e-6 * expected["rms"])
    assert std == pytest.approx(expected["std"], rel=1e-5, abs=1e-14 * expected["rms"])
    assert sums(tensors, Depth.NORM)[moments.RMS] == pytest.approx(expected["rms"], rel=2e-6, abs=0)


@st.composite
def any_tensor(draw):
    dtype = draw(st.sampled_from(list(EXPONENTS)))
    shape = draw(st.lists(st.sampled_from([1, 2, 7, 64, 257]), max_size=3).filter(lambda s: math.prod(s) < 600_000))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = torch.randn(shape, dtype=wide, generator=generator) * draw(st.sampled_from([0, 1e-4, 1]))
    tensor = ((values + draw(st.sampled_from([0, 1, -3]))) * 10.0 ** draw(st.integers(*EXPONENTS[dtype]))).to(dtype)
    return tensor.transpose(0, -1) if shape and draw(st.booleans()) else tensor


@settings(max_examples=250, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(any_tensor(), min_size=1, max_size=3))
def test_any_shape_dtype_and_magnitude(tensors):
    assert_true_sums(tensors)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.full((3_000_001,), 0.1),
        lambda: torch.full((100,), 3000.0, dtype=torch.float16),
        lambda: torch.full((70_000,), 3e38),
        lambda: torch.randn(1000) * 1e-4 + 1,
        lambda: torch.randn(1, 1).expand(900, 900),
        lambda: torch.randn(8, 16, 64, 64).to(memory_format=torch.channels_last),
        lambda: torch.randn(900, 1200)[:, ::2],
        lambda: torch.sparse_coo_tensor([[0, 0, 3]], [1.0, 2.0, 4.0], (50,)),
        lambda: torch.eye(5).to_sparse_csr(),
        lambda: torch.randn(50).to(torch.float8_e4m3fn),
    ],
)
def test_tensors_that_fool_a_plain_norm(make):
    assert_true_sums([make()])


@pytest.mark.parametrize("depth", Depth)
@pytest.mark.parametrize("size", [5, 300_000])
def test_nan_and_inf_are_never_hidden(depth, size):
    ones, infinite, nan = torch.ones(3, size)
    infinite[-1], nan[-1] = -math.inf, math.nan
    assert sums([ones, infinite], depth)[1:3] == [math.inf] * (min(depth, 3) - 1)
    assert all(map(math.isnan, sums([infinite, nan, ones], depth)[1:]))


@pytest.mark.parametrize("size", [1000, 200_000])
def test_a_mean_that_cancels_is_still_exact(size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(0))
    values -= values.mean()
    assert sums([values])[moments.MEAN] == pytest.approx(values.double().mean().item(), rel=1e-5, abs=0)


def test_empty_and_integer_tensors_count_for_nothing():
    assert sums([torch.zeros(0, 3), torch.arange(4)]) == [0] * 5


def test_the_sums_of_two_half_batches_merge_into_those_of_the_batch():
    batch = torch.randn(64, 300) + torch.arange(64.0)[:, None]
    halves = torch.tensor([[sums([batch[:20]])], [sums([batch[20:]])]], dtype=torch.float64)
    expected = statistics([batch])
    assert moments.merge_tables(halves)[0].tolist() == pytest.approx(
        [batch.numel(), *(expected[measure] for measure in ("rms", "inf", "mean", "std"))], rel=1e-6
    )


@pytest.mark.parametrize(("shape", "dim"), [((512, 1024), 1), ((8, 64, 32, 32), 1), ((4, 50, 3000), 2)])
def test_a_sample_is_large_enough_and_covers_all_channels(shape, dim):
    channels = torch.arange(shape[dim]).view([-1 if at == dim else 1 for at in range(len(shape))]).expand(shape)
    for tensor in (channels, channels.contiguous()):
        sample, weight = sample_of(tensor, 1.0)
        assert len(sample) >= SAMPLE_SIZE
        assert len(sample.unique()) == shape[dim]
        assert weight * len(sample) == pytest.approx(tensor.numel())
