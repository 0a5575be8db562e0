"""All that training changes, in host memory: what a rollback goes back to."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.modules import is_a, is_real
from lightning_gradwatch.model.nested import map_tensors, tensors_in
from lightning_gradwatch.model.optimizers import optimizer_state
from lightning_gradwatch.state.averages import WeightAverages, bytes_of_averages
from lightning_gradwatch.state.buffers import Buffers
from lightning_gradwatch.state.saved_attributes import EXTRA_STATE, SavedAttributes, savers_among
from lightning_gradwatch.state.values import Values, bytes_to_copy


class TrainingState:
    """The model's state, the averages of its weights, the optimizers' state and the loss scale, or this rank's part.

    Args:
        earlier: A state that is no longer needed, whose memory is used again if it fits.
    """

    def __init__(self, modules: Sequence[nn.Module], host: Host, earlier: "TrainingState | None") -> None:
        optimizers, scaler = host.optimizers(), host.scaler
        self._modules, self._tables = modules, Buffers(modules)
        self._extra_states = [SavedAttributes(s) for s in savers_among(modules, ()) if s.method == EXTRA_STATE]
        spare = earlier._averages if earlier else None
        self._averages: WeightAverages = WeightAverages(modules[0], host.callbacks(), spare)
        self._states = {id(own): (own, _structure(optimizer_state(own))) for own in optimizers}
        states = tensors_in([list(state.values()) for _, state in self._states.values()])
        tensors = [*_weights(modules[0], optimizers), *self._tables.tensors, *states]
        self._values: Values = Values(tensors, earlier._values if earlier else None, on_host=True)
        self._scaler, self._scale = scaler, scaler and scaler.state_dict()

    def restore(self) -> None:
        self._values.restore()
        self._tables.restore()
        self._averages.restore()
        for extra_state in self._extra_states:
            extra_state.restore()
        for optimizer, saved in self._states.values():
            optimizer_state(optimizer).clear()
            optimizer_state(optimizer).update(_structure(saved))
        if self._scaler is not None:
            self._scaler.load_state_dict(self._scale)
        for module in self._modules:
            if is_a(module, "FSDPModule"):  # after a validation it still holds the weights that it gathered
                module.reshard()  # type: ignore[operator]

    def knows(self, optimizer: Any) -> bool:
        return id(optimizer) in self._states


def bytes_of_state(host: Host) -> int:
    """What one ``TrainingState`` will take on this rank, if the optimizers keep two values for each weight."""
    tensors = (*_weights(host.module, host.optimizers()), *filter(is_real, host.module.buffers()))
    own = sum(bytes_to_copy(tensor) * (3 if tensor.requires_grad else 1) for tensor in tensors)
    return own + bytes_of_averages(host.module, host.callbacks())


def _weights(root: nn.Module, optimizers: Sequence[Any]) -> list[Tensor]:
    optimized = (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
    return list({id(p): p for p in chain(root.parameters(), optimized) if is_real(p)}.values())


def _structure(states: dict[Any, Any]) -> dict[Any, Any]:
    """New containers around the same tensors."""
    return {key: map_tensors(lambda tensor: tensor, copy.copy(state)) for key, state in states.items()}
