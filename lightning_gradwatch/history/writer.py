"""Chooses the folder that a run writes to, and keeps whatever is wrong with it away from training."""

import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from lightning_gradwatch.history.errors import Failures, describe_error, pass_on_if_not_ours, warn
from lightning_gradwatch.history.files import FolderInUseError, reading_patience
from lightning_gradwatch.history.store import Record, Store

T = TypeVar("T")

WRITING = "write the history"
PATIENCE_S = 3.0
"""How long training waits for a file system that does not answer."""
LOCK_PATIENCE_S = 0.5
"""How long it waits for a history that another program has locked."""
_LONGEST_BACKLOG = 1000

_MOST_RUNS_AT_ONCE = 256


class IOThread(threading.Thread, Generic[T]):
    """Work on the file system. A call into a dead mount cannot be interrupted, only left behind in its thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(name="gradwatch-history", daemon=True)
        self._work = work
        self._outcome: Future[T] = Future()
        self.start()

    def run(self) -> None:
        try:
            with reading_patience(LOCK_PATIENCE_S):
                self._outcome.set_result(self._work())
        except Exception as error:
            self._outcome.set_exception(error)

    def result(self, waits: bool = True) -> T:
        self.join(PATIENCE_S if waits else 0)
        if not self._outcome.done():
            raise TimeoutError(f"the folder did not answer within {PATIENCE_S:g} s")
        return self._outcome.result()


class Writer:
    """Writes to a store, and waits only so long.

    A step waits for its write, so that a killed run has all its steps. After one write has hung, none waits.
    """

    def __init__(self, store: Store, failures: Failures) -> None:
        self._store, self._failures = store, failures
        self._backlog: list[Record] = []
        self._write: IOThread[None] | None = None
        self.has_hung = False

    def append(self, *records: Record) -> None:
        self._backlog += records
        if self._is_busy():
            del self._backlog[:-_LONGEST_BACKLOG]
        elif self._hand_over():
            self.flush()

    def flush(self) -> None:
        if not self._is_busy():
            self._hand_over()
            self._run(self._store.flush, waits=not self.has_hung)

    def close(self) -> None:
        earlier = self._write

        def close() -> None:
            if earlier is not None:
                earlier.join()
            self._hand_over()
            self._store.close()

        self._run(close, waits=True)

    def _is_busy(self) -> bool:
        return self._write is not None and self._write.is_alive()

    def _hand_over(self) -> bool:
        records, self._backlog = self._backlog, []
        return self._store.queue(*records)

    def _run(self, work: Callable[[], None], waits: bool) -> None:
        with self._failures.contained(WRITING):
            self._write = IOThread(work)
            try:
                self._write.result(waits)
            except TimeoutError:
                self.has_hung = True
                raise


def given_folder(dirpath: str | os.PathLike[str] | None, loggers: Sequence[Any]) -> Path | None:
    """The user's choice, or one inside the first logger's folder for this run, if either exists.

    ``trainer.log_dir`` will not do: it can be ``None``, a URL, or a folder that all runs share.
    """
    if dirpath is not None:
        return Path(dirpath).absolute()
    folders = (_local(getattr(logger, "log_dir", None)) for logger in loggers)
    return next((folder / "gradwatch" for folder in folders if folder is not None), None)


def new_version(root: object) -> Path:
    """Claim the next ``gradwatch/version_N``. Making the folder is what keeps two runs from taking the same one."""
    parent = (_local(root) or Path.cwd()) / "gradwatch"

    def claim() -> Path:
        taken = [int(number) for folder in parent.glob("version_*") if (number := folder.name[8:]).isdecimal()]
        parent.mkdir(parents=True, exist_ok=True)
        for version in itertools.count(max(taken, default=-1) + 1):
            with suppress(FileExistsError):
                (folder := parent / f"version_{version}").mkdir()
                break
        return folder

    try:
        return IOThread(claim).result()
    except (OSError, ValueError) as error:  # opening the history says so
        pass_on_if_not_ours(error)
        return parent / "version_0"


def open_store(folder: Path, earlier: Path | None, first_step: int, failures: Failures) -> Store | None:
    """A store in ``folder`` or, with one warning, in the nearest place that works."""
    try:
        # Only this is timed: copying a long history takes as long as it takes.
        IOThread(lambda: folder.mkdir(parents=True, exist_ok=True)).result()
        store, obstacle = _open_in_or_below(folder, earlier, first_step)
    except Exception as error:
        pass_on_if_not_ours(error)
        cause = f"in {folder}: {describe_error(error)}"
    else:
        if obstacle is not None:
            warn(f"{obstacle}, so this run's history is in {store.file.parent}.")
        return store
    try:
        store = Store(Path(tempfile.mkdtemp(prefix="gradwatch-")), earlier, first_step)
    except Exception as error:
        pass_on_if_not_ours(error)
        failures.report(WRITING, cause)
        return None
    failures.report(WRITING, f"{cause}; it goes to {store.file.parent} instead")
    return store


def _open_in_or_below(folder: Path, earlier: Path | None, first_step: int) -> tuple[Store, Exception | None]:
    try:
        return Store(folder, earlier, first_step), None
    except FolderInUseError as obstacle:
        for attempt in range(1, _MOST_RUNS_AT_ONCE):
            with suppress(FolderInUseError):
                return Store(folder / f"run_{attempt}", earlier, first_step), obstacle
        raise


def _local(folder: object) -> Path | None:
    if not isinstance(folder, str | os.PathLike):
        return None
    path = os.fspath(folder).removeprefix("file://")
    return None if "://" in path else Path(os.path.expanduser(path)).absolute()
