"""What is kept of a step, so that it can be run again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from lightning_gradwatch.model.host import Samples
from lightning_gradwatch.model.nested import find_tensors, map_tensors
from lightning_gradwatch.model.private import write_counts
from lightning_gradwatch.state.attributes import is_helper, refill_dict
from lightning_gradwatch.state.randomness import (
    RandomNumbers,
    RandomState,
    get_generator_state,
    get_random_state,
    is_generator,
    set_generator_state,
)
from lightning_gradwatch.state.values import bytes_to_copy, copy_of, is_plain

# An accumulation window can be a whole epoch long, and a batch can refer to a whole data set.
_MOST_BYTES = 2**30
# A few small tensors among the attributes are copied, since a running mean may be updated in place.
_MOST_STATISTICS, _LARGEST_STATISTIC = 8, 4096
# A module with no more attributes than this has none of its own.
_BARE = len(vars(nn.Module()))


class Microbatch(NamedTuple):
    """One call of the training step, and the state that it began in."""

    arguments: tuple[Any, ...]
    batch_idx: int
    random: RandomState
    attributes: list[tuple[Any, dict[str, Any]]]
    """Of the user's modules, and of the helper objects that those hold."""
    generators: list[tuple[Any, Any]]
    trainable: list[tuple[Tensor, bool]]
    samples: Samples | None = None
    arrival: "Microbatch | None" = None
    """The call of the batch-transfer hooks that made its batch."""

    def rewind(self, generators: RandomNumbers) -> None:
        generators.set(self.random)
        for owner, attributes in self.attributes:
            refill_dict(vars(owner), attributes)
        for generator, state in self.generators:
            set_generator_state(generator, state)
        self.untoggle()

    def untoggle(self) -> None:
        for parameter, requires_grad in self.trainable:
            parameter.requires_grad_(requires_grad)

    def fresh_arguments(self) -> tuple[Any, ...]:
        return tuple(map_tensors(copy_of, self.arguments, objects=True))


class Window:
    """Each batch of the current step, as it arrived.

    Args:
        copies: Whether to copy the tensors, which the step may change in place. Otherwise they are only held.
    """

    def __init__(self, device: torch.device, copies: bool = True) -> None:
        self.device = device
        self.microbatches: list[Microbatch] = []
        self.incomplete: str | None = None
        """Why the batches were not kept, in words that follow "because"."""
        self._copies, self._bytes = copies, 0
        self._modules: Sequence[nn.Module] = ()
        self._custom: list[nn.Module] = []
        self._helpers: list[Any] = []
        self._generators: list[Any] = []
        self._statistics: list[tuple[int, str]] = []
        self._arrival: tuple[Microbatch, list[Tensor], list[int]] | None = None
        self._transfer_writes: bool | None = None

    def close(self) -> None:
        self.microbatches, self.incomplete, self._bytes = [], None, 0

    def keep_last(self, count: int) -> None:
        self.microbatches = self.microbatches[max(len(self.microbatches) - count, 0) :]

    def note_arrival(self, modules: Sequence[nn.Module], batch: Any) -> None:
        """Before the batch-transfer hooks. Only the first batch is copied, unless they are seen to write in place."""
        tensors = [tensor for _, tensor in find_tensors(batch, objects=True)]
        take = copy_of if self._copies and self._transfer_writes is not False else _same
        self._arrival = self._microbatch(modules, (batch,), -1, take), tensors, write_counts(tensors)

    def keep(
        self,
        modules: Sequence[nn.Module],
        arguments: tuple[Any, ...],
        batch_idx: int,
        toggled: Sequence[Tensor] = (),
        samples: Samples | None = None,
    ) -> None:
        """``toggled`` are the parameters whose ``requires_grad`` the training step may switch."""
        arrival = self._intact_arrival()
        if self.incomplete:
            return
        self.incomplete = "its batch could not be copied"  # stands if the next statement raises
        microbatch = self._microbatch(modules, arguments, batch_idx, self._count_and_take)
        trainable = [(parameter, parameter.requires_grad) for parameter in toggled]
        self.microbatches.append(microbatch._replace(trainable=trainable, samples=samples, arrival=arrival))
        self.incomplete = None
        if self._bytes > _MOST_BYTES:
            self.microbatches, self.incomplete = [], "its batches take over 1 GB, and were not kept"

    def _microbatch(
        self, modules: Sequence[nn.Module], arguments: tuple[Any, ...], batch_idx: int, take: Callable[[Tensor], Tensor]
    ) -> Microbatch:
        if modules is not self._modules:
            # Only the user's own classes keep counters and carried state, and copying the others' attributes costs.
            self._modules = modules
            self._custom = [module for module in modules if not type(module).__module__.startswith("torch.")]
            self._generators = [v for module in self._custom for v in vars(module).values() if is_generator(v)]
            self._helpers = list({id(v): v for m in self._custom for v in vars(m).values() if is_helper(v)}.values())
            owners = (*self._custom, *self._helpers) if self._copies else ()
            self._statistics = [(id(o), k) for o in owners for k, v in vars(o).items() if _is_statistic(v)][
                :_MOST_STATISTICS
            ]
        attributes = {id(module): (module, vars(module).copy()) for module in self._custom if len(vars(module)) > _BARE}
        attributes |= {id(helper): (helper, vars(helper).copy()) for helper in self._helpers}
        for owner, key in self._statistics:
            if owner in attributes and _is_statistic(value := attributes[owner][1].get(key)):
                attributes[owner][1][key] = value.clone()
        return Microbatch(
            arguments=map_tensors(take, arguments, objects=True),
            batch_idx=batch_idx,
            random=get_random_state(self.device),
            attributes=list(attributes.values()),
            generators=[(generator, get_generator_state(generator)) for generator in self._generators],
            trainable=[],
        )

    def _intact_arrival(self) -> Microbatch | None:
        if self._arrival is None:
            return None
        (arrival, tensors, counts), self._arrival = self._arrival, None
        was_copied, was_written = self._transfer_writes is not False, write_counts(tensors) != counts
        self._transfer_writes = was_written or bool(self._transfer_writes)
        self._bytes += sum(map(bytes_to_copy, tensors))
        return arrival if was_copied or not was_written else None

    def _count_and_take(self, tensor: Tensor) -> Tensor:
        self._bytes += bytes_to_copy(tensor)
        return copy_of(tensor) if self._copies and self._bytes <= _MOST_BYTES else _same(tensor)


def _is_statistic(value: Any) -> TypeGuard[Tensor]:
    is_small = type(value) is Tensor and is_plain(value) and value.numel() <= _LARGEST_STATISTIC
    return is_small and value.is_floating_point() and not value.requires_grad


def _same(tensor: Tensor) -> Tensor:
    """The same memory in a new object, which makes ``map_tensors`` copy whatever holds it."""
    return tensor.detach().requires_grad_(tensor.requires_grad)
