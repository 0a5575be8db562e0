"""``track`` as a callback."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_gradwatch.history.options import as_tuple, check_count, wrong
from lightning_gradwatch.integrations import internals
from lightning_gradwatch.measure.tracker import Tracker, TrackOptions
from lightning_gradwatch.pickles import pickled_by_name


@pickled_by_name
class TensorCapture(internals.BothCallbacks):
    """Keeps a CPU copy of every module's output, and of its gradient, at chosen training steps.

    Args:
        steps: The steps to capture, on the x-axis of ``self.log``. All accumulated batches of a step are captured.
        grad: Whether to keep gradients. Under a ``GradScaler`` they are scaled.
        include: Regular expressions searched in module names. Only those that match are tracked.
        exclude: Regular expressions for the modules to leave out.
        stash_value: Is applied to each tensor in place of the copy, to save memory.

    Attributes:
        trackers: The ``Tracker`` of each step that was reached. Each process keeps its own.

    Example::

        capture = TensorCapture(steps=[0, 100])
        Trainer(callbacks=[capture]).fit(model, loader)
        capture.trackers[100].to_frame()
    """

    def __init__(
        self,
        steps: int | Sequence[int],
        *,
        grad: bool = True,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        stash_value: Callable[[Tensor], Any] | None = None,
    ) -> None:
        valid = "a step or a list of steps, each a whole number, 0 or more"
        self._steps = sorted(check_count("steps", step, valid) for step in as_tuple(steps))
        if not self._steps:
            raise wrong("steps", steps, valid)
        self._options = TrackOptions.checked(grad, include, exclude, stash_value)
        self.trackers: dict[int, Tracker] = {}
        self._open_step: int | None = None
        self._undo = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_undo"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _undo=ExitStack())

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorCapture":
        """Some libraries train a copy of the callbacks that they are given, so the two share their trackers."""
        copy = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.trackers)] = self.trackers
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._undo.close()
        step = internals.logging_step(trainer)
        if step in self._steps:
            tracker = Tracker(pl_module, self._options)
            if step == self._open_step:
                tracker.stashes = self.trackers[step].stashes
            self.trackers[step] = self._undo.enter_context(tracker)
        self._open_step = step

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._undo.close()

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._undo.close()  # a module can end the epoch from `on_train_batch_start`

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._open_step = None

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._undo.close()
