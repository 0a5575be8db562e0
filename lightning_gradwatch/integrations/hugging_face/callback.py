"""The callback that ``watch_trainer`` adds."""

import time
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from lightning_gradwatch.history.options import Options
from lightning_gradwatch.integrations.hugging_face.hooks import TrainerHooks
from lightning_gradwatch.integrations.results import HasResults, Results
from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.runtime.patching import wrap_for_good


@pickled_by_name
class TrainerWatch(HasResults, TrainerCallback):
    """What ``watch_trainer`` returns. It has the results of the latest ``train()``, and a pickle holds only those."""

    _trainer: Any = None
    """Set only during ``train()``, so that a watch that is kept for its results does not keep the model."""
    _hooks: TrainerHooks | None = None

    def __init__(self, trainer: Any, options: Options) -> None:
        self._options, self._results = options, Results()
        wrap_for_good(trainer, "Trainer.train", self._train)

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options, "_results": self._results}

    def _train(self, trainer: Any, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A callback is not given its Trainer, nor told of an exception."""
        self._trainer = trainer
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            if self._hooks is not None:
                self._hooks.note_error(error)
            raise
        finally:
            self._trainer = None
            self._close()

    def _close(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.close()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._close()  # `auto_find_batch_size` begins again after an error
        if self._trainer is not None:
            self._results = Results(started=time.time())
            self._hooks = TrainerHooks(self._trainer, self._options, self._results)
            self._hooks.start()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._hooks is not None:
            self._hooks.on_epoch_begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._hooks is not None:
            self._hooks.on_step_end()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._hooks is not None:
            self._hooks.finish()
            self._close()
