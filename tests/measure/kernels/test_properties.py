import math

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_gradwatch.measure.kernels.table import Depth
from tests.measure.kernels.test_conformance import table_of
from tests.support.reference import assert_true_row

EXPONENTS = {
    torch.float16: (-6, 3),
    torch.bfloat16: (-36, 36),
    torch.float32: (-42, 36),
    torch.float64: (-300, 300),
    torch.complex64: (-36, 36),
}


@st.composite
def any_tensor(draw, most):
    dtype = draw(st.sampled_from(list(EXPONENTS)))
    shape = draw(st.lists(st.sampled_from([1, 2, 7, 64, 257]), max_size=3).filter(lambda s: math.prod(s) < most))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = torch.randn(shape, dtype=wide, generator=generator) * draw(st.sampled_from([0, 1e-4, 1]))
    tensor = ((values + draw(st.sampled_from([0, 1, -3]))) * 10.0 ** draw(st.integers(*EXPONENTS[dtype]))).to(dtype)
    return tensor.transpose(0, -1) if shape and draw(st.booleans()) else tensor


def test_any_shape_dtype_and_magnitude(device, request):
    examples, most = (30, 2000) if "triton" in request.node.name else (250, 600_000)  # the interpreter is slow

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(st.lists(any_tensor(most), min_size=1, max_size=3))
    def check(tensors):
        for depth in Depth:
            assert_true_row(table_of(tensors, device, depth).moments[0], tensors)

    check()
