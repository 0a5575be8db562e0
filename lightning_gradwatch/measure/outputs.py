"""Which tensors of a module's output are measured, and where their gradients can be caught."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_gradwatch.model.nested import tensors_in
from lightning_gradwatch.model.private import view_base
from lightning_gradwatch.model.readable import PLAIN


def floating_outputs(output: Any) -> list[Tensor]:
    """Each floating-point or complex tensor of an output, once."""
    if isinstance(output, Tensor):
        return [output] if output.dtype.is_floating_point or output.dtype.is_complex else []
    return list({id(t): t for t in tensors_in(output) if t.dtype.is_floating_point or t.dtype.is_complex}.values())


def gradient_carrier(tensor: Tensor, outputs: Sequence[Tensor], inputs: Any) -> Tensor:
    """The tensor to hook for the gradient of ``tensor``.

    A hook on a view never fires if the view is later changed in place, as a Linear's 3-D output is by an in-place ReLU.
    One on its base does. But the base's gradient is the view's only if nothing else can use the base.
    """
    base = view_base(tensor)
    if base is None or base.is_leaf or base.shape.numel() != tensor.shape.numel() or base.dtype != tensor.dtype:
        return tensor
    if not Tensor.is_contiguous(base) or 0 in Tensor.stride(tensor):
        return tensor
    args, kwargs = inputs
    for other in args if not kwargs and PLAIN.issuperset(map(type, args)) else tensors_in(inputs):
        # An input that was itself changed in place has no other use left: all its aliases now hold this output.
        was_overwritten = other is tensor and base.grad_fn is not None and base.grad_fn.name().endswith("CopySlices")
        if not was_overwritten and (other is base or view_base(other) is base):
            return tensor
    for other in outputs:
        if other is not tensor and (other is base or view_base(other) is base):
            return tensor
    return base


def view_geometry(tensor: Tensor, carrier: Tensor) -> tuple[Any, Any] | None:
    return None if carrier is tensor else (tensor.shape, Tensor.stride(tensor))


def as_view(gradient: Tensor, geometry: tuple[Any, Any] | None) -> Tensor:
    """The carrier's gradient in the shape of the output."""
    return gradient if geometry is None else gradient.contiguous().as_strided(*geometry)
