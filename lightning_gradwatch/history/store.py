"""Writing a history."""

import json
import os
import shutil
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.history import files, schema
from lightning_gradwatch.history.curves import Chunk, Point
from lightning_gradwatch.history.errors import HistoryError, tolerated
from lightning_gradwatch.history.events import Incident, incident_to_json
from lightning_gradwatch.history.files import FolderInUseError, aside_name, is_locked, run_in
from lightning_gradwatch.history.reader import Diagnosis, Moment
from lightning_gradwatch.history.row import CHECKPOINT, Column, Layer, Note, Row
from lightning_gradwatch.history.spikes import MOST_SPIKES, SpikeRecord

# Each write adds a chunk of curve points. Small chunks are joined into one once they hold this many.
_CHUNK_POINTS = 512

# Where no step is measured, the curves are written after this many steps.
_MOST_UNWRITTEN_STEPS = 10_000
# How many writes may wait for a reader to let go before we write around it.
_MOST_WAITING = 64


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
                if record.spike is not None:
                    _insert_spike(db, record.spike)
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


def _insert_spike(db: sqlite3.Connection, record: SpikeRecord) -> None:
    db.execute("REPLACE INTO spikes VALUES (?, ?, ?)", (record.spike.step, record.size, _as_json(record.to_json())))
    smallest = "SELECT step FROM spikes ORDER BY size DESC LIMIT -1 OFFSET ?"
    db.execute(f"DELETE FROM spikes WHERE step IN ({smallest})", (MOST_SPIKES,))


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


