"""A Hugging Face Trainer, as the core sees it."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from transformers.trainer_utils import has_length

from lightning_gradwatch.history.row import Position
from lightning_gradwatch.integrations.hugging_face.logged import LoggedLists
from lightning_gradwatch.integrations.loop.adapter import LoopAdapter
from lightning_gradwatch.integrations.sampling import SampleListener
from lightning_gradwatch.runtime.adapter import Plan, Samples
from lightning_gradwatch.runtime.snapshots.values import Part


class HuggingFaceAdapter(LoopAdapter):
    """Its training step is a call of ``compute_loss``, which is kept and replayed as a plain loop's is."""

    sees_batches = True

    def __init__(self, trainer: Any, listener: SampleListener) -> None:
        super().__init__(trainer.model_wrapped, [trainer.optimizer], trainer.accelerator.scaler)
        self._trainer, self._listener = trainer, listener
        self.shows_forward_writes = not self.is_sharded
        self.step, self._epoch = trainer.state.global_step, int(trainer.state.epoch or 0)
        self._drawn: Any = ()
        self._batch_idx = -1
        """Counted from the first batch of this epoch that ran in this process."""
        self._passed_over = self._batches_before_resume()

    def begin_epoch(self) -> None:
        if self._batch_idx >= 0:
            self._epoch, self._batch_idx, self._passed_over = self._epoch + 1, -1, 0

    def begin_batch(self) -> None:
        self.step, self._batch_idx = self._trainer.state.global_step, self._batch_idx + 1
        if self._batch_idx == 0:  # later on, an evaluation may go through the same data set
            self._drawn = self._listener.newest_over(getattr(self._loader, "dataset", None))

    def position(self) -> Position:
        return Position(self.step, self._epoch, self._passed_over + max(self._batch_idx, 0))

    def plan(self) -> Plan:
        state, scheduler = self._trainer.state, self._trainer.lr_scheduler
        epochs = state.num_train_epochs if state.num_train_epochs <= state.max_steps else None
        return Plan(
            state.max_steps, epochs and math.ceil(epochs), [(getattr(scheduler, "scheduler", scheduler), "step")]
        )

    def samples(self) -> Samples | None:
        indices = dict(self._drawn).get(self._batch_idx)
        if indices is None or not getattr(self._loader, "in_order", True):
            return None
        return Samples(indices, self._loader, self._trainer._prepare_inputs, may_be_reordered=False)

    def logged_values(self) -> list[Part]:
        match vars(self._trainer).get("_metrics"):
            case {"train": dict(lists)} if {list}.issuperset(map(type, lists.values())):
                return [LoggedLists(lists)]
        return []

    def callbacks(self) -> list[Any]:
        return list(self._trainer.callback_handler.callbacks)

    def stop(self) -> None:
        self._trainer.control.should_training_stop = True

    def _batches_before_resume(self) -> int:
        """How many batches of its first epoch the Trainer passes over."""
        arguments, loader = self._trainer.args, self._trainer.callback_handler.train_dataloader
        if not self.step or arguments.ignore_data_skip:
            return 0
        per_step = arguments.gradient_accumulation_steps
        return per_step * (self.step % math.ceil(len(loader) / per_step) if has_length(loader) else self.step)

    @property
    def _loader(self) -> Any:
        """torch's own, inside that of accelerate."""
        loader = self._trainer.callback_handler.train_dataloader
        return getattr(loader, "base_dataloader", loader)


class ReportTo:
    """A logger that hands numbers to the Trainer's integrations, at the step under which the Trainer logs.

    ``trainer.log`` would also print them, keep them in every checkpoint, and put off the Trainer's own next log.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        trainer, state = self._trainer, copy.copy(self._trainer.state)
        state.global_step = step + 1
        logs = {key: value for key, value in metrics.items() if key != "epoch"}
        for callback in trainer.callback_handler.callbacks:
            if any(cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__):
                callback.on_log(trainer.args, state, copy.copy(trainer.control), model=trainer.model, logs=dict(logs))

    def save(self) -> None:
        """The integrations write at once."""
