"""The short text and HTML forms of what a notebook or a prompt shows."""

import html
from collections.abc import Iterable

_CARD = "border-left:4px solid {};padding:.3em .8em;margin:.3em 0;text-align:left;overflow-wrap:anywhere"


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
