"""Reading an optimizer's state and rates."""

import math
from typing import Any

from torch import Tensor


def optimizer_state(optimizer: Any) -> Any:
    """Its state by parameter. ZeroRedundancyOptimizer keeps this rank's in an inner optimizer."""
    return getattr(getattr(optimizer, "optim", optimizer), "state", {})


def learning_rate(group: dict[str, Any], key: str = "lr") -> float:
    """A group's rate. It is NaN if there is none, or if it lives on an accelerator, where asking would cost a read."""
    rate = group.get(key)
    return math.nan if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)
