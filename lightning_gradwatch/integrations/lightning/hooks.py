"""Connects a Watcher to one call of ``Trainer.fit``."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.row import Note, StepStatus
from lightning_gradwatch.history.stats import SUMMARY
from lightning_gradwatch.integrations import internals
from lightning_gradwatch.integrations.builder import build, state_of, sync_ranks
from lightning_gradwatch.integrations.exceptions import UnusedParameters, lost_loss, note_device_assert, survives
from lightning_gradwatch.integrations.lightning.adapter import TrainerAdapter, UserHooks
from lightning_gradwatch.integrations.lightning.checkpoints import CheckpointGuard
from lightning_gradwatch.integrations.lightning.deepspeed import DeepSpeedAdapter
from lightning_gradwatch.integrations.lightning.validation import ValidationCheck
from lightning_gradwatch.integrations.optimizer_step import OptimizerStepWrapper
from lightning_gradwatch.integrations.results import Results
from lightning_gradwatch.integrations.sampling import SampleListener
from lightning_gradwatch.runtime.devices import is_capturing
from lightning_gradwatch.runtime.modules import is_a
from lightning_gradwatch.runtime.nested import tensors_in
from lightning_gradwatch.runtime.patching import Patches, wrapped
from lightning_gradwatch.runtime.private import is_unscaled, tensor_versions
from lightning_gradwatch.runtime.snapshots.untouched import is_untouchable
from lightning_gradwatch.step import UpdateRequest


class LightningHooks:
    """Turns one fit of a Trainer into the Watcher's calls.

    Lightning has no hooks around the training step, its backward or the update, so this wraps them once. Each batch
    checks that the wrappers still hold, since users replace optimizers in mid-run. Outside our batches they pass
    everything through: the Tuner runs batches of its own with the callbacks taken away.

    Args:
        state: What an earlier fit or a checkpoint left, if this one goes on from there.
        on_news: Is called whenever the results have changed.
        on_end: Is called when the fit is over, in any way.
    """

    def __init__(
        self,
        trainer: Any,
        callback: object,
        options: Options,
        results: Results,
        state: dict[str, Any],
        listener: SampleListener | None,
        on_news: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._trainer, self._callback, self._results = trainer, callback, results
        self._on_news, self._failures, self._undo = on_news, Failures(), ExitStack()
        adapter_class = DeepSpeedAdapter if is_a(trainer.strategy, "DeepSpeedStrategy") else TrainerAdapter
        self._adapter = adapter_class(trainer, self._undo, listener)
        self._first_step = state.get("next_step", 0)
        self._watcher, self._recorder = build(
            self._adapter,
            options,
            results,
            trainer.loggers,
            trainer.log_every_n_steps,
            self._undo,
            state,
            self._publish,
        )
        self._hooks = UserHooks.of(trainer, callback)
        self._optimizer_wrapper = OptimizerStepWrapper(
            self._before_optimizer_step, self._after_optimizer_step, self._watcher.rollbacks
        )
        self._clips_by_value = trainer.gradient_clip_algorithm == "value"
        self._unused = UnusedParameters(trainer)
        check = ValidationCheck(self._adapter, options.explain, self._watcher.is_finite, self._on_note)
        self._validation = check if options.diagnose else None
        self._transferred: tuple[list[Tensor], list[int]] | None = None
        self._is_in_batch = self._is_over = False
        self._step_wrappers = Patches()
        self._undo.callback(self._step_wrappers.close)
        self._undo.callback(self._optimizer_wrapper.close)
        CheckpointGuard(trainer, self._watcher, self._recorder, self._undo)
        for patch in self._patches():
            self._undo.enter_context(wrapped(*patch))
        self._undo.callback(on_end)

    # A batch, in the order in which its events come.

    def _before_transfer(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self._is_training():
            self._watcher.on_batch_start(batch)
        return convert(batch)

    def _to_device(self, to_device: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = to_device(*args, **kwargs)
        if self._is_training():
            tensors = tensors_in(batch, objects=True)
            self._transferred = tensors, tensor_versions(tensors)
        return batch

    def on_train_batch_start(self, batch_idx: int) -> None:
        self._is_in_batch, self._adapter.batch_idx = True, batch_idx
        if not self._step_wrappers.are_in_place():
            strategy = self._trainer.strategy
            self._step_wrappers.close()
            self._step_wrappers.add(wrapped(strategy, "Strategy.on_train_batch_start", self._after_start_hooks))
            self._step_wrappers.add(wrapped(strategy, "Strategy.training_step", self._training_step))
            self._step_wrappers.add(wrapped(strategy, "Strategy.backward", self._backward))

    def _after_start_hooks(self, hook: Callable[..., None], *args: Any) -> None:
        """The strategy's hook is the last before the step, so the module has had its chance to replace optimizers."""
        hook(*args)
        if self._is_in_batch:
            self._adapter.begin_batch()
            self._optimizer_wrapper.open(self._adapter.optimizers(), self._adapter.scaler)

    def _training_step(self, training_step: Callable[..., Any], *arguments: Any) -> Any:
        if not self._is_in_batch:
            return training_step(*arguments)
        adapter, watcher = self._adapter, self._watcher
        if self._transferred is not None:
            self._note_changes(arguments[0])
        watcher.before_forward(arguments if adapter.gets_batch else None)
        try:
            output = training_step(*arguments)
        except Exception as error:
            if not survives(error, watcher):
                self._leave_batch()  # Lightning takes a StopIteration for the end of the epoch, and goes on
                raise
            output = None if adapter.manual_accumulation else lost_loss(adapter.module)
        if adapter.skips_backward:
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if isinstance(loss, Tensor):
                watcher.note_loss(loss.detach() / self._trainer.accumulate_grad_batches)
        if output is None or adapter.manual_accumulation:
            watcher.end_forward()
        return output

    @torch.compiler.disable
    def _backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_batch or is_capturing():
            return backward(loss, *args, **kwargs)
        self._watcher.note_loss(loss)
        with self._watcher.before_backward(loss):
            result = backward(loss, *args, **kwargs)
        if not self._adapter.manual_accumulation:
            self._watcher.end_forward()
        return result

    def _before_backward_hooks(self, post_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The precision plugin calls ``on_after_backward`` from here."""
        if self._is_in_batch and self._adapter.gradients_are_ready() and not is_capturing():
            self._watcher.note_raw_gradients(self._adapter.loss_scale())
        return post_backward(*args, **kwargs)

    def on_after_backward(self) -> None:
        """Under manual optimization the user clips before the next hook fires, so this is the time to look."""
        adapter = self._adapter
        if adapter.manual_accumulation and adapter.gradients_are_ready() and not is_capturing():
            for index, optimizer in enumerate(adapter.optimizers()):
                if any(map(attrgetter("requires_grad"), adapter.layout.parameters(optimizer))):
                    self._watcher.after_backward(index, adapter.loss_scale())
            self._watcher.before_gradients_are_used()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Under automatic optimization, the clipping comes next."""
        adapter = self._adapter
        if not adapter.manual_accumulation and adapter.gradients_are_ready():
            is_plain = adapter.scaler is not None and is_unscaled(adapter.scaler, optimizer)
            self._watcher.after_backward(0, None if is_plain else adapter.loss_scale())

    def _before_optimizer_step(self, index: int, scaled: bool, skips_overflow: Callable[[], bool]) -> bool:
        self._unused.look()
        limit = self._trainer.gradient_clip_val or math.inf
        limits = (math.inf, limit) if self._clips_by_value else (limit, math.inf)
        clipped = limit < math.inf
        if self._adapter.step_unscales_and_clips:
            scaled, clipped, skips_overflow = True, False, lambda: True
        scale = self._adapter.loss_scale() if scaled else None
        request = UpdateRequest(index, scale, skips_overflow, clipped, self._hooks.may_alter_gradients, *limits)
        may_step = self._watcher.before_optimizer_step(request)
        if not may_step:
            self._adapter.after_refusal()
        return may_step

    def _after_optimizer_step(self, index: int, asked: bool) -> None:
        if not asked:
            name = type(self._adapter.optimizers()[index]).__name__
            self._failures.report(f"guard the steps of {name}", "its `step` does not call the closure that it is given")
        self._watcher.after_optimizer_step(index)

    def on_train_batch_end(self) -> None:
        self._leave_batch()
        if self._adapter.step_is_over():
            self._watcher.on_step_end()
        else:
            self._watcher.keep_good_statistics()

    def _after_end_hooks(self, log: Callable[[], None]) -> None:
        status = self._watcher.on_batch_end() if self._callback in self._trainer.callbacks else None
        log()
        if status is not None:
            self._adapter.after_logging(was_dropped=status is StepStatus.DROPPED)
            if self._trainer.is_last_batch:
                self.pause()

    def _leave_batch(self) -> None:
        self._is_in_batch = self._optimizer_wrapper.is_open = False
        self._watcher.end_forward()

    def _note_changes(self, batch: Any) -> None:
        """Whether a hook has replaced a tensor of the batch, or written to one, since it reached the device."""
        assert self._transferred is not None
        (before, counts), self._transferred = self._transferred, None
        is_same = list(map(id, tensors_in(batch, objects=True))) == list(map(id, before))
        self._adapter.batch_was_changed = not is_same or tensor_versions(before) != counts

    def _is_training(self) -> bool:
        """False in validation, in a replay, and while the Tuner runs batches of its own."""
        return self._trainer.training and self._callback in self._trainer.callbacks and not is_untouchable()

    # Before, between and after the batches.

    def _patches(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        trainer = self._trainer
        patches: list[tuple[Any, str, Callable[..., Any]]] = [
            (internals.logger_connector(trainer), "LoggerConnector.update_train_step_metrics", self._after_end_hooks),
            (internals.validation_loop(trainer), "EvaluationLoop.run", self._validate),
            (trainer.strategy, "Strategy.on_train_start", self._after_train_start),
            (trainer.strategy, "Strategy.on_train_end", self._after_train_end),
            (trainer.strategy, "Strategy.on_exception", self._unused.explain),
            (trainer.strategy, "Strategy.teardown", self._teardown),
        ]
        if self._adapter.transfer is not None or self._hooks.run_before_the_step:
            patches.append((trainer.precision_plugin, "Precision.convert_input", self._before_transfer))
        if self._hooks.see_the_batch:
            patches.append((trainer.strategy, "Strategy.batch_to_device", self._to_device))
        if self._hooks.see_gradients_first:
            patches.append((trainer.precision_plugin, "Precision.post_backward", self._before_backward_hooks))
        return patches

    def start(self) -> None:
        self._announce()
        self._show_skipped_steps(self._watcher.policy.counters.skipped_steps)
        self._watcher.start()
        sync_ranks(self._adapter, self._watcher, self._results)

    def state(self) -> dict[str, Any]:
        return state_of(self._watcher, self._results, self._first_step)

    def fingerprint(self) -> dict[str, Any] | None:
        return self._watcher.setup_checks.fingerprint()

    def pause(self) -> None:
        """The user's code between epochs gets its optimizers as they were, and may copy or pickle them."""
        self._is_in_batch = False
        self._optimizer_wrapper.close()
        self._watcher.pause()

    def finish(self) -> None:
        self._end()
        self._watcher.finish()
        self._recorder.close()
        self._announce()
        if verdict := self._watcher.setup_checks.verdict(self._results.findings):
            self._trainer.print(verdict)

    def interrupt(self, error: BaseException) -> None:
        """The loggers are finalized next. Checkpoints may still be written, so those stay watched until teardown."""
        note_device_assert(error, self._adapter.position(), self._watcher)
        self._end()
        self._recorder.close()

    def _end(self) -> None:
        self._is_in_batch, self._is_over = False, True
        self._optimizer_wrapper.close()
        self._watcher.abandon()

    def _validate(self, run: Callable[[], Any]) -> Any:
        if self._callback not in self._trainer.callbacks:
            return run()
        self.pause()
        with wrapped(self._trainer.strategy, "Strategy.validation_step", self._validation_step):
            result = run() if self._validation is None else self._validation.run(run)
        self._watcher.setup_checks.end_validation()
        self._announce()
        return result

    def _validation_step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        has_several_loaders = len(self._trainer.num_val_batches) > 1 and isinstance(arguments[-1], int)
        return self._watcher.setup_checks.validate(step, arguments, arguments[-1] if has_several_loaders else 0)

    def _after_train_start(self, hook: Callable[[], None]) -> None:
        hook()
        self._watcher.setup_checks.after_start_hooks()

    def _after_train_end(self, hook: Callable[[], None]) -> None:
        """A later ``on_train_end`` than ours may have given the model other weights, as weight averaging does."""
        hook()
        if self._is_over and self._watcher.has_dropped_steps:
            self._watcher.check_returned_model()

    def _teardown(self, teardown: Callable[[], None]) -> None:
        """A test or a validation that a hook runs in mid-fit tears the strategy down too."""
        if self._is_over or self._trainer.state.fn == "fit":
            self._undo.close()
        teardown()

    def _publish(self, summary: dict[str, float]) -> None:
        values = torch.tensor(list(summary.values()), dtype=torch.float64, device="cpu")
        self._trainer.callback_metrics.update(zip(summary, values.unbind(), strict=True))
        self._show_skipped_steps(summary[f"{SUMMARY}skipped_steps"])
        self._announce()

    def _show_skipped_steps(self, count: float) -> None:
        """The warnings grow rare and scroll away. The progress bar stays in sight."""
        if count:
            self._trainer.progress_bar_metrics["skipped_steps"] = int(count)

    def _on_note(self, note: Note) -> None:
        self._recorder.on_note(note)
        self._announce()

    def _announce(self) -> None:
        if self._trainer.is_global_zero:
            with self._failures.contained("pass the results to the parent process"):
                self._on_news()
