"""Which buffers are checked, and which may hold infinities."""

from torch import nn

from lightning_gradwatch.model import private


def is_checked(module: nn.Module, buffer_name: str) -> bool:
    """One that no checkpoint stores does harm only through the loss or a gradient. Running statistics always do."""
    return private.is_persistent(module, buffer_name) or not may_be_infinite(module, buffer_name)


def may_be_infinite(module: nn.Module, buffer_name: str) -> bool:
    """Masks and quantization observers hold infinities by design. Running statistics never do."""
    return not (isinstance(module, private.NORM_WITH_STATISTICS) or buffer_name in ("running_mean", "running_var"))
