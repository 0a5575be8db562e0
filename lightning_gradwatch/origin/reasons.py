"""Says why an operator gave a non-finite value, from what its inputs really were."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.origin.calls import Call
from lightning_gradwatch.records.wording import counted

# The first operand has many names in ATen, none of which the user wrote.
_PLAIN_INPUTS = ("self", "input", "mat1", "x", "x1")


def number(value: Any) -> str:
    return "NaN" if value != value else f"{value + 0:.4g}"  # adding 0 turns -0 into 0


def kind_of(values: Tensor, bad: Tensor) -> str:
    """``NaN``, ``inf`` or ``-inf``."""
    found = values[bad]
    return "NaN" if found.isnan().any() else number(found[0].item())


def place_of(bad: Tensor) -> str:
    """``1 of 16 values, first at row 3``, or nothing for a single value."""
    if bad.numel() == 1:
        return ""
    first = _first(bad)
    index = f", index {list(first)}" if sum(size > 1 for size in bad.shape[1:]) else ""
    return f" ({int(bad.sum()):,} of {counted(bad.numel(), 'value')}, first at row {first[0]}{index})"


def why_forward(call: Call, place: int, output: Tensor, bad: Tensor, from_mask: bool) -> str:
    """``place`` is that of ``output`` among the call's outputs."""
    if call.fills_with_constant() or (call.constants() and not call.is_pointwise):
        return f"it was given the constant {kind_of(output, bad)}{place_of(bad)}"
    overflow = "" if call.constants() or not _fits_when_wider(call, place, output, bad) else _overflow(output)
    if call.is_pointwise and (values := _operand_values(call, bad)):
        mask = ", and the infinity is a mask's" if from_mask else ""
        return f"{values}{mask}{overflow and ', and ' + overflow}{place_of(bad)}"
    if from_mask:
        return f"the infinities of a mask in its input left it no finite answer{place_of(bad)}"
    return f"{overflow or 'it has no finite answer for its inputs'}{place_of(bad)}: {_facts(call)}"


def why_backward(forward: Call | None, call: Call, place: int, output: Tensor, bad: Tensor, from_mask: bool) -> str:
    """``forward`` is the call whose derivative this is, if it was kept."""
    if from_mask:
        return f"the infinities of a mask in its input left it no finite gradient{place_of(bad)}"
    overflow = _overflow(output) if _fits_when_wider(call, place, output, bad) else ""
    if forward is not None and forward.is_pointwise and (values := _operand_values(forward, bad)):
        return f"{values}{overflow and ', and ' + overflow}{place_of(bad)}"
    facts = "" if forward is None else f": {_facts(forward)}"
    return f"{overflow or 'it has no finite derivative at its input'}{place_of(bad)}{facts}"


def _first(bad: Tensor) -> tuple[int, ...]:
    flat = int(bad.flatten().byte().argmax())
    return tuple(int(index) for index in torch.unravel_index(torch.tensor(flat), bad.shape)) if bad.ndim else ()


def _overflow(output: Tensor) -> str:
    return f"the result does not fit {str(output.dtype).removeprefix('torch.')}"


def _fits_when_wider(call: Call, place: int, output: Tensor, bad: Tensor) -> bool:
    if call.arguments.get("dtype") is output.dtype and all(t.isfinite().all() for t in call.tensors()):
        return True  # a cast
    wider = call.again(lambda tensor: tensor.to(torch.promote_types(tensor.dtype, torch.float64), copy=True))
    return wider is not None and wider[place].shape == bad.shape and bool(wider[place][bad].isfinite().all())


def _operand_values(call: Call, bad: Tensor) -> str:
    """What went into the first bad place of an elementwise operator."""
    first = _first(bad)
    try:
        values = [v.expand(bad.shape)[first].item() if isinstance(v, Tensor) else v for v in call.operands().values()]
    except RuntimeError:  # the derivative has another shape, as when it is summed over a broadcast
        return ""
    shown = " and ".join(number(value) for value in values if not isinstance(value, bool))
    return shown and (f"its inputs were {shown}" if " and " in shown else f"its input was {shown}")


def _facts(call: Call) -> str:
    tensors = [(name, value) for name, value in call.operands().items() if isinstance(value, Tensor)]
    if call.operator.overloadpacket is torch.ops.aten.addmm:
        tensors = [(name, call.arguments[key]) for name, key in (("input", "mat1"), ("weight", "mat2"))]
    facts = [_fact("input" if name in _PLAIN_INPUTS else name, tensor) for name, tensor in tensors[:4]]
    return "; ".join(facts) or "it takes no tensor"


def _fact(name: str, tensor: Tensor) -> str:
    if tensor.numel() == 0:
        return f"its {name} was empty, of shape {list(tensor.shape)}"
    if tensor.layout is not torch.strided:
        return f"its {name} was sparse"
    values = tensor.abs() if tensor.is_complex() else tensor.float() if tensor.element_size() < 4 else tensor
    low, high = values.min().item(), values.max().item()
    if math.isnan(low):
        return f"its {name} held NaN"
    if low == high:
        return f"{'its' if tensor.numel() == 1 else 'every value of its'} {name} was {number(low)}"
    rows = values.flatten(1) if values.ndim > 1 and values.is_floating_point() else values[None].flatten(1)
    flat = (rows.amax(1) == rows.amin(1)).nonzero().flatten().tolist() if rows.shape[1] > 1 else []
    constant = f" with row {flat[0]} all {number(rows[flat[0], 0].item())}" if flat else ""
    return f"its {name} ran from {number(low)} to {number(high)}{constant}"
