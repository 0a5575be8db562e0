"""A Lightning Trainer, as the core sees it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from lightning_gradwatch.history.row import Position
from lightning_gradwatch.integrations import internals
from lightning_gradwatch.integrations.internals import overrides
from lightning_gradwatch.integrations.sampling import SampleListener
from lightning_gradwatch.runtime.adapter import NoReplay, Plan, Replay, Rerun, Samples
from lightning_gradwatch.runtime.distributed import Ranks
from lightning_gradwatch.runtime.layout import Layout, is_sharded, layout_of
from lightning_gradwatch.runtime.modules import active_scaler, is_a, scale_of
from lightning_gradwatch.runtime.patching import replaced, silenced
from lightning_gradwatch.runtime.snapshots.attributes import optimizer_attributes
from lightning_gradwatch.runtime.snapshots.values import Part

_TOTALS = ("value", "cumulated_batch_size")

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class UserHooks(NamedTuple):
    """What the module and the other callbacks do around a step.

    Attributes:
        see_the_batch: Whether one has ``on_train_batch_start``.
        run_before_the_step: Whether any of their code may write to the model before the training step.
        see_gradients_first: Whether one gets the gradients before our ``on_before_optimizer_step`` does.
        may_alter_gradients: Whether one gets them at all.
    """

    see_the_batch: bool
    run_before_the_step: bool
    see_gradients_first: bool
    may_alter_gradients: bool

    @classmethod
    def of(cls, trainer: Any, callback: object) -> "UserHooks":
        module, callbacks = trainer.lightning_module, trainer.callbacks
        place = callbacks.index(callback) if callback in callbacks else len(callbacks)
        earlier, later = callbacks[:place], [*callbacks[place + 1 :], module]

        def have(owners: list[Any], hook: str) -> bool:
            return any(overrides(owner, hook) for owner in owners)

        see_the_batch = have(earlier + later, "on_train_batch_start")
        # An optimizer's step begins before the closure that runs the training step.
        has_own_optimizer = any(not type(own).__module__.startswith("torch.optim.") for own in trainer.optimizers)
        run_before_the_step = see_the_batch or has_own_optimizer or have([module], "optimizer_step")
        come_first = have(earlier, "on_before_optimizer_step") or have(earlier + later, "on_after_backward")
        come_later = have(later, "on_before_optimizer_step") or have([module], "configure_gradient_clipping")
        is_automatic = module.automatic_optimization
        return cls(
            see_the_batch,
            run_before_the_step,
            see_gradients_first=is_automatic and come_first,
            may_alter_gradients=come_first or come_later or not is_automatic,
        )


class LoggedValues:
    """The running values of ``self.log``.

    Lightning replaces these tensors and never writes to them, so nothing has to be copied.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._kept = {key: vars(result).copy() for key, result in self._results.items()}
        connector = trainer._logger_connector
        self._shown = [(shown, dict(shown)) for shown in (connector._callback_metrics, connector._progress_bar_metrics)]

    def restore(self) -> None:
        """Take the step out of every epoch's total. Its own values stay, for the loggers."""
        for key, result in self._results.items():
            result._computed = None
            if result.is_tensor and result.meta.on_epoch:
                before = self._kept.get(key, result._defaults)
                for name in filter(before.__contains__, _TOTALS):
                    setattr(result, name, before[name].to(getattr(result, name).device, copy=True))

    def show_earlier_values(self) -> None:
        """Once the loggers have the step's own values, let those who monitor them see the last good step's."""
        for key, result in self._results.items():
            before = self._kept.get(key, {"has_reset": True})
            if before["has_reset"] and not result.has_reset:
                self._withdraw(result)
            elif isinstance(earlier := before.get("_forward_cache"), torch.Tensor):
                result._forward_cache = earlier
        self._trainer._logger_connector._callback_metrics.update(self._results.metrics(on_step=True)["callback"])

    def _withdraw(self, result: Any) -> None:
        """In this epoch, only the dropped step has logged it. Its mean would be 0 over 0."""
        result.has_reset, result._forward_cache = True, None
        for shown, before in self._shown:
            for name in self._results._forked_name(result, on_step=True):
                shown.pop(name, None)
                shown.update({name: before[name]} if name in before else {})


