"""Connects a Watcher to one call of ``Trainer.fit``."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.integrations import internals
from lightning_gradwatch.integrations.builder import build, meet
from lightning_gradwatch.integrations.crashes import lost_loss, survives
from lightning_gradwatch.integrations.gate import Gate
from lightning_gradwatch.integrations.lightning.deepspeed import DeepSpeedHost
from lightning_gradwatch.integrations.lightning.host import TrainerHost
from lightning_gradwatch.integrations.lightning.sampling import SampleListener
from lightning_gradwatch.integrations.lightning.unused import UnusedParameters
from lightning_gradwatch.integrations.lightning.validation import ValidationCheck
from lightning_gradwatch.model.modules import is_a
from lightning_gradwatch.model.nested import tensors_in
from lightning_gradwatch.model.patching import wrapped
from lightning_gradwatch.model.private import is_unscaled, write_counts
from lightning_gradwatch.outputs.results import Results
from lightning_gradwatch.records.options import Options
from lightning_gradwatch.records.problems import Failures
from lightning_gradwatch.records.row import Note
from lightning_gradwatch.records.stats import SUMMARY
from lightning_gradwatch.records.wording import listing
from lightning_gradwatch.state.untouched import is_untouchable
from lightning_gradwatch.watcher.judge import Request

STATE_FORMAT = 2


class Fit:
    """Turns one fit of a Trainer into the Watcher's calls.

    Lightning has no hooks around the training step, the update or every checkpoint, so this wraps them.

    The wrappers of a batch last for that batch only: users replace optimizers in mid-run, and the Tuner runs batches
    of its own with the callbacks taken away.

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
        self._trainer, self._module, self._results = trainer, trainer.lightning_module, results
        self._on_news, self._failures = on_news, Failures()
        self._undo, self._batch_undo = ExitStack(), ExitStack()
        host_class = DeepSpeedHost if is_a(trainer.strategy, "DeepSpeedStrategy") else TrainerHost
        self._host = host_class(trainer, self._undo, listener)
        self._first_step = state.get("next_step", 0)
        self._watcher, self._recorder = build(
            self._host, options, results, trainer.loggers, trainer.log_every_n_steps, self._undo, state, self._publish
        )
        self._undo.enter_context(wrapped(trainer.strategy, "Strategy.teardown", self._teardown))
        self._gate = Gate(self._admit, self._after_step, lambda: self._watcher.rollbacks.lr_factor)
        self._unused = UnusedParameters(trainer)
        check = ValidationCheck(self._host, options.explain, self._watcher.is_finite, self._on_note)
        self._validation = check if options.diagnose else None
        place = trainer.callbacks.index(callback) if callback in trainer.callbacks else len(trainer.callbacks)
        earlier, later = trainer.callbacks[:place], [*trainer.callbacks[place + 1 :], self._module]
        self._hooks_see_gradients_first = self._module.automatic_optimization and (
            any(internals.overrides(other, "on_before_optimizer_step") for other in earlier)
            or any(internals.overrides(other, "on_after_backward") for other in (*earlier, *later))
        )
        self._may_alter_gradients = (
            self._hooks_see_gradients_first
            or not self._module.automatic_optimization
            or internals.overrides(self._module, "configure_gradient_clipping")
            or any(internals.overrides(other, "on_before_optimizer_step") for other in later)
        )
        self._callback, self._is_over = callback, False
        patches: list[tuple[Any, str, Callable[..., Any]]] = [
            (internals.logger_connector(trainer), "LoggerConnector.update_train_step_metrics", self._after_batch),
            (internals.validation_loop(trainer), "EvaluationLoop.run", self._validate),
            (trainer, "Trainer.save_checkpoint", self._save_checkpoint),
            (trainer.strategy, "Strategy.save_checkpoint", self._write_checkpoint),
            (trainer.strategy, "Strategy.on_train_end", self._after_train_end),
            (trainer.strategy, "Strategy.on_exception", self._unused.explain),
        ]
        if self._host.transfer is not None or _runs_user_code_before_the_step(trainer, callback):
            patches.append((trainer.precision_plugin, "Precision.convert_input", self._before_transfer))
        self._transferred: tuple[list[Tensor], list[int]] | None = None
        if _hooks_see_the_batch(trainer, callback):
            patches.append((trainer.strategy, "Strategy.batch_to_device", self._to_device))
        if self._hooks_see_gradients_first:
            patches.append((trainer.precision_plugin, "Precision.post_backward", self._after_raw_backward))
        for patch in patches:
            self._undo.enter_context(wrapped(*patch))
        self._undo.callback(on_end)

    def start(self) -> None:
        self._announce()
        self._show_skipped_steps(self._watcher.policy.counters.skipped_steps)
        self._watcher.start()
        meet(self._host, self._watcher, self._results)

    def state(self) -> dict[str, Any]:
        return {
            "format": STATE_FORMAT,
            "next_step": self._watcher.next_step or self._first_step,
            "history": self._results.file,
            "run": self._results.run,
            "policy": self._watcher.policy.state(),
            "rollback": self._watcher.rollbacks.state(),
        }

    def begin_batch(self, batch_idx: int) -> None:
        self._batch_undo.close()
        self._host.batch_idx = batch_idx
        for name, around in (
            ("Strategy.on_train_batch_start", self._gate_optimizers),
            ("Strategy.training_step", self._training_step),
            ("Strategy.backward", self._backward),
        ):
            self._batch_undo.enter_context(wrapped(self._trainer.strategy, name, around))

    def after_backward(self) -> None:
        """Under manual optimization the user clips before the next hook fires, so this is the time to look."""
        if not self._module.automatic_optimization and self._host.gradients_are_ready():
            for index, optimizer in enumerate(self._host.optimizers()):
                if any(parameter.requires_grad for parameter in self._host.layout.parameters(optimizer)):
                    self._watcher.note_gradients(index, self._host.loss_scale())
            self._watcher.before_gradients_are_used()

    def _after_raw_backward(self, post_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The precision plugin calls ``on_after_backward`` from here."""
        if self._is_watched() and self._host.gradients_are_ready():
            self._watcher.note_raw_gradients(self._host.loss_scale())
        return post_backward(*args, **kwargs)

    def before_clipping(self, optimizer: Any) -> None:
        if self._module.automatic_optimization and self._host.gradients_are_ready():
            self._watcher.note_gradients(0, self._remaining_scale(optimizer))

    def end_batch(self) -> None:
        self._batch_undo.close()
        self._watcher.end_forward()
        if self._host.step_is_over():
            self._watcher.close_step()
        else:
            self._watcher.keep_good_statistics()

    def end_epoch(self) -> None:
        self._watcher.pause()

    def finish(self) -> None:
        self._is_over = True
        self._batch_undo.close()
        self._watcher.abandon()
        self._watcher.finish()
        self._recorder.close()
        self._announce()
        if verdict := self._watcher.inspection.verdict(self._results.findings):
            self._trainer.print(verdict)

    def interrupt(self) -> None:
        """The loggers are finalized next. Checkpoints may still be written, so those stay watched until teardown."""
        self._is_over = True
        self._batch_undo.close()
        self._watcher.abandon()
        self._recorder.close()

    def _teardown(self, teardown: Callable[[], None]) -> None:
        """A test or a validation that a hook runs in mid-fit tears the strategy down too."""
        if self._is_over or self._trainer.state.fn == "fit":
            self._batch_undo.close()
            self._undo.close()
        teardown()

    def _is_watched(self) -> bool:
        """False while the Tuner runs batches of its own."""
        return self._callback in self._trainer.callbacks

    def _before_transfer(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self._trainer.training and self._is_watched() and not is_untouchable():
            self._watcher.begin_batch(batch)
        return convert(batch)

    def _to_device(self, to_device: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = to_device(*args, **kwargs)
        if self._trainer.training and not is_untouchable():
            tensors = tensors_in(batch, objects=True)
            self._transferred = tensors, write_counts(tensors)
        return batch

    def _note_changes(self, batch: Any) -> None:
        """Whether a hook has replaced a tensor of the batch, or written to one, since it reached the device."""
        if self._transferred is not None:
            (before, counts), self._transferred = self._transferred, None
            is_same = list(map(id, tensors_in(batch, objects=True))) == list(map(id, before))
            self._host.batch_was_changed = not is_same or write_counts(before) != counts

    def _after_batch(self, log: Callable[[], None]) -> None:
        is_over = self._is_watched() and self._watcher.end_batch()
        log()
        if is_over:
            self._host.after_logging()
            if self._trainer.is_last_batch:
                self._watcher.pause()

    def _validate(self, run: Callable[[], Any]) -> Any:
        if not self._is_watched():
            return run()
        self._watcher.pause()
        with wrapped(self._trainer.strategy, "Strategy.validation_step", self._watcher.inspection.validate):
            return run() if self._validation is None else self._validation.run(run)

    def _gate_optimizers(self, hook: Callable[..., None], *args: Any) -> None:
        """The strategy's hook is the last before the step, so the module has had its chance to replace them."""
        hook(*args)
        self._gate.install(self._batch_undo, self._host.optimizers(), self._host.scaler)

    def _training_step(self, training_step: Callable[..., Any], *arguments: Any) -> Any:
        self._note_changes(arguments[0])
        self._watcher.begin_forward(arguments if self._host.gets_batch else None)
        try:
            output = training_step(*arguments)
        except Exception as error:
            if not survives(error, self._watcher):
                self._watcher.end_forward()  # Lightning takes a StopIteration for the end of the epoch, and goes on
                raise
            output = lost_loss(self._module) if self._module.automatic_optimization else None
        if internals.skips_backward(self._trainer):
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if isinstance(loss, Tensor):
                self._watcher.note_loss(loss.detach() / self._trainer.accumulate_grad_batches)
        if output is None or not self._module.automatic_optimization:
            self._watcher.end_forward()
        return output

    @torch.compiler.disable
    def _backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._watcher.note_loss(loss)
        with self._watcher.backward(loss):
            result = backward(loss, *args, **kwargs)
        if self._module.automatic_optimization:
            self._watcher.end_forward()
        return result

    def _remaining_scale(self, optimizer: Any) -> Tensor | None:
        scaler = self._host.scaler
        return None if scaler is not None and is_unscaled(scaler, optimizer) else self._host.loss_scale()

    def _admit(self, index: int, scaled: bool, skips_overflow: Callable[[], bool]) -> bool:
        self._unused.look()
        clipped = bool(self._trainer.gradient_clip_val)
        if self._host.step_unscales_and_clips:
            scaled, clipped, skips_overflow = True, False, lambda: True
        scale = self._host.loss_scale() if scaled else None
        admitted = self._watcher.admit(Request(index, scale, skips_overflow, clipped, self._may_alter_gradients))
        if not admitted:
            self._host.after_refusal()
        return admitted

    def _after_step(self, index: int, asked: bool) -> None:
        if not asked:
            name = type(self._host.optimizers()[index]).__name__
            self._failures.report(f"guard the steps of {name}", "its `step` does not call the closure that it is given")
        self._watcher.note_update(index)

    def _publish(self, summary: dict[str, float]) -> None:
        values = {key: torch.tensor(value, dtype=torch.float64) for key, value in summary.items()}
        self._trainer.callback_metrics.update(values)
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

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """``on_save_checkpoint`` would miss the checkpoints that hold only weights."""
        if not self._trainer.interrupted:
            self._watcher.protect_buffers()
            self._watcher.check_state()
        elif not self._watcher.is_clean():  # raising here would replace the exception that is under way
            self._recorder.tell("The checkpoint was not written, because the model holds non-finite values.")
            return
        self._recorder.flush()
        save(*args, **kwargs)

    def _write_checkpoint(self, write: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        """Every hook has added its part by now, as weight averaging adds the weights that count."""
        if not self._trainer.interrupted:
            self._watcher.check_checkpoint(checkpoint)
        elif spoiled := self._watcher.spoiled_in(checkpoint):
            names = listing(poison.name for poison in spoiled)
            self._recorder.tell(f"The checkpoint was not written, because it holds non-finite values in {names}.")
            return
        write(checkpoint, *args, **kwargs)

    def _after_train_end(self, hook: Callable[[], None]) -> None:
        """A later ``on_train_end`` than ours may have given the model other weights, as weight averaging does."""
        hook()
        if self._is_over and self._watcher.has_dropped_steps:
            self._watcher.check_returned_model()


def _hooks_see_the_batch(trainer: Any, callback: object) -> bool:
    owners = (owner for owner in (trainer.lightning_module, *trainer.callbacks) if owner is not callback)
    return any(internals.overrides(owner, "on_train_batch_start") for owner in owners)


def _runs_user_code_before_the_step(trainer: Any, callback: object) -> bool:
    # An optimizer's step begins before the closure that runs the training step.
    has_own_optimizer = any(not type(own).__module__.startswith("torch.optim.") for own in trainer.optimizers)
    has_own_step = internals.overrides(trainer.lightning_module, "optimizer_step")
    return has_own_optimizer or has_own_step or _hooks_see_the_batch(trainer, callback)
