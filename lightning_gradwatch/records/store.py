"""Writing a history."""

import json
import os
import sqlite3
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from lightning_gradwatch.records import schema
from lightning_gradwatch.records.events import Incident, incident_to_json
from lightning_gradwatch.records.history import aside_name, run_in
from lightning_gradwatch.records.problems import HistoryError
from lightning_gradwatch.records.row import Column, Layer, Row

# How many records may wait for a reader to let go before we write around it.
_MOST_WAITING = 64


class FolderInUseError(Exception):
    """Another run is writing to the folder."""


class Store:
    """Appends rows and incidents to ``history.db`` in a folder that it holds for itself.

    The journal is SQLite's default, since WAL does not work on the network file systems where clusters keep their
    logs. With it a reader blocks a write, so we never wait: the records stay queued and go with the next write.

    Args:
        folder: Where to write. A history of another run in it is moved aside.
        earlier: A history to go on from, which may be the one in ``folder``.
        first_step: Whatever ``earlier`` holds from this step on is dropped.
    """

    def __init__(self, folder: Path, earlier: Path | None = None, first_step: int = 0) -> None:
        self.file = folder / schema.FILE_NAME
        self._waiting: list[Row | Incident] = []
        self._first_step: int | None = first_step
        self._layers: tuple[Layer, ...] = ()
        self._positions = np.zeros(0, int)
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            self._lock = undo.enter_context(closing(_lock(folder)))
            if earlier != self.file:
                self._start_file(earlier)
            self.run = run_in(self.file)
            self._db = undo.enter_context(closing(_connect(self.file)))
            self._flush(insist=True)
            undo.pop_all()

    def append(self, record: Row | Incident) -> None:
        self._waiting.append(record)
        self._flush(insist=len(self._waiting) >= _MOST_WAITING)

    def close(self) -> None:
        try:
            if self._waiting:
                self._flush(insist=True)
        finally:
            self._db.close()
            self._lock.close()

    def _start_file(self, earlier: Path | None) -> None:
        with closing(self._draft(earlier)) as db:
            if earlier is None:
                db.executescript(schema.SCHEMA)
            # A copy is a new run: from here on it differs from the history that it was taken from.
            db.execute("DELETE FROM run")
            db.execute("INSERT INTO run VALUES (?)", (_new_run(),))
        if self.file.exists():
            try:
                run = run_in(self.file)
            except HistoryError:  # not ours to judge: it is kept all the same
                run = _new_run()
            self.file.rename(aside_name(self.file, run))
        os.replace(self._draft_file, self.file)

    @property
    def _draft_file(self) -> Path:
        return self.file.with_suffix(".draft")

    def _draft(self, source: Path | None) -> sqlite3.Connection:
        """A file that no reader sees until it is complete and renamed."""
        self._draft_file.unlink(missing_ok=True)
        db = _connect(self._draft_file)
        if source is not None:
            with closing(schema.open_existing(source)) as reader:
                reader.backup(db)
        return db

    def _flush(self, insist: bool) -> None:
        try:
            self._commit(self._db)
        except sqlite3.Error as error:
            if "locked" not in str(error):
                # A full disk, say. Later writes may work again, and the queue must not grow without end.
                del self._waiting[: 1 - _MOST_WAITING]
                raise
            if insist:
                self._write_around_reader()

    def _write_around_reader(self) -> None:
        """Leave the reader with the file that it has open, and carry on in a copy under the same name."""
        with closing(self._draft(self.file)) as draft:
            self._commit(draft)
        os.replace(self._draft_file, self.file)
        self._db.close()
        self._db = _connect(self.file)

    def _commit(self, db: sqlite3.Connection) -> None:
        db.execute("BEGIN EXCLUSIVE")
        try:
            with db:
                if self._first_step is not None:
                    for table in schema.STEP_TABLES:
                        db.execute(f"DELETE FROM {table} WHERE step >= ?", (self._first_step,))
                for record in self._waiting:
                    if isinstance(record, Row):
                        self._insert_row(db, record)
                    else:
                        data = json.dumps(incident_to_json(record))
                        db.execute("INSERT INTO incidents VALUES (?, ?)", (record.step, data))
        except sqlite3.Error:
            self._layers = ()  # the rollback may have taken them back
            raise
        self._first_step = None
        self._waiting.clear()

    def _insert_row(self, db: sqlite3.Connection, row: Row) -> None:
        if row.layers != self._layers:
            self._positions = _update_layers(db, row.layers)
            self._layers = row.layers
        positions, known = self._positions, self._positions >= 0
        facts = {"loss": row.loss, "learning_rates": row.learning_rates, "summary": row.summary}
        db.execute("INSERT OR REPLACE INTO steps VALUES (?, ?, ?)", (row.step, row.epoch, json.dumps(facts)))
        db.executemany(
            "INSERT OR REPLACE INTO stats VALUES (?, ?, ?)",
            [
                (stat, row.step, schema.pack_column(Column(values[positions], present[positions] & known)))
                for stat, (values, present) in row.stats.items()
            ],
        )
        db.executemany(
            "INSERT OR REPLACE INTO histograms VALUES (?, ?, ?)",
            [
                (source, row.step, schema.pack_histograms(counts[positions] * known[:, None]))
                for source, counts in row.histograms.items()
            ],
        )


def _new_run() -> str:
    return uuid.uuid4().hex[:12]


def _connect(file: Path) -> sqlite3.Connection:
    db = sqlite3.connect(file, timeout=0, isolation_level=None, check_same_thread=False)
    # A commit then outlives the process without waiting for the disk. It may not outlive a power cut.
    db.execute("PRAGMA synchronous = OFF")
    return db


def _lock(folder: Path) -> sqlite3.Connection:
    """An open transaction on an empty database: a lock that works on every system and ends with its process."""
    lock = sqlite3.connect(folder / ".lock", timeout=0, isolation_level=None, check_same_thread=False)
    try:
        lock.execute("PRAGMA journal_mode = MEMORY")
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        lock.close()
        if "locked" in str(error):
            raise FolderInUseError(f"another run is writing to {folder}") from error
        raise
    return lock


def _update_layers(db: sqlite3.Connection, layers: tuple[Layer, ...]) -> np.ndarray:
    """Store the layers and their order. Returns, for each stored id, its position in ``layers`` or -1."""
    ids = dict(db.execute("SELECT name, id FROM layers"))
    entries = [(ids.setdefault(layer.name, len(ids)), position, *layer) for position, layer in enumerate(layers)]
    db.executemany("INSERT OR REPLACE INTO layers VALUES (?, ?, ?, ?, ?)", entries)
    positions = np.full(len(ids), -1)
    positions[[entry[0] for entry in entries]] = np.arange(len(entries))
    return positions
