"""The private names of Lightning that we rely on. None has a public equivalent; a test fails when one moves."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning

from lightning_gradwatch.model.names import is_a

if TYPE_CHECKING:  # a checker finds every hook of the two in conflict
    _OtherCallback = object
else:
    _OtherCallback = pytorch_lightning.Callback


class BothCallbacks(lightning.pytorch.Callback, _OtherCallback):
    """Lightning ships under two names, each with its own classes. This serves the Trainers of both."""

    def __getstate__(self) -> dict[str, Any]:
        # Lightning sets these two on every callback, and they are methods of the model.
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}


def overrides(value: object, method: str) -> bool:
    """Whether a class outside Lightning's base classes, or the instance, defines the hook."""
    definers = (cls for cls in type(value).__mro__ if method in vars(cls))
    return method in vars(value) or next(definers).__name__ not in (
        "Callback",
        "DataHooks",
        "ModelHooks",
        "LightningModule",
    )


def logging_step(trainer: Any) -> int:
    """The x-axis of ``self.log``. With several optimizers, ``global_step`` runs ahead of it."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def optimizer_wrappers(trainer: Any) -> list[Any]:
    """What ``self.optimizers()`` gives the user. Their ``step`` advances ``global_step``."""
    return list(trainer.strategy._lightning_optimizers)


def after_batch(trainer: Any) -> tuple[Any, str]:
    """The method that logs a training batch's values, after every hook of that batch, and its owner."""
    return trainer._logger_connector, "update_train_step_metrics"


def validation_loop(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop


def set_progress(trainer: Any, global_step: int, epoch: int) -> None:
    """Make ``self.global_step`` and ``self.current_epoch`` read as they did in another process."""
    loop = trainer.fit_loop
    loop.epoch_progress.current.processed = loop.epoch_progress.current.completed = epoch
    loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = global_step
    loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = global_step


def fabric_module(module: Any) -> Any:
    """What a module from ``fabric.setup`` really calls."""
    return module._forward_module if is_a(module, "_FabricModule") else module


def fabric_optimizer(optimizer: Any) -> tuple[Any, Any]:
    """The optimizer inside one from ``fabric.setup``, and Fabric's strategy or ``None``."""
    return (optimizer.optimizer, optimizer._strategy) if is_a(optimizer, "_FabricOptimizer") else (optimizer, None)


def tensor_parallel_size(strategy: Any) -> int:
    return strategy.device_mesh["tensor_parallel"].size() if is_a(strategy, "ModelParallelStrategy") else 1
