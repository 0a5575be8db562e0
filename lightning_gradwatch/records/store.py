"""Writing a history."""

import os
import sqlite3
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

from lightning_gradwatch.records import schema
from lightning_gradwatch.records.files import aside_name, run_in
from lightning_gradwatch.records.problems import HistoryError
from lightning_gradwatch.records.tables import Record, Tables, is_urgent

# Where no step is measured, the curves are written after this many steps.
_MOST_UNWRITTEN_STEPS = 10_000
# How many writes may wait for a reader to let go before we write around it.
_MOST_WAITING = 64


class FolderInUseError(Exception):
    """Another run is writing to the folder."""


class Store:
    """Appends a run's records to ``history.db`` in a folder that it holds for itself.

    The journal is SQLite's default, since WAL does not work on the network file systems where clusters keep their
    logs. With it a reader blocks a write, so we never wait: the records stay queued and go with the next write.

    Args:
        folder: Where to write. A history of another run in it is moved aside.
        earlier: A history to go on from, which may be the one in ``folder``.
        first_step: Whatever ``earlier`` holds from this step on is dropped.
    """

    def __init__(self, folder: Path, earlier: Path | None = None, first_step: int = 0) -> None:
        self.file = folder / schema.FILE_NAME
        self._waiting: list[Record] = []
        self._writes_owed = 0
        self._first_step: int | None = first_step
        self._tables = Tables()
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            self._lock = undo.enter_context(closing(_lock(folder)))
            if earlier != self.file:
                self._start_file(earlier)
            self.run = run_in(self.file)
            self._db = undo.enter_context(closing(_connect(self.file)))
            self._flush(insist=True)
            undo.pop_all()

    def append(self, *records: Record) -> None:
        """Commit them, with all that waits. Curve points and notes alone are left to wait."""
        self._waiting += records
        if any(map(is_urgent, records)) or len(self._waiting) % _MOST_UNWRITTEN_STEPS == 0:
            self._writes_owed += 1
            self._flush(insist=self._writes_owed >= _MOST_WAITING)

    def flush(self) -> None:
        if self._waiting:
            self._flush(insist=False)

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
        with self._tables.transaction(db):
            if self._first_step is not None:
                self._tables.go_on_from(db, self._first_step)
            self._tables.insert(db, self._waiting)
        self._first_step = None
        self._waiting, self._writes_owed = [], 0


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
