"""Which folder a run writes to."""

import itertools
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_gradwatch.outputs.writer import WRITING, Errand
from lightning_gradwatch.records.connections import FolderInUseError
from lightning_gradwatch.records.problems import Failures, describe_error, pass_on_if_not_ours, warn
from lightning_gradwatch.records.store import Store

_MOST_RUNS_AT_ONCE = 256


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
        return Errand(claim).result()
    except (OSError, ValueError) as error:  # opening the history says so
        pass_on_if_not_ours(error)
        return parent / "version_0"


def open_store(folder: Path, earlier: Path | None, first_step: int, failures: Failures) -> Store | None:
    """A store in ``folder`` or, with one warning, in the nearest place that works."""
    try:
        # Only this is timed: copying a long history takes as long as it takes.
        Errand(lambda: folder.mkdir(parents=True, exist_ok=True)).result()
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
