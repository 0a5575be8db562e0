"""Runs a saved incident again."""

import logging
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from lightning_gradwatch.history.errors import describe_error, warn
from lightning_gradwatch.history.events import Origin
from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.integrations import internals
from lightning_gradwatch.integrations.lightning.adapter import TrainerAdapter
from lightning_gradwatch.integrations.loop.adapter import LoopAdapter
from lightning_gradwatch.origin import repro
from lightning_gradwatch.origin.batch_cache import Microbatch
from lightning_gradwatch.origin.invocation import Invocation, name_of
from lightning_gradwatch.origin.replay import Replayer
from lightning_gradwatch.runtime.modules import called_modules, device_of, is_a, require_module
from lightning_gradwatch.runtime.snapshots.untouched import untouched


def reproduce(
    path: str | os.PathLike[str], module: nn.Module, compute_loss: Callable[..., Any] | None = None
) -> Origin | None:
    """Run the step that an incident saved, and find its origin again. Nothing in the folder can run code.

    Args:
        path: The incident's ``repro`` folder.
        module: A module of the same class and shape, on the device to run on. It is left as it was.
        compute_loss: For a step of a plain loop, the function that ``watch.call`` was given, unless that was the
            module itself or its ``training_step``. It must use ``module``. For ``watch_trainer``, it is the Trainer's.

    Returns:
        The origin, or ``None`` if the step does not fail, as after a fix. An exception of the step that has no
        non-finite value behind it is raised.

    Raises:
        FileNotFoundError: If the folder is not a saved reproduction.
        ValueError: If it is damaged or of a newer format, the module does not fit the weights, or
            ``compute_loss`` is needed.
    """
    if path is None:
        raise ValueError("`path` is None. The incident's message says why nothing was saved.")
    folder = Path(path).expanduser()
    setting = repro.read_setting(folder)
    from_fabric = module if is_a(module, "_FabricModule") else None  # it casts the inputs, or turns autocast on
    module = called_modules(require_module(module))[""][-1]
    with untouched(module, device_of(module)), ExitStack() as undo:
        adapter: LoopAdapter | TrainerAdapter
        if setting.get("loop"):
            adapter, microbatches = _step_of_a_loop(folder, setting, module, from_fabric, compute_loss)
        elif compute_loss is not None:
            raise ValueError(f"{folder} holds a step of a Trainer, which runs `training_step`. Omit `compute_loss`.")
        else:
            adapter, microbatches = _step_of_a_trainer(folder, setting, module, undo)
        from_start = setting.get("bad_from_start", [])
        replayer = Replayer(
            module, device_of(module), adapter.replaying, from_start=from_start, transfer=adapter.transfer
        )
        try:
            trace = replayer.trace(microbatches)
        except Exception as error:
            if (trace := replayer.trace_failure(microbatches, error)) is None:
                raise
    return trace.origin if trace else None


def _step_of_a_loop(
    folder: Path,
    setting: dict[str, Any],
    module: nn.Module,
    from_fabric: nn.Module | None,
    compute_loss: Callable[..., Any] | None,
) -> tuple[LoopAdapter, list[Microbatch]]:
    """If the step called several functions, only the calls of ``compute_loss`` are run."""
    microbatches = repro.load_into(folder, module, setting["weights"])
    with repro.reading(folder):
        calls = [(each, Invocation.restored(each.arguments[1], module, from_fabric)) for each in microbatches]
        unsaved = {name for microbatch in microbatches for name in microbatch.arguments[1]["unsaved"].values()}
    if compute_loss is not None:
        calls = [(microbatch, call) for microbatch, call in calls if call.name == name_of(compute_loss)] or calls
        for _, call in calls:
            call.function = compute_loss
    if missing := dict.fromkeys(call.name for _, call in calls if call.function is None):
        raise ValueError(
            f"{folder} holds a step of a plain loop, whose loss came from {listing(missing)}. No code is saved, so "
            "pass that function as `compute_loss`."
        )
    if unsaved:
        warn(f"The arguments of the class {listing(sorted(unsaved))} were not saved, so `compute_loss` gets None.")
    if from_fabric is None and (precision := setting.get("precision", "32-true")) != "32-true":
        warn(f"The step ran under Fabric with the precision {precision!r}. Pass the module that `fabric.setup` gives.")
    adapter = LoopAdapter(module, [], None)
    adapter.has_fabric = from_fabric is not None
    adapter.losses = setting["accumulate_grad_batches"]
    return adapter, [microbatch.with_arguments(microbatch.arguments[0], call) for microbatch, call in calls]


def _step_of_a_trainer(
    folder: Path, setting: dict[str, Any], module: nn.Module, undo: ExitStack
) -> tuple[TrainerAdapter, list[Microbatch]]:
    if not is_a(module, "LightningModule"):
        raise TypeError(f"`module` must be a LightningModule, but got a {type(module).__name__}.")
    trainer = _idle_trainer(module, setting)
    _set_up_optimizers(trainer, setting, folder)
    microbatches = repro.load_into(folder, module, setting["weights"])
    if not setting["weights"]:
        trainer.precision_plugin.convert_module(module)
    return TrainerAdapter(trainer, undo), microbatches


def _idle_trainer(module: Any, setting: dict[str, Any]) -> Any:
    """A training step may ask its Trainer anything, so it gets a real one, which never fits."""
    namespace, device = internals.namespace_of(module), device_of(module)
    precision: dict[str, Any] = {"precision": setting["precision"]}
    if setting["precision"] == "16-mixed":  # on the CPU, that name alone would be turned into bfloat16
        precision = {"plugins": [namespace.plugins.MixedPrecision("16-mixed", device.type)]}
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.simplefilter("ignore")
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)  # its greeting
        trainer = namespace.Trainer(
            **internals.on_device(device),
            logger=namespace.loggers.logger.DummyLogger(),
            accumulate_grad_batches=setting["accumulate_grad_batches"],
            max_epochs=setting.get("max_epochs", 1000),  # format 1 has neither, and this is Lightning's default
            max_steps=setting.get("max_steps", -1),
            enable_checkpointing=False,
            enable_progress_bar=False,
            **precision,
        )
    trainer.strategy.connect(module)
    module.trainer = trainer
    internals.set_progress(trainer, setting["global_step"], setting["epoch"], setting.get("batches_per_epoch"))
    trainer.state.fn, trainer.training = namespace.trainer.states.TrainerFn.FITTING, True
    return trainer


def _set_up_optimizers(trainer: Any, setting: dict[str, Any], folder: Path) -> None:
    """They never step, but the training step may read their rates, or their schedules."""
    try:
        trainer.strategy.setup_optimizers(trainer)
    except Exception as error:
        if not trainer.lightning_module.automatic_optimization:
            raise
        warn(f"The step is run without optimizers, since configure_optimizers raised {describe_error(error)}.")
    with repro.reading(folder):
        for optimizer, rates in zip(trainer.optimizers, setting.get("rates", ()), strict=False):
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                group["lr"] = rate
    for config, steps in zip(trainer.lr_scheduler_configs, setting.get("schedule_steps", ()), strict=False):
        internals.set_schedule(config.scheduler, steps)
