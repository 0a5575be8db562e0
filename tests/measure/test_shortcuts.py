"""The guard's quick ways on the CPU, which sort tensors by shape alone."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_gradwatch.measure import moments, shortcuts
from lightning_gradwatch.measure.bundle import CPU_CHUNK, CPU_STACK
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.reduce import reduce
from lightning_gradwatch.measure.sorter import Sorter
from lightning_gradwatch.model.layout import Shards
from tests.support.reference import statistics

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


def norms(tensors, sorter=None):
    rows = reduce(range(len(tensors)), Shards.alike(tensors), Depth.NORM, torch.device("cpu"), sorter=sorter)
    return moments.l2_norms(rows.merged(len(tensors))).tolist()


def surely_finite(tensors, sorter=None):
    return shortcuts.surely_finite(tensors, sorter or Sorter())


def left_over(tensors, sorter=None):
    return shortcuts.cpu_norms(range(len(tensors)), Shards.alike(tensors), sorter or Sorter())[1]


def assert_true_norms(tensors, sorter=None):
    expected = [0 if tensor is None or not tensor.numel() else statistics([tensor])["l2"] for tensor in tensors]
    assert norms(tensors, sorter) == pytest.approx(expected, rel=2e-6, abs=0)


@pytest.mark.parametrize("dtypes", itertools.permutations(FLOATS, 2), ids=str)
def test_norms_of_one_shape_and_two_dtypes(dtypes):
    generator = torch.Generator().manual_seed(0)
    assert_true_norms([torch.randn(4, 16, dtype=dtype, generator=generator) for dtype in dtypes])


def test_ordinary_norms_beside_those_that_need_another_way():
    values = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    odd = [values * 1e25, values * 1e-25, values.double() * 1e200, values * 0, None, torch.ones(257), values.T]
    assert_true_norms([values, *odd, values + 1])
    assert_true_norms([values, values.to_sparse(), values.to_sparse_csr()])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_a_nested_tensor_leaves_the_others_checked(layout):
    nested = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(7, 2)], layout=layout)
    assert norms([nested, torch.ones(9)]) == pytest.approx([4, 3])
    assert not surely_finite([torch.ones(9), nested * math.nan])


KINDS = [
    None,
    *(torch.ones(shape) for shape in [(), (0,), (1,), (4,), (6,), (2, 2), (3, 2), (2**13 + 16,)]),
    torch.ones(4, dtype=torch.complex64),
    torch.ones(4).to_sparse(),
]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(range(len(KINDS)))), min_size=1, max_size=6))
def test_a_remembered_order_never_outlasts_a_change_of_the_tensors(changes):
    tensors, for_norms, for_sums = [KINDS[kind] for kind in (4, 4, 4, 1, 1, 0)], Sorter(), Sorter()
    for place, kind in [(0, 4), *changes]:
        tensors[place] = KINDS[kind]
        assert_true_norms([t if t is None else t * (2 + at) for at, t in enumerate(tensors)], for_norms)
        present = [torch.ones(4) if tensor is None else tensor for tensor in tensors]
        if present[place].numel():
            present[place] = present[place] * math.nan
            assert not surely_finite(present, for_sums)


def test_the_quick_way_comes_back_after_a_change():
    tensors, sorter = [torch.ones(4), torch.ones(4), torch.ones(4)], Sorter()
    assert left_over(tensors, sorter) == []
    tensors[1] = None
    assert [left_over(tensors, sorter) for _ in range(2)] == [[0, 1, 2], []]


@pytest.mark.parametrize("size", [2 * CPU_CHUNK, 16 * 5001])
def test_a_tensor_of_many_strips_is_left_to_be_reduced_in_chunks(size):
    assert left_over([torch.ones(size)]) == [0]
    assert_true_norms([torch.ones(size)])


def test_more_alike_tensors_than_one_stack_holds():
    tensors = [torch.full((64, 64), 1.0 + at) for at in range(2 * CPU_STACK // 64**2 + 1)]
    assert norms(tensors) == pytest.approx([64.0 * (1 + at) for at in range(len(tensors))], rel=2e-6)
    assert left_over(tensors) == []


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
