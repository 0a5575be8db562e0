"""Our warning and error classes, and the rule that a failure of ours costs one warning."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class GradWatchWarning(UserWarning):
    """The category of every warning that this package gives."""


class HistoryError(Exception):
    """A history is missing, damaged, or of a newer format."""


def warn(message: str) -> None:
    warnings.warn(message, GradWatchWarning, stacklevel=2)


class Failures:
    """Turns the first failure of each task into a warning, so that training goes on."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def report(self, task: str, error: Exception | str) -> None:
        if task not in self._reported:
            self._reported.add(task)
            cause = error if isinstance(error, str) else describe_error(error)
            warn(f"GradWatch could not {task} ({cause}). Training goes on.")

    @contextmanager
    def contained(self, task: str) -> Iterator[None]:
        try:
            yield
        except GradWatchWarning:  # the user's filter made one of our warnings an error
            raise
        except Exception as error:
            self.report(task, error)


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def import_extra(package: str, extra: str) -> ModuleType:
    try:
        return import_module(package)
    except ImportError as error:
        raise ImportError(
            f'This needs {package}. Install it with: pip install "lightning-gradwatch[{extra}]"'
        ) from error
