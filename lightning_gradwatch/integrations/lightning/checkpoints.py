"""Stands in front of every checkpoint of a fit, so that none stores what a bad step left."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.integrations.recorder import Recorder
from lightning_gradwatch.runtime.patching import wrapped
from lightning_gradwatch.watcher import Watcher


class CheckpointGuard:
    """Checks each checkpoint before it is written.

    During an exception, a spoiled checkpoint is left out with a warning. Raising would replace that exception."""

    def __init__(self, trainer: Any, watcher: Watcher, recorder: Recorder, undo: ExitStack) -> None:
        self._trainer, self._watcher, self._recorder = trainer, watcher, recorder
        undo.enter_context(wrapped(trainer, "Trainer.save_checkpoint", self._save))
        undo.enter_context(wrapped(trainer.strategy, "Strategy.save_checkpoint", self._write))

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """``on_save_checkpoint`` would miss the checkpoints that hold only weights."""
        if not self._trainer.interrupted:
            self._watcher.protect_buffers()
            self._watcher.check_state()
        elif not self._watcher.is_clean():
            self._recorder.tell("The checkpoint was not written, because the model holds non-finite values.")
            return
        self._recorder.before_checkpoint()
        save(*args, **kwargs)

    def _write(self, write: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        """Every hook has added its part by now, as weight averaging adds the weights that count."""
        if not self._trainer.interrupted:
            self._watcher.check_checkpoint(checkpoint)
        elif spoiled := self._watcher.spoiled_in(checkpoint):
            names = listing(nonfinite.name for nonfinite in spoiled)
            self._recorder.tell(f"The checkpoint was not written, because it holds non-finite values in {names}.")
            return
        write(checkpoint, *args, **kwargs)
