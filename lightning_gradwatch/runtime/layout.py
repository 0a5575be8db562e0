"""Which part of each parameter and gradient this rank holds."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_gradwatch.runtime.distributed import Ranks
from lightning_gradwatch.runtime.modules import device_of, is_a, is_real
from lightning_gradwatch.runtime.readable import PLAIN_OR_ABSENT, is_distributed, is_partial_sum, local_part

Shard = tuple[Tensor, float]
"""A plain local tensor, and the multiplicity of its values: one over the number of ranks that hold it."""

_gradient, _params = attrgetter("grad"), itemgetter("params")
# Some runs make a new optimizer for each epoch or task.
_MOST_OPTIMIZERS = 16


class Shards(NamedTuple):
    """Many shards as two columns, which spares an object for each. ``None`` stands for a tensor that is not here."""

    tensors: Sequence[Any]
    multiplicities: Sequence[float]

    @classmethod
    def alike(cls, tensors: Sequence[Tensor | None], multiplicity: float = 1.0) -> "Shards":
        return cls(tensors, [multiplicity] * len(tensors))

    @classmethod
    def of(cls, shards: Sequence[Shard | None]) -> "Shards":
        return cls([shard and shard[0] for shard in shards], [shard[1] if shard else 0.0 for shard in shards])

    def take(self, places: Sequence[int]) -> "Shards":
        return Shards([self.tensors[at] for at in places], [self.multiplicities[at] for at in places])


class Layout:
    """Gives this rank's shards of the weights and the gradients.

    Plain tensors are replicated on all ranks, and a ``DTensor`` says for itself how it is spread.
    """

    hides_weights = False
    """Whether the model's parameters do not hold their whole values, for another reason than torch's sharding."""

    has_master_weights = False
    """Whether the optimizer works on copies of its own, which it unscales and clips inside its step."""

    def __init__(self, ranks: Ranks, model: nn.Module | None = None) -> None:
        self.ranks, self._model = ranks, model
        self._parameters: dict[int, tuple[list[Tensor], list[Tensor]]] = {}

    def groups(self, optimizer: Any) -> Iterator[tuple[dict[str, Any], Sequence[Tensor]]]:
        """Each of the optimizer's groups, with the model's parameters that it stands for."""
        return zip(optimizer.param_groups, map(_params, optimizer.param_groups), strict=True)

    def parameters(self, optimizer: Any) -> list[Tensor]:
        """Each once, though a tied one can be listed twice. It is the same list for as long as they stay the same."""
        listed = list(chain.from_iterable(map(itemgetter(1), self.groups(optimizer))))
        known = self._parameters.get(id(optimizer))
        if known is None or len(known[0]) != len(listed) or not all(map(is_, known[0], listed)):
            if len(self._parameters) >= _MOST_OPTIMIZERS:
                self._parameters.clear()
            known = self._parameters[id(optimizer)] = listed, list({id(p): p for p in listed}.values())
        return known[1]

    def weights(self, parameters: Sequence[Tensor]) -> Shards:
        return self._shards(parameters)

    def gradients(self, parameters: Sequence[Tensor]) -> Shards:
        return self._shards(list(map(_gradient, parameters)))

    def clear_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Sets them to zero and not to ``None``, because user code reads ``p.grad`` after the step."""
        with torch.no_grad():
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.zero_()

    def keeping_gradients(self) -> AbstractContextManager[None]:
        """Around a replay of all ranks together, which must leave the step's gradients as they are."""
        return nullcontext()

    def recover(self) -> bool:
        """After all ranks have left a step in its middle. Returns whether training can go on."""
        wrappers: list[Any] = (
            [part for part in self._model.modules() if is_a(part, "FSDPModule")] if self._model else []
        )
        if not all(hasattr(wrapper, "reset_iter_state") for wrapper in wrappers):  # older versions of torch
            return False
        for wrapper in wrappers:
            if wrapper._get_fsdp_state()._is_root:
                wrapper.reset_iter_state()
        return True

    def _shards(self, tensors: Sequence[Any]) -> Shards:
        if PLAIN_OR_ABSENT.issuperset(map(type, tensors)):
            return Shards.alike(tensors, 1 / self.ranks.size)
        shards = list(map(self._shard, tensors))
        if self.ranks.size > 1:
            _finish_partial_sums(tensors, shards)
        return Shards.of(shards)

    def _shard(self, tensor: Any) -> Shard | None:
        if not is_real(tensor):
            return None
        if not is_distributed(tensor):
            return local_part(tensor), 1 / self.ranks.size
        placements = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        pieces = math.prod(size for size, place in placements if not (place.is_replicate() or place.is_partial()))
        return local_part(tensor), pieces / self.ranks.size


