"""DeepSpeed, which keeps gradients in its own buffers. Every DeepSpeed name that we rely on is in this file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.integrations.lightning.adapter import TrainerAdapter
from lightning_gradwatch.integrations.sampling import SampleListener
from lightning_gradwatch.runtime.adapter import NoReplay
from lightning_gradwatch.runtime.layout import Layout, Shards
from lightning_gradwatch.runtime.modules import is_a
from lightning_gradwatch.runtime.patching import replaced, silenced


class _PartitionedGradients(Layout):
    """ZeRO 1 and 2: the weights are whole on every rank, and each rank has a slice of the reduced gradients."""

    def groups(self, optimizer: Any) -> Iterator[tuple[dict[str, Any], Sequence[Tensor]]]:
        return zip(optimizer.param_groups, optimizer.bit16_groups, strict=True)

    def gradients(self, parameters: Sequence[Any]) -> Shards:
        return Shards.alike([None if p._hp_mapping is None else self._fragment(p) for p in parameters])

    @staticmethod
    def _fragment(parameter: Any) -> Tensor:
        gradient = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
        address = parameter._hp_mapping.lp_fragment_address
        return gradient.narrow(0, address.start, address.numel) if len(gradient) == parameter.numel() else gradient


class _PartitionedEverything(Layout):
    """ZeRO 3: each rank has a slice of each parameter and of its gradient, padded to the same length."""

    hides_weights = True

    def groups(self, optimizer: Any) -> Iterator[tuple[dict[str, Any], Sequence[Tensor]]]:
        for index, parameters in enumerate(optimizer.fp16_groups):
            yield optimizer.param_groups[optimizer.sub_group_to_group_id[index]], parameters

    def weights(self, parameters: Sequence[Any]) -> Shards:
        return Shards.alike([self._unpadded(p, p.ds_tensor) for p in parameters])

    def gradients(self, parameters: Sequence[Any]) -> Shards:
        """Views of DeepSpeed's buffers. Its ``safe_get_local_grad`` makes an fp32 copy on the GPU for each."""
        from deepspeed.accelerator import get_accelerator

        if parameters and not get_accelerator().resolves_data_dependency():
            parameters[0]._z3_optimizer.reduce_and_partition_stream.synchronize()
        return Shards.alike([self._unpadded(p, self._partition(p)) if p.requires_grad else None for p in parameters])

    @staticmethod
    def _partition(parameter: Any) -> Tensor:
        optimizer = parameter._z3_optimizer
        if not optimizer.offload_optimizer:
            return optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[parameter.ds_id]
        on_host = optimizer._get_fp32_grad_state_partition(parameter, release_swap_buffers=True)[0]
        return on_host.clone() if optimizer.swap_optimizer else on_host  # a swap buffer is used again at once

    def _unpadded(self, parameter: Any, part: Tensor | None) -> Tensor | None:
        if part is None:
            return None
        return part.flatten()[: max(parameter.ds_numel - self.ranks.rank * part.numel(), 0)]


class _HiddenGradients(Layout):
    """The wrappers that DeepSpeed uses for 16-bit training without ZeRO."""

    def groups(self, optimizer: Any) -> Iterator[tuple[dict[str, Any], Sequence[Tensor]]]:
        return iter(())


class DeepSpeedAdapter(TrainerAdapter):
    """The adapter for a Trainer whose strategy is DeepSpeed."""

    cannot_roll_back = "DeepSpeed keeps its own copies of the weights and of the optimizer's state"
    step_unscales_and_clips = True

    def __init__(self, trainer: Any, undo: ExitStack, listener: SampleListener | None) -> None:
        super().__init__(trainer, undo, listener)
        self._engine = trainer.strategy.model
        self.shows_forward_writes = False
        self._optimizer = self._engine.optimizer
        self.replay = NoReplay("a step cannot be replayed under DeepSpeed, whose hooks take collectives on every rank")
        self.layout = _layout_class(self._optimizer)(self.layout.ranks)
        self.layout.has_master_weights = True

    def limits(self) -> Iterator[str]:
        if isinstance(self.layout, _HiddenGradients):
            yield (
                f"DeepSpeed's {type(self._optimizer).__name__} keeps the gradients where GradWatch cannot read them. "
                "They are neither measured nor checked; the loss and the weights are. ZeRO 1 to 3 are supported."
            )

    def loss_scale(self) -> Tensor | None:
        return (
            torch.tensor(float(self._optimizer.loss_scale), dtype=torch.float32)
            if self._engine.fp16_enabled()
            else None
        )

    def gradients_are_ready(self) -> bool:
        return bool(self._engine.is_gradient_accumulation_boundary())

    def step_is_over(self) -> bool:
        # The engine counts micro-batches across epochs, and Lightning within each.
        return bool(self._engine.micro_steps % self._engine.gradient_accumulation_steps() == 0)

    def after_refusal(self) -> None:
        """Only ZeRO's own way of skipping an overflow clears its buffers, so its step is told that there was one."""
        optimizer = self._optimizer
        if type(self.layout) not in (_PartitionedGradients, _PartitionedEverything):
            return

        def overflow(*_: Any, **__: Any) -> None:
            optimizer.overflow = True

        patches: dict[str, Any] = {"ZeroOptimizer.check_overflow": overflow, "ZeroOptimizer.check_grad_overflow": True}
        if isinstance(self.layout, _PartitionedEverything):
            patches = {"ZeroOptimizer._overflow_check_and_loss_scale_update": overflow}
        with silenced(optimizer, "ZeroOptimizer._update_scale"), ExitStack() as undo:
            for target, value in patches.items():
                undo.enter_context(replaced(optimizer, target, value))
            type(optimizer).step(optimizer)


def _layout_class(optimizer: Any) -> Any:
    if is_a(optimizer, "DeepSpeedZeroOptimizer_Stage3"):
        return _PartitionedEverything
    if is_a(optimizer, "DeepSpeedZeroOptimizer"):
        return _PartitionedGradients
    return Layout if isinstance(optimizer, torch.optim.Optimizer) else _HiddenGradients
