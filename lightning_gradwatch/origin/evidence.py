"""Whether a non-finite value can be seen around an exception. Without one, the step is not run again."""

import math
import re
from traceback import walk_tb
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_gradwatch.origin.provenance import bad_places, dense
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.modules import is_a, is_real
from lightning_gradwatch.runtime.nested import children_of
from lightning_gradwatch.runtime.readable import can_be_read, local_part

_WORDS = re.compile(r"\b(nans?|infs?|infinit(e|y|ies)|non-?finite|not finite)\b", re.IGNORECASE)
# Far enough for a tensor in a list in a dict, or in an attribute of a distribution.
_DEEPEST, _MOST_ITEMS = 3, 256


def names_nonfinite(error: BaseException) -> bool:
    return _WORDS.search(str(error)) is not None


def frames_hold_nonfinite(error: BaseException) -> bool:
    """Whether a variable of a frame that it passed through does. The frames of Lightning and ours are left out."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    own = (frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith(("lightning", "pytorch_l")))
    return any(holds_nonfinite(value) for frame in own for value in list(frame.f_locals.values()))


def holds_nonfinite(value: Any, depth: int = 0) -> bool:
    """Whether a number, an array or a tensor in it is not finite. A mask of zeros and ``-inf`` does not count."""
    if isinstance(value, float | np.floating):
        return not math.isfinite(value)
    if isinstance(value, np.ndarray):
        return type(value) is not np.memmap and value.dtype.kind in "fc" and not np.isfinite(value).all()
    if isinstance(value, Tensor):
        return _tensor_holds_nonfinite(value)
    if depth == _DEEPEST or isinstance(value, nn.Module) or is_a(value, "Trainer"):
        return False
    children = zip(range(_MOST_ITEMS), children_of(value, objects=True), strict=False)
    return any(holds_nonfinite(child, depth + 1) for _, (_, child) in children)


def _tensor_holds_nonfinite(tensor: Tensor) -> bool:
    with private.outside_modes(), private.no_grad_no_autocast():
        if not (is_real(tensor) and can_be_read(tensor) and (tensor.is_sparse or private.has_storage(tensor))):
            return False
        if (values := dense(local_part(tensor))) is None or bad_places(values) is None:
            return False
        if values.is_complex():
            return True
        zeros = values == 0
        return not (zeros.any() and (zeros | values.isneginf()).all())
