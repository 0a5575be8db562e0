"""A run in the order in which it happened, for the diagnosis."""

import heapq
import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lightning_gradwatch.records.curves import read_chunks
from lightning_gradwatch.records.events import Finding, Incident, incident_from_json
from lightning_gradwatch.records.files import reading
from lightning_gradwatch.records.history import History, read_rows, read_steps
from lightning_gradwatch.records.row import Note, Row

# A curve point costs the diagnosis far less than a row, so a bounded reading has this many for each row, at each end.
_POINTS_PER_ROW = 10


class Moment(NamedTuple):
    """What a step brought. A note from outside a step is a moment of its own, with the last finished step."""

    step: int
    curves: dict[str, float]
    notes: tuple[Note, ...] = ()
    row: Row | None = None
    incident: Incident | None = None


class Diagnosis(NamedTuple):
    """What was found, and for each kind that could not be judged, why not."""

    findings: list[Finding]
    unchecked: dict[str, str]


def read_diagnosis(history: History) -> Diagnosis | None:
    """As the live run last stored it. ``None`` if it stored none."""
    with reading(history.path) as db:
        latest = db.execute("SELECT data FROM diagnoses ORDER BY step DESC LIMIT 1").fetchone()
        if (data := latest and json.loads(latest[0])) is None:
            return None
        return Diagnosis([finding_from_json(found) for found in data["findings"]], data["unchecked"])


def finding_from_json(data: dict[str, Any]) -> Finding:
    restored: dict[str, Any] = {"layers": tuple(data["layers"])}
    return Finding(**data | restored)


def read_timeline(history: History, stats: Sequence[str] = (), most_rows: int | None = None) -> Iterator[Moment]:
    """The moments of a run, as its diagnosis was given them. Rows have only ``stats``.

    With ``most_rows``, a longer run is cut down to its start, its end and evenly spaced steps between them. Notes and
    incidents are always whole.
    """
    steps = _sample(read_steps(history), most_rows)
    with reading(history.path) as db:
        chunks = read_chunks(db)
        notes = [
            (step, alone, "note", Note(**json.loads(data)))
            for step, alone, data in db.execute("SELECT step, alone, data FROM notes ORDER BY step, alone, rowid")
        ]
        incidents = [
            (step, 0, "incident", incident_from_json(json.loads(data)))
            for step, data in db.execute("SELECT step, data FROM incidents ORDER BY step, rowid")
        ]
    every = np.concatenate([chunk.steps for chunk in chunks] or [np.zeros(0, int)])
    kept = np.ones(len(every), bool)
    if most_rows is not None and len(every) > 2 * (end := _POINTS_PER_ROW * most_rows):
        kept[end:-end] = np.isin(every[end:-end], steps)
    masks = np.split(kept, np.cumsum([len(chunk.steps) for chunk in chunks]))
    points = (
        (step, 0, "curves", point)
        for chunk, mask in zip(chunks, masks, strict=False)
        for step, point in chunk.points(mask)
    )
    rows = ((row.step, 0, "row", row) for row in read_rows(history, stats, steps=steps))
    time = itemgetter(0, 1)
    for (step, alone), entries in groupby(heapq.merge(points, notes, rows, incidents, key=time), time):
        parts: dict[str, list[Any]] = {"curves": [], "note": [], "row": [], "incident": []}
        for _, _, kind, value in entries:
            parts[kind].append(value)
        if alone:
            yield from (Moment(step, {}, (note,)) for note in parts["note"])
            continue
        (curves,), (row,) = parts["curves"] or [{}], parts["row"] or [None]
        incident, *later = parts["incident"] or [None]
        yield Moment(step, curves, tuple(parts["note"]), row, incident)
        yield from (Moment(step, {}, incident=each) for each in later)


def _sample(steps: list[int], most: int | None) -> list[int]:
    if most is None or len(steps) <= most:
        return steps
    first, last = most // 4, most - most // 2
    between = np.linspace(first, len(steps) - last, most - first - last, endpoint=False).astype(int)
    return [*steps[:first], *(steps[at] for at in between), *steps[-last:]]
