"""Private names of Lightning that have no public equivalent. A test fails when one moves."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

import lightning.fabric.wrappers
import lightning.pytorch
import lightning_fabric.wrappers
import pytorch_lightning
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from lightning_gradwatch.runtime.modules import is_a
from lightning_gradwatch.runtime.patching import replaced

if TYPE_CHECKING:  # a checker finds every hook of the two in conflict
    _OtherCallback = object
else:
    _OtherCallback = pytorch_lightning.Callback

# Lightning sets these on every callback at the start of a run.
_METHODS_OF_THE_MODULE = ("log", "log_dict")


class BothCallbacks(lightning.pytorch.Callback, _OtherCallback):
    """Lightning ships under two names, each with its own classes. This serves the Trainers of both."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _METHODS_OF_THE_MODULE}

    def forget_module(self) -> None:
        for name in _METHODS_OF_THE_MODULE:
            vars(self).pop(name, None)


def overrides(value: object, method: str) -> bool:
    """Whether the hook comes from anywhere but Lightning's base classes. A proxy's comes from no class at all."""
    definer = next((cls.__name__ for cls in type(value).__mro__ if method in vars(cls)), None)
    is_lightnings = definer in ("Callback", "DataHooks", "ModelHooks", "LightningModule")
    return not is_lightnings or method in getattr(value, "__dict__", ())


def ends_fit(error: BaseException) -> bool:
    """Whether it came out of ``fit``, and not only out of a test or a validation that a hook ran in mid-fit."""
    return any(frame.f_code.co_name == "_fit_impl" for frame, _ in walk_tb(error.__traceback__))


def logging_step(trainer: Any) -> int:
    """The x-axis of ``self.log``. With several optimizers, ``global_step`` runs ahead of it."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def skips_backward(trainer: Any) -> bool:
    """True in SWA's last pass, which runs the training step only for the norm layers' statistics."""
    return bool(trainer.fit_loop._skip_backward)


def optimizer_wrappers(trainer: Any) -> list[Any]:
    """What ``self.optimizers()`` gives the user. Their ``step`` advances ``global_step``."""
    return list(trainer.strategy._lightning_optimizers)


def logger_connector(trainer: Any) -> Any:
    """Its ``update_train_step_metrics`` logs a training batch's values, after every hook of that batch."""
    return trainer._logger_connector


def validation_loop(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop


def validation_batch(trainer: Any) -> int:
    return int(validation_loop(trainer).batch_progress.current.ready) - 1


def validation_numbers(trainer: Any) -> Iterator[tuple[str, Tensor]]:
    """What ``validation_step`` has logged in this run of the loop as plain numbers, each summed up so far."""
    for result in validation_loop(trainer)._results.values():
        if result.is_tensor and result.meta.fx == "validation_step" and not result.has_reset:
            yield result.meta.name, result.value


def validation_results(trainer: Any) -> dict[str, Tensor]:
    """The part of ``callback_metrics`` that validation logs. Asking the Trainer would compute the training's too."""
    names = tuple(result.meta.name for result in validation_loop(trainer)._results.values())
    values = trainer._logger_connector._callback_metrics
    return {key: value for key, value in values.items() if key.startswith(names) and value.numel() == 1}


def takes_iterator(step: Callable[..., Any]) -> bool:
    return "dataloader_iter" in inspect.signature(step).parameters


def transfer(trainer: Any, batch: Any) -> Any:
    """What the training loop does to a batch between the loader and the step."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def set_progress(trainer: Any, global_step: int, epoch: int, batches_per_epoch: int | None) -> None:
    """Make ``global_step``, ``current_epoch`` and ``estimated_stepping_batches`` read as in another process."""
    loop = trainer.fit_loop
    trainer._data_connector.attach_datamodule(trainer.lightning_module, None)  # it chooses whose batch hooks run
    loop.max_batches = math.inf if batches_per_epoch is None else batches_per_epoch
    loop._combined_loader = CombinedLoader([[]])  # without one, the Trainer would ask the module for its data
    loop.epoch_progress.current.processed = loop.epoch_progress.current.completed = epoch
    loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = global_step
    loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = global_step


def set_schedule(scheduler: Any, steps: int | None) -> None:
    """Make a scheduler read as it did after so many steps. Its optimizer already has the rates."""
    scheduler.last_epoch, scheduler._last_lr = steps, [group.get("lr") for group in scheduler.optimizer.param_groups]


def fabric_module(module: Any) -> Any:
    """What a module from ``fabric.setup`` really calls."""
    return module._forward_module if is_a(module, "_FabricModule") else module


def fabric_optimizer(optimizer: Any) -> tuple[Any, Any]:
    """The optimizer inside one from ``fabric.setup``, and Fabric's strategy or ``None``."""
    return (optimizer.optimizer, optimizer._strategy) if is_a(optimizer, "_FabricOptimizer") else (optimizer, None)


@contextmanager
def as_if_in_fabric_backward() -> Iterator[None]:
    """Fabric raises in a backward that it did not start."""
    with ExitStack() as undo:
        for namespace in (lightning.fabric, lightning_fabric):
            undo.enter_context(replaced(namespace.wrappers, "fabric.wrappers._in_fabric_backward", True))
        yield


def tensor_parallel_size(strategy: Any) -> int:
    return strategy.device_mesh["tensor_parallel"].size() if is_a(strategy, "ModelParallelStrategy") else 1


def namespace_of(module: object) -> Any:
    return pytorch_lightning if isinstance(module, pytorch_lightning.LightningModule) else lightning.pytorch


def on_device(device: torch.device) -> dict[str, Any]:
    """The arguments that make a Trainer use it."""
    return {"accelerator": device.type, "devices": [device.index] if device.type == "cuda" else 1}


def lift_limits(trainer: Any, epochs: int) -> None:
    """Let a ``fast_dev_run`` go through a short loader several times, however many optimizers step in a batch."""
    trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = epochs, -1
