"""Puts records into the tables of a history, inside a transaction of the store."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import repeat
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.records import schema
from lightning_gradwatch.records.curves import Chunk, Point
from lightning_gradwatch.records.events import Incident, incident_to_json
from lightning_gradwatch.records.row import Column, Layer, Note, Row
from lightning_gradwatch.records.timeline import Diagnosis, Moment

# Each write adds a chunk of curve points. Small chunks are joined into one once they hold this many.
_CHUNK_POINTS = 512


class LoneNote(NamedTuple):
    """A note from outside a step, after ``step`` had finished."""

    step: int
    note: Note


class Diagnosed(NamedTuple):
    """The diagnosis as it stands at a step. ``None`` says that the run goes on without one."""

    step: int
    diagnosis: Diagnosis | None


Record = Moment | LoneNote | Diagnosed | Row | Incident


def is_urgent(record: Record) -> bool:
    """Whether it is worth a write of its own."""
    if isinstance(record, Moment):
        return record.row is not None or record.incident is not None
    return not isinstance(record, LoneNote)


class Tables:
    """Writes each kind of record to its table."""

    def __init__(self) -> None:
        self._layers: tuple[Layer, ...] = ()
        self._positions = np.zeros(0, int)
        self._loose_points: list[Point] = []
        """The last ones, which are stored in small chunks."""

    @contextmanager
    def transaction(self, db: sqlite3.Connection) -> Iterator[None]:
        """Commit, or roll back both the file and what is remembered of it."""
        before = vars(self).copy()
        try:
            with db:
                yield
        except BaseException:
            vars(self).update(before)
            raise

    def go_on_from(self, db: sqlite3.Connection, step: int) -> None:
        """Bring the file to the newest format, and drop what it holds from ``step`` on."""
        for statement in schema.UPGRADE:
            db.execute(statement)
        step = step or -1  # notes from before the first step go with it
        for table in schema.STEP_TABLES:
            db.execute(f"DELETE FROM {table} WHERE step >= ?", (step,))
        for table, column in schema.NAMED_TABLES.items():
            keys = [(name, step) for name in schema.names_in(db, table)]
            db.executemany(f"DELETE FROM {table} WHERE {column} = ? AND step >= ?", keys)
        for stored in db.execute("SELECT step, names, data FROM curves ORDER BY step DESC LIMIT 1").fetchall():
            chunk = Chunk.unpack(*stored)
            db.execute("REPLACE INTO curves VALUES (?, ?, ?)", Chunk.of(list(chunk.points(chunk.steps < step))).pack())

    def insert(self, db: sqlite3.Connection, records: Sequence[Record]) -> None:
        for record in records:
            self._insert(db, record)
        points: list[Point] = [(each.step, each.curves) for each in records if isinstance(each, Moment) and each.curves]
        if points:
            self._loose_points = self._loose_points + points
            if len(self._loose_points) >= _CHUNK_POINTS:
                points, self._loose_points = self._loose_points, []
                db.execute("DELETE FROM curves WHERE step >= ?", (points[0][0],))
            db.execute("REPLACE INTO curves VALUES (?, ?, ?)", Chunk.of(points).pack())

    def _insert(self, db: sqlite3.Connection, record: Record | None) -> None:
        match record:
            case Moment():
                for note in record.notes:
                    _insert_note(db, record.step, False, note)
                self._insert(db, record.row)
                self._insert(db, record.incident)
            case LoneNote():
                _insert_note(db, record.step, True, record.note)
            case Diagnosed(step, diagnosis):
                data = diagnosis and diagnosis._asdict() | {"findings": list(map(asdict, diagnosis.findings))}
                db.execute("REPLACE INTO diagnoses VALUES (?, ?)", (step, _as_json(data)))
            case Incident():
                db.execute("INSERT INTO incidents VALUES (?, ?)", (record.step, _as_json(incident_to_json(record))))
            case Row():
                self._insert_row(db, record)

    def _insert_row(self, db: sqlite3.Connection, row: Row) -> None:
        if row.layers != self._layers:
            self._positions = _update_layers(db, row.layers)
            self._layers = row.layers
        positions, known = self._positions, self._positions >= 0
        facts = {"loss": row.loss, "learning_rates": row.learning_rates, "summary": row.summary}
        db.execute("REPLACE INTO steps VALUES (?, ?, ?)", (row.step, row.epoch, json.dumps(facts)))
        values, present = Column.stacked(row.stats.values(), positions)
        blobs = schema.pack_columns(values, present & known)
        db.executemany("REPLACE INTO stats VALUES (?, ?, ?)", zip(row.stats, repeat(row.step), blobs))
        db.executemany(
            "REPLACE INTO histograms VALUES (?, ?, ?)",
            [
                (source, row.step, schema.pack_histograms(counts[positions] * known[:, None]))
                for source, counts in row.histograms.items()
            ],
        )


def _insert_note(db: sqlite3.Connection, step: int, alone: bool, note: Note) -> None:
    db.execute("INSERT INTO notes VALUES (?, ?, ?)", (step, alone, _as_json(note._asdict())))


def _as_json(data: object) -> str:
    return json.dumps(data, default=lambda number: number.tolist())  # NumPy's


def _update_layers(db: sqlite3.Connection, layers: tuple[Layer, ...]) -> np.ndarray:
    """Store the layers and their order. Returns, for each stored id, its position in ``layers`` or -1."""
    ids = dict(db.execute("SELECT name, id FROM layers"))
    entries = [(ids.setdefault(layer.name, len(ids)), position, *layer) for position, layer in enumerate(layers)]
    db.executemany("REPLACE INTO layers VALUES (?, ?, ?, ?, ?)", entries)
    positions = np.full(len(ids), -1)
    positions[[entry[0] for entry in entries]] = np.arange(len(entries))
    return positions
