"""Finds and opens a run's SQLite file, on file systems with locks or without, local or behind a UNC path."""

import os
import re
import sqlite3
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePath

from lightning_gradwatch.history import schema
from lightning_gradwatch.history.errors import HistoryError, tolerated
from lightning_gradwatch.history.schema import APPLICATION_ID, FORMAT

# How long a reader waits. A writer holds its lock for milliseconds, unless the disk is slow.
_patience_s = ContextVar("patience", default=30.0)
_LOCK = ".lock"
# A run waits this long for the folder's lock, since `is_being_written` holds it for an instant.
_LOCK_PATIENCE_MS = 200
_RECENT_S = 60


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
    with _closed_on_failure(db):
        # A commit then outlives the process without waiting for the disk. It may not outlive a power cut.
        db.execute("PRAGMA synchronous = OFF")
        if not locks:  # a reader on another machine would take a journal without a lock for a crash's, and undo it
            db.execute("PRAGMA journal_mode = MEMORY")
    return db


@contextmanager
def _closed_on_failure(db: sqlite3.Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        db.close()
        raise


def lock_folder(folder: Path) -> sqlite3.Connection | None:
    """A lock that works on every system and ends with its process, or ``None`` where the file system has none."""
    try:
        return _lock(folder / _LOCK, _LOCK_PATIENCE_MS)
    except sqlite3.OperationalError as error:
        if refuses_locks(folder):
            return None
        if is_locked(error):
            raise FolderInUseError(f"Another run is writing to {folder}") from error
        raise


def is_being_written(file: Path) -> bool:
    """Whether a run holds the history's folder, or, on a file system without locks, has just written to it."""
    if not file.with_name(_LOCK).exists():
        return False
    try:
        with closing(sqlite3.connect(f"{uri_of(file.with_name(_LOCK))}?mode=ro", uri=True, timeout=0)) as lock:
            lock.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return time.time() - file.stat().st_mtime < _RECENT_S if refuses_locks(file.parent) else is_locked(error)
    return False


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


def _lock(file: Path, patience_ms: int = 0) -> sqlite3.Connection:
    with _closed_on_failure(lock := for_writing(file)):
        lock.execute(f"PRAGMA busy_timeout = {patience_ms}")
        lock.execute("PRAGMA journal_mode = MEMORY")
        lock.execute("BEGIN EXCLUSIVE")
    return lock


def _begin_reading(file: Path, query: str, timeout: float) -> sqlite3.Connection:
    db = sqlite3.connect(f"{uri_of(file.absolute())}?{query}", uri=True, timeout=timeout)
    with _closed_on_failure(db):
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("BEGIN")
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise HistoryError(f"{file} is damaged, or is not a GradWatch history.")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise HistoryError(
                f"{file} has the newer format {version}, and this version reads up to {FORMAT}. "
                "Upgrade lightning-gradwatch."
            )
    return db


def for_the_owner(path: str, flags: int) -> int:
    """An ``opener`` for ``open``, which creates the file with no rights for the group or for others."""
    return os.open(path, flags, 0o600)


def find_file(path: str | os.PathLike[str]) -> Path:
    """The history that ``path`` is or holds. Of several below a folder, it is the one that was written last."""
    given = Path(path).expanduser()
    for file in (given, given / schema.FILE_NAME):
        if os.path.isfile(file):
            return file.absolute()
    if not os.path.isdir(given):
        raise HistoryError(f"There is no history at {given}: no such file or folder.")
    if not (files := files_below(given)):
        raise HistoryError(f"There is no {schema.FILE_NAME} in {given}.")
    return max(files, key=lambda file: file.stat().st_mtime_ns).absolute()


def files_below(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob(schema.FILE_NAME) if os.path.isfile(file))


def run_name(file: Path | None) -> str:
    """What its owner calls the run: the folder, such as ``baseline`` or ``lightning_logs/version_3``."""
    if file is None:
        return "an empty run"
    folders = [part for part in file.parts[1:-1] if part != ".."]
    if folders[-1:] in (["gradwatch"], ["_gradwatch"]):
        folders.pop()
    numbered = next(
        (at for at, part in enumerate(reversed(folders)) if not re.fullmatch(r"(version|run)_\d+", part)), 0
    )
    return "/".join([*folders[-numbered - 1 :], *([] if file.name == schema.FILE_NAME else [file.name])]) or file.name


def find_run(file: Path, run: str) -> Path:
    """The file that holds ``run``: the one that it was moved to or went on in, or else ``file`` itself."""
    if os.path.exists(moved := aside_name(file, run)):
        return moved
    if os.path.exists(file) and run_in(file) == run:
        return file
    raise HistoryError(f"The history of this run is no longer at {file}.")


def aside_name(file: Path, run: str) -> Path:
    return file.with_name(f"history.{run}.db")


def run_in(file: Path) -> str:
    with reading(file) as db:
        return str(db.execute("SELECT id FROM run").fetchone()[0])


@contextmanager
def reading(file: Path | None) -> Iterator[sqlite3.Connection]:
    """One consistent view of the file, or of an empty history. It has the tables of the newest format."""
    with decoding(file), closing(for_reading(file) if file else sqlite3.connect(":memory:")) as db:
        if file is None:
            db.executescript(schema.SCHEMA)
        schema.stand_in_for_newer_tables(db)
        yield db


@contextmanager
def decoding(file: Path | None) -> Iterator[None]:
    """Whatever goes wrong with the file's content becomes a ``HistoryError``."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise HistoryError(f"{file} cannot be read: {error}.") from error
    except (sqlite3.Error, zlib.error, ValueError, TypeError, LookupError) as error:
        raise HistoryError(f"{file} is damaged, or is not a GradWatch history: {error}.") from error
