"""Which folder a run writes to."""

import itertools
import os
import sqlite3
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_gradwatch.records.problems import Failures, describe_error, warn
from lightning_gradwatch.records.store import FolderInUseError, Store

WRITING = "write the history"


def given_folder(dirpath: str | None, loggers: Sequence[Any]) -> Path | None:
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
    taken = [int(number) for folder in parent.glob("version_*") if (number := folder.name[8:]).isdecimal()]
    for version in itertools.count(max(taken, default=-1) + 1):
        folder = parent / f"version_{version}"
        try:
            folder.mkdir(parents=True)
        except OSError:
            if os.path.lexists(folder):
                continue
        return folder  # if it could not be made, opening the history says so
    raise AssertionError


def open_store(folder: Path, earlier: Path | None, first_step: int, failures: Failures) -> Store | None:
    """A store in ``folder`` or, with one warning, in the nearest place that works."""
    try:
        for attempt in itertools.count():
            target = folder / f"run_{attempt}" if attempt else folder
            try:
                store = Store(target, earlier, first_step)
            except FolderInUseError:
                continue
            if attempt:
                warn(f"Another run is writing to {folder}, so this run's history is in {target}.")
            return store
    except (OSError, sqlite3.Error) as error:
        cause = f"in {folder}: {describe_error(error)}"
    try:
        store = Store(Path(tempfile.mkdtemp(prefix="gradwatch-")), earlier, first_step)
    except (OSError, sqlite3.Error):
        failures.report(WRITING, cause)
        return None
    failures.report(WRITING, f"{cause}; it goes to {store.file.parent} instead")
    return store


def _local(folder: object) -> Path | None:
    if not isinstance(folder, str | os.PathLike):
        return None
    path = os.fspath(folder).removeprefix("file://")
    return None if "://" in path else Path(path).expanduser().absolute()
