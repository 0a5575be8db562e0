"""Singles out the guilty rows of a batch, and names their samples."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from os import PathLike
from typing import Any

from torch import Tensor

from lightning_gradwatch.history.errors import pass_on_if_not_ours
from lightning_gradwatch.origin.batch_cache import Microbatch
from lightning_gradwatch.origin.provenance import NonFiniteSource, bad_places, dense
from lightning_gradwatch.origin.recollate import (
    Recollation,
    WithoutTrace,
    batch_axis,
    is_packed,
    keeps_order,
    reordered,
)
from lightning_gradwatch.origin.replay_mode import NeedsOtherRanks
from lightning_gradwatch.origin.tracer import Trace
from lightning_gradwatch.runtime.nested import Path, children_of, find_tensors, spell_in_batch
from lightning_gradwatch.runtime.readable import can_be_read, local_part

_ID_KEY = re.compile(r"(?i:(^|_)(ids?|idx|index|indices|u?uids?))$|[a-z]Ids?$")
# Under these, an id is what the sample says, and not which sample it is.
_CONTENT_KEY = re.compile("(^|_)(label|class|target|categor|token|input|answer|word|action)", re.IGNORECASE)
_PATH_KEY = re.compile(r"(^|_)(file)?(path|file|filename|file_name|fname)s?$", re.IGNORECASE)
_FILE_OF_DATA = re.compile(
    r"[^\s@]+\.(jpe?g|png|bmp|gif|tiff?|webp|exr|dcm|nii|wav|flac|mp3|ogg|opus|mp4|avi|mov|mkv|webm|np[yz]|pth?|pkl"
    r"|h5|hdf5|nc|zarr|mat|csv|tsv|jsonl?|txt|xml|parquet|arrow|ply|obj|pdb|sdf|bin|gz|tar|zip)",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\s@]+")
# A path may have spaces in it, if its key says that it is one and it ends as a file's name does.
_FILE_NAME = re.compile(r"[^\n]+\.\w{1,5}")
_MOST_ROWS, _MOST_FIELDS, _LONGEST = 3, 3, 100
_DEEPEST, _MOST_CHILDREN = 3, 64

Passes = Callable[[Microbatch], bool]

# Checking a sample takes a collation, and perhaps a replay.
_MOST_CHECKED = 32
# Ordinary samples differ by a few times in their largest value. If another is this near, any might have overflowed.
_CLOSE_TO_THE_LIMIT = 1 / 8
# If the model's own output fails for a larger share of a batch than this, the model is at fault.
_FEW_ROWS = 1 / 4


def quotes_of(batch: Any, size: int, rows: Sequence[int]) -> list[str]:
    """Such as ``batch['path'][5] is 'a.png'``."""
    fields = list(labels_in(batch, size))[:_MOST_FIELDS] if rows else []
    return [
        f"{spell_in_batch((*path, row))} is {_shortened(values[row])}"
        for row in rows[:_MOST_ROWS]
        for path, values in fields
    ]


def labels_in(value: Any, size: int, path: Path = ()) -> Iterator[tuple[Path, Sequence[Any]]]:
    """The fields that have a path for each row, or a number or a word under a name such as ``image_id``."""
    key = str(path[-1]) if path else ""
    if isinstance(value, Tensor):
        if _is_id_key(key) and value.shape == (size,) and not value.is_floating_point():
            yield path, value.tolist()
    elif isinstance(value, list | tuple) and len(value) == size and all(_is_label(key, item) for item in value):
        yield path, value
    elif len(path) < _DEEPEST and not (type(value) is list and len(value) > _MOST_CHILDREN):
        for name, child in islice(children_of(value, objects=True), _MOST_CHILDREN):
            yield from labels_in(child, size, (*path, name))


def _is_id_key(key: str) -> bool:
    return _ID_KEY.search(key) is not None and _CONTENT_KEY.search(key) is None


def _is_label(key: str, item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, PathLike) or (isinstance(item, int) and _is_id_key(key))
    if _PATH_KEY.search(key):
        return bool(_WORD.fullmatch(item) or _FILE_NAME.fullmatch(item))
    return bool((_WORD if _is_id_key(key) else _FILE_OF_DATA).fullmatch(item))


def _shortened(label: Any) -> str:
    text = repr(label if isinstance(label, int) else str(label))
    return text if len(text) <= _LONGEST else f"{text[:40]}...{text[43 - _LONGEST :]}"


@dataclass
class Suspects:
    """What can be said of the samples of a step.

    Attributes:
        guilty: The data-set indices of the rows that were singled out.
        quotes: The ids and paths that the batch has for those rows.
        present: The data-set indices of all rows that came into question.
        others_come_close: Whether the rows that did not overflow were near the dtype's limit too.
    """

    guilty: list[int] = field(default_factory=list)
    quotes: list[str] = field(default_factory=list)
    present: list[int] = field(default_factory=list)
    others_come_close: bool = False

    def __add__(self, other: "Suspects") -> "Suspects":
        lists = self.guilty + other.guilty, self.quotes + other.quotes, self.present + other.present
        guilty, quotes, present = (list[Any](dict.fromkeys(each)) for each in lists)
        return Suspects(guilty, quotes, present, self.others_come_close or other.others_come_close)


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
        microbatch, source = microbatches[trace.microbatch], trace.source
        size = _size(microbatch)
        rows = _rows_of(source, size)
        if source.path is not None:
            for path, others in self._bad_rows(microbatch).items():
                if path == source.path or not (others and others <= rows):
                    self._is_harmful[path] = path == source.path or self._is_harmful.get(path, False)
            if trace.origin.phase != "input" and len(rows) == size:  # a hook spoiled all rows alike
                found = _no_one(microbatch)
            else:
                found = self._suspects(microbatch, rows, lambda made: source.path not in self._bad_rows(made))
            others_of_the_step = [each for each in microbatches if each is not microbatch]
            return found + self.from_batches(others_of_the_step, only_guilty=True)
        for path in self._bad_rows(microbatch):
            self._is_harmful.setdefault(path, False)
        is_data = source.operand is not None and source.operand.ancestry.is_data
        is_common = max(_FEW_ROWS * size, 1) < len(rows) < size and not is_data
        if is_common or not source.may_be_a_samples_fault:
            return _no_one(microbatch)
        if _peak_beside(rows, source, size) >= _CLOSE_TO_THE_LIMIT:
            return replace(_no_one(microbatch), others_come_close=True)
        return self.by_trial(microbatch, rows, passes)

    def by_trial(self, microbatch: Microbatch, rows: set[int], passes: Passes) -> Suspects:
        """These rows if the step ``passes`` without them, or else the one row without which it does."""
        (batch, *rest), size = microbatch.arguments, _size(microbatch)
        if size == 1 and not rows:
            return _named(microbatch, {0}, {0})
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


def _rows_of(source: NonFiniteSource, size: int) -> set[int]:
    if size == 1:
        return {0}
    if (axis := batch_axis([length for length, _ in source.spread], size)) is not None:
        return set(source.spread[axis][1])
    if source.path is None and size and source.spread and source.spread[0][0] % size == 0:
        length, places = source.spread[0]  # positions or heads that were folded into the first axis
        return {place // (length // size) for place in places}
    return set()


def _peak_beside(rows: set[int], source: NonFiniteSource, size: int) -> float:
    """The largest value of an overflow's other rows, as a share of the dtype's limit. It is 0 if that is not known."""
    if not (rows and source.peaks):
        return 0.0
    peaks = source.peaks[batch_axis(list(map(len, source.peaks)), size) or 0]
    return max((peak for place, peak in enumerate(peaks) if place * size // len(peaks) not in rows), default=0.0)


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
