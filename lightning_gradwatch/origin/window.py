"""What is kept of a step, so that it can be run again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradwatch.model.nested import map_tensors
from lightning_gradwatch.state.attributes import refill_dict
from lightning_gradwatch.state.randomness import (
    RandomNumbers,
    RandomState,
    get_generator_state,
    get_random_state,
    is_generator,
    set_generator_state,
)
from lightning_gradwatch.state.values import bytes_to_copy, unexpanded

# An accumulation window can be a whole epoch long, and a batch can refer to a whole data set.
_MOST_BYTES = 2**30
# A module with no more attributes than this has none of its own.
_BARE = len(vars(nn.Module()))


class Moment(NamedTuple):
    """One call of the training step, and the state that it began in."""

    arguments: tuple[Any, ...]
    batch_idx: int
    random: RandomState
    attributes: list[tuple[nn.Module, dict[str, Any]]]
    generators: list[tuple[Any, Any]]
    trainable: list[tuple[Tensor, bool]]

    def rewind(self, generators: RandomNumbers) -> None:
        generators.set(self.random)
        for module, attributes in self.attributes:
            refill_dict(vars(module), attributes)
        for generator, state in self.generators:
            set_generator_state(generator, state)
        for parameter, requires_grad in self.trainable:
            parameter.requires_grad_(requires_grad)

    def fresh_arguments(self) -> tuple[Any, ...]:
        return tuple(map_tensors(_copy, self.arguments, objects=True))


class Window:
    """Each batch of the current step, as it arrived."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.moments: list[Moment] = []
        self.incomplete: str | None = None
        """Why the batches were not kept, in words that follow "because"."""
        self._bytes = 0
        self._modules: Sequence[nn.Module] = ()
        self._custom: list[nn.Module] = []
        self._generators: list[Any] = []

    def close(self) -> None:
        self.moments, self.incomplete, self._bytes = [], None, 0

    def keep(
        self, modules: Sequence[nn.Module], arguments: tuple[Any, ...], batch_idx: int, toggled: Sequence[Tensor]
    ) -> None:
        """``toggled`` are the parameters whose ``requires_grad`` the training step may switch."""
        if self.incomplete:
            return
        if modules is not self._modules:
            # Only the user's own classes keep counters and carried state, and copying the others' attributes costs.
            self._modules = modules
            self._custom = [module for module in modules if not type(module).__module__.startswith("torch.")]
            self._generators = [v for module in self._custom for v in vars(module).values() if is_generator(v)]
        self.incomplete = "its batch could not be copied"  # stands if the next statement raises
        moment = Moment(
            arguments=map_tensors(self._count_and_copy, arguments, objects=True),
            batch_idx=batch_idx,
            random=get_random_state(self.device),
            attributes=[(module, vars(module).copy()) for module in self._custom if len(vars(module)) > _BARE],
            generators=[(generator, get_generator_state(generator)) for generator in self._generators],
            trainable=[(parameter, parameter.requires_grad) for parameter in toggled],
        )
        self.moments.append(moment)
        self.incomplete = None
        if self._bytes > _MOST_BYTES:
            self.moments, self.incomplete = [], "its batches take over 1 GB, and were not kept"

    def _count_and_copy(self, tensor: Tensor) -> Tensor:
        self._bytes += bytes_to_copy(tensor)
        return tensor if self._bytes > _MOST_BYTES else _copy(tensor)


def _copy(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        return tensor.detach().clone().requires_grad_()
    return tensor.clone() if (stored := unexpanded(tensor)) is tensor else stored.clone().expand_as(tensor)
