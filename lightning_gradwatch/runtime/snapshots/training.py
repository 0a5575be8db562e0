"""All that training changes, in host memory: what a rollback goes back to."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.modules import is_a, is_real, named_state, optimizer_state
from lightning_gradwatch.runtime.nested import Path, attributes_of, find_tensors, map_tensors, tensors_in
from lightning_gradwatch.runtime.readable import local_part
from lightning_gradwatch.runtime.snapshots.attributes import EXTRA_STATE, SavedAttributes, savers_among
from lightning_gradwatch.runtime.snapshots.reachable import is_helper
from lightning_gradwatch.runtime.snapshots.tensors import Buffers
from lightning_gradwatch.runtime.snapshots.values import Snapshot, Values, bytes_to_copy, is_plain

# What torch and Lightning call the number of models in an average.
_COUNT = "n_averaged"


class WeightAverages:
    """Their values in host memory. Each goes back into the tensor that has its place by then.

    Args:
        earlier: A part that is no longer needed, whose memory is used again.
    """

    def __init__(self, root: nn.Module, callbacks: Sequence[Any], earlier: "WeightAverages | None" = None) -> None:
        self._root, self._callbacks = root, callbacks
        self._copies: dict[Path, Tensor] = {}
        for path, tensor in _tensors(root, callbacks):
            spare = earlier._copies.get(path) if earlier else None
            fits = spare is not None and (spare.shape, spare.dtype) == (tensor.shape, tensor.dtype)
            self._copies[path] = spare.copy_(tensor) if spare is not None and fits else tensor.to("cpu", copy=True)

    def restore(self) -> None:
        """After the model's own weights."""
        with torch.no_grad():
            for path, tensor in _tensors(self._root, self._callbacks):
                if path in self._copies and self._copies[path].shape == tensor.shape:
                    tensor.copy_(self._copies[path])
                elif path[-1] == _COUNT:  # the averaging has begun since
                    tensor.zero_()
            for holder in self._callbacks:
                self._fill_if_empty(holder)

    def _fill_if_empty(self, holder: Any) -> None:
        """An average of no models holds the untrained weights, and may be given to the model with no further update."""
        for average in _modules_in(holder, self._root).values():
            count = getattr(average, _COUNT, getattr(holder, _COUNT, None))
            if count is not None and count == 0:
                inner = getattr(average, "module", average)
                own = dict(named_state(self._root))
                for name, tensor in named_state(inner):
                    if name in own and own[name].shape == tensor.shape:
                        tensor.copy_(own[name])


def bytes_of_averages(root: nn.Module, callbacks: Sequence[Any]) -> int:
    return sum(bytes_to_copy(tensor) for _, tensor in _tensors(root, callbacks))


def _tensors(root: nn.Module, callbacks: Sequence[Any]) -> Iterator[tuple[Path, Tensor]]:
    """Those of the modules that are no part of the model, and of collections with a tensor for each of its weights."""
    own = {id(tensor) for _, tensor in named_state(root)}
    shapes = sorted(tuple(p.shape) for p in root.parameters() if is_real(p) and p.requires_grad)
    for holder in (*callbacks, *filter(is_helper, vars(root).values())):
        modules = _modules_in(holder, root).items()
        found: list[tuple[Path, Tensor]] = [((name, key), t) for name, m in modules for key, t in named_state(m)]
        for name, value in attributes_of(holder).items():
            if name == _COUNT and isinstance(value, Tensor):
                found.append(((name,), value))
            elif isinstance(value, dict | list) or is_helper(value):
                held = [((name, *path), t) for path, t in find_tensors(value, objects=True) if len(path) <= 2]
                found += held if _has_one_of_each(shapes, [tensor for _, tensor in held]) else []
        for path, tensor in found:
            if id(tensor) not in own and is_plain(values := local_part(tensor)):
                yield (id(holder), *path), values


def _modules_in(holder: Any, root: nn.Module) -> dict[str, nn.Module]:
    held = attributes_of(holder).items()
    return {n: m for n, m in held if isinstance(m, nn.Module) and m is not root and not isinstance(m, Metric)}


def _has_one_of_each(shapes: list[tuple[int, ...]], tensors: list[Tensor]) -> bool:
    """It may have the buffers too, but a record of many steps is no average."""
    present = Counter(tuple(tensor.shape) for tensor in tensors)
    wanted = Counter(shapes)
    return bool(wanted) and present >= wanted and not present >= wanted + wanted + wanted


class TrainingState:
    """The model's state, the averages of its weights, the optimizers' state and the loss scale, or this rank's part.

    Args:
        earlier: A state that is no longer needed, whose memory is used again if it fits.
    """

    def __init__(self, modules: Sequence[nn.Module], adapter: Adapter, earlier: "TrainingState | None") -> None:
        optimizers, scaler = adapter.optimizers(), adapter.scaler
        self._modules, self._tables = modules, Buffers(modules)
        self._extra_states = [SavedAttributes(s) for s in savers_among(modules, ()) if s.method == EXTRA_STATE]
        spare = earlier._averages if earlier else None
        self._averages: WeightAverages = WeightAverages(modules[0], adapter.callbacks(), spare)
        self._states = {id(own): (own, _structure(optimizer_state(own))) for own in optimizers}
        states = tensors_in([list(state.values()) for _, state in self._states.values()])
        tensors = [*_weights(modules[0], optimizers), *self._tables.tensors, *states]
        self._values: Values = Values(tensors, earlier._values if earlier else None, on_host=True)
        self._scaler, self._scale = scaler, scaler and scaler.state_dict()
        self._newcomers: list[Values] = []

    def add_newcomers(self, modules: Sequence[nn.Module], parameters: Sequence[Tensor]) -> None:
        """Keep the present values of the weights, and the buffers of the modules, that have joined the run since."""
        known = {id(each) for values in (self._values, *self._newcomers) for each in values.tensors}
        old_modules = set(map(id, self._modules))
        buffers = Buffers([module for module in modules if id(module) not in old_modules]).tensors
        if new := [tensor for tensor in (*parameters, *buffers) if id(tensor) not in known and is_real(tensor)]:
            self._newcomers.append(Values(new, on_host=True))

    def restore(self) -> None:
        Snapshot(self._values, *self._newcomers).restore()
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


def bytes_of_state(adapter: Adapter) -> int:
    """What one ``TrainingState`` will take on this rank, if the optimizers keep two values for each weight."""
    tensors = (*_weights(adapter.module, adapter.optimizers()), *filter(is_real, adapter.module.buffers()))
    own = sum(bytes_to_copy(tensor) * (3 if tensor.requires_grad else 1) for tensor in tensors)
    return own + bytes_of_averages(adapter.module, adapter.callbacks())


def _weights(root: nn.Module, optimizers: Sequence[Any]) -> list[Tensor]:
    optimized = (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
    return list({id(p): p for p in chain(root.parameters(), optimized) if is_real(p)}.values())


def _structure(states: dict[Any, Any]) -> dict[Any, Any]:
    """New containers around the same tensors."""
    return {key: map_tensors(lambda tensor: tensor, copy.copy(state)) for key, state in states.items()}
