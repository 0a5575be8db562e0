"""Says why an operator gave a non-finite value, from what its inputs really were."""

import math
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.history.wording import counted
from lightning_gradwatch.origin.calls import Call
from lightning_gradwatch.runtime.devices import wide_dtype
from lightning_gradwatch.runtime.nested import find_tensors, map_tensors, spell_path
from lightning_gradwatch.runtime.readable import local_part

_SELECTORS = ("condition", "mask")


class Cause(Enum):
    """Why a value is not finite. Hints and sentences are chosen by it."""

    UNDEFINED = auto()
    """The operator, or its derivative, has no finite value there."""
    EMPTY = auto()
    """It averaged over no values."""
    SINGLE_VALUE = auto()
    """It took the variance of one value."""
    ALL_IGNORED = auto()
    """Every target of a loss was its ``ignore_index``."""
    OVERFLOW = auto()
    MASK = auto()
    SMOOTHING = auto()
    """Label smoothing met the infinities of a mask."""
    CONSTANT = auto()
    NUMPY = auto()
    """It was in an array that the step turned into a tensor."""
    KERNEL = auto()
    """Code that torch cannot see wrote it."""
    INPUT = auto()
    WEIGHT = auto()
    """A parameter held it when the step began."""
    CARRIED = auto()
    """A buffer, an attribute or a tensor outside the model held it when the step began."""
    OTHER_RANK = auto()


class Reason(NamedTuple):
    """A cause, with the sentence that gives its numbers."""

    cause: Cause
    text: str


def number(value: Any) -> str:
    return "NaN" if value != value else f"{value + 0:.4g}"  # adding 0 turns -0 into 0


def kind_of(values: Tensor, bad: Tensor) -> str:
    """``NaN``, ``inf`` or ``-inf``."""
    return "NaN" if (values.isnan() & bad).any() else number(values[_first(bad)].item())


def place_of(bad: Tensor) -> str:
    """``1 of 16 values, first at row 3``, or nothing for a single value."""
    if bad.numel() == 1:
        return ""
    first = _first(bad)
    index = f", index {list(first)}" if sum(size > 1 for size in bad.shape[1:]) else ""
    return f" ({int(bad.count_nonzero()):,} of {counted(bad.numel(), 'value')}, first at row {first[0]}{index})"


def why_forward(
    call: Call, place: int, output: Tensor, bad: Tensor, from_mask: bool, written: dict[str, Any] | None = None
) -> Reason:
    """``place`` is that of ``output`` among the call's outputs.

    ``written`` are the arguments of the user's own call, if the operator is only a part of that.
    """
    constants = call.constants().values()
    is_given = call.fills_with_constant() or any(map(math.isnan, constants)) or (constants and not call.is_pointwise)
    if is_given and not _is_the_functions_own_nan(constants, written):
        return Reason(Cause.CONSTANT, f"it was given the constant {kind_of(output, bad)}{place_of(bad)}")
    if too_few := _too_few_values(call, output):
        return too_few
    overflow = "" if constants or not _fits_when_wider(call, place, output, bad) else _overflow(output, bad)
    cause = Cause.OVERFLOW if overflow else Cause.MASK if from_mask else Cause.UNDEFINED
    if call.is_pointwise and written is None and (values := _operand_values(call, bad)):
        mask = ", and the infinity is a mask's" if from_mask else ""
        return Reason(cause, f"{values}{mask}{overflow and ', and ' + overflow}{place_of(bad)}")
    if from_mask and written and written.get("label_smoothing"):
        return Reason(Cause.SMOOTHING, f"label smoothing gives a share to classes that a mask shuts out{place_of(bad)}")
    if from_mask:
        return Reason(Cause.MASK, f"the infinities of a mask in its input left it no finite answer{place_of(bad)}")
    facts = _facts(call, written)
    return Reason(cause, f"{overflow or 'it has no finite answer for its inputs'}{place_of(bad)}: {facts}")


def why_backward(forward: Call | None, call: Call, place: int, output: Tensor, bad: Tensor, from_mask: bool) -> Reason:
    """``forward`` is the call whose derivative this is, if it was kept."""
    if from_mask:
        return Reason(Cause.MASK, f"the infinities of a mask in its input left it no finite gradient{place_of(bad)}")
    overflow = _overflow(output, bad) if _fits_when_wider(call, place, output, bad) else ""
    cause = Cause.OVERFLOW if overflow else Cause.UNDEFINED
    if forward is not None and forward.is_pointwise and (values := _operand_values(forward, bad)):
        return Reason(cause, f"{values}{overflow and ', and ' + overflow}{place_of(bad)}")
    facts = "" if forward is None else f": {_facts(forward)}"
    return Reason(cause, f"{overflow or 'it has no finite derivative at its input'}{place_of(bad)}{facts}")


