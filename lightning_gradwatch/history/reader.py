"""Reads a history: by statistic, by row, or in the order in which the run happened."""

import heapq
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from typing_extensions import Self

from lightning_gradwatch.history import schema
from lightning_gradwatch.history.curves import Curve, read_chunks, read_curves
from lightning_gradwatch.history.errors import HistoryError, import_extra
from lightning_gradwatch.history.events import Finding, Incident, incident_from_json
from lightning_gradwatch.history.files import decoding, find_file, find_run, reading, run_in, run_name
from lightning_gradwatch.history.row import Column, Layer, Note, Row
from lightning_gradwatch.history.spikes import Spike, SpikeRecord
from lightning_gradwatch.history.stats import STATS, TERM_STATS, source_of
from lightning_gradwatch.history.wording import counted, printable
from lightning_gradwatch.pickles import pickled_by_name

if TYPE_CHECKING:
    import pandas


_ROWS_PER_READ = 32
_BLOBS_PER_READ = 512
_RECORDED_WHEN = {
    "act_dead": " It exists only for ReLU layers, and with 'act_grad' for layers that feed a functional ReLU.",
    "act_saturated": " It exists only for bounded activations, such as Tanh and Sigmoid.",
    "attn_logit_max": " It exists only for attention that gets a gradient, and not for other libraries' kernels.",
}

# A curve point costs the diagnosis far less than a row, so a bounded reading has this many for each row, at each end.
_POINTS_PER_ROW = 10


@pickled_by_name
class NotRecordedError(KeyError, ValueError):
    """The run did not record what was asked for. It is a bad key to a history and a bad value to a figure."""

    def __str__(self) -> str:
        return str(self.args[0])


@pickled_by_name
@dataclass(frozen=True)
class Series:
    """One statistic over a run.

    Attributes:
        steps: The measured steps, with their ``epochs``.
        layers: The layers that ever had this statistic, in the order in which they run.
        values: Steps by layers. An absent cell holds NaN.
        present: Steps by layers: whether the layer had a value at that step.
    """

    steps: np.ndarray
    epochs: np.ndarray
    layers: list[str]
    values: np.ndarray
    present: np.ndarray


