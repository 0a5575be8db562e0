"""Saved state that can be put back."""

from contextlib import ExitStack
from typing import Protocol


class Part(Protocol):
    """One kind of state, as it was when the part was made."""

    def restore(self) -> None:
        """Put it back, in place. The part stays good for another restore."""


class Snapshot:
    """Parts that are restored together, the last first. As a context manager, it restores them on the way out.

    A skip, a replay and a rollback differ only in their parts.
    """

    def __init__(self, *parts: Part) -> None:
        self.parts = list(parts)

    def restore(self) -> None:
        with ExitStack() as stack:  # one that fails does not keep the others from their turn
            for part in self.parts:
                stack.callback(part.restore)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
