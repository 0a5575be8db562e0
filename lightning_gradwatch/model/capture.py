"""Whether a CUDA graph is being captured. Reading from the device would end that, and our kernels would join it."""

from functools import cache

import torch

from lightning_gradwatch.records.problems import warn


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
