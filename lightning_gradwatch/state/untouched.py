"""Running a model's code without leaving a trace on it."""

import torch
from torch import nn

from lightning_gradwatch.model.names import is_real
from lightning_gradwatch.state.attributes import Attributes
from lightning_gradwatch.state.buffers import Buffers
from lightning_gradwatch.state.randomness import RandomNumbers
from lightning_gradwatch.state.snapshot import Snapshot


def untouched(root: nn.Module, device: torch.device) -> Snapshot:
    """Hide the gradients. The snapshot puts back them, the buffers, the attributes and the random state.

    Writes into other tensors are undone by the tracer, which sees each of them happen.
    """
    modules = list(root.modules())
    return Snapshot(RandomNumbers(device), Buffers(modules), Attributes(modules), _HiddenGradients(root))


class _HiddenGradients:
    """Takes each parameter's gradient away, and remembers which memory it has and whether it is trainable."""

    def __init__(self, root: nn.Module) -> None:
        self._kept = [(p, p.data, p.grad, p.requires_grad) for p in root.parameters() if is_real(p)]
        for parameter, *_ in self._kept:
            parameter.grad = None

    def restore(self) -> None:
        for parameter, data, gradient, requires_grad in self._kept:
            parameter.grad = None
            if type(parameter) is nn.Parameter:
                parameter.data = data
            parameter.requires_grad_(requires_grad)
            parameter.grad = gradient