class HistoryReader:
    """Reads a run's file. The public ``History`` adds what needs the diagnosis and the report."""

    def __init__(self, file: Path | None = None, run: str | None = None) -> None:
        self._file = file
        self._run = run

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a history from its file, its folder, or any folder above that. Of several, it takes the newest.

        Raises:
            HistoryError: If it is missing, damaged, or of a newer format. The file is left untouched.
        """
        file = find_file(path)
        return cls(file, run_in(file))

    @property
    def path(self) -> Path | None:
        """The file, also after a later run has moved it aside. ``None`` if nothing was written."""
        return self._file if self._file is None or self._run is None else find_run(self._file, self._run)

    @property
    def stats(self) -> list[str]:
        """The names of the statistics that were recorded."""
        with reading(self.path) as db:
            stored = schema.names_in(db, "stats")
        others = [stat for stat in stored if stat not in STATS and not stat.startswith("_")]
        return [stat for stat in STATS if stat in stored] + others

    @property
    def incidents(self) -> list[Incident]:
        with reading(self.path) as db:
            rows = db.execute("SELECT data FROM incidents ORDER BY rowid").fetchall()
            return [incident_from_json(json.loads(data)) for (data,) in rows]

    @property
    def spikes(self) -> list[Spike]:
        """The finite steps whose loss or gradient norm stood far out, in order. Of many, the 500 largest are kept."""
        return [record.spike for record in read_spikes(self)]

    @property
    def curves(self) -> dict[str, Curve]:
        """``"loss"``, ``"grad_l2"``, ``"lr"`` and ``"loss_scale"`` at every step, as far as the run has them.

        ``"clipped_share"`` has the measured steps of a run that clips.
        With several optimizers, the names take suffixes: ``"lr/opt0"``.
        """
        with reading(self.path) as db:
            return read_curves(db)

    def __repr__(self) -> str:
        try:
            extent = describe_extent(read_steps(self), len(read_layers(self)))
        except HistoryError as error:
            extent = str(error)
        return f"<History of {printable(run_name(self._file))}: {printable(extent)}>"

    def __contains__(self, stat: object) -> bool:
        return stat in self.stats

    def __iter__(self) -> Iterator[str]:
        return iter(self.stats)

    def __getitem__(self, stat: str) -> Series:
        if stat not in STATS and stat not in self.stats:
            raise NotRecordedError(f"{stat!r} is not a statistic. Choose from {', '.join(STATS)}.")
        with reading(self.path) as db:
            layers, ids = _layers(db)
            times = np.array(db.execute("SELECT step, epoch FROM steps ORDER BY step").fetchall(), int).reshape(-1, 2)
        values = np.full((len(times), len(ids)), np.nan)
        present = np.zeros(values.shape, bool)
        for steps, columns in _stretches(self, stat, times[:, 0]):
            at = times[:, 0].searchsorted(steps)
            values[at], present[at] = columns.values[:, ids], columns.present[:, ids]
        seen = present.any(axis=0)
        if not seen.any():
            raise NotRecordedError(_why_missing(stat, len(times), len(layers)))
        if not seen.all():
            values, present = values.compress(seen, axis=1), present.compress(seen, axis=1)
        names = [layers[at].name for at in np.flatnonzero(seen)]
        return Series(times[:, 0], times[:, 1], names, values, present)

    def to_frame(self) -> "pandas.DataFrame":
        """The long form, with the columns ``step``, ``layer``, ``stat`` and ``value``. Absent cells have no row."""
        pandas = import_extra("pandas", "pandas")
        frames = []
        for stat in self.stats:
            series = self[stat]
            at, which = np.nonzero(series.present)
            layers = np.array(series.layers, object)[which]
            columns = {"step": series.steps[at], "layer": layers, "stat": stat, "value": series.values[at, which]}
            frames.append(pandas.DataFrame(columns))
        if not frames:
            return pandas.DataFrame(columns=["step", "layer", "stat", "value"])
        return pandas.concat(frames).sort_values("step", kind="stable", ignore_index=True)


def as_history(history: object) -> HistoryReader:
    """People pass a path where a history is expected, and it can only mean one thing."""
    if isinstance(history, str | os.PathLike):
        return HistoryReader.load(history)
    if not isinstance(history, HistoryReader):
        got = type(history).__name__
        raise TypeError(f"`history` must be a History, such as `watch.history`, or its path, but got a {got}.")
    return history


def describe_extent(steps: Sequence[int], layer_count: int) -> str:
    span = f" ({steps[0]:,} to {steps[-1]:,})" if steps else ""
    return f"{counted(len(steps), 'measured step')}{span}, {counted(layer_count, 'layer')}"


def read_steps(history: HistoryReader) -> list[int]:
    with reading(history.path) as db:
        return [step for (step,) in db.execute("SELECT step FROM steps ORDER BY step")]


def last_step_of(steps: Sequence[int], curves: Mapping[str, Curve], incidents: Sequence[Incident]) -> int | None:
    """The last step that a run reached, measured or not. ``steps`` are the measured ones."""
    ends = [int(curve.steps[-1]) for curve in curves.values()]
    return max([*steps[-1:], *ends, *(incident.step for incident in incidents)], default=None)


def read_layers(history: HistoryReader) -> tuple[Layer, ...]:
    with reading(history.path) as db:
        return _layers(db)[0]


def read_rows(
    history: HistoryReader,
    stats: Sequence[str] = (),
    histograms: Sequence[str] = (),
    steps: Sequence[int] | None = None,
) -> Iterator[Row]:
    """The rows one by one, with only what was asked for. No lock is held while the caller works on them."""
    steps = read_steps(history) if steps is None else steps
    for start in range(0, len(steps), _ROWS_PER_READ):
        with reading(history.path) as db:
            layers, ids = _layers(db)
            rows = [_row(db, step, layers, ids, stats, histograms) for step in steps[start : start + _ROWS_PER_READ]]
        yield from filter(None, rows)


def _stretches(history: HistoryReader, stat: str, steps: np.ndarray) -> Iterator[tuple[list[int], Column]]:
    """A statistic at ``steps``, by layer id. A reader's lock keeps a running fit from writing, so each is short."""
    query = "SELECT step, data FROM stats WHERE stat = ? AND step BETWEEN ? AND ?"
    for start in range(0, len(steps), _BLOBS_PER_READ):
        wanted = steps[start : start + _BLOBS_PER_READ].tolist()
        with reading(file := history.path) as db:
            (layer_count,) = db.execute("SELECT count(*) FROM layers").fetchone()
            blobs = dict(db.execute(query, (stat, wanted[0], wanted[-1])))
        if stored := [step for step in wanted if step in blobs]:
            with decoding(file):
                columns = schema.unpack_columns([blobs[step] for step in stored], layer_count)
            yield stored, columns


def _layers(db: sqlite3.Connection) -> tuple[tuple[Layer, ...], np.ndarray]:
    """The layers in running order, and where each stands in a blob."""
    rows = db.execute("SELECT id, name, type, holds FROM layers ORDER BY position").fetchall()
    return tuple(Layer(*row[1:]) for row in rows), np.array([row[0] for row in rows], int)


