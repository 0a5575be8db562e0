"""Replaces attributes of torch, Lightning or the user's objects for a while.

``PATCHES`` has each with its lifetime and its reason, under the name ``"Owner.attribute"``, and one without a row is
refused. Patches of one attribute may end in any order.
"""

from collections.abc import Callable
from enum import Enum
from functools import partial, wraps
from types import MethodType, ModuleType
from typing import Any, NamedTuple

_MISSING = object()

active: list["Patch"] = []
"""The patches that are in place, oldest first."""


class Lifetime(Enum):
    """The longest that a patch stays in place."""

    OWNER = "as long as its owner lives"
    RUN = "a fit, a call of train(), or the block of watch_loop"
    VALIDATION = "one run of the validation loop"
    STEP = "one step"
    RERUN = "a replay or an extra pass"
    CALL = "one call"


class Row(NamedTuple):
    lifetime: Lifetime
    reason: str


OWNER, RUN, VALIDATION, STEP, RERUN, CALL = Lifetime

PATCHES = {
    # Lightning has no hook at these places.
    "Strategy.teardown": Row(RUN, "It is the only call that ends a fit after an error too."),
    "Strategy.on_exception": Row(RUN, "It rewrites DDP's error, to which we add the unused parameters."),
    "Strategy.on_train_batch_start": Row(RUN, "It is the last hook that may replace an optimizer."),
    "Strategy.training_step": Row(RUN, "To keep the batch, and to see an exception."),
    "Strategy.backward": Row(RUN, "To get the loss without its scale. A replay takes the gradients itself."),
    "Strategy.validation_step": Row(VALIDATION, "To keep the batch, and to see dropout and the losses."),
    "Precision.convert_input": Row(RUN, "It comes before the first of the user's hooks for a batch."),
    "Strategy.batch_to_device": Row(RUN, "To tell whether `on_train_batch_start` changes the batch."),
    "Precision.post_backward": Row(RUN, "To see the gradients before a hook that may mend them."),
    "LoggerConnector.update_train_step_metrics": Row(RUN, "It comes after the last of them."),
    "EvaluationLoop.run": Row(RUN, "To check buffers before the first hook of validation, and results after the last."),
    "EvaluationLoop.on_run_end": Row(VALIDATION, "To replay a batch before a hook swaps the weights or the mode."),
    "Trainer.save_checkpoint": Row(RUN, "`on_save_checkpoint` misses the checkpoints that hold only weights."),
    "Strategy.save_checkpoint": Row(RUN, "To check what is about to be written, after every hook has added to it."),
    "Strategy.on_train_start": Row(RUN, "To hold a resumed run against its checkpoint after the user's hooks."),
    "Strategy.on_train_end": Row(RUN, "To check the model after the last hook that may change it."),
    "FitLoop.min_epochs": Row(RUN, 'It would override on_nonfinite="stop".'),
    "TrainingEpochLoop.min_steps": Row(RUN, 'It would override on_nonfinite="stop".'),
    # Nor has a Hugging Face Trainer.
    "Trainer.train": Row(OWNER, "A callback is not given its Trainer, nor told of an exception."),
    "Trainer.training_step": Row(RUN, "To get the loss as the Trainer adds it up, and the gradients before clipping."),
    "Trainer.compute_loss": Row(RUN, "To keep the batch, and to see an exception."),
    "Accelerator.backward": Row(RUN, "To get the loss's graph."),
    "Trainer._maybe_log_save_evaluate": Row(RUN, "To take a dropped step out of the loss that it logs."),
    "Trainer.evaluation_loop": Row(RUN, "To check the buffers before it, and the validation skill after it."),
    "Trainer.prediction_step": Row(VALIDATION, "To see dropout and the losses."),
    "Trainer._save_checkpoint": Row(RUN, "`on_save` comes when the checkpoint has been written."),
    # Nor has torch.
    "Optimizer.step": Row(RUN, "Leaving the call out is the one way to skip that holds for every optimizer."),
    "GradScaler.step": Row(RUN, "To judge the gradients before the scaler does."),
    "Optimizer.add_param_group": Row(RUN, "To learn of an optimizer that the loop makes in mid-run."),
    "GradScaler.scale": Row(RUN, "To find the scaler of a loop that did not pass it. A replay runs unscaled."),
    "torch.autograd.backward": Row(RUN, "To see the backward passes of a plain loop."),
    "_BaseDataLoaderIter._next_index": Row(RUN, "To learn a batch's indices without touching the sampler."),
    "torch.jit._recursive.create_script_module": Row(RUN, "TorchScript would compile our forward hooks."),
    "VariableBuilder.wrap_module": Row(RUN, "To know the modules that a compiled function calls."),
    "torch._C._autograd._push_saved_tensors_default_hooks": Row(RUN, "Older torch hides a node's unpack hook."),
    "torch.overrides.has_torch_function": Row(STEP, "Under a function mode, attention would leave its fused kernel."),
    # The first step runs in anomaly mode without its checks, so that each autograd node knows its line.
    "torch.fx.traceback.format_stack": Row(STEP, "To keep one line with a node, and not a whole stack."),
    "torch.set_anomaly_enabled": Row(STEP, "To keep the user's setting apart from ours."),
    "torch.is_anomaly_enabled": Row(STEP, "To show the user their own setting."),
    "torch.is_anomaly_check_nan_enabled": Row(STEP, "To show the user their own setting."),
    # A step that is run again must leave no trace.
    "LightningModule.log": Row(RERUN, "Nothing is logged twice."),
    "LightningModule.log_dict": Row(RERUN, "Nothing is logged twice."),
    "LRScheduler.step": Row(RERUN, "The schedule does not advance."),
    "GradScaler.unscale_": Row(RERUN, "The scaler keeps its state."),
    "GradScaler.update": Row(RERUN, "The scaler keeps its state."),
    "DistributedDataParallel.forward": Row(RERUN, "It would wait for the other ranks."),
    "fabric.wrappers._in_fabric_backward": Row(RERUN, "Fabric raises in a backward that it did not start."),
    "torch.utils.checkpoint.CheckpointFunction": Row(RERUN, "Reentrant checkpointing refuses `autograd.grad`."),
    "torch.nn.functional.batch_norm": Row(RERUN, "Batch statistics would pass for samples that mix."),
    "SyncBatchNorm.training": Row(RERUN, "Batch statistics would pass for samples that mix."),
    # ZeRO clears its gradients only in a step that it takes for an overflow.
    "ZeroOptimizer.check_overflow": Row(CALL, "To report an overflow in stages 1 and 2."),
    "ZeroOptimizer.check_grad_overflow": Row(CALL, "To have that asked in float32 too."),
    "ZeroOptimizer._overflow_check_and_loss_scale_update": Row(CALL, "To report an overflow in stage 3."),
    "ZeroOptimizer._update_scale": Row(CALL, "The loss scale stays."),
}


