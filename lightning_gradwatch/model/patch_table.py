"""Every attribute of torch, Lightning or the user's objects that we replace, for how long, and why.

``patching`` refuses a target that has no row here.
"""

from enum import Enum
from typing import NamedTuple


class Lifetime(Enum):
    """The longest that a patch stays in place."""

    RUN = "a fit, or the block of watch_loop"
    VALIDATION = "one run of the validation loop"
    STEP = "one step"
    RERUN = "a replay or an extra pass"
    CALL = "one call"


class Row(NamedTuple):
    lifetime: Lifetime
    reason: str


RUN, VALIDATION, STEP, RERUN, CALL = Lifetime

PATCHES = {
    # Lightning has no hook at these places.
    "Strategy.teardown": Row(RUN, "It is the only call that ends a fit after an error too."),
    "Strategy.on_exception": Row(RUN, "It rewrites DDP's error, to which we add the unused parameters."),
    "Strategy.on_train_batch_start": Row(RUN, "It is the last hook that may replace an optimizer."),
    "Strategy.training_step": Row(RUN, "To keep the batch, and to see an exception."),
    "Strategy.backward": Row(RUN, "To get the loss without its scale. A replay takes the gradients itself."),
    "Strategy.validation_step": Row(VALIDATION, "To keep the batch, and to see dropout."),
    "Precision.convert_input": Row(RUN, "It comes before the first of the user's hooks for a batch."),
    "Strategy.batch_to_device": Row(RUN, "To tell whether `on_train_batch_start` changes the batch."),
    "Precision.post_backward": Row(RUN, "To see the gradients before a hook that may mend them."),
    "LoggerConnector.update_train_step_metrics": Row(RUN, "It comes after the last of them."),
    "EvaluationLoop.run": Row(RUN, "To check buffers before the first hook of validation, and results after the last."),
    "EvaluationLoop.on_run_end": Row(VALIDATION, "To replay a batch before a hook swaps the weights or the mode."),
    "Trainer.save_checkpoint": Row(RUN, "`on_save_checkpoint` misses the checkpoints that hold only weights."),
    "Strategy.save_checkpoint": Row(RUN, "To check what is about to be written, after every hook has added to it."),
    "Strategy.on_train_end": Row(RUN, "To check the model after the last hook that may change it."),
    "FitLoop.min_epochs": Row(RUN, 'It would override on_nonfinite="stop".'),
    "TrainingEpochLoop.min_steps": Row(RUN, 'It would override on_nonfinite="stop".'),
    # Nor has torch.
    "Optimizer.step": Row(RUN, "Leaving the call out is the one way to skip that holds for every optimizer."),
    "GradScaler.step": Row(RUN, "To judge the gradients before the scaler does."),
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
