"""Remembers what each tensor of a replay was computed from: parts of the batch, the weights, or a random draw."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradwatch.origin.calls import Call
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.nested import tensors_in

_LAST_INDEX = re.compile(r"\[\d+\](?!.*\[\d)")
_MOST_PARTS = 4


class Ancestry(NamedTuple):
    """What some values were computed from. Constants, and tensors from outside the step, leave no entry.

    Attributes:
        batch: The parts of the batch, as ``batch['boxes']``.
        maker: The function that gave them last, such as ``"softmax"``.
    """

    batch: frozenset[str] = frozenset()
    has_weights: bool = False
    is_random: bool = False
    maker: str = ""

    @property
    def is_data(self) -> bool:
        """Whether the batch alone decides them."""
        return bool(self.batch) and not (self.has_weights or self.is_random)

    def spell_batch(self) -> str:
        """Parts that differ only in their sample are one, as ``batch[1][i]['boxes']``."""
        alike = defaultdict(list)
        for part in sorted(self.batch):
            alike[_LAST_INDEX.sub("[i]", part)].append(part)
        parts = [name for joint, own in alike.items() for name in (own if len(own) <= _MOST_PARTS else [joint])]
        return " and ".join(parts[:_MOST_PARTS] + [f"{len(parts) - _MOST_PARTS} more"] * (len(parts) > _MOST_PARTS))


class Operand(NamedTuple):
    """The argument that an operator had no finite answer for, under the name that a message gives it."""

    name: str
    ancestry: Ancestry


# These have two operands, of which this one decides whether the result is finite.
_DECIDING = {"div": "other", "fmod": "other", "remainder": "other", "xlogy": "other", "pow": "self"}


class Lineage:
    """Follows the forward pass. A view shares its storage's entry."""

    def __init__(self) -> None:
        self._known: Any = WeakIdKeyDictionary()

    def note_batch(self, name: str, tensor: Tensor) -> None:
        if _has_storage(tensor):
            self._known.setdefault(tensor.untyped_storage(), Ancestry(frozenset({name})))

    def operand_of(self, call: Call, written: list[Tensor] | None) -> Operand | None:
        """To be asked before the call. ``None`` if several arguments may be at fault, unless all are data.

        ``written`` are the tensors of the user's own call, if the operator is only a part of that.
        """
        deciding = _DECIDING.get(call.name.rstrip("_"))
        if written is None and deciding is not None:
            return Operand(call.spoken_name(deciding), self._of_all(tensors_in(call.arguments[deciding])))
        tensors = tensors_in(list(call.operands().values())) if written is None else written
        ancestry = self._of_all(tensors)
        if len(tensors) == 1:
            return Operand(call.spoken_name("self") if written is None else "input", ancestry)
        return Operand("inputs", ancestry) if ancestry.is_data else None

    def follow(self, call: Call, outputs: list[Tensor], function: str) -> None:
        """After the call, which ran inside the user's call of ``function``."""
        takes_only_a_shape = call.name.endswith("_like") or call.name.startswith("new_")
        ancestry = self._of_all([] if takes_only_a_shape else call.tensors())
        ancestry = ancestry._replace(is_random=ancestry.is_random or call.is_random, maker=function)
        for output in filter(_has_storage, outputs):
            self._known[output.untyped_storage()] = ancestry

    def _of_all(self, tensors: list[Tensor]) -> Ancestry:
        each = list(map(self._of, tensors))
        if len(each) == 1:
            return each[0]
        batch = frozenset[str]().union(*(own.batch for own in each))
        return Ancestry(batch, any(own.has_weights for own in each), any(own.is_random for own in each))

    def _of(self, tensor: Tensor) -> Ancestry:
        if _has_storage(tensor) and (known := self._known.get(tensor.untyped_storage())) is not None:
            return known
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(private.view_base(tensor), nn.Parameter)
        return Ancestry(has_weights=is_weight or tensor.requires_grad)


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
