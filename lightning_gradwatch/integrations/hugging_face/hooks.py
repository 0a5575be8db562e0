"""Connects a Watcher to one call of a Hugging Face Trainer's ``train``."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.row import StepStatus
from lightning_gradwatch.history.writer import given_folder
from lightning_gradwatch.integrations.builder import DEFAULT_INTERVAL, build, checked_state, state_of, sync_ranks
from lightning_gradwatch.integrations.exceptions import lost_loss, note_device_assert, survives
from lightning_gradwatch.integrations.hugging_face.adapter import HuggingFaceAdapter, ReportTo
from lightning_gradwatch.integrations.hugging_face.logged import LoggedLoss
from lightning_gradwatch.integrations.optimizer_step import OptimizerStepWrapper
from lightning_gradwatch.integrations.results import Results
from lightning_gradwatch.integrations.sampling import SampleListener
from lightning_gradwatch.origin.invocation import Invocation
from lightning_gradwatch.runtime.patching import wrapped
from lightning_gradwatch.step import UpdateRequest

STATE_KEY = "GradWatch"
# `push_to_hub` uploads all of `output_dir` that does not begin with an underscore, and a reproduction holds data.
_FOLDER = "_gradwatch"
_NO_CALL = "the Trainer's training_step does not call compute_loss"


class TrainerHooks:
    """Turns the Trainer's loop into the Watcher's calls. Its callbacks see neither the batch nor the loss."""

    def __init__(self, trainer: Any, options: Options, results: Results) -> None:
        self._trainer, self._options, self._results, self._undo = trainer, options, results, ExitStack()
        self._is_in_step = self._has_forward = self._lacks_compute_loss = False

    def start(self) -> None:
        trainer, results, undo = self._trainer, self._results, self._undo
        listener = SampleListener(fetched_ahead=trainer.args.gradient_accumulation_steps + 2)
        undo.callback(listener.close)
        self._adapter = adapter = HuggingFaceAdapter(trainer, listener)
        state = checked_state(trainer.state.stateful_callbacks.get(STATE_KEY, {}))
        if adapter.layout.ranks.rank == 0:
            folder = given_folder(self._options.dirpath, []) or Path(trainer.args.output_dir, _FOLDER).absolute()
            results.folder = str(folder)
        by_steps = trainer.args.logging_strategy == "steps"
        interval = min(trainer.state.logging_steps, DEFAULT_INTERVAL) if by_steps else DEFAULT_INTERVAL
        self._watcher, self._recorder = build(
            adapter, self._options, results, [ReportTo(trainer)], interval, undo, state
        )
        watcher = self._watcher
        self._optimizer_wrapper = OptimizerStepWrapper(self._admit, self._after_update, watcher.rollbacks)
        self._logged_loss = LoggedLoss(trainer)
        undo.callback(watcher.abandon)
        undo.callback(self._optimizer_wrapper.close)
        for patch in (
            (trainer, "Trainer.training_step", self._training_step),
            (trainer, "Trainer.compute_loss", self._compute_loss),
            (trainer.accelerator, "Accelerator.backward", self._backward),
            (trainer, "Trainer._maybe_log_save_evaluate", self._logged_loss.before_log),
            (trainer, "Trainer.evaluation_loop", self._evaluate),
            (trainer, "Trainer._save_checkpoint", self._save_checkpoint),
        ):
            undo.enter_context(wrapped(*patch))
        watcher.start()
        sync_ranks(adapter, watcher, results)
        watcher.setup_checks.after_start_hooks()

    # A step, in the order in which its events come.

    def on_epoch_begin(self) -> None:
        self._adapter.begin_epoch()

    def _training_step(self, training_step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        adapter, watcher = self._adapter, self._watcher
        adapter.begin_batch()
        self._optimizer_wrapper.open(adapter.optimizers(), adapter.scaler)
        watcher.on_batch_start(None)
        self._is_in_step, self._has_forward = True, False
        if self._lacks_compute_loss:
            self._begin_without_a_call()
        try:
            loss = training_step(*args, **kwargs)
        finally:
            self._is_in_step = False
            watcher.end_forward()
        watcher.note_loss(loss)  # as the Trainer adds it up for its log
        if self._trainer.accelerator.sync_gradients:
            watcher.after_backward(0, adapter.loss_scale())
        return loss

    def _compute_loss(
        self, compute_loss: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_in_step:
            return compute_loss(model, inputs, *args, **kwargs)
        adapter, watcher = self._adapter, self._watcher
        others: dict[Any, Any] = {0: model} | dict(enumerate(args, 2))
        others |= kwargs
        self._is_in_step, self._has_forward = False, True  # a subclass may call it again from inside
        try:
            watcher.before_forward((inputs, Invocation.of(compute_loss, others, (1,), adapter.layout.ranks.device)))
            return compute_loss(model, inputs, *args, **kwargs)
        except Exception as error:
            adapter.is_cut_short = True
            if not survives(error, watcher, can_go_on=not kwargs.get("return_outputs")):
                raise
            return lost_loss(adapter.module)
        finally:
            self._is_in_step, adapter.is_cut_short = True, False

    def _backward(self, backward: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        if not self._is_in_step:
            return backward(loss, **kwargs)
        if not self._has_forward:
            self._lacks_compute_loss = True
            self._begin_without_a_call()
        with self._watcher.before_backward(loss):
            return backward(loss, **kwargs)

    def _begin_without_a_call(self) -> None:
        self._has_forward = True
        self._watcher.before_forward(None)
        self._watcher.cannot_replay(_NO_CALL)

    def _admit(self, optimizer: int, scaled: bool, skips_overflow: Callable[[], bool]) -> bool:
        limit = self._trainer.args.max_grad_norm or math.inf
        scale = self._adapter.loss_scale() if scaled else None
        request = UpdateRequest(optimizer, scale, skips_overflow, clipped=limit < math.inf, max_norm=limit)
        return self._watcher.before_optimizer_step(request)

    def _after_update(self, optimizer: int, _: bool) -> None:
        self._watcher.after_optimizer_step(optimizer)

    def on_step_end(self) -> None:
        self._optimizer_wrapper.is_open = False
        self._watcher.on_step_end()
        self._logged_loss.note_step(was_dropped=self._watcher.on_batch_end() is StepStatus.DROPPED)

    # Between and after the steps.

    def _evaluate(self, evaluation_loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checks = self._watcher.setup_checks

        def prediction_step(step: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
            return checks.validate(lambda: step(*arguments, **settings), (), loader=0)

        self._watcher.pause()
        with wrapped(self._trainer, "Trainer.prediction_step", prediction_step):
            result = evaluation_loop(*args, **kwargs)
        checks.end_validation()
        return result

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        watcher = self._watcher
        watcher.protect_buffers()
        watcher.check_returned_model()
        self._recorder.before_checkpoint()
        state = state_of(watcher, self._results, self._trainer.state.global_step)
        self._trainer.state.stateful_callbacks[STATE_KEY] = state | {"fingerprint": watcher.setup_checks.fingerprint()}
        save(*args, **kwargs)

    def finish(self) -> None:
        self._watcher.abandon()
        self._watcher.finish()

    def note_error(self, error: BaseException) -> None:
        if hasattr(self, "_watcher"):
            note_device_assert(error, self._adapter.position(), self._watcher)

    def close(self) -> None:
        self._undo.close()