def _row(
    db: sqlite3.Connection,
    step: int,
    layers: tuple[Layer, ...],
    ids: np.ndarray,
    stats: Sequence[str],
    histograms: Sequence[str],
) -> Row | None:
    def blobs(query: str, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        return ((name, data) for name in names for (data,) in db.execute(query, (name, step)).fetchall())

    found = db.execute("SELECT epoch, facts FROM steps WHERE step = ?", (step,)).fetchone()
    if found is None:  # a resumed run has just replaced it
        return None
    facts = json.loads(found[1])
    columns = blobs("SELECT data FROM stats WHERE stat = ? AND step = ?", stats)
    counts = blobs("SELECT data FROM histograms WHERE source = ? AND step = ?", histograms)
    return Row(
        step=step,
        epoch=found[0],
        layers=layers,
        stats={stat: schema.unpack_column(data, len(ids)).take(ids) for stat, data in columns},
        histograms={source: schema.unpack_histograms(data, len(ids))[ids] for source, data in counts},
        summary=facts["summary"],
        loss=facts["loss"],
        learning_rates=tuple(facts["learning_rates"]),
    )


def _why_missing(stat: str, step_count: int, layer_count: int) -> str:
    if step_count == 0:
        return f"{stat!r} was not recorded, because no step was measured. `every_n_steps` above 0 measures steps."
    if stat in TERM_STATS:
        return f"{stat!r} was not recorded. It is recorded for a loss that is added up with `loss_terms`."
    if layer_count == 0:
        return f"{stat!r} was not recorded, because the run measured no layer. Look at its `include` and `exclude`."
    needed = f"It is recorded when `sources` includes {source_of(stat)!r}."
    return f"{stat!r} was not recorded. {needed}{_RECORDED_WHEN.get(stat, '')}"


class Moment(NamedTuple):
    """What a step brought. A note from outside a step is a moment of its own, with the last finished step."""

    step: int
    curves: dict[str, float]
    notes: tuple[Note, ...] = ()
    row: Row | None = None
    incident: Incident | None = None
    spike: SpikeRecord | None = None


class Diagnosis(NamedTuple):
    """What was found, and for each kind that could not be judged, why not."""

    findings: list[Finding]
    unchecked: dict[str, str]


def read_diagnosis(history: HistoryReader, even_if_outdated: bool = False) -> Diagnosis | None:
    """As the live run last stored it. ``None`` if it stored none. It is outdated if the run went on without one."""
    query = "SELECT data FROM diagnoses WHERE NOT (? AND data = 'null') ORDER BY step DESC LIMIT 1"
    with reading(history.path) as db:
        latest = db.execute(query, (even_if_outdated,)).fetchone()
        if (data := latest and json.loads(latest[0])) is None:
            return None
        return Diagnosis([finding_from_json(found) for found in data["findings"]], data["unchecked"])


def finding_from_json(data: dict[str, Any]) -> Finding:
    restored: dict[str, Any] = {"layers": tuple(data["layers"]), "samples": tuple(data.get("samples", ()))}
    return Finding(**data | restored)


def read_timeline(history: HistoryReader, stats: Sequence[str] = (), most_rows: int | None = None) -> Iterator[Moment]:
    """The moments of a run, as its diagnosis was given them. Rows have only ``stats``.

    With ``most_rows``, a longer run is cut down to its start, its end and evenly spaced steps between them. Notes,
    incidents and spikes are always whole.
    """
    steps = _sample(read_steps(history), most_rows)
    with reading(history.path) as db:
        chunks = read_chunks(db)
        notes = [(step, alone, "note", note) for step, alone, note in _notes(db)]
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
    spikes = [(record.spike.step, 0, "spike", record) for record in read_spikes(history)]
    time = itemgetter(0, 1)
    for (step, alone), entries in groupby(heapq.merge(points, notes, rows, incidents, spikes, key=time), time):
        parts: dict[str, list[Any]] = {"curves": [], "note": [], "row": [], "incident": [], "spike": []}
        for _, _, kind, value in entries:
            parts[kind].append(value)
        if alone:
            yield from (Moment(step, {}, (note,)) for note in parts["note"])
            continue
        (curves,), (row,) = parts["curves"] or [{}], parts["row"] or [None]
        incident, *later = parts["incident"] or [None]
        yield Moment(step, curves, tuple(parts["note"]), row, incident, *parts["spike"])
        yield from (Moment(step, {}, incident=each) for each in later)


def read_spikes(history: HistoryReader) -> list[SpikeRecord]:
    with reading(history.path) as db:
        stored = db.execute("SELECT data FROM spikes ORDER BY step").fetchall()
        return [SpikeRecord.from_json(json.loads(data)) for (data,) in stored]


def _notes(db: sqlite3.Connection) -> list[tuple[int, int, Note]]:
    rows = db.execute("SELECT step, alone, data FROM notes ORDER BY step, alone, rowid")
    return [(step, alone, Note(**json.loads(data))) for step, alone, data in rows]


def _sample(steps: list[int], most: int | None) -> list[int]:
    if most is None or len(steps) <= most:
        return steps
    first, last = most // 4, most - most // 2
    between = np.linspace(first, len(steps) - last, most - first - last, endpoint=False).astype(int)
    return [*steps[:first], *(steps[at] for at in between), *steps[-last:]]
