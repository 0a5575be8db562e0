"""What a device can do: whether it has float64, and whether a CUDA graph is being captured on it."""

from functools import cache

import torch
from torch import Tensor

from lightning_gradwatch.history.errors import pass_on_if_not_ours, warn


@cache
def wide_dtype(device: torch.device) -> torch.dtype:
    """The widest float that a device has."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        pass_on_if_not_ours(error)
        return torch.float32
    return torch.float64


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor on a device, by default in its widest float. An upload does not wait for the device's queue."""
    dtype = dtype or wide_dtype(device)
    if tensor.device == device:
        return tensor.to(dtype)
    if tensor.is_cpu:
        return tensor.to(dtype).to(device, non_blocking=device.type == "cuda")
    return tensor.to(device).to(dtype)  # its own device may be unable to widen


def is_capturing() -> bool:
    """A caller stands aside if so, and the user is told of that once."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        _tell_once()
        return True
    return False


@cache
def _tell_once() -> None:
    warn(
        "GradWatch stands aside while a CUDA graph is captured. What the graph replays is not measured, and an "
        "optimizer step inside it is NOT guarded. To have the step guarded, call it outside the graph."
    )
