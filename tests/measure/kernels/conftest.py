import pytest

from tests.support.backends import use_backend


@pytest.fixture(params=["reference", "numba", "triton"])
def device(request, monkeypatch):
    return use_backend(request.param, monkeypatch)
