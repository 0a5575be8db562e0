"""Arguments that choose layers: their clean form, and the test of a name against them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Patterns = str | re.Pattern | Sequence[str | re.Pattern] | None
Blocks = str | type | Sequence[str | type] | None


def wrong(name: str, value: object, valid: str) -> ValueError:
    return ValueError(f"`{name}` must be {valid}, but got {value!r}.")


def as_tuple(value: object) -> tuple[Any, ...]:
    """A lone value stands for a list of one, and ``None`` for an empty list."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | type):
        return tuple(value)
    return () if value is None else (value,)


def clean_patterns(name: str, value: object, classes: bool = False) -> tuple[Any, ...]:
    valid = "a module class, a class name, a regular expression" if classes else "a regular expression"
    valid += " or a list of them"
    items = as_tuple(value)
    for item in items:
        if classes and isinstance(item, type) and hasattr(item, "named_modules"):
            continue
        if not isinstance(item, str | re.Pattern):
            raise wrong(name, value, valid)
        try:
            re.compile(item)
        except re.error as error:
            raise ValueError(f"`{name}` must be {valid}, but {item!r} does not parse: {error}.") from None
    return items


def matches(patterns: Iterable[Any], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def is_selected(name: str, include: Sequence[Any], exclude: Sequence[Any]) -> bool:
    return (not include or matches(include, name)) and not matches(exclude, name)
