"""Small questions about modules and their tensors."""

from itertools import chain

import torch
from torch import Tensor, nn


def is_a(value: object, class_name: str) -> bool:
    """``isinstance`` by name, which imports nothing, and holds under both of Lightning's package names."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def is_real(tensor: Tensor | None) -> bool:
    """False for an empty slot, and for a lazy tensor, which raises on every use."""
    return tensor is not None and not nn.parameter.is_lazy(tensor)


def device_of(root: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(root.parameters(), root.buffers())), torch.device("cpu"))


def require_module(module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be a torch.nn.Module, but got a {type(module).__name__}.")
    return module
