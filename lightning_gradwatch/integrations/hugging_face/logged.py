"""Keeps dropped steps out of the means that a Hugging Face Trainer logs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class LoggedLoss:
    """The Trainer divides a sum of losses by all steps since its last log. A dropped one counts as the others' mean."""

    _good_total: Tensor | float
    _earlier_total: Tensor | float
    """The Trainer's sum as the step before left it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._was_dropped: bool | None = None
        """Of the step that has just ended. ``None`` once that is in the sums."""
        self._start_window()

    def note_step(self, was_dropped: bool) -> None:
        self._was_dropped = was_dropped

    def before_log(self, log: Callable[..., Any], total: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The Trainer comes here with its sum after each step, and at the end of each epoch."""
        if self._was_dropped is not None:
            self._add_step(total)
        if self._steps and not self._good_steps:  # there is no mean, so the window stays open
            self._trainer.control.should_log = False
        elif self._trainer.control.should_log:
            self._start_window()
        return log(total, *args, **kwargs)

    def _add_step(self, total: Tensor) -> None:
        self._steps += 1
        if not self._was_dropped:
            self._good_steps += 1
            self._good_total = total - (self._earlier_total - self._good_total)
        if self._good_steps < self._steps:
            total.zero_().add_(self._good_total * self._steps / max(self._good_steps, 1))
        self._earlier_total, self._was_dropped = total.clone(), None

    def _start_window(self) -> None:
        self._steps = self._good_steps = 0
        self._good_total = self._earlier_total = 0.0


class LoggedLists:
    """The values that one of TRL's trainers has gathered for its next log, as a part of a snapshot."""

    def __init__(self, lists: dict[str, list[Any]]) -> None:
        self._lists = lists
        self._kept = {name: (values, len(values)) for name, values in lists.items()}

    def restore(self) -> None:
        self._lists.clear()
        self._lists.update({name: values[:length] for name, (values, length) in self._kept.items()})
