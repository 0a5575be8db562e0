"""``gradwatch inspect``: the tensors of a checkpoint that are suspect, and those that moved since an earlier one."""

import itertools
import json
import math
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_gradwatch.history.wording import counted, printable
from lightning_gradwatch.measure.checkpoints.contents import Entry, entries_of
from lightning_gradwatch.measure.checkpoints.stored import CheckpointError, StoredTensor
from lightning_gradwatch.runtime.nonfinite import are_infinities_meant

# How many times its siblings' median RMS is far larger: for a matrix, for a vector, and for a moment or a statistic.
_MATRIX, _VECTOR, _STATISTIC = 30, 100, 1000
_STATISTICS, _SQUARES = ("running_mean", "running_var"), ("_sq", "running_var", "square_avg")
_MOST_LISTED, _MOST_MOVED, _MOST_PREFIXES = 20, 5, 16


class _Sums(NamedTuple):
    """Of the finite values, and then of the others."""

    squares: float
    nan: int = 0
    above: int = 0
    below: int = 0


@dataclass
class Inspection:
    """What was found. Each list holds dicts with a tensor's ``name``, apart from those of plain names."""

    path: str
    tensors: int
    values: int
    nonfinite: list[dict[str, Any]] = field(default_factory=list)
    zero: list[str] = field(default_factory=list)
    outsized: list[dict[str, Any]] = field(default_factory=list)
    against: str | None = None
    moved: list[dict[str, Any]] = field(default_factory=list)
    """With ``change``, the norm of the difference over the earlier norm. The largest comes first."""
    unmoved: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    """A tensor of another shape is both added and removed."""


def report(path: str, against: str | None, as_json: bool) -> str:
    entries = entries_of(path)
    earlier = None if against is None else entries_of(against)
    found = Inspection(path, len(entries), sum(entry.tensor.size for entry in entries), against=against)
    if earlier is not None:
        _compare(found, entries, earlier)
    _judge(found, [entry for entry in entries if entry.tensor.size])
    return json.dumps(asdict(found), indent=2, allow_nan=False) if as_json else "\n".join(map(printable, _lines(found)))


def _sums(tensor: StoredTensor) -> _Sums:
    squares, counts = 0.0, [0, 0, 0]
    for piece in tensor.pieces():
        own = float(piece @ piece)
        if not 1e-30 < own < math.inf and piece.any():  # its squares are not finite, or may have been lost
            counts = [count + int(test(piece).sum()) for count, test in zip(counts, _TESTS, strict=True)]
            own = min(float(piece.nan_to_num(0, 0, 0).double().square().sum()), 1e300)
        squares += own
    return _Sums(squares, *counts)


_TESTS = (torch.isnan, torch.isposinf, torch.isneginf)


def _judge(found: Inspection, entries: Sequence[Entry]) -> None:
    siblings: dict[Any, list[tuple[Entry, float]]] = defaultdict(list)
    known: dict[StoredTensor, _Sums] = {}
    for entry in entries:
        tensor = entry.tensor
        sums = known[tensor] = known.get(tensor) or _sums(tensor)  # tied weights are stored once
        infinite = 0 if entry.is_score else sums.above + sums.below
        if sums.nan or (
            infinite and not are_infinities_meant(entry.name, sums.above > 0, sums.squares > 0, tensor.size - infinite)
        ):
            found.nonfinite.append({"name": entry.name, "nan": sums.nan, "infinite": infinite, "size": tensor.size})
        elif sums.squares:
            siblings[entry.part, entry.role, len(tensor.shape) > 1].append(
                (entry, math.sqrt(sums.squares / tensor.size))
            )
        elif tensor.size > 1 and not infinite:
            found.zero.append(entry.name)
    for group in siblings.values():
        ordered = sorted(rms for _, rms in group)
        for entry, rms in group if len(group) > 1 else ():
            usual = statistics.median_low(ordered)
            if rms >= _bound(entry) * usual and entry.tensor.size > 1:
                found.outsized.append({"name": entry.name, "rms": rms, "siblings_rms": usual})


def _bound(entry: Entry) -> float:
    if entry.part == "optimizer" or entry.name.endswith(_STATISTICS):
        return _STATISTIC ** (2 if entry.role.endswith(_SQUARES) else 1)
    return _MATRIX if len(entry.tensor.shape) > 1 else _VECTOR


