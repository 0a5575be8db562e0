"""Remembers, for each non-finite value, where it was born.

Each storage that holds such values has a shadow of labels, so views need no care. To learn which outputs of an
operator stem from which birth, the operator is run again with only that birth's values left in. That works for any
operator, and keeps a harmless NaN apart from a harmful one in the same tensor.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradwatch.model.private import stored_sparse_values
from lightning_gradwatch.origin.calls import HARMLESS, Call
from lightning_gradwatch.origin.sites import Site
from lightning_gradwatch.records.events import Phase


@dataclass(frozen=True)
class Birth:
    phase: Phase
    site: Site | None
    gave: str
    reason: str
    mask: float | None = None
    """For a constant infinity that is there on purpose, its value."""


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
    bad = ~values.isfinite()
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
        self._clean: Any = WeakIdKeyDictionary()

    def labels(self, tensor: Tensor) -> Tensor | None:
        """For each stored value, the number of its birth, or 0 if it is finite. ``None`` if all are finite."""
        values = dense(tensor)
        if values is None or values.untyped_storage() in self._clean:
            return None
        if (bad := self._check(values)) is None:
            return None
        if (unknown := bad & (self._shadow(values) == 0)).any():
            self.adopt(values, self._stranger(values, unknown))
        return self._shadow(values) * bad

    def adopt(self, values: Tensor, birth: Birth) -> None:
        """Give a birth to the values that have none, in the whole storage, since a view may overlap itself."""
        whole = values.as_strided((values.untyped_storage().nbytes() // values.element_size(),), (1,), 0)
        shadow = self._shadow(whole)
        shadow.masked_fill_(~whole.isfinite() & (shadow == 0), self._number(birth))

    def follow(
        self, call: Call, taints: dict[int, Tensor], outputs: list[Tensor], born: Callable[[Newborn], Birth]
    ) -> None:
        """Label the outputs of a call. ``taints`` has the labels of its inputs, by ``id``."""
        spoiled = {}
        for place, output in enumerate(outputs):
            if (values := dense(output)) is not None and (bad := self._check(values)) is not None:
                spoiled[place] = values, bad, torch.zeros_like(bad, dtype=torch.int32)
        masked: set[int] = set()
        for number in self._numbers(taints.values()) if spoiled else ():
            if not any(bad.any() for _, bad, _ in spoiled.values()):
                break
            alone = call.again(lambda tensor: _only(tensor, taints.get(id(tensor)), number))  # noqa: B023
            for place, (values, bad, labels) in spoiled.items():
                probe = None if alone is None else dense(alone[place])
                claimed = bad.clone() if probe is None or probe.shape != bad.shape else bad & ~probe.isfinite()
                if (mask := self._births[number - 1].mask) is not None and claimed.any():
                    masked.add(place)
                    claimed &= _still_a_mask(call, values, mask)
                labels.masked_fill_(claimed, number)
                bad ^= claimed
        for place, (values, bad, labels) in spoiled.items():
            if bad.any():
                labels.masked_fill_(bad, self._number(born(Newborn(place, values, bad, place in masked))))
            if 0 not in values.stride() or values.numel() == 1:
                self._shadow(values).copy_(labels)
            else:
                self.adopt(values, self._births[int(labels.max()) - 1])

    def blame(self, tensors: Iterable[Tensor]) -> Birth | None:
        """The earliest birth among the non-finite values of these tensors."""
        numbers = self._numbers(labels for tensor in tensors if (labels := self.labels(tensor)) is not None)
        return self._births[numbers[0] - 1] if numbers else None

    def _check(self, values: Tensor) -> Tensor | None:
        bad, storage = bad_places(values), values.untyped_storage()
        if bad is not None:
            self._clean.pop(storage, None)
        elif 0 not in values.stride() and values.numel() * values.element_size() == storage.nbytes():
            self._clean[storage] = True
        return bad

    def _shadow(self, values: Tensor) -> Tensor:
        storage, width = values.untyped_storage(), values.element_size()
        self._clean.pop(storage, None)
        size, shadow = storage.nbytes() // width, self._shadows.get(storage)
        if shadow is None:
            shadow = torch.zeros(size, dtype=torch.int32, device=values.device)
        elif len(shadow) != size:  # seen as another dtype, as complex values are by `view_as_real`
            shadow = shadow.repeat_interleave(2) if size == 2 * len(shadow) else shadow.max().repeat(size)
        self._shadows[storage] = shadow
        return shadow.as_strided(values.shape, values.stride(), values.storage_offset())

    def _number(self, birth: Birth) -> int:
        self._births.append(birth)
        return len(self._births)

    def _numbers(self, labelled: Iterable[Tensor]) -> list[int]:
        """The births that occur, in the order of their claim: the earliest first, and masks last."""
        found: set[int] = set()
        for labels in labelled:
            found.update(labels.flatten().bincount().nonzero().flatten().tolist())
        return sorted(found - {0}, key=lambda number: (self._births[number - 1].mask is not None, number))


def _only(tensor: Tensor, labels: Tensor | None, number: int) -> Tensor:
    if tensor.layout is not torch.strided:
        return tensor.clone()
    return torch.full_like(tensor, HARMLESS) if labels is None else tensor.masked_fill(labels != number, HARMLESS)


def _still_a_mask(call: Call, output: Tensor, mask: float) -> Tensor:
    """A mask that turned into NaN, changed its sign or became the whole result is this operator's doing."""
    if output.numel() == 1 and any(tensor.numel() > 1 for tensor in call.tensors()):
        return torch.zeros_like(output, dtype=torch.bool)
    kept = output == mask
    swamps = mask > 0 and kept.all() and any(t.is_floating_point() and t.isfinite().any() for t in call.tensors())
    return ~kept if swamps else kept
