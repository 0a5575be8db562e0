"""Opening SQLite files on the file systems that people have: with locks or without, local or behind a UNC path."""

import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePath

from lightning_gradwatch.records.problems import HistoryError, tolerated
from lightning_gradwatch.records.schema import APPLICATION_ID, FORMAT

# How long a reader waits. A writer holds its lock for milliseconds, unless the disk is slow.
_patience_s = ContextVar("patience", default=30.0)


class FolderInUseError(Exception):
    """Another run or program holds the folder's history. The message says which."""


@contextmanager
def reading_patience(seconds: float) -> Iterator[None]:
    token = _patience_s.set(seconds)
    try:
        yield
    finally:
        _patience_s.reset(token)


def uri_of(file: PurePath) -> str:
    """A file's URI for SQLite.

    SQLite refuses ``file://server/share``, and takes the server as the start of the path.
    """
    uri = file.as_uri()
    return uri if uri.startswith("file:///") else uri.replace("file://", "file:////", 1)


def is_locked(error: Exception) -> bool:
    return isinstance(error, sqlite3.OperationalError) and "locked" in str(error)


def for_reading(file: Path) -> sqlite3.Connection:
    """Begin a transaction on a history, without ever creating or changing one.

    The mode is not read-only, because SQLite must roll back the half-written step that a killed run can leave.
    """
    try:
        return _begin_reading(file, "mode=rw", 0)
    except sqlite3.OperationalError as error:
        if refuses_locks(file.parent):
            return _begin_reading(file, "immutable=1", 0)
        if not is_locked(error):
            raise
    return _begin_reading(file, "mode=rw", _patience_s.get())


def for_writing(file: Path, locks: bool = True) -> sqlite3.Connection:
    """A connection that never waits."""
    uri = f"{uri_of(file.absolute())}?nolock={int(not locks)}"
    db = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        # A commit then outlives the process without waiting for the disk. It may not outlive a power cut.
        db.execute("PRAGMA synchronous = OFF")
        if not locks:  # a reader on another machine would take a journal without a lock for a crash's, and undo it
            db.execute("PRAGMA journal_mode = MEMORY")
    except BaseException:
        db.close()
        raise
    return db


def lock_folder(folder: Path) -> sqlite3.Connection | None:
    """A lock that works on every system and ends with its process, or ``None`` where the file system has none."""
    try:
        return _lock(folder / ".lock")
    except sqlite3.OperationalError as error:
        if refuses_locks(folder):
            return None
        if is_locked(error):
            raise FolderInUseError(f"Another run is writing to {folder}") from error
        raise


def refuses_locks(folder: Path) -> bool:
    """SQLite reports a refused lock as one that is taken. Only a file that nobody else knows tells them apart."""
    probe = folder / f".probe-{uuid.uuid4().hex}"
    try:
        probe.touch()
        _lock(probe).close()
    except OSError:
        return False
    except sqlite3.OperationalError as error:
        return is_locked(error) or "I/O error" in str(error)
    finally:
        with tolerated(OSError):
            os.unlink(probe)
    return False


def _lock(file: Path) -> sqlite3.Connection:
    lock = for_writing(file)
    try:
        lock.execute("PRAGMA journal_mode = MEMORY")
        lock.execute("BEGIN EXCLUSIVE")
    except BaseException:
        lock.close()
        raise
    return lock


def _begin_reading(file: Path, query: str, timeout: float) -> sqlite3.Connection:
    db = sqlite3.connect(f"{uri_of(file.absolute())}?{query}", uri=True, timeout=timeout)
    try:
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("BEGIN")
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise HistoryError(f"{file} is damaged, or is not a GradWatch history.")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise HistoryError(
                f"{file} has the newer format {version}, and this version reads up to {FORMAT}. "
                "Upgrade lightning-gradwatch."
            )
    except BaseException:
        db.close()
        raise
    return db