def _compare(found: Inspection, entries: Sequence[Entry], earlier: Sequence[Entry]) -> None:
    now, then = ({e.name: e.tensor for e in each if e.part == "model"} for each in (entries, earlier))
    renamings = (_renamed(then, *prefixes) for prefixes in _prefix_changes(list(then), list(now)))
    then = max(renamings, key=lambda renamed: len(renamed.keys() & now.keys()))
    shared = [name for name in now if name in then and now[name].shape == then[name].shape]
    if not shared:
        examples = " and ".join(repr(next(iter(each), "none")) for each in (now, then))
        raise CheckpointError(f"The checkpoints have no weights in common. Their first are {examples}.")
    found.added, found.removed = (sorted(each.keys() - set(shared)) for each in (now, then))
    for name in shared:
        change = _change(now[name], then[name])
        found.unmoved += [name] * (change == 0)
        found.moved += [{"name": name, "change": change}] * (change != 0)
    found.moved.sort(key=lambda each: -math.inf if each["change"] is None else -each["change"])


def _prefix_changes(then: list[str], now: list[str]) -> Iterator[tuple[str, str]]:
    """A checkpoint often has its model under a name, such as ``model.``, that the weights it began with lack.

    One prefix stands for another only if each holds most of its checkpoint. Any two layers would match otherwise.
    """
    for (old, old_share), (new, new_share) in itertools.product(_prefixes(then), _prefixes(now)):
        if not (old and new) or min(old_share, new_share) > 0.5:
            yield old, new


def _prefixes(names: list[str]) -> list[tuple[str, float]]:
    """The empty one and then the commonest, each with its share of the names."""
    split = (name.split(".") for name in names)
    counts = Counter(".".join(words[:depth]) + "." for words in split for depth in range(1, len(words)))
    return [("", 1), *((prefix, count / len(names)) for prefix, count in counts.most_common(_MOST_PREFIXES))]


def _renamed(tensors: dict[str, StoredTensor], old: str, new: str) -> dict[str, StoredTensor]:
    return {new + name[len(old) :] if name.startswith(old) else name: tensor for name, tensor in tensors.items()}


def _change(now: StoredTensor, then: StoredTensor) -> float | None:
    """``None`` if it has no size: the earlier one was zero, or a value is no longer finite."""
    difference = size = 0.0
    in_order = now.strides != then.strides
    for new, old in zip(now.pieces(in_order), then.pieces(in_order), strict=True):
        if new.shape != old.shape:
            return None
        gap = new - old
        if not 0 < (own := float(gap @ gap)) < math.inf:
            is_same = (new == old) | (new.isnan() & old.isnan())
            own, old = float(gap.masked_fill(is_same, 0).double().square().sum()), old.nan_to_num(0, 0, 0)
        difference, size = difference + own, size + float(old @ old)
    if difference == 0:
        return 0.0
    return math.sqrt(difference / size) if 0 < size < math.inf and math.isfinite(difference) else None


def _lines(found: Inspection) -> Iterator[str]:
    yield f"{found.path}: {counted(found.tensors, 'floating-point tensor')}, {counted(found.values, 'value')}"
    nonfinite = [f"{each['name']}: {_bad_values(each)} of {each['size']:,}" for each in found.nonfinite]
    outsized = [f"{e['name']}: RMS {e['rms']:.3g}, where {e['siblings_rms']:.3g} is usual" for e in found.outsized]
    yield from _section("Not finite", nonfinite)
    yield from _section("Far larger than their siblings", outsized)
    yield from _section("All zero, as only a bias or an adapter that was never trained should be", found.zero)
    if not (nonfinite or outsized or found.zero):
        yield from ("", "No tensor is non-finite, all zero or far larger than its siblings.")
    if found.against is not None:
        total = counted(len(found.moved) + len(found.unmoved), "tensor")
        yield from ("", *textwrap.wrap(f"Since {found.against}, {len(found.moved):,} of {total} moved.", 100))
        yield from _section("Did not move", found.unmoved)
        moved = [
            each["name"] + (f": by {each['change']:.2g} of its norm" if each["change"] else "") for each in found.moved
        ]
        yield from _section("Moved, the most first", moved, _MOST_MOVED)
        yield from _section("Only in this checkpoint, or of another shape", found.added)
        yield from _section("Only in the earlier one, or of another shape", found.removed)


def _bad_values(entry: dict[str, Any]) -> str:
    counts = {"NaN": entry["nan"], "infinite": entry["infinite"]}
    return " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _section(heading: str, lines: Sequence[str], most: int = _MOST_LISTED) -> Iterator[str]:
    if lines:
        yield from ("", f"{heading} ({len(lines):,}):", *(f"  {line}" for line in lines[:most]))
        yield from [f"  and {len(lines) - most:,} more; --json has all"] * (len(lines) > most)
