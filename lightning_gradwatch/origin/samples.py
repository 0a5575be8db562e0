"""Singles out the guilty rows of a batch, and names their samples."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_gradwatch.model.nested import Path, find_tensors
from lightning_gradwatch.model.readable import can_be_read, local_part
from lightning_gradwatch.origin.births import Birth
from lightning_gradwatch.origin.labels import labels_in, quotes_of
from lightning_gradwatch.origin.lockstep import NeedsOtherRanks
from lightning_gradwatch.origin.provenance import bad_places, dense
from lightning_gradwatch.origin.recollate import (
    Recollation,
    WithoutTrace,
    batch_axis,
    is_packed,
    keeps_order,
    reordered,
)
from lightning_gradwatch.origin.tracer import Trace
from lightning_gradwatch.origin.window import Microbatch
from lightning_gradwatch.records.problems import pass_on_if_not_ours

Passes = Callable[[Microbatch], bool]

# Checking a sample takes a collation, and perhaps a replay.
_MOST_CHECKED = 32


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

    def __add__(self, other: "Suspects") -> "Suspects":
        lists = self.guilty + other.guilty, self.quotes + other.quotes, self.present + other.present
        return Suspects(*(list[Any](dict.fromkeys(each)) for each in lists))


class RowFinder:
    """Finds the guilty rows of a batch.

    Lives for a run, since a replay teaches it which parts of a batch may hold NaN without harm.

    Args:
        without_trace: Runs the loader's code and the hooks again, where they may have reordered the rows.
    """

    def __init__(self, without_trace: WithoutTrace | None = None) -> None:
        self._without_trace = without_trace
        self._is_harmful: dict[Path, bool] = {}

    def from_trace(self, microbatches: Sequence[Microbatch], trace: Trace, passes: Passes) -> Suspects:
        """A row that was computed counts only if the step ``passes`` once other rows stand in for it."""
        microbatch, birth = microbatches[trace.microbatch], trace.birth
        (batch, *rest), size = microbatch.arguments, _size(microbatch)
        rows = _rows_of(birth, size)
        if birth.path is not None:
            for path, others in self._bad_rows(microbatch).items():
                if path == birth.path or not (others and others <= rows):
                    self._is_harmful[path] = path == birth.path or self._is_harmful.get(path, False)
            if trace.origin.phase != "input" and len(rows) == size:  # a hook spoiled all rows alike
                found = _no_one(microbatch)
            else:
                found = self._suspects(microbatch, rows, lambda made: birth.path not in self._bad_rows(made))
            others_of_the_step = [each for each in microbatches if each is not microbatch]
            return found + self.from_batches(others_of_the_step, only_guilty=True)
        for path in self._bad_rows(microbatch):
            self._is_harmful.setdefault(path, False)
        if microbatch.samples is None and not any(labels_in(batch, size)):
            return Suspects()  # no row could be named
        if size > 1 and is_packed(batch, size):
            if microbatch.samples is None:
                return Suspects()
            return _named(microbatch, rows, self._checked(microbatch, rows, passes))

        def passes_with(kept: Sequence[int]) -> bool:
            return passes(microbatch.with_arguments(reordered(batch, size, _filled(kept, size)), *rest))

        if not (0 < len(rows) < size and passes_with(_without(rows, size))):
            rows = _bisected(range(size), passes_with)
        return self._suspects(microbatch, rows, passes) if rows else _no_one(microbatch)

    def from_batches(self, microbatches: Sequence[Microbatch], only_guilty: bool = False) -> Suspects:
        """Without a replay, the guilty rows are those that hold a non-finite value."""

        def harmful(microbatch: Microbatch) -> list[set[int]]:
            return [rows for path, rows in self._bad_rows(microbatch).items() if self._is_harmful.get(path, True)]

        total = Suspects()
        for microbatch in microbatches:
            if found := harmful(microbatch):
                total += self._suspects(microbatch, set[int]().union(*found), lambda made: not harmful(made))
            elif not only_guilty:
                total += _no_one(microbatch)
        return total

    def _suspects(self, microbatch: Microbatch, rows: set[int], passes: Passes) -> Suspects:
        """Name the samples of these rows. A batch ``passes`` if it is rid of what they were found for."""
        samples, size = microbatch.samples, _size(microbatch)
        places = rows
        if samples is not None and size > 1 and (samples.may_be_reordered or not keeps_order(samples.loader)):
            places = self._checked(microbatch, rows, passes)
        return _named(microbatch, rows, places)

    def _checked(self, microbatch: Microbatch, rows: set[int], passes: Passes) -> set[int]:
        """The places of the samples with which the batch fails, and without which it passes."""
        assert self._without_trace is not None
        size = _size(microbatch)
        try:
            recollation = Recollation(microbatch, self._without_trace)

            def passes_with(kept: Sequence[int]) -> bool:
                return passes(recollation.microbatch_of(_filled(kept, size)))

            for guess in (rows, recollation.with_nonfinite_values()):
                if 0 < len(guess) < size and passes_with(rest := _without(guess, size)):
                    return {place for place in sorted(guess)[:_MOST_CHECKED] if not passes_with([*rest, place])}
            return _bisected(range(size), passes_with)
        except (Exception, NeedsOtherRanks) as error:  # a data set may work only in a worker
            pass_on_if_not_ours(error)
            return set()

    def _bad_rows(self, microbatch: Microbatch) -> dict[Path, set[int]]:
        """For each tensor that is not finite, the rows that are not. It has none if no axis runs over the samples."""
        found, size = {}, _size(microbatch)
        for path, tensor in find_tensors(microbatch.arguments[0], objects=True):
            if not can_be_read(tensor) or dense(values := local_part(tensor)) is not values:
                continue
            if (bad := bad_places(values)) is None:
                continue
            if not (self._is_harmful.get(path) or values.is_complex()):
                bad &= ~values.isneginf()  # a mask's
            if (axis := batch_axis(values.shape, size)) is not None:
                rows = set(bad.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist())
            else:
                rows = {0} if size == 1 else set()
            if bad.any():
                found[path] = rows
        return found


def _named(microbatch: Microbatch, rows: set[int], places: set[int]) -> Suspects:
    """The samples at these places. Whatever moved them to other rows may have left their ids where they were."""
    quotes = quotes_of(microbatch.arguments[0], _size(microbatch), sorted(rows)) if places == rows else []
    indices = microbatch.samples.indices if microbatch.samples else ()
    return Suspects([indices[place] for place in sorted(places) if indices], quotes, list(indices))


def _no_one(microbatch: Microbatch) -> Suspects:
    return Suspects(present=list(microbatch.samples.indices) if microbatch.samples else [])


def _size(microbatch: Microbatch) -> int:
    """How many samples the batch has."""
    if microbatch.samples is not None:
        return len(microbatch.samples.indices)
    return next((len(tensor) for _, tensor in find_tensors(microbatch.arguments[0], objects=True) if tensor.ndim), 0)


def _rows_of(birth: Birth, size: int) -> set[int]:
    if size == 1:
        return {0}
    if (axis := batch_axis([length for length, _ in birth.spread], size)) is not None:
        return set(birth.spread[axis][1])
    if birth.path is None and size and birth.spread and birth.spread[0][0] % size == 0:
        length, places = birth.spread[0]  # positions or heads that were folded into the first axis
        return {place // (length // size) for place in places}
    return set()


def _without(rows: Collection[int], size: int) -> list[int]:
    return [row for row in range(size) if row not in rows]


def _filled(kept: Sequence[int], size: int) -> list[int]:
    """The kept rows in their places, and standing in for the others."""
    return [row if row in kept else kept[row % len(kept)] for row in range(size)]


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
        suspects = second if passes_with(_without(second, len(rows))) else first
    return set(suspects) if passes_with(_without(suspects, len(rows))) else set()


def _halves(rows: range) -> tuple[range, range]:
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]