class Store:
    """Appends a run's records to ``history.db`` in a folder that it holds for itself.

    The journal is SQLite's default, since WAL does not work on the network file systems where clusters keep their
    logs. With it a reader blocks a write, so we never wait: the records stay queued and go with the next write.

    A file that is deleted or replaced is written again from the open connection. Where the name ``history.db`` cannot
    be had, the run goes on in ``history.<run>.db``, which is where its readers look first.

    Args:
        folder: Where to write. A history of another run in it is moved aside.
        earlier: A history to go on from, which may be the one in ``folder``.
        first_step: Whatever ``earlier`` holds from this step on is dropped. If that has a later checkpoint, or a
            failure that ended the run, the run goes on in a copy, and ``earlier`` is moved aside whole.

    Raises:
        FolderInUseError: If another run holds the folder, or its history cannot be moved aside.
    """

    def __init__(self, folder: Path, earlier: Path | None = None, first_step: int = 0) -> None:
        self.file = folder / schema.FILE_NAME
        self._in_use: Path = self.file
        self._waiting: list[Record] = []
        self._writes_owed = 0
        self._first_step: int | None = first_step
        self._tables = Tables()
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            self._lock = files.lock_folder(folder)
            self._has_locks = self._lock is not None
            undo.callback(self._unlock)
            # A copy is a new run: from here on it differs from the history that it was taken from.
            goes_on_in_place = earlier == self.file and not _is_worth_keeping(self.file, since=first_step)
            self.run = run_in(self.file) if goes_on_in_place else _new_run()
            if not goes_on_in_place:
                self._start_file(earlier)
            self._connect(self.file)
            undo.callback(lambda: self._db.close())
            self._flush(insist=True)
            undo.pop_all()

    def append(self, *records: Record) -> None:
        if self.queue(*records):
            self.flush()

    def queue(self, *records: Record) -> bool:
        """Keep records for the next write, and say whether that is due. Curve points and notes alone can wait."""
        self._waiting += records
        return any(map(is_urgent, records)) or len(self._waiting) % _MOST_UNWRITTEN_STEPS == 0

    def flush(self) -> None:
        if self._waiting:
            self._writes_owed += 1
            self._flush(insist=self._writes_owed % _MOST_WAITING == 0)

    def close(self) -> None:
        try:
            if self._waiting or self._is_gone():
                self._flush(insist=True)
        finally:
            self._db.close()
            with tolerated(OSError, HistoryError):
                if self._in_use != self.file and run_in(self.file) == self.run:
                    os.replace(self._in_use, self.file)
            self._unlock()

    def _flush(self, insist: bool) -> None:
        try:
            try:
                if self._is_gone():
                    self._go_on_in_a_copy()
                else:
                    self._commit(self._db)
            except sqlite3.Error as error:
                if not is_locked(error):
                    raise
                if insist:  # the reader keeps the file that it has open
                    self._go_on_in_a_copy()
        except (OSError, sqlite3.Error, HistoryError) as error:
            if _is_ruined(error):
                self._start_again()
                raise HistoryError(f"{self.file} was overwritten or damaged, so its earlier steps are lost") from error
            # A full disk, say. Later writes may work again, and the queue must not grow without end.
            del self._waiting[: 1 - _MOST_WAITING]
            raise

    def _commit(self, db: sqlite3.Connection) -> None:
        db.execute("BEGIN EXCLUSIVE")
        with self._tables.transaction(db):
            if db.execute("SELECT id FROM run").fetchall() != [(self.run,)]:
                raise sqlite3.DatabaseError("it holds another run")
            if self._first_step is not None:
                self._tables.go_on_from(db, self._first_step)
            self._tables.insert(db, self._waiting)
        self._first_step = None
        self._waiting, self._writes_owed = [], 0

    def _start_file(self, earlier: Path | None) -> None:
        with self._draft() as draft:
            if earlier is not None:
                with closing(files.for_reading(earlier)):  # its lock keeps a writer out
                    shutil.copyfile(earlier, draft)
            self._sign(draft)
            try:
                self._move_other_aside()
            except PermissionError as error:  # Windows does not rename a file that is open
                raise FolderInUseError(f"Another program has {self.file} open") from error
            os.replace(draft, self.file)

    def _go_on_in_a_copy(self) -> None:
        with self._draft() as draft:
            with closing(self._open(draft)) as copy:
                self._db.execute("BEGIN")
                with self._db:
                    self._db.execute("SELECT id FROM run").fetchall()  # `backup` would wait for a lock for ever
                    self._db.backup(copy)
            self._switch_to(draft)

    def _start_again(self) -> None:
        self._tables = Tables()
        with self._draft() as draft:
            self._sign(draft)
            self._switch_to(draft)

    def _switch_to(self, draft: Path) -> None:
        """Give the draft its name, and commit what waits."""
        self._db.close()  # Windows does not replace a file that is open
        target = aside_name(self.file, self.run)
        try:
            if self._in_use == self.file and self._may_take_the_name():
                with suppress(PermissionError):
                    self._move_other_aside()
                    os.replace(draft, self.file)
                    target = self.file
            if target != self.file:
                os.replace(draft, target)
            self._in_use = target
        finally:
            self._connect(self._in_use)
        self._commit(self._db)

    def _may_take_the_name(self) -> bool:
        """The lock may have been deleted with the folder, and another run may have begun there since."""
        self._unlock()
        try:
            self._lock = files.lock_folder(self.file.parent)
        except FolderInUseError:
            return False
        return self._lock is not None or self._other_run() is None

    def _other_run(self) -> str | None:
        """The id of the run whose history has our file's name. What is no history gets a new id."""
        if not os.path.lexists(self.file):
            return None
        try:
            return None if (run := run_in(self.file)) == self.run else run
        except HistoryError:  # not ours to judge: it is kept all the same
            return _new_run()

    def _move_other_aside(self) -> None:
        if (run := self._other_run()) is not None:
            aside = aside_name(self.file, run)
            self.file.rename(aside_name(self.file, _new_run()) if aside.exists() else aside)

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        """A file that no reader sees until it is complete and renamed."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        draft = self.file.with_suffix(f".{self.run}.draft")
        try:
            draft.unlink(missing_ok=True)
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def _sign(self, draft: Path) -> None:
        is_new = not draft.exists()
        with closing(self._open(draft)) as db:
            if is_new:
                db.executescript(schema.SCHEMA)
            db.execute("DELETE FROM run")
            db.execute("INSERT INTO run VALUES (?)", (self.run,))

    def _open(self, file: Path) -> sqlite3.Connection:
        return files.for_writing(file, self._has_locks)

    def _connect(self, file: Path) -> None:
        self._db, self._in_use, self._identity = self._open(file), file, os.stat(file)

    def _is_gone(self) -> bool:
        try:
            return not os.path.samestat(os.stat(self._in_use), self._identity)
        except (FileNotFoundError, NotADirectoryError):
            return True

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()


def _new_run() -> str:
    return uuid.uuid4().hex[:12]


def _is_worth_keeping(file: Path, since: int) -> bool:
    """Whether those steps hold a failure that ended the run, or lead to a checkpoint that may yet be resumed."""
    with files.reading(file) as db:
        incidents, notes = (
            [json.loads(data) for (data,) in db.execute(f"SELECT data FROM {table} WHERE step >= ?", (since,))]
            for table in ("incidents", "notes")
        )
        has_failed = any(incident["action"] in ("raised", "stopped") for incident in incidents)
        return has_failed or any(note["topic"] == CHECKPOINT for note in notes)


def _is_ruined(error: Exception) -> bool:
    """Whether the file itself is of no more use, unlike one on a full disk."""
    return type(error) is sqlite3.DatabaseError or "no such table" in str(error)
