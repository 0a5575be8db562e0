"""Keeps ranks that replay a step together from waiting for one that has failed."""

import torch

from lightning_gradwatch.model.ranks import Ranks

_GOING, _DONE, _FAILED = range(3)


class NeedsOtherRanks(BaseException):
    """The step called a collective that another rank will not join. The user's own handlers let this pass."""


class Lockstep:
    """The ranks meet before each of the step's collectives and at its end, and all leave as soon as they differ.

    Attributes:
        has_broken: Whether the replay was left before its end. It is the same on every rank.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.has_broken = False

    def before_collective(self) -> None:
        self._meet(_GOING, expected=_GOING)
        if self.has_broken:
            raise NeedsOtherRanks

    def finish(self, failed: bool) -> None:
        self._meet(_FAILED if failed else _DONE, expected=_DONE)

    def _meet(self, own: int, expected: int) -> None:
        if not self.has_broken:
            states = self._ranks.gather(torch.tensor([own], device=self._ranks.device))
            self.has_broken = bool((states != expected).any())
