"""Remembers, for each non-finite value, where it was born.

Each storage that holds such values has a shadow: one label if they share a birth, and otherwise a label for each value.
So views need no care, and a NaN that spreads costs no memory. To learn which outputs of an
operator stem from which birth, the operator is run again with only that birth's values left in. That works for any
operator, and keeps a harmless NaN apart from a harmful one in the same tensor.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradwatch.model.private import stored_sparse_values
from lightning_gradwatch.origin.births import Birth
from lightning_gradwatch.origin.calls import HARMLESS, Call


class Taint(NamedTuple):
    """Where a tensor is not finite, and the number of the birth: one for all of those places, or one for each."""

    bad: Tensor
    labels: Tensor | int

    def numbers(self) -> list[int]:
        if isinstance(self.labels, int):
            return [self.labels]
        return [n for n in (self.labels * self.bad).flatten().bincount().nonzero().flatten().tolist() if n]

    def places(self, number: int) -> Tensor:
        return self.bad & (self.labels == number)


@dataclass(frozen=True)
class Newborn:
    """Values of an output that no input's birth accounts for."""

    place: int
    output: Tensor
    bad: Tensor
    from_mask: bool


def dense(tensor: Tensor) -> Tensor | None:
    """The floating-point values that a tensor stores, or ``None`` if it has none that can be looked at."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta or tensor.is_nested:
        return None
    if tensor.layout is not torch.strided:
        return None if tensor.is_mkldnn else stored_sparse_values(tensor)
    return tensor if tensor.numel() and tensor.element_size() > 1 and tensor.data_ptr() else None


def bad_places(values: Tensor) -> Tensor | None:
    if values.sum().isfinite():  # 50 times faster than `isfinite().all()`
        return None
    bad = (
        values.isnan() | values.isinf()
        if values.is_complex()
        else (values < math.inf).logical_and_(values > -math.inf).logical_not_()
    )
    return bad if bad.any() else None


class Provenance:
    """Labels the values of a replay.

    Args:
        stranger: Gives the birth of non-finite values that no traced operator made, from their tensor and places.
    """

    def __init__(self, stranger: Callable[[Tensor, Tensor], Birth]) -> None:
        self._stranger = stranger
        self._births: list[Birth] = []
        self._shadows: Any = WeakIdKeyDictionary()

    def taint(self, tensor: Tensor) -> Taint | None:
        """``None`` if all of the tensor's values are finite."""
        if (values := dense(tensor)) is None or (bad := bad_places(values)) is None:
            return None
        if not isinstance(shadow := self._shadows.get(values.untyped_storage()), int):
            unknown = bad if shadow is None else bad & (self._shadow(values) == 0)
            if unknown.any():
                self.adopt(values, self._stranger(values, unknown))
        shadow = self._shadows[values.untyped_storage()]
        return Taint(bad, shadow if isinstance(shadow, int) else self._shadow(values).clone())

    def is_labelled(self, tensor: Tensor) -> bool:
        return (values := dense(tensor)) is not None and values.untyped_storage() in self._shadows

    def adopt(self, values: Tensor, birth: Birth) -> None:
        """Give a birth to the values that have none, in the whole storage, since a view may overlap itself."""
        storage, number = values.untyped_storage(), self._number(birth)
        if not isinstance(self._shadows.setdefault(storage, number), int):
            whole = values.as_strided((storage.nbytes() // values.element_size(),), (1,), 0)
            shadow = self._shadow(whole)
            shadow.masked_fill_(~whole.isfinite() & (shadow == 0), number)

    def follow(
        self, call: Call, taints: dict[int, Taint], outputs: list[Tensor], born: Callable[[Newborn], Birth]
    ) -> None:
        """Label the outputs of a call. ``taints`` has those of its inputs, by ``id``."""
        spoiled: dict[int, tuple[Tensor, Tensor, dict[int, Tensor]]] = {}
        for place, output in enumerate(outputs):
            if (values := dense(output)) is not None and (bad := bad_places(values)) is not None:
                spoiled[place] = values, bad, {}
        masked: set[int] = set()
        for number in self._numbers(taints.values()) if spoiled else ():
            if not any(bad.any() for _, bad, _ in spoiled.values()):
                break
            alone = call.again(lambda tensor: _only(tensor, taints.get(id(tensor)), number))  # noqa: B023
            for place, (values, bad, claims) in spoiled.items():
                probe = None if alone is None else dense(alone[place])
                if probe is None or probe.shape != bad.shape:
                    claimed = bad.clone()
                elif (also_bad := bad_places(probe)) is not None:
                    claimed = also_bad.logical_and_(bad)
                else:
                    continue
                if (mask := self._births[number - 1].mask) is not None and claimed.any():
                    masked.add(place)
                    claimed &= _still_a_mask(call, values, mask)
                if claimed.any():
                    claims[number] = claimed
                    bad ^= claimed
        for place, (values, bad, claims) in spoiled.items():
            if bad.any():
                claims[self._number(born(Newborn(place, values, bad, place in masked)))] = bad
            self._label(values, claims)

    def blame(self, taints: Iterable[Taint | None]) -> Birth | None:
        """The birth with the first claim to these non-finite values."""
        numbers = self._numbers(taint for taint in taints if taint is not None)
        return self._births[numbers[0] - 1] if numbers else None

    def _label(self, values: Tensor, claims: dict[int, Tensor]) -> None:
        storage, first = values.untyped_storage(), next(iter(claims))
        overlaps = 0 in values.stride() and values.numel() > 1
        fills_storage = values.numel() * values.element_size() == storage.nbytes()
        if overlaps or (len(claims) == 1 and (fills_storage or self._shadows.get(storage) is None)):
            self._shadows[storage] = first
        elif not isinstance(known := self._shadows.get(storage), int) or list(claims) != [known]:
            shadow = self._shadow(values)
            for number, places in claims.items():
                shadow.masked_fill_(places, number)

    def _shadow(self, values: Tensor) -> Tensor:
        """A label for each value."""
        storage = values.untyped_storage()
        size, shadow = storage.nbytes() // values.element_size(), self._shadows.get(storage, 0)
        if isinstance(shadow, int):
            shadow = torch.full((size,), shadow, dtype=torch.int32, device=values.device)
        elif len(shadow) != size:  # seen as another dtype, as complex values are by `view_as_real`
            shadow = shadow.repeat_interleave(2) if size == 2 * len(shadow) else shadow.max().repeat(size)
        self._shadows[storage] = shadow
        return shadow.as_strided(values.shape, values.stride(), values.storage_offset())

    def _number(self, birth: Birth) -> int:
        self._births.append(birth)
        return len(self._births)

    def _numbers(self, taints: Iterable[Taint]) -> list[int]:
        """The births that occur, in the order of their claim."""
        found = {number for taint in taints for number in taint.numbers()}
        return sorted(found, key=lambda number: (self._births[number - 1].claim, number))


def _only(tensor: Tensor, taint: Taint | None, number: int) -> Tensor:
    if tensor.layout is not torch.strided:
        return tensor.clone()
    if taint is None:
        return torch.full_like(tensor, HARMLESS)
    return tensor.masked_fill(taint.places(number).logical_not_(), HARMLESS)


def _still_a_mask(call: Call, output: Tensor, mask: float) -> Tensor:
    """A mask that turned into NaN, changed its sign or became the whole result is this operator's doing."""
    if output.numel() == 1 and any(tensor.numel() > 1 for tensor in call.tensors()):
        return torch.zeros_like(output, dtype=torch.bool)
    kept = output == mask
    swamps = mask > 0 and kept.all() and any(t.is_floating_point() and t.isfinite().any() for t in call.tensors())
    return ~kept if swamps else kept
