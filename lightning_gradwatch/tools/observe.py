"""Measuring a value that is no module's output."""

import torch
from torch import Tensor

from lightning_gradwatch.model.hooks import tell_observers


def observe(name: str, tensor: Tensor) -> Tensor:
    """Measure a tensor and its gradient as the layer ``"<calling module>.<name>"``, and return it as it is.

    Call it in a ``forward`` or in ``training_step``, where the layer is plain ``"<name>"``. If a module has that name,
    ``"_observed"`` is added. Values of ``-inf``, and the lowest value of the dtype, count as masked and are left out.
    It does nothing outside a measured step, or in compiled code unless the extra pass runs that eagerly.

    Example::

        def forward(self, x):
            logits = observe("logits", self.router(x) + self.mask)
    """
    if not torch.jit.is_scripting():  # TorchScript compiles no branch that this test rules out
        _observe(name, tensor)
    return tensor


def _observe(name: object, tensor: object) -> None:
    if not isinstance(name, str) or not isinstance(tensor, (Tensor, torch.fx.Proxy)):  # torch 2.6 compiles no `|`
        raise TypeError(
            f"`observe` takes a name and then a tensor, but got a {type(name).__name__} and a {type(tensor).__name__}."
        )
    if not name:
        raise ValueError("`observe` needs a name that is not empty.")
    if not torch.compiler.is_compiling() and isinstance(tensor, Tensor):
        tell_observers(name, tensor)
