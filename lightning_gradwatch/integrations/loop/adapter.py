"""A plain loop, as the core sees it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gradwatch.history.row import Position
from lightning_gradwatch.integrations import internals
from lightning_gradwatch.origin.invocation import loss_in
from lightning_gradwatch.runtime.adapter import NoReplay, Plan, Replay, Rerun, Samples
from lightning_gradwatch.runtime.distributed import Ranks
from lightning_gradwatch.runtime.layout import compute_device, is_sharded, layout_of
from lightning_gradwatch.runtime.modules import active_scaler, is_a, scale_of
from lightning_gradwatch.runtime.nested import map_tensors
from lightning_gradwatch.runtime.patching import silenced, wrapped
from lightning_gradwatch.runtime.snapshots.attributes import optimizer_attributes
from lightning_gradwatch.runtime.snapshots.values import Part


class LoopAdapter:
    """The adapter for a plain loop.

    The arguments of its training step are a batch and an ``Invocation``.

    Attributes:
        replicas: The model's DDP wrappers.
        losses: How many losses the open step's gradients are made of, as far as that is known.
        is_cut_short: Whether the loss function has just raised, so that a DDP wrapper may be waiting for a backward.
    """

    sees_batches = step_is_a_call = shows_forward_writes = manual_accumulation = is_dev_run = False
    transfer: Callable[[Any], Any] | None = None
    cannot_roll_back: str | None = None

    def __init__(self, module: nn.Module, optimizers: Sequence[Any], scaler: Any) -> None:
        module = internals.fabric_module(module)
        unwrapped = [internals.fabric_optimizer(optimizer) for optimizer in optimizers]
        self._optimizers = [own.optimizer if is_a(own, "AcceleratedOptimizer") else own for own, _ in unwrapped]
        strategy = next((strategy for _, strategy in unwrapped if strategy is not None), None)
        self.scaler = active_scaler(scaler or getattr(getattr(strategy, "precision", None), "scaler", None))
        self.module = module.module if isinstance(module, DistributedDataParallel) else module
        self.replicas = [part for part in module.modules() if isinstance(part, DistributedDataParallel)]
        self.is_sharded = is_sharded(module)
        ranks = Ranks(compute_device(module))
        if dist.is_initialized() and (self.replicas or self.is_sharded):
            ranks = Ranks.of_process_group(ranks.device, internals.tensor_parallel_size(strategy))
        self.layout = layout_of(self.module, ranks)
        self.replay: Replay | NoReplay = self.replaying
        self.step, self.losses, self.is_cut_short = 0, 0, False
        self.has_fabric = strategy is not None
        self._precision = {} if strategy is None else {"precision": strategy.precision.precision}

    def position(self) -> Position:
        return Position(self.step, epoch=0, batch_idx=-1)

    def plan(self) -> Plan | None:
        return None

    def samples(self) -> Samples | None:
        return None

    def optimizers(self) -> Sequence[Any]:
        return self._optimizers

    def use_optimizer(self, index: int, optimizer: Any) -> None:
        self._optimizers[index] = optimizer

    def loss_scale(self) -> Tensor | None:
        return scale_of(self.scaler, self.layout.ranks.device)

    def callbacks(self) -> list[Any]:
        return []

    def logged_values(self) -> list[Part]:
        return []

    def setting(self) -> dict[str, Any]:
        return {"loop": True, "accumulate_grad_batches": max(self.losses, 1)} | self._precision

    def limits(self) -> list[str]:
        return []

    def stop(self) -> None:
        raise NotImplementedError('A loop has no on_nonfinite="stop".')

    def sees_all_updates(self) -> bool:
        """False if FSDP, or an optimizer that we were not shown, may also write to the model's parameters."""
        held = {id(parameter) for optimizer in self._optimizers for parameter in self.layout.parameters(optimizer)}
        return not self.is_sharded and all(id(p) in held for p in self.module.parameters() if p.requires_grad)

    @contextmanager
    def replaying(self) -> Iterator[Rerun]:
        with ExitStack() as undo:
            undo.callback(optimizer_attributes(self._optimizers).restore)
            undo.enter_context(wrapped(DistributedDataParallel, "DistributedDataParallel.forward", _past_ddp))
            for optimizer in self._optimizers:
                undo.enter_context(silenced(optimizer, "Optimizer.step"))
            if self.has_fabric:
                undo.enter_context(internals.as_if_in_fabric_backward())
            yield self._rerun

    def _rerun(self, arguments: tuple[Any, ...], backward: Callable[..., None]) -> None:
        batch, invocation = arguments
        if (result := invocation(batch)) is not None:
            loss = loss_in(result) / max(self.losses, 1)
            backward(loss.detach() if self.is_cut_short and dist.is_initialized() else loss)


def _past_ddp(_: Callable[..., Any], wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    """DDP's own forward would wait for the other ranks' buffers, and make the backward wait for their gradients."""
    if wrapper.device_ids:
        args, kwargs = map_tensors(lambda tensor: tensor.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)
