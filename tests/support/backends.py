"""Makes a test's CPU tensors go through one back end."""

import pytest
import torch

from lightning_gradwatch.measure.kernels import choice

CPU = torch.device("cpu")


def use_backend(name, monkeypatch):
    """Returns the device on which to make the tensors. Triton runs in its interpreter where there is no GPU."""
    if name == "reference":
        monkeypatch.setitem(choice._chosen, CPU, None)
        return CPU
    pytest.importorskip(name)
    if name == "triton" and not torch.cuda.is_available():
        pytest.importorskip("triton", "3.3")  # an older interpreter cannot run the kernel
        from lightning_gradwatch.measure.kernels import cuda

        monkeypatch.setitem(choice._chosen, CPU, cuda)
        return CPU
    device = CPU if name == "numba" else torch.device("cuda", 0)
    assert choice.kernel_for(device) is not None
    return device
