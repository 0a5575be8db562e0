"""Our warning and error classes, and the rule that a failure of ours costs one warning."""

import inspect
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import pairwise
from traceback import walk_tb
from types import CodeType, FrameType, ModuleType

from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.pickles import pickled_by_name


def raised_by_signal(error: BaseException) -> BaseException | None:
    """The handler's exception, if this is one, or is what a library such as ``inspect`` turned one into."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    if any(inner.f_code in handlers or _was_given(outer, inner) for outer, inner in pairwise(frames)):
        return error
    earlier = error.__cause__ or error.__context__
    was_caught_on_the_way = earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame in frames
    return raised_by_signal(earlier) if earlier and earlier is not error and was_caught_on_the_way else None


def _code_of(handler: object) -> CodeType | None:
    function = getattr(handler, "func", handler)  # of a partial
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        function = type(function).__call__
    return getattr(function, "__code__", None)


def _was_given(interrupted: FrameType, called: FrameType) -> bool:
    """A handler may have taken itself out before it raised. It is still the call that got a signal and the frame."""
    names = inspect.getargs(called.f_code)
    values = [called.f_locals.get(name) for name in names.args]
    if type(rest := called.f_locals.get(names.varargs or "")) is tuple:
        values += rest
    return any(type(number) in (int, signal.Signals) and frame is interrupted for number, frame in pairwise(values))


@pickled_by_name
class GradWatchWarning(UserWarning):
    """The category of every warning that this package gives."""


@pickled_by_name
class HistoryError(Exception):
    """A history is missing, damaged, or of a newer format."""


def warn(message: str) -> None:
    warnings.warn(message, GradWatchWarning, stacklevel=2)


class Failures:
    """Turns the first failure of each task into a warning, so that training goes on."""

    def __init__(self) -> None:
        self._reported: set[str] = set()
        self._unread: dict[str, dict[str, None]] = {}

    def note_unread(self, name: str, reason: str) -> None:
        """A tensor whose values cannot be read. ``reason`` follows "because", and is told only once in a run."""
        if reason not in self._reported:
            self._unread.setdefault(reason, {})[name] = None

    def report_unread(self) -> None:
        """One warning for all that were noted since the last call."""
        if self._unread:
            unread, self._unread = self._unread, {}
            self._reported.update(unread)
            parts = "; nor ".join(f"{listing(names)}, because {reason}" for reason, names in unread.items())
            warn(
                f"GradWatch cannot read {parts}. Those values are left out of their layers' statistics, and the guard "
                "does NOT check them. All other tensors are measured and checked."
            )

    def report(self, task: str, error: Exception | str) -> None:
        if not isinstance(error, str):
            pass_on_if_not_ours(error)
            if is_device_assert(error):  # it is no failure of ours, and the user's next operator raises it again
                return
        if task not in self._reported:
            self._reported.add(task)
            cause = error if isinstance(error, str) else describe_error(error)
            warn(f"GradWatch could not {task} ({cause}). Training goes on.")

    def contained(self, task: str) -> "_Contained":
        """A context in which an exception costs one warning."""
        return _Contained((self, task))


class _Contained(tuple[Failures, str]):
    """It is entered on every step, and a generator's context would take twice the calls."""

    __slots__ = ()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            failures, task = self
            failures.report(task, error)
        return isinstance(error, Exception)


def pass_on_if_not_ours(error: BaseException) -> None:
    """For each ``except`` that would go on: raise what only happened to pass through our code.

    That is the exception of a signal's handler, and a warning of ours that the user's filter made an error.
    """
    if isinstance(error, GradWatchWarning):
        raise error
    if interruption := raised_by_signal(error):
        raise interruption


def is_device_assert(error: BaseException) -> bool:
    """Whether a kernel's check has failed. That ends the CUDA context, so every later operator raises."""
    return isinstance(error, RuntimeError) and "device-side assert triggered" in str(error)


@contextmanager
def tolerated(*kinds: type[Exception]) -> Iterator[None]:
    """``contextlib.suppress``, for kinds that a signal's handler may raise too: ``TimeoutError`` is an ``OSError``."""
    try:
        yield
    except kinds as error:
        pass_on_if_not_ours(error)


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
