import pytest
import torch


@pytest.fixture(autouse=True)
def _on_cuda(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    monkeypatch.setattr("tests.support.runs.place", torch.device("cuda"))
    monkeypatch.setenv("TEST_DEVICE", "cuda")
    yield
    torch.use_deterministic_algorithms(False)  # a Trainer leaves it on
