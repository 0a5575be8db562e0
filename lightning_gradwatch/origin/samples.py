"""Singles out the guilty rows of a batch, and names their samples."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.model.nested import Attribute, Path, find_tensors, map_tensors, spell_path
from lightning_gradwatch.origin.births import Birth
from lightning_gradwatch.origin.provenance import bad_places, dense
from lightning_gradwatch.origin.tracer import Trace
from lightning_gradwatch.origin.window import Microbatch

_ID_KEY = re.compile(r"(^|_)(ids?|idx|index|indices|uid)$", re.IGNORECASE)
_MOST_QUOTED_ROWS, _MOST_QUOTED_FIELDS, _LONGEST_QUOTE = 3, 3, 100


@dataclass
class Suspects:
    """What can be said of the samples of a step.

    Attributes:
        guilty: The data-set indices of the rows that were singled out.
        quotes: The ids and paths that the batch has for those rows.
        present: The data-set indices of all rows that came into question.
    """

    guilty: list[int] = field(default_factory=list)
    quotes: list[str] = field(default_factory=list)
    present: list[int] = field(default_factory=list)
    is_order_known: bool = True

    def __add__(self, other: "Suspects") -> "Suspects":
        lists = self.guilty + other.guilty, self.quotes + other.quotes, self.present + other.present
        guilty, quotes, present = (list[Any](dict.fromkeys(each)) for each in lists)
        return Suspects(guilty, quotes, present, self.is_order_known and other.is_order_known)


class RowFinder:
    """Finds the guilty rows of a batch.

    Lives for a run, since a replay teaches it which parts of a batch may hold NaN without harm.
    """

    def __init__(self) -> None:
        self._is_harmful: dict[Path, bool] = {}

    def from_trace(
        self, microbatches: Sequence[Microbatch], trace: Trace, passes: Callable[[Microbatch], bool]
    ) -> Suspects:
        """A row that was computed counts only if the step ``passes`` once other rows stand in for it."""
        microbatch, birth = microbatches[trace.microbatch], trace.birth
        batch, size = microbatch.arguments[0], _size(microbatch)
        rows = _rows_of(birth, size)
        if birth.path is not None:
            for path, others in self._bad_rows(batch, size).items():
                if path == birth.path or not others <= rows:
                    self._is_harmful[path] = path == birth.path or self._is_harmful.get(path, False)
            found = _suspects(microbatch, rows, is_in_the_batch=trace.origin.phase == "input")
            return found + self.from_batches(
                [each for each in microbatches if each is not microbatch], only_guilty=True
            )
        for path in self._bad_rows(batch, size):
            self._is_harmful.setdefault(path, False)
        if microbatch.samples is None and not any(_labels(batch, size, ())):
            return Suspects()  # no row could be named

        def passes_with(kept: Sequence[int]) -> bool:
            order = [row if row in kept else kept[row % len(kept)] for row in range(size)]
            mended = map_tensors(lambda tensor: _reordered(tensor, order), batch, objects=True)
            return passes(microbatch._replace(arguments=(mended, *microbatch.arguments[1:])))

        if not (0 < len(rows) < size and passes_with([row for row in range(size) if row not in rows])):
            rows = _bisected(range(size), passes_with)
        return _suspects(microbatch, rows, is_in_the_batch=False)

    def from_batches(self, microbatches: Sequence[Microbatch], only_guilty: bool = False) -> Suspects:
        """Without a replay, the guilty rows are those that hold a non-finite value."""
        total = Suspects()
        for microbatch in microbatches:
            by_path = self._bad_rows(microbatch.arguments[0], _size(microbatch))
            rows = {row for path, rows in by_path.items() if self._is_harmful.get(path, True) for row in rows}
            if rows or not only_guilty:
                total += _suspects(microbatch, rows, is_in_the_batch=True)
        return total

    def _bad_rows(self, batch: Any, size: int) -> dict[Path, set[int]]:
        found = {}
        for path, tensor in find_tensors(batch, objects=True):
            if dense(tensor) is tensor and (bad := bad_places(tensor)) is not None:
                if not (self._is_harmful.get(path) or tensor.is_complex()):
                    bad &= ~tensor.isneginf()  # a mask's
                if (axis := _batch_axis(tensor.shape, size)) is not None:
                    found[path] = set(bad.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist())
                elif size == 1 and bad.any():
                    found[path] = {0}
        return found


def _size(microbatch: Microbatch) -> int:
    """How many samples the batch has."""
    if microbatch.samples is not None:
        return len(microbatch.samples.indices)
    return next((len(tensor) for _, tensor in find_tensors(microbatch.arguments[0], objects=True) if tensor.ndim), 0)


def _batch_axis(shape: Sequence[int], size: int) -> int | None:
    """Samples lie along the first axis, or along the second after time."""
    return next((axis for axis, length in enumerate(shape[:2]) if length == size), None)


def _rows_of(birth: Birth, size: int) -> set[int]:
    if size == 1:
        return {0}
    if (axis := _batch_axis([length for length, _ in birth.spread], size)) is not None:
        return set(birth.spread[axis][1])
    if birth.path is None and size and birth.spread and birth.spread[0][0] % size == 0:
        length, places = birth.spread[0]  # positions or heads that were folded into the first axis
        return {place // (length // size) for place in places}
    return set()


def _bisected(rows: range, passes_with: Callable[[Sequence[int]], bool]) -> set[int]:
    """The one row without which the step passes, for a value that was born in a sum or in a selection of the rows."""
    if len(rows) < 2:
        return set()
    failing = [half for half in _halves(rows) if not passes_with(half)]
    if len(failing) != 1:
        return set()
    (suspects,) = failing
    while len(suspects) > 1:
        first, second = _halves(suspects)
        suspects = second if passes_with([row for row in rows if row not in second]) else first
    return set(suspects) if passes_with([row for row in rows if row not in suspects]) else set()


def _halves(rows: range) -> tuple[range, range]:
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def _suspects(microbatch: Microbatch, rows: set[int], is_in_the_batch: bool) -> Suspects:
    """Rows that make up the whole batch are singled out only if the bad values were already in it."""
    size, (indices, is_order_known) = _size(microbatch), microbatch.samples or ((), True)
    guilty = sorted(rows) if is_in_the_batch or len(rows) < size else []
    fields = list(_labels(microbatch.arguments[0], size, ()))[:_MOST_QUOTED_FIELDS] if guilty else []
    quotes = [
        f"{spell_path('batch', (*path, row))} is {_shortened(values[row])}"
        for row in guilty[:_MOST_QUOTED_ROWS]
        for path, values in fields
    ]
    named = [indices[row] for row in guilty if indices]
    return Suspects(named, quotes, list(indices), is_order_known or size == 1 or not named)


def _labels(value: Any, size: int, path: Path) -> Iterator[tuple[Path, Sequence[Any]]]:
    """The fields that have a string or a path for each row, or a number under a name such as ``image_id``."""
    is_named_id = bool(path) and _ID_KEY.search(str(path[-1])) is not None
    if isinstance(value, Tensor):
        if is_named_id and value.shape == (size,) and not value.is_floating_point():
            yield path, value.tolist()
    elif isinstance(value, list | tuple) and len(value) == size and _are_labels(value, is_named_id):
        yield path, value
    elif len(path) < 3:
        if isinstance(value, Mapping):
            children = list(value.items())
        elif isinstance(value, list | tuple):
            children = list(enumerate(value))
        else:
            children = [(Attribute(name), item) for name, item in getattr(value, "__dict__", {}).items()]
        for key, child in children:
            yield from _labels(child, size, (*path, key))


def _are_labels(items: Sequence[Any], is_named_id: bool) -> bool:
    return all(isinstance(item, str | PathLike) or (is_named_id and isinstance(item, int)) for item in items)


def _shortened(label: Any) -> str:
    text = repr(label if isinstance(label, int) else str(label))
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:40]}...{text[43 - _LONGEST_QUOTE :]}"


def _reordered(tensor: Tensor, order: list[int]) -> Tensor:
    if tensor.layout is not torch.strided or (axis := _batch_axis(tensor.shape, len(order))) is None:
        return tensor
    chosen = tensor.detach().index_select(axis, torch.tensor(order, device=tensor.device))
    return chosen.requires_grad_(tensor.requires_grad)