def is_just_outside(call: Call, bad: Tensor) -> bool:
    """Whether an elementwise operator failed on values that are as near to its good ones as those are to each other.

    An exact 0 never counts. It comes of a degenerate sample, such as two points that are the same.
    """
    values = call.arguments.get("self")
    if not (call.is_pointwise and isinstance(values, Tensor) and values.shape == bad.shape) or values.is_complex():
        return False
    inside, outside = values[~bad].float(), values[bad].float()
    if len(inside) < 2 or not outside.all() or call.name.startswith("div"):
        return False
    low, high = inside.aminmax()
    return bool(((outside >= 2 * low - high) & (outside <= 2 * high - low)).all())


def _is_the_functions_own_nan(constants: Iterable[float], written: dict[str, Any] | None) -> bool:
    """A function such as ``logdet`` writes NaN itself where it is undefined."""
    if written is None or not any(map(math.isnan, constants)):
        return False
    return not any(isinstance(value, float) and math.isnan(value) for value in written.values())


def _too_few_values(call: Call, output: Tensor) -> Reason | None:
    """For a mean or a variance that had nothing to go on."""
    for name, value in call.operands().items():
        if isinstance(value, Tensor) and value.numel() == 0:
            return Reason(Cause.EMPTY, _fact(call.spoken_name(name), value))
    target, ignored = call.arguments.get("target"), call.arguments.get("ignore_index")
    if target is not None and ignored is not None and (target == ignored).all():
        return Reason(Cause.ALL_IGNORED, f"every target was ignore_index ({ignored}), so it averaged over none")
    if call.name in ("std", "var", "std_mean", "var_mean") and call.arguments["self"].numel() == output.numel():
        shape = list(call.arguments["self"].shape)
        return Reason(Cause.SINGLE_VALUE, f"it was taken over a single value, of an input of shape {shape}")
    return None


def _first(bad: Tensor) -> tuple[int, ...]:
    flat = int(bad.flatten().byte().argmax())
    return tuple(int(index) for index in torch.unravel_index(torch.tensor(flat), bad.shape)) if bad.ndim else ()


def _overflow(output: Tensor, bad: Tensor) -> str:
    subject = "a value inside it" if kind_of(output, bad) == "NaN" else "the result"
    return f"{subject} does not fit {str(output.dtype).removeprefix('torch.')}"


def _fits_when_wider(call: Call, place: int, output: Tensor, bad: Tensor) -> bool:
    if call.arguments.get("dtype") is output.dtype and all(t.isfinite().all() for t in call.tensors()):
        return True  # a cast
    if call.is_pointwise and bad.ndim and (single := _at(call, bad)) is not None:
        call, bad = single, bad.new_ones(())  # which spares a wide copy of whole tensors
    wide = torch.float32 if output.dtype is torch.float16 else torch.float64
    device = None if wide in (torch.float32, wide_dtype(output.device)) else torch.device("cpu")
    wider = call.again(lambda tensor: tensor.to(torch.promote_types(tensor.dtype, wide), copy=True), device)
    if wider is None or wider[place].shape != bad.shape:
        return False
    return bool((wider[place].isfinite().to(bad.device) | ~bad).all())


def _at(call: Call, bad: Tensor) -> Call | None:
    """An elementwise call, for the first bad place alone."""
    first = _first(bad)
    try:
        return call._replace(arguments=map_tensors(lambda tensor: tensor.expand(bad.shape)[first], call.arguments))
    except RuntimeError:  # the derivative has another shape, as when it is summed over a broadcast
        return None


def _operand_values(call: Call, bad: Tensor) -> str:
    """What went into the first bad place of an elementwise operator."""
    if (single := _at(call, bad)) is None:
        return ""
    values = {name: value.item() if isinstance(value, Tensor) else value for name, value in single.operands().items()}
    shown = {call.spoken_name(name): number(value) for name, value in values.items() if name not in _SELECTORS}
    if "input" in shown and len(shown) > 1:
        return f"its inputs were {' and '.join(shown.values())}"
    return " and ".join(f"its {name} was {value}" for name, value in shown.items())


def _facts(call: Call, written: dict[str, Any] | None = None) -> str:
    named = written or {call.spoken_name(name): value for name, value in call.operands().items()}
    named = {"other input" if name == "other" else name: value for name, value in named.items()}
    if call.name == "addmm":
        named = {"input": call.arguments["mat1"], "weight": call.arguments["mat2"]}
    tensors = [
        (spell_path(name, path), local_part(t)) for name, value in named.items() for path, t in find_tensors(value)
    ]
    return "; ".join(_fact(name, tensor) for name, tensor in tensors[:4]) or "it takes no tensor"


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
