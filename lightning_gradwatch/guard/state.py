"""Checks of weights, buffers and optimizer state for values that were not there when training began."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradwatch.measure import arrays, moments
from lightning_gradwatch.measure.arrays import Array
from lightning_gradwatch.measure.bundle import as_real, dense_parts, has_values
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.reduce import reduce
from lightning_gradwatch.measure.shortcuts import surely_finite
from lightning_gradwatch.measure.sorter import Sorter
from lightning_gradwatch.model import private
from lightning_gradwatch.model.buffers import may_be_infinite
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.layout import Layout, Shards, local_part
from lightning_gradwatch.model.names import is_real, tensor_name
from lightning_gradwatch.model.nested import find_tensors, tensors_in
from lightning_gradwatch.records.problems import Failures

Part = Literal["weight", "buffer", "optimizer"]
_MUST_BE_FINITE, _MAY_BE_INFINITE = 0, 1


class Poison(NamedTuple):
    """One tensor that holds non-finite values."""

    part: Part
    name: str
    layer: str | None
    nan: int
    infinite: int
    size: int
    dtype: str
    optimizer: str | None
    """The class of the optimizer that holds it, unless something else is known to write to it."""


class _Held(NamedTuple):
    part: Part
    name: str
    layer: str | None
    tensor: Tensor
    rule: int
    optimizer: str | None = None

    @property
    def key(self) -> tuple[Part, str]:
        return self.part, self.name


class StateCheck:
    def __init__(self, layers: Layers, layout: Layout, failures: Failures) -> None:
        self._layers, self._layout, self._failures = layers, layout, failures
        self._excused: dict[tuple[Part, str], Tensor] = {}
        self._optimized: dict[int, tuple[Sequence[Tensor], list[int]]] = {}
        self._written_elsewhere: set[int] = set()
        self._sorter = Sorter()

    def excuse_present_values(self, optimizers: Sequence[Any]) -> list[str]:
        """Never count the values that are non-finite now. Returns the tensors that have NaN among them."""
        with_nan = []
        if self.screen(optimizers).item():
            with self._contained():
                for held in self._walk(optimizers, buffers_only=False):
                    if held.tensor.layout is torch.strided and _poison(held):
                        self._excused[held.key] = ~as_real(held.tensor).isfinite()
                        with_nan += [held.name] if held.tensor.isnan().any() else []
        return with_nan

    def screen(self, optimizers: Sequence[Any], buffers_only: bool = False) -> Array:
        """Whether anything on this rank is poisoned, as a flag in the place where sums are collected."""
        device = self._layout.ranks.device
        with self._contained():
            if self._excused or buffers_only:
                held = list(self._walk(optimizers, buffers_only))
                strict, lenient = (
                    [h.tensor for h in held if h.rule == rule] for rule in (_MUST_BE_FINITE, _MAY_BE_INFINITE)
                )
            else:
                strict, lenient = self._all_tensors(optimizers)
            if surely_finite(strict, Sorter() if buffers_only else self._sorter):
                strict = []
            if not strict and not lenient:
                return arrays.zeros((), device)
            rules = [_MUST_BE_FINITE] * len(strict) + [_MAY_BE_INFINITE] * len(lenient)
            rms = reduce(rules, Shards.alike(strict + lenient), Depth.NORM, device).merged(2)[:, moments.RMS]
            library = arrays.library(rms)
            return ~library.isfinite(rms[_MUST_BE_FINITE]) | library.isnan(rms[_MAY_BE_INFINITE])
        return arrays.zeros((), device)

    def local(self, optimizers: Sequence[Any], buffers_only: bool = False) -> list[Poison]:
        return self._locate(optimizers, buffers_only) if self.screen(optimizers, buffers_only).item() else []

    def everywhere(self, optimizers: Sequence[Any], buffers_only: bool = False) -> list[Poison]:
        """What is poisoned on any rank. Every rank must call it."""
        ranks = self._layout.ranks
        if not arrays.gather([self.screen(optimizers, buffers_only)], ranks)[0].any():
            return []
        return [poison for found in ranks.share(self._locate(optimizers, buffers_only)) for poison in found]

    def note_optimizer_done(self, optimizer: int, parameters: Sequence[Tensor]) -> None:
        self._optimized[optimizer] = parameters, private.write_counts(parameters)

    def note_other_writes(self) -> None:
        """Remember the weights that changed since their optimizer's step, so that it is not blamed for them."""
        for parameters, counts in self._optimized.values():
            now = private.write_counts(parameters)
            if now != counts:
                self._written_elsewhere.update(id(p) for p, a, b in zip(parameters, counts, now, strict=True) if a != b)
        self._optimized.clear()

    @contextmanager
    def _contained(self) -> Iterator[None]:
        task = "read the weights and their state, so the guard does NOT check them"
        with self._failures.contained(task), private.plain_arithmetic():
            yield

    def _locate(self, optimizers: Sequence[Any], buffers_only: bool) -> list[Poison]:
        """It reads each tensor, so it is for after the screen has failed."""
        self.note_other_writes()
        with self._contained():
            return [poison for held in self._walk(optimizers, buffers_only) if (poison := _poison(held))]
        return []

    def _all_tensors(self, optimizers: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors of ``_walk`` by their rule, when nothing is excused, without the cost of naming them."""
        modules = self._layers.modules
        parameters = [p for table in map(private.own_parameters, modules) for p in table.values() if p is not None]
        weights = [tensor for tensor in self._layout.weights(parameters).tensors if tensor is not None]
        by_rule: tuple[list[Tensor], list[Tensor]] = (weights, [])
        for module in filter(private.own_buffers, modules):
            for name, buffer in private.own_buffers(module).items():
                if is_real(buffer):
                    by_rule[_buffer_rule(module, name)].append(local_part(buffer))
        for optimizer in optimizers:
            by_rule[_MUST_BE_FINITE].extend(_state_tensors(optimizer))
        return by_rule

    def _walk(self, optimizers: Sequence[Any], buffers_only: bool) -> Iterator[_Held]:
        for held in chain(self._walk_model(optimizers, buffers_only), self._walk_states(optimizers)):
            excused = self._excused.get(held.key)
            if excused is not None and excused.shape == held.tensor.shape:
                # A placeholder that has been filled in is excused no longer.
                excused = self._excused[held.key] = excused.to(held.tensor.device) & ~as_real(held.tensor).isfinite()
                held = held._replace(tensor=held.tensor.masked_fill(excused, 0))
            yield held

    def _walk_model(self, optimizers: Sequence[Any], buffers_only: bool) -> Iterator[_Held]:
        holders = {id(p): type(o).__name__ for o in optimizers for p in self._layout.parameters(o) if p.requires_grad}
        for prefix, module in self._layers.root.named_modules():
            layer = self._layers.layer_of(prefix)
            for name, buffer in private.own_buffers(module).items():
                if is_real(buffer):
                    yield _Held(
                        "buffer", tensor_name(prefix, name), layer, local_part(buffer), _buffer_rule(module, name)
                    )
            for name, parameter in () if buffers_only else private.own_parameters(module).items():
                if parameter is not None and (weight := self._layout.weights([parameter]).tensors[0]) is not None:
                    holder = None if id(parameter) in self._written_elsewhere else holders.get(id(parameter))
                    yield _Held("weight", tensor_name(prefix, name), layer, weight, _MUST_BE_FINITE, holder)

    def _walk_states(self, optimizers: Sequence[Any]) -> Iterator[_Held]:
        names = self._layers.parameter_names() if optimizers else {}
        for optimizer in optimizers:
            for parameter, state in _states(optimizer).items():
                slot = self._layers.owners.get(id(parameter))
                layer = None if slot is None else self._layers.entries[slot].name
                for path, tensor in find_tensors(state):
                    name = f"{names.get(id(parameter), 'a parameter')}: {'.'.join(map(str, path))}"
                    yield _Held("optimizer", name, layer, local_part(tensor), _MUST_BE_FINITE, type(optimizer).__name__)


def _buffer_rule(module: nn.Module, name: str) -> int:
    return _MAY_BE_INFINITE if may_be_infinite(module, name) else _MUST_BE_FINITE


def _states(optimizer: Any) -> Any:
    # ZeroRedundancyOptimizer keeps this rank's state in an inner optimizer.
    return getattr(getattr(optimizer, "optim", optimizer), "state", {})


def _state_tensors(optimizer: Any) -> list[Tensor]:
    states = list(_states(optimizer).values())
    if {dict}.issuperset(map(type, states)):  # the usual form, which needs no walk
        states = list(chain.from_iterable(map(dict.values, states)))
        if {Tensor}.issuperset(map(type, states)):
            return states
    return list(map(local_part, tensors_in(states)))


def _poison(held: _Held) -> Poison | None:
    parts = [as_real(part) for part, _ in dense_parts(held.tensor, 1.0) if has_values(part)]
    if all(part.sum().isfinite() for part in parts):
        return None
    nan, infinite = sum(int(part.isnan().sum()) for part in parts), sum(int(part.isinf().sum()) for part in parts)
    if not nan and not (infinite and held.rule == _MUST_BE_FINITE):
        return None
    dtype = str(held.tensor.dtype).removeprefix("torch.")
    return Poison(held.part, held.name, held.layer, nan, infinite, held.tensor.numel(), dtype, held.optimizer)