class TrainerAdapter:
    """The adapter for every strategy that leaves the gradients on the parameters.

    Args:
        trainer: A Trainer of either namespace, with its model set up.
        undo: Takes what must be put back when the fit ends.
        listener: Knows the indices of the batches.
    """

    sees_batches = True
    scaler: Any
    cannot_roll_back: str | None = None
    step_unscales_and_clips = False
    """Whether that happens inside ``optimizer.step``, which then also skips an overflow by itself."""

    def __init__(self, trainer: Any, undo: ExitStack, listener: SampleListener | None = None) -> None:
        self.trainer, self._undo, self._listener = trainer, undo, listener
        self.batch_was_changed = False
        """Whether ``on_train_batch_start`` has changed the present batch."""
        self.module = trainer.lightning_module
        self.step_is_a_call = trainer.strategy.model is not self.module
        self.is_dev_run = bool(trainer.fast_dev_run)
        self.batch_idx = 0
        self.shows_forward_writes = not is_sharded(self.module)
        self._logged: list[LoggedValues] = []
        device = trainer.strategy.root_device
        ranks = Ranks(device)
        if trainer.world_size > 1 and dist.is_initialized():
            ranks = Ranks.of_process_group(device, internals.tensor_parallel_size(trainer.strategy))
        self.layout: Layout = layout_of(self.module, ranks)
        self.gets_batch = not internals.takes_iterator(self.module.training_step)
        self._strategy = trainer.strategy
        self.begin_batch()
        owners = [owner for owner in (self.module, trainer.datamodule) if owner is not None]
        has_hooks = any(internals.overrides(owner, name) for owner in owners for name in _TRANSFER_HOOKS)
        self.transfer: Callable[[Any], Any] | None = partial(internals.transfer, trainer) if has_hooks else None
        self.replay: Replay | NoReplay = self.replaying
        if not self.gets_batch:
            self.replay = NoReplay("a training_step that takes `dataloader_iter` has no batch that could be replayed")
        elif is_sharded(self.module) and self.manual_accumulation:
            self.replay = NoReplay("a sharded model is not replayed under manual optimization")

    def begin_batch(self) -> None:
        """Look up what the user may have changed since the last one, once for the whole batch."""
        self.manual_accumulation = not self.module.automatic_optimization
        self.skips_backward = internals.skips_backward(self.trainer)
        self.scaler = next(iter(self._scalers()), None)

    def _scalers(self) -> list[Any]:
        scaler = getattr(self._strategy.precision_plugin, "scaler", None)
        found = [] if scaler is None else [scaler]
        if scaler is None and self.manual_accumulation:  # then some people bring their own
            found = [value for value in vars(self.module).values() if isinstance(value, torch.amp.GradScaler)]
        return list(filter(active_scaler, found))

    def limits(self) -> Iterator[str]:
        """What cannot work in this run, to be said at its start."""
        if len(self._scalers()) > 1:
            yield "The module has several GradScalers. All gradients are reported as if the first had scaled them."
        if self.trainer.world_size > self.layout.ranks.size:
            yield (
                f"{type(self.trainer.strategy).__name__} does not use torch.distributed, so each process is measured "
                "and guarded on its own, and a step that only one of them drops makes the replicas differ."
            )
        if any("_flat_param" in name for name, _ in self.module.named_parameters()):
            yield (
                "With use_orig_params=False, FSDP shows only flat parameters, so gradients and weights are measured "
                "for each FSDP unit and not for each layer."
            )

    def position(self) -> Position:
        return Position(internals.logging_step(self.trainer), self.trainer.current_epoch, self.batch_idx)

    def plan(self) -> Plan:
        trainer = self.trainer
        per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        steps = trainer.estimated_stepping_batches
        steps = int(steps) if 0 < steps < math.inf else None
        epochs = math.ceil(steps / math.ceil(per_epoch)) if steps and 0 < per_epoch < math.inf else None
        configs = [] if self.manual_accumulation else trainer.lr_scheduler_configs  # then the user steps them
        return Plan(steps, epochs, [(config.scheduler, config.interval) for config in configs])

    def samples(self) -> Samples | None:
        if self._listener is None or (latest := self._listener.latest(self.trainer)) is None:
            return None
        may_be_reordered = self.transfer is not None or self.batch_was_changed
        return Samples(*latest, partial(internals.transfer, self.trainer), may_be_reordered)

    def optimizers(self) -> Sequence[Any]:
        return self._strategy.optimizers

    def loss_scale(self) -> Tensor | None:
        return self.scaler and scale_of(self.scaler, self.layout.ranks.device)

    def gradients_are_ready(self) -> bool:
        """Whether ``on_before_optimizer_step`` is firing for a real step."""
        return True

    def step_is_over(self) -> bool:
        return not internals.is_accumulating(self.trainer)

    def after_refusal(self) -> None:
        """Tidy up after an optimizer step that was left out."""

    def stop(self) -> None:
        loop = self.trainer.fit_loop
        self.trainer.should_stop = True
        # Either minimum would override it.
        self._undo.enter_context(replaced(loop, "FitLoop.min_epochs", 0))
        self._undo.enter_context(replaced(loop.epoch_loop, "TrainingEpochLoop.min_steps", None))

    def setting(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "precision": str(trainer.precision),
            "global_step": trainer.global_step,
            "epoch": trainer.current_epoch,
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "max_epochs": trainer.max_epochs,
            "max_steps": trainer.max_steps,
            "batches_per_epoch": trainer.num_training_batches if math.isfinite(trainer.num_training_batches) else None,
            "rates": [[float(group.get("lr") or 0) for group in each.param_groups] for each in trainer.optimizers],
            "schedule_steps": [getattr(c.scheduler, "last_epoch", None) for c in trainer.lr_scheduler_configs],
        }

    def callbacks(self) -> Sequence[Any]:
        return list(self.trainer.callbacks)

    def logged_values(self) -> Sequence[Part]:
        self._logged.append(LoggedValues(self.trainer))
        return self._logged[-1:]

    def after_logging(self, was_dropped: bool) -> None:
        """The loggers have the values of a step's last batch."""
        logged, self._logged = self._logged, []
        if was_dropped and logged:
            logged[0].show_earlier_values()

    @contextmanager
    def replaying(self) -> Iterator[Rerun]:
        trainer = self.trainer
        with ExitStack() as undo:
            undo.callback(optimizer_attributes(trainer.optimizers).restore)
            undo.enter_context(silenced(self.module, "LightningModule.log"))
            undo.enter_context(silenced(self.module, "LightningModule.log_dict"))
            undo.enter_context(silenced(trainer, "Trainer.save_checkpoint"))
            undo.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            for optimizer in (*internals.optimizer_wrappers(trainer), *trainer.optimizers):
                undo.enter_context(replaced(optimizer, "Optimizer.step", _only_the_closure))
            for config in trainer.lr_scheduler_configs:
                undo.enter_context(silenced(config.scheduler, "LRScheduler.step"))
            if self.scaler is not None:  # it then passes everything through, and keeps its state
                undo.enter_context(replaced(self.scaler, "GradScaler.scale", lambda loss: loss))
                undo.enter_context(replaced(self.scaler, "GradScaler.step", lambda optimizer, **_: optimizer.step()))
                undo.enter_context(silenced(self.scaler, "GradScaler.unscale_"))
                undo.enter_context(silenced(self.scaler, "GradScaler.update"))
            yield self._rerun

    def _rerun(self, arguments: tuple[Any, ...], backward: Callable[..., None]) -> None:
        def manual_backward(loss: Tensor, _optimizer: Any, *args: Any, **kwargs: Any) -> None:
            backward(loss, *args, **kwargs)

        strategy = self.trainer.strategy
        with replaced(strategy, "Strategy.backward", manual_backward):
            if is_a(strategy.model, "FullyShardedDataParallel"):  # whose outermost wrapper is around the module
                output = type(strategy).training_step(strategy, *arguments)
            else:  # past DDP, which would wait for the other ranks' gradients
                with strategy.precision_plugin.train_step_context():
                    output = self.module.training_step(*arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self.module.automatic_optimization and loss is not None:
            backward(loss / self.trainer.accumulate_grad_batches)


def _only_the_closure(closure: Callable[[], Any] | None = None, **_: Any) -> Any:
    return closure and closure()
