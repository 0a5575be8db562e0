"""Tells the exception of a signal's handler from a failure of the code that the signal happened to interrupt."""

import inspect
import signal
from itertools import pairwise
from traceback import walk_tb
from types import CodeType, FrameType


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
