"""Notices an optimizer that a loop makes in mid-run, as for a second phase or for each task."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import ref

from torch.optim import Optimizer

from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.integrations.loop.adapter import LoopAdapter
from lightning_gradwatch.runtime.patching import wrapped


class Successors:
    """A new optimizer shares the index of a given one whose parameters it holds. Of several, the newest counts.

    The given one stays watched, since the loop may come back to it.
    """

    def __init__(self, adapter: LoopAdapter, failures: Failures, undo: ExitStack) -> None:
        self._given, self._failures = list(adapter.optimizers()), failures
        self._made: list[ref[Optimizer]] = []
        self._newest: dict[int, Any] = {}
        undo.enter_context(wrapped(Optimizer, "Optimizer.add_param_group", self._add_param_group))

    @property
    def watched(self) -> list[tuple[int, Any]]:
        """Each optimizer with its index."""
        return [*enumerate(self._given), *self._newest.items()]

    def take_new(self) -> dict[int, Any]:
        """Those that were made since the last call, by index."""
        made, self._made = self._made, []
        found: dict[int, Any] = {}
        for new in filter(None, (reference() for reference in made)):
            if (index := self._index_for(new)) is not None:
                if index in found and _parameters(found[index]) - _parameters(new):
                    cause = "the loop has made several optimizers in the place of one; pass them to a new `watch_loop`"
                    self._failures.report(f"measure or guard the updates of {type(found[index]).__name__}", cause)
                found[index] = new
        self._newest |= found
        return found

    def _index_for(self, new: Optimizer) -> int | None:
        """That of the watched optimizer with which it shares most parameters."""
        if any(new is known or _holds(new, known) or _holds(known, new) for _, known in self.watched):
            return None
        shared, index = max((len(_parameters(new) & _parameters(known)), index) for index, known in self.watched)
        return index if shared else None

    def _add_param_group(self, add: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        add(optimizer, *args, **kwargs)
        self._made.append(ref(optimizer))


def _parameters(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _holds(outer: Any, inner: Any) -> bool:
    """A wrapper such as Lookahead calls the step of the optimizer inside it, so one update would count twice."""
    return any(value is inner for value in vars(outer).values())