class FlatShardLayout(Layout):
    """``FullyShardedDataParallel``, whose parameters are plain 1-D slices that do not say that they are shards."""

    def __init__(self, ranks: Ranks, model: nn.Module) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

        super().__init__(ranks, model)
        self._multiplicities: dict[int, float] = {}
        for wrapper in FullyShardedDataParallel.fsdp_modules(model):
            flat = wrapper._flat_param  # private, but nothing public lists the parameters that a wrapper shards
            if flat is not None and wrapper.sharding_strategy is not ShardingStrategy.NO_SHARD:
                for parameter in (flat, *(flat._params or ())):
                    self._multiplicities[id(parameter)] = wrapper.world_size / ranks.size

    def weights(self, parameters: Sequence[Tensor]) -> Shards:
        return self._recounted(parameters, super().weights(parameters))

    def gradients(self, parameters: Sequence[Tensor]) -> Shards:
        return self._recounted(parameters, super().gradients(parameters))

    @contextmanager
    def keeping_gradients(self) -> Iterator[None]:
        """FSDP adds a backward's gradients into the buffer of which the parameters' gradients are views."""
        gradients = [p.grad for p in cast(nn.Module, self._model).parameters() if p.grad is not None]
        copies = [gradient.to("cpu", copy=True) for gradient in gradients]
        try:
            yield
        finally:
            for gradient, copy in zip(gradients, copies, strict=True):
                gradient.data.copy_(copy)

    def recover(self) -> bool:
        return False

    def _recounted(self, parameters: Sequence[Tensor], shards: Shards) -> Shards:
        return Shards(shards.tensors, list(map(self._multiplicities.get, map(id, parameters), shards.multiplicities)))


def layout_of(module: nn.Module, ranks: Ranks) -> Layout:
    return FlatShardLayout(ranks, _outermost(module)) if _is_flat_sharded(module) else Layout(ranks, module)


def is_sharded(module: nn.Module) -> bool:
    return _is_flat_sharded(module) or _has_part(module, "FSDPModule") or any(map(is_distributed, module.parameters()))


def compute_device(module: nn.Module) -> torch.device:
    """Where the model computes. FSDP may keep its parameters on the host, which NCCL cannot send from."""
    for part in _outermost(module).modules():
        if is_a(part, "FullyShardedDataParallel"):
            return cast(torch.device, part.compute_device)
        if is_a(part, "FSDPModule"):
            return cast(Any, part)._get_fsdp_state()._device
    return device_of(module)


def _is_flat_sharded(module: nn.Module) -> bool:
    return _has_part(_outermost(module), "FullyShardedDataParallel")


def _outermost(module: nn.Module) -> nn.Module:
    """FSDP's outermost wrapper is around a LightningModule, and only its Trainer leads there."""
    model = getattr(vars(module).get("_trainer"), "model", None)
    return module if model is None else model


def _has_part(module: nn.Module, class_name: str) -> bool:
    return any(is_a(part, class_name) for part in {type(part): part for part in module.modules()}.values())


def _finish_partial_sums(tensors: Sequence[Any], shards: list[Shard | None]) -> None:
    """Sequence parallelism leaves each rank one term of a norm layer's gradient, and a norm needs their sum."""
    pending: dict[Any, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if type(tensor) not in PLAIN_OR_ABSENT and is_partial_sum(tensor):
            pending.setdefault((tensor.device_mesh, tensor.placements, tensor.dtype), []).append(index)
    for (mesh, placements, _), indices in pending.items():
        terms: list[Any] = [shards[index] for index in indices]
        total = torch.cat([term.flatten() for term, _ in terms])
        for dim, place in enumerate(placements):
            if place.is_partial():
                dist.all_reduce(total, group=mesh.get_group(dim))
                total /= mesh.size(dim) if place.reduce_op == "avg" else 1
        parts = total.split([term.numel() for term, _ in terms])
        for index, part, (_, multiplicity) in zip(indices, parts, terms, strict=True):
            shards[index] = part, multiplicity
