"""Phrases that messages share."""

from collections.abc import Iterable


def listing(names: Iterable[str | int], most: int = 4) -> str:
    """``'a', 'b' and 3 more``. The names are quoted with ``repr``, which disarms control characters."""
    quoted = [repr(name) for name in names]
    if len(quoted) > most:
        quoted[most:] = [f"{len(quoted) - most:,} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def printable(text: str) -> str:
    """Spell out the control characters in a user's text, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    """Cut out the middle. The end of a layer's name says more than its start, so more of that is kept."""
    head = (most - 1) // 4
    return text if len(text) <= most else f"{text[:head]}…{text[head + 1 - most :]}"
