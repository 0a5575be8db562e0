"""Finding a run's file, and getting one consistent view of it."""

import os
import re
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from lightning_gradwatch.records import connections, schema
from lightning_gradwatch.records.problems import HistoryError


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
    if folders[-1:] == ["gradwatch"]:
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
    with decoding(file), closing(connections.for_reading(file) if file else sqlite3.connect(":memory:")) as db:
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
