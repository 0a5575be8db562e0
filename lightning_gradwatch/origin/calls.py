"""One call of an ATen operator, which can be looked at and made again with other values."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.history.errors import pass_on_if_not_ours
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.nested import map_tensors, tensors_in
from lightning_gradwatch.runtime.snapshots.randomness import RandomNumbers
from lightning_gradwatch.runtime.snapshots.values import Snapshot, is_plain, unexpanded

# The names under which ATen's schemas take a number to write into the result, and one to compute with.
_FILL_ARGUMENTS = ("value", "fill_value", "s")
_OPERAND_ARGUMENTS = ("other", "exponent", "self", "alpha")
# ATen has many names for the first operand, none of which the user wrote.
_PLAIN_INPUTS = ("self", "input", "mat1", "x", "x1")
_SPOKEN_NAMES = {
    "div": {"self": "dividend", "other": "divisor"},
    "reciprocal": {"self": "divisor"},
    "pow": {"self": "base", "exponent": "exponent"},
}
# Stands in for values that are not being followed. Nearly every function is finite here.
HARMLESS = 0.5


class Call(NamedTuple):
    """An operator with its arguments."""

    operator: Any
    arguments: dict[str, Any]
    """By name, in the order of the schema."""
    positional: int
    written: frozenset[str]

    @classmethod
    def of(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        if private.is_higher_order(operator):
            numbered = {f"argument {at}": argument for at, argument in enumerate(args, 1)}
            return cls(operator, numbered | kwargs, len(args), frozenset())
        schema = private.operator_arguments(operator)
        arguments = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
        written = frozenset(a.name for a in schema if a.alias_info is not None and a.alias_info.is_write)
        return cls(operator, arguments, len(args), written)

    @property
    def name(self) -> str:
        return operator_name(self.operator)

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in getattr(self.operator, "tags", ())

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.operator, "tags", ())

    @property
    def is_literal(self) -> bool:
        """Whether it brings in values from Python, as ``torch.tensor`` does."""
        return self.operator is torch.ops.aten.lift_fresh.default

    def make(self) -> Any:
        items = list(self.arguments.items())
        return self.operator(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))

    def tensors(self) -> list[Tensor]:
        return tensors_in(list(self.arguments.values()))

    def targets(self) -> list[Tensor]:
        return tensors_in([value for name, value in self.arguments.items() if name in self.written])

    def operands(self) -> dict[str, Any]:
        """The tensors and numbers that it computes with."""
        return {
            name: value
            for name, value in self.arguments.items()
            if name != "out" and (isinstance(value, Tensor) or (name in _OPERAND_ARGUMENTS and name != "alpha"))
        }

    def spoken_name(self, argument: str) -> str:
        """What a message calls one of the arguments."""
        usual = "input" if argument in _PLAIN_INPUTS else argument
        return _SPOKEN_NAMES.get(self.name.rstrip("_"), {}).get(argument, usual)

    def constants(self) -> dict[str, float]:
        """Non-finite numbers among the arguments that are data. A norm's order or a clamp's bound is not."""
        return {
            name: value
            for name, value in self.arguments.items()
            if name in _FILL_ARGUMENTS + _OPERAND_ARGUMENTS and isinstance(value, float) and not math.isfinite(value)
        }

    def fills_with_constant(self) -> bool:
        return self.is_literal or any(n in _FILL_ARGUMENTS for n in self.constants())

    def as_it_was(self) -> "Call":
        """A copy that keeps the present values of what the operator is about to overwrite."""
        kept = {name: map_tensors(Tensor.clone, self.arguments[name]) for name in self.written & self.arguments.keys()}
        return self._replace(arguments=self.arguments | kept)

    def outputs(self, result: Any) -> list[Tensor]:
        return list({id(tensor): tensor for tensor in (*tensors_in(result), *self.targets())}.values())

    def again(self, change: Callable[[Tensor], Tensor], device: torch.device | None = None) -> list[Tensor] | None:
        """The outputs for other floating-point inputs, or ``None`` if the operator refuses those.

        ``change`` must give a new tensor. Nothing that the first call could see is touched. With a ``device``,
        the call is made there.
        """

        def changed(tensor: Tensor) -> Tensor:
            tensor = tensor if device is None else tensor.to(device)
            is_number = tensor.is_floating_point() or tensor.is_complex()
            return _laid_out_as(tensor, change(tensor)) if is_number else tensor.clone()

        arguments = {name: map_tensors(changed, value) for name, value in self.arguments.items()}
        arguments |= dict.fromkeys(self.constants(), HARMLESS)
        arguments |= {name: None for name, value in arguments.items() if isinstance(value, torch.Generator)}
        call = self._replace(arguments=arguments)
        try:
            place = next((tensor.device for tensor in call.tensors()), torch.device("cpu"))
            with Snapshot(RandomNumbers(place, leave=("python", "numpy"))) if self.is_random else nullcontext():
                result = call.make()
        except (RuntimeError, TypeError, ValueError) as error:
            pass_on_if_not_ours(error)
            return None
        return call.outputs(result)


def operator_name(operator: Any) -> str:
    return getattr(operator, "overloadpacket", operator).__name__


def _laid_out_as(model: Tensor, values: Tensor) -> Tensor:
    """The values with the model's strides. CUDA's attention refuses a mask whose rows have lost their padding."""
    if not is_plain(model) or values.stride() == model.stride():
        return values
    stored = unexpanded(model)
    copy = values.new_empty_strided(stored.shape, stored.stride())
    return copy.copy_(values[tuple(map(slice, stored.shape))]).expand_as(model)
