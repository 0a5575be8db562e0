"""Which buffers may hold infinities."""

from torch import nn

from lightning_gradwatch.model import private


def may_be_infinite(module: nn.Module, buffer_name: str) -> bool:
    """Masks and quantization observers hold infinities by design. Running statistics never do."""
    return not (isinstance(module, private.NORM_WITH_STATISTICS) or buffer_name in ("running_mean", "running_var"))
