"""Phrases that messages share, and the short forms that a notebook or a prompt shows."""

import html
import os
from collections.abc import Iterable

_CARD = "border-left:4px solid {};padding:.3em .8em;margin:.3em 0;text-align:left;overflow-wrap:anywhere"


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


def card(heading: str, paragraphs: Iterable[str], is_alarm: bool) -> str:
    """A box of HTML. It sets no colour of text or ground, so it suits a light notebook and a dark one."""
    body = "".join(
        f'<div style="white-space:pre-wrap;margin-top:.3em">{html.escape(text)}</div>' for text in paragraphs
    )
    return f'<div style="{_CARD.format("#D55E00" if is_alarm else "#888")}"><b>{html.escape(heading)}</b>{body}</div>'


class Shown:
    """Gives a record that has a message one line for its ``repr``, and a card for a notebook."""

    def _heading(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._heading()}>"

    def _repr_html_(self) -> str:
        return card(f"{type(self).__name__}: {self._heading()}", [str(self)], is_alarm=True)


def short_path(path: object) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)
