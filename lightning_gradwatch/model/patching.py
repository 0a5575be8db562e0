"""Replacing an attribute for a while."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import MethodType
from typing import Any

_MISSING = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute on one instance. If someone else has replaced it by the end, theirs stays."""
    attributes = vars(owner)
    before = attributes.get(name, _MISSING)
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:
            if before is _MISSING:
                del attributes[name]
            else:
                attributes[name] = before


@contextmanager
def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route calls of a method through ``around(original, *args, **kwargs)``."""
    original = getattr(owner, name)
    active = True

    # Schedulers look for their mark on `optimizer.step`, and wrap it themselves if it is a bound method.
    @wraps(getattr(original, "__func__", original))
    def method(_: object, *args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    try:
        with replaced(owner, name, MethodType(method, owner)):
            yield
    finally:
        active = False  # whoever wrapped our wrapper still calls it


def silenced(owner: object, name: str) -> AbstractContextManager[None]:
    return replaced(owner, name, lambda *args, **kwargs: None)


@contextmanager
def wrapped_in_class(cls: type, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route every instance's calls of a method through ``around(original, instance, *args, **kwargs)``."""
    original, active = vars(cls)[name], True

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    setattr(cls, name, method)
    try:
        yield
    finally:
        active = False
        if vars(cls)[name] is method:
            setattr(cls, name, original)
