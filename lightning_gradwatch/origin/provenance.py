"""Remembers, for each non-finite value, which operator call or input is its source.

Each storage that holds such values has a shadow: one label if they share a source, and else a label for each value.
So views need no care, and a NaN that spreads costs no memory. To learn which outputs of an
operator stem from which source, the operator is run again with only that source's values left in. That works for any
operator, and keeps a harmless NaN apart from a harmful one in the same tensor.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradwatch.history.events import Phase
from lightning_gradwatch.origin import reasons
from lightning_gradwatch.origin.calls import HARMLESS, Call
from lightning_gradwatch.origin.lineage import Operand
from lightning_gradwatch.origin.reasons import Cause, Reason
from lightning_gradwatch.origin.sites import Site
from lightning_gradwatch.runtime.modules import clean_name, named_state, tensor_name
from lightning_gradwatch.runtime.nested import Path, find_tensors, spell_path
from lightning_gradwatch.runtime.private import MODULE_ATTRIBUTES, stored_sparse_values

# No batch has more rows than this, even with its positions folded in.
_LONGEST_AXIS = 2**20

_MODULES_OWN = MODULE_ATTRIBUTES | {"_trainer", "_fabric"}


@dataclass(frozen=True)
class NonFiniteSource:
    """Where and why some values became non-finite.

    Attributes:
        gave: ``NaN``, ``inf`` or ``-inf``.
        mask: For a constant infinity that is there on purpose, its value.
        spread: For each axis of the tensor, its length and the indices at which there are bad values.
        order: How many operators the replay had run.
        derivative: For a source in the backward, 1 in a first derivative and 2 in a second.
        unkept: The order of the forward call that the reason would have quoted, had that been kept.
        path: For a source in the batch, the keys that lead to its tensor.
        operand: The argument that was at fault, if it is known which.
        has_strayed: Whether an output of the model left the operator's domain by no more than its others differ.
        peaks: For an overflow, the largest finite magnitude at each index of the first two axes, over the dtype's.
    """

    phase: Phase
    site: Site | None
    gave: str
    reason: Reason
    dtype: str = ""
    mask: float | None = None
    spread: tuple[tuple[int, tuple[int, ...]], ...] = ()
    order: int = 0
    derivative: int = 0
    unkept: int | None = None
    path: Path | None = None
    operand: Operand | None = None
    has_strayed: bool = False
    peaks: tuple[tuple[float, ...], ...] = ()

    @classmethod
    def of(cls, values: Tensor, bad: Tensor, phase: Phase, site: Site | None, reason: Reason) -> "NonFiniteSource":
        return cls(phase, site, reasons.kind_of(values, bad), reason, str(values.dtype).removeprefix("torch."))

    @property
    def claim(self) -> tuple[bool, bool, int]:
        """Sorts the sources that meet in one value: the earliest first, then another rank's, and masks last."""
        return self.mask is not None, self.reason.cause is Cause.OTHER_RANK, self.order

    @property
    def may_be_a_samples_fault(self) -> bool:
        """False where any sample might have failed: by an unlucky draw or output, or alone in a variance."""
        ancestry = self.operand and self.operand.ancestry
        is_a_draw = ancestry is not None and ancestry.is_random and not (ancestry.batch or ancestry.has_weights)
        return not (is_a_draw or self.has_strayed) and self.reason.cause is not Cause.SINGLE_VALUE

    @property
    def may_be_in_the_batch(self) -> bool:
        """The same without a test by other samples, so the operand must be seen to depend on the batch."""
        return self.may_be_a_samples_fault and (self.operand is None or bool(self.operand.ancestry.batch))

    def spread_over(self, bad: Tensor) -> "NonFiniteSource":
        spread = []
        for axis, length in enumerate(bad.shape if self.mask is None else ()):
            others = [other for other in range(bad.ndim) if other != axis]
            along = bad.any(others) if others else bad
            spread.append((length, tuple(along.nonzero().flatten().tolist()) if length <= _LONGEST_AXIS else ()))
        return replace(self, spread=tuple(spread))

    def with_peaks(self, values: Tensor) -> "NonFiniteSource":
        if self.reason.cause is not Cause.OVERFLOW or values.is_complex():
            return self
        sizes, largest = values.abs().nan_to_num_(0, 0), torch.finfo(values.dtype).max
        axes = [axis for axis, length in enumerate(values.shape[:2]) if length <= _LONGEST_AXIS]
        peaks = (sizes[None].amax([other for other in range(values.ndim + 1) if other != axis + 1]) for axis in axes)
        return replace(self, peaks=tuple(tuple(peak / largest for peak in each.tolist()) for each in peaks))


def in_the_model(
    root: nn.Module, values: Tensor, bad: Tensor, site: Site | None, from_start: Collection[str]
) -> NonFiniteSource | None:
    """The source of values in a parameter, a buffer or an attribute. ``from_start`` were bad before training too."""
    storage = values.untyped_storage()
    for name, tensor, is_attribute in _held(root):
        if type(tensor) in (Tensor, nn.Parameter) and dense(tensor) is tensor and tensor.untyped_storage() is storage:
            cause = Cause.WEIGHT if isinstance(tensor, nn.Parameter) else Cause.CARRIED
            holder = f"the attribute {name!r}" if is_attribute else repr(name)
            source = before_the_step(holder, cause, values, bad, site)
            if name in from_start and source.mask is None:
                text = f"{holder} held {source.gave}{reasons.place_of(bad)} before training began"
                owner = Site("", clean_name(name.rpartition(".")[0]), None, None, None, False, False)
                return replace(source, phase="setup", site=owner, reason=Reason(cause, text))
            return source
    return None


