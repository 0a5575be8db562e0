"""The guard's quick ways on the CPU, which sort tensors by shape alone."""

import itertools
import math

import pytest
import torch

from lightning_gradwatch.measure import moments
from lightning_gradwatch.measure.bundle import CPU_CHUNK, CPU_STACK
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.reduce import reduce
from lightning_gradwatch.measure.shortcuts import cpu_norms, surely_finite
from tests.support.reference import statistics

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


def norms(tensors):
    shards = [None if tensor is None else (tensor, 1.0) for tensor in tensors]
    table = reduce(range(len(tensors)), shards, Depth.NORM, torch.device("cpu")).merged(len(tensors))
    return moments.l2_norms(table).tolist()


def assert_true_norms(tensors):
    expected = [0 if tensor is None else statistics([tensor])["l2"] for tensor in tensors]
    assert norms(tensors) == pytest.approx(expected, rel=2e-6, abs=0)


@pytest.mark.parametrize("dtypes", itertools.permutations(FLOATS, 2), ids=str)
def test_norms_of_one_shape_and_two_dtypes(dtypes):
    generator = torch.Generator().manual_seed(0)
    assert_true_norms([torch.randn(4, 16, dtype=dtype, generator=generator) for dtype in dtypes])


def test_ordinary_norms_beside_those_that_need_another_way():
    values = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    odd = [values * 1e25, values * 1e-25, values.double() * 1e200, values * 0, None, torch.ones(257), values.T]
    assert_true_norms([values, *odd, values + 1])
    assert_true_norms([values, values.to_sparse(), values.to_sparse_csr()])


def test_a_jagged_tensor_leaves_the_others_checked():
    jagged = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(7, 2)], layout=torch.jagged)
    assert norms([jagged, torch.ones(9)]) == pytest.approx([4, 3])
    assert not surely_finite([torch.ones(9), jagged * math.nan])


@pytest.mark.parametrize("size", [2 * CPU_CHUNK, 16 * 5001])
def test_a_tensor_of_many_strips_is_left_to_be_reduced_in_chunks(size):
    assert cpu_norms([0], [(torch.ones(size), 1.0)])[1] == [0]
    assert_true_norms([torch.ones(size)])


def test_more_alike_tensors_than_one_stack_holds():
    tensors = [torch.full((64, 64), 1.0 + at) for at in range(2 * CPU_STACK // 64**2 + 1)]
    assert norms(tensors) == pytest.approx([64.0 * (1 + at) for at in range(len(tensors))], rel=2e-6)
    assert cpu_norms(range(len(tensors)), [(tensor, 1.0) for tensor in tensors])[1] == []


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("beside", [*FLOATS, torch.int64, torch.bool], ids=str)
def test_a_bad_value_is_not_vouched_for_beside_any_dtype(beside, shape, bad):
    for dtype in FLOATS:
        pair = [torch.ones(shape, dtype=beside), torch.full(shape, bad, dtype=dtype)]
        assert not surely_finite(pair)
        assert not surely_finite(pair[::-1])


def test_a_bad_value_is_found_in_any_stack_or_chunk():
    many, large = list(torch.ones(2 * CPU_STACK // 1024 + 2, 1024)), torch.ones(2 * CPU_CHUNK + 1)
    for tensor in (many[0], many[len(many) // 2], many[-1], large):
        tensor[-1] = math.nan
        assert not surely_finite([*many, large])
        tensor[-1] = 1
    assert surely_finite([*many, large])


def test_a_counter_beside_an_optimizers_step_takes_the_quick_way():
    assert surely_finite([torch.tensor(3), torch.tensor(3.0), torch.ones(2, dtype=torch.bool), torch.zeros(0)])