class Patch:
    """One attribute that is replaced for the length of a ``with`` block.

    If someone else has replaced it again by the end, theirs stays.
    """

    def __init__(self, owner: object, target: str, value: object) -> None:
        if target not in PATCHES:
            raise LookupError(f"{target} has no row in the table of patches.")
        self.owner, self.target, self.value = owner, target, value
        self.name = target.rpartition(".")[2]
        self.shadowed: object = _MISSING
        self.original: Any = None
        """What the attribute gives without this patch."""

    def __enter__(self) -> None:
        self.shadowed = vars(self.owner).get(self.name, _MISSING)
        self.original = getattr(self.owner, self.name, None)
        active.append(self)
        self._write(self.value)

    def __exit__(self, *_: object) -> None:
        later = active[active.index(self) + 1 :]
        active.remove(self)
        for patch in later:
            if patch.owner is self.owner and patch.name == self.name and patch.shadowed is self.value:
                patch.shadowed, patch.original = self.shadowed, self.original
                return
        if vars(self.owner).get(self.name, _MISSING) is self.value:
            self._write(self.shadowed)

    def _write(self, value: object) -> None:
        if isinstance(self.owner, type):
            setattr(self.owner, self.name, value)
        elif value is _MISSING:
            del vars(self.owner)[self.name]
        else:
            vars(self.owner)[self.name] = value


class _Wrapper(Patch):
    def __init__(self, owner: object, target: str, around: Callable[..., Any]) -> None:
        super().__init__(owner, target, None)
        self._around: Callable[..., Any] | None = around
        original = getattr(owner, self.name)

        def function(*args: Any, **kwargs: Any) -> Any:
            if self._around is None:
                return self.original(*args, **kwargs)
            return self._around(self.original, *args, **kwargs)

        def method(_: object, *args: Any, **kwargs: Any) -> Any:
            if self._around is None:
                return self.original(*args, **kwargs)
            return self._around(self.original, *args, **kwargs)

        if isinstance(owner, type | ModuleType):
            self.value = wraps(original)(function)
        else:  # schedulers look for their mark on `optimizer.step`, and wrap it themselves if it is a bound method
            self.value = MethodType(wraps(getattr(original, "__func__", original))(method), owner)

    def __exit__(self, *_: object) -> None:
        self._around = None  # whoever wrapped our wrapper still calls it
        super().__exit__()


class Patches:
    """Patches that stay for many steps. Each step checks that no one has taken them off or covered them."""

    def __init__(self) -> None:
        self._patches: list[Patch] = []

    def add(self, patch: Patch) -> None:
        self._patches.append(patch)
        patch.__enter__()

    def are_in_place(self) -> bool:
        for patch in self._patches:
            top = vars(patch.owner).get(patch.name)
            if top is not patch.value and not any(top is other.value for other in active):  # another watch's
                return False
        return bool(self._patches)

    def close(self) -> None:
        while self._patches:
            self._patches.pop().__exit__()


def replaced(owner: object, target: str, value: object) -> Patch:
    """Give the attribute another value."""
    return Patch(owner, target, value)


def wrapped(owner: object, target: str, around: Callable[..., Any]) -> Patch:
    """Route calls through ``around(original, *args, **kwargs)``. For a class, the instance is the first of ``args``."""
    return _Wrapper(owner, target, around)


def wrap_for_good(owner: object, target: str, around: Callable[..., Any]) -> None:
    """Route a method's calls through ``around(owner, original, *args, **kwargs)``. Only the owner holds the wrapper."""
    if PATCHES[target].lifetime is not OWNER:
        raise LookupError(f"{target} must end before its owner does.")
    original = getattr(owner, name := target.rpartition(".")[2])
    vars(owner)[name] = wraps(original)(partial(around, owner, original))


def silenced(owner: object, target: str) -> Patch:
    """Make a method do nothing."""
    return Patch(owner, target, lambda *args, **kwargs: None)