def before_the_step(holder: str, cause: Cause, values: Tensor, bad: Tensor, site: Site | None) -> NonFiniteSource:
    """Its site is the first call that read it. An infinity that is not a weight's counts as a mask."""
    gave = reasons.kind_of(values, bad)
    reason = Reason(cause, f"{holder} held {gave}{reasons.place_of(bad)} before the step began")
    is_mask = gave in ("inf", "-inf") and cause is not Cause.WEIGHT
    return replace(
        NonFiniteSource.of(values, bad, "forward", site, reason),
        mask=math.copysign(math.inf, float(gave)) if is_mask else None,
    )


def _held(root: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    for name, tensor in named_state(root):
        yield name, tensor, False
    for prefix, module in root.named_modules():
        for key in vars(module).keys() - _MODULES_OWN:
            for path, tensor in find_tensors(vars(module)[key], objects=True):
                yield spell_path(tensor_name(prefix, key), path), tensor, True


class Taint(NamedTuple):
    """Where a tensor is not finite, and the number of the source: one for all of those places, or one for each."""

    bad: Tensor
    labels: Tensor | int

    def numbers(self) -> list[int]:
        if isinstance(self.labels, int):
            return [self.labels]
        return [n for n in (self.labels * self.bad).flatten().bincount().nonzero().flatten().tolist() if n]

    def places(self, number: int) -> Tensor:
        return self.bad & (self.labels == number)


@dataclass(frozen=True)
class NewValues:
    """Values of an output that no input's source accounts for."""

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
        preexisting: Gives the source of non-finite values that no traced operator made, from their tensor and places.
    """

    def __init__(self, preexisting: Callable[[Tensor, Tensor], NonFiniteSource]) -> None:
        self._preexisting = preexisting
        self._sources: list[NonFiniteSource] = []
        self._shadows: Any = WeakIdKeyDictionary()

    def taint(self, tensor: Tensor) -> Taint | None:
        """``None`` if all of the tensor's values are finite."""
        if (values := dense(tensor)) is None or (bad := bad_places(values)) is None:
            return None
        if not isinstance(shadow := self._shadows.get(values.untyped_storage()), int):
            unknown = bad if shadow is None else bad & (self._shadow(values) == 0)
            if unknown.any():
                self.adopt(values, self._preexisting(values, unknown))
        shadow = self._shadows[values.untyped_storage()]
        return Taint(bad, shadow if isinstance(shadow, int) else self._shadow(values).clone())

    def is_labelled(self, tensor: Tensor) -> bool:
        return (values := dense(tensor)) is not None and values.untyped_storage() in self._shadows

    def adopt(self, values: Tensor, source: NonFiniteSource) -> None:
        """Label the values that have no source yet, in the whole storage, since a view may overlap itself."""
        storage, number = values.untyped_storage(), self._number(source)
        if not isinstance(self._shadows.setdefault(storage, number), int):
            whole = values.as_strided((storage.nbytes() // values.element_size(),), (1,), 0)
            shadow = self._shadow(whole)
            shadow.masked_fill_(~whole.isfinite() & (shadow == 0), number)

    def follow(
        self,
        call: Call,
        taints: dict[int, Taint],
        outputs: list[Tensor],
        source_of: Callable[[NewValues], NonFiniteSource],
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
                if (mask := self._sources[number - 1].mask) is not None and claimed.any():
                    masked.add(place)
                    claimed &= _still_a_mask(call, values, mask)
                if claimed.any():
                    claims[number] = claimed
                    bad ^= claimed
        for place, (values, bad, claims) in spoiled.items():
            if bad.any():
                claims[self._number(source_of(NewValues(place, values, bad, place in masked)))] = bad
            self._label(values, claims)

    def blame(self, taints: Iterable[Taint | None]) -> NonFiniteSource | None:
        """The source with the first claim to these non-finite values."""
        numbers = self._numbers(taint for taint in taints if taint is not None)
        return self._sources[numbers[0] - 1] if numbers else None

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

    def _number(self, source: NonFiniteSource) -> int:
        self._sources.append(source)
        return len(self._sources)

    def _numbers(self, taints: Iterable[Taint]) -> list[int]:
        """The sources that occur, in the order of their claim."""
        found = {number for taint in taints for number in taint.numbers()}
        return sorted(found, key=lambda number: (self._sources[number - 1].claim, number))


def _only(tensor: Tensor, taint: Taint | None, number: int) -> Tensor:
    if tensor.layout is not torch.strided:
        return tensor.clone()
    if taint is None:
        return torch.full_like(tensor, HARMLESS)
    return tensor.masked_fill(taint.places(number).logical_not_(), HARMLESS)


def _still_a_mask(call: Call, output: Tensor, mask: float) -> Tensor:
    """A mask that turned into NaN, changed its sign or became the whole result is this operator's doing."""
    if call.name == "logsumexp":  # it is infinite only where the mask has left nothing open
        return torch.zeros_like(output, dtype=torch.bool)
    if output.numel() == 1 and any(tensor.numel() > 1 for tensor in call.tensors()):
        return torch.zeros_like(output, dtype=torch.bool)
    kept = output == mask
    swamps = mask > 0 and kept.all() and any(t.is_floating_point() and t.isfinite().any() for t in call.tensors())
    return ~kept if swamps else kept
