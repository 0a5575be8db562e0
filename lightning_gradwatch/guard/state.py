"""Checks of weights, buffers and optimizer state for values that were not there when training began."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.kernels.spans import contiguous_parts, real_values
from lightning_gradwatch.measure.kernels.table import PEAK, Depth
from lightning_gradwatch.measure.read_plan import ReadPlan
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.devices import to_device
from lightning_gradwatch.runtime.distributed import AllGather
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.layout import Layout, Shards
from lightning_gradwatch.runtime.modules import is_checked, is_real, may_be_infinite, optimizer_state, tensor_name
from lightning_gradwatch.runtime.nested import find_tensors, tensors_in
from lightning_gradwatch.runtime.readable import (
    PACKED,
    all_can_be_read,
    can_be_read,
    local_part,
    packed_weights,
    why_unreadable,
)
from lightning_gradwatch.runtime.snapshots.values import is_plain
from lightning_gradwatch.step import NonFiniteTensor, Part

_MUST_BE_FINITE, _MAY_BE_INFINITE = 0, 1


class _Held(NamedTuple):
    part: Part
    name: str
    layer: str | None
    tensor: Tensor
    rule: int
    optimizer: str | None = None
    parameter: Tensor | None = None

    @property
    def key(self) -> tuple[Part, str]:
        return self.part, self.name


class StateCheck:
    """Finds the weights, buffers and optimizer state that hold non-finite values.

    Some such values are allowed: those that were there from the start, and NaN that the user's code put in a buffer
    outside a batch, as a placeholder.
    """

    def __init__(self, layers: Layers, layout: Layout, failures: Failures) -> None:
        self._layers, self._layout, self._failures = layers, layout, failures
        self.from_start: list[str] = []
        """The parameters and buffers that were not finite when training began."""
        self.weights_from_start: list[str] = []
        """The parameters among them with other values than a constraint's -inf."""
        self.arrived_spoiled: list[str] = []
        """The optimizer state that was not finite then. It freezes or spoils its weights, so it is never allowed."""
        self._allowed: dict[tuple[Part, str], Tensor] = {}
        self._optimized: dict[int, tuple[Sequence[Tensor], list[int]]] = {}
        self._written_elsewhere: set[int] = set()
        self._all_gather = AllGather(layout.ranks, capacity=64)
        self._plans: dict[int, ReadPlan] = defaultdict(ReadPlan)
        """By the number of optimizers that are screened too."""

    def allow_present_values(self, optimizers: Sequence[Any]) -> list[str]:
        """Never count the values that are non-finite now, but for an optimizer's moments. Returns those with NaN."""
        with_nan = []
        with self._contained():
            unsaved = list(self._walk_buffers(saved=False))
            for held in chain(self._walk(optimizers, False) if self.screen(optimizers).item() else (), unsaved):
                if held.tensor.layout is not torch.strided or not _nonfinite_in(held):
                    continue
                if held.part == "optimizer" and self._is_moment(held):
                    self.arrived_spoiled.append(held.name)
                    continue
                self._allowed[held.key] = ~real_values(held.tensor).isfinite()
                with_nan += [held.name] if held.tensor.isnan().any() else []
                self.from_start.append(held.name)
                if held.part == "weight" and not (real_values(held.tensor) < math.inf).all():
                    self.weights_from_start.append(held.name)
        return with_nan

    def has_placeholder_room(self) -> bool:
        """Whether the model has a buffer that could hold a placeholder. With several ranks, one of them may."""
        with private.no_grad_no_autocast():
            buffers = self._walk([], buffers_only=True)
            return self._layout.ranks.size > 1 or any(map(self._may_hold_placeholders, buffers))

    def allow_placeholders(self) -> None:
        """Never count the NaN that is in buffers now, except in running statistics. It may read from the device."""
        with self._contained():
            candidates = list(filter(self._may_hold_placeholders, self._walk_model([], buffers_only=True)))
            if candidates and self.screen([], buffers_only=True).item():
                self._allowed |= {held.key: held.tensor.isnan() for held in candidates if _nonfinite_in(held)}

    def forget_filled_placeholders(self) -> None:
        """After a good step: a NaN placeholder that has been filled in may not become NaN again."""
        with self._contained():
            for held in self._walk_model([], buffers_only=False) if self._allowed else ():
                if (allowed := self._allowed_in(held)) is not None:
                    self._allowed[held.key] = allowed & ~real_values(held.tensor).isfinite()

    def screen(self, optimizers: Sequence[Any], buffers_only: bool = False) -> Tensor:
        """Whether any of it on this rank is non-finite, as a flag on its device."""
        device = self._layout.ranks.device
        with self._contained():
            found = Accumulator(2, Depth.NORM)
            if self._allowed or buffers_only or self._layers.packed or not self._add_all(found, optimizers):
                held = list(self._walk(optimizers, buffers_only))
                found.add_all(Shards.alike([each.tensor for each in held]), [each.rule for each in held])
            if tables := found.tables():
                peaks = torch.stack([to_device(table.moments[:, PEAK], device) for table in tables])
                return (peaks.isnan().any(1) | peaks[:, _MUST_BE_FINITE].isinf()).any()
        return torch.zeros((), dtype=torch.bool, device=device)

    def local(self, optimizers: Sequence[Any], buffers_only: bool = False) -> list[NonFiniteTensor]:
        return self._locate(optimizers, buffers_only) if self.screen(optimizers, buffers_only).item() else []

    def everywhere(self, optimizers: Sequence[Any], buffers_only: bool = False) -> list[NonFiniteTensor]:
        """What is non-finite on any rank. Every rank must call it."""
        ranks = self._layout.ranks
        if not any(rank["bad"] for rank in self._all_gather.gather({"bad": self.screen(optimizers, buffers_only)})):
            return []
        return [
            nonfinite
            for found in ranks.all_gather_object(self._locate(optimizers, buffers_only))
            for nonfinite in found
        ]

    def note_optimizer_done(self, optimizer: int, parameters: Sequence[Tensor]) -> None:
        self._optimized[optimizer] = parameters, private.tensor_versions(parameters)

    def note_other_writes(self) -> None:
        """Remember the weights that changed since their optimizer's step, so that it is not blamed for them."""
        for parameters, counts in self._optimized.values():
            now = private.tensor_versions(parameters)
            if now != counts:
                self._written_elsewhere.update(id(p) for p, a, b in zip(parameters, counts, now, strict=True) if a != b)
        self._optimized.clear()

    @contextmanager
    def _contained(self) -> Iterator[None]:
        task = "read the weights and their state, so the guard does NOT check them"
        with self._failures.contained(task), private.no_grad_no_autocast():
            yield

    def _locate(self, optimizers: Sequence[Any], buffers_only: bool) -> list[NonFiniteTensor]:
        """It reads each tensor, so it is for after the screen has failed."""
        self.note_other_writes()
        with self._contained():
            found = ((held, _nonfinite_in(held)) for held in self._walk(optimizers, buffers_only))
            return [nonfinite for held, nonfinite in found if nonfinite and not self._allow_constraint(held)]
        return []

    def _add_all(self, found: Accumulator, optimizers: Sequence[Any]) -> bool:
        """Add the tensors of ``_walk`` without naming them. If one cannot be read, it adds none and returns False."""
        weights = self._layout.weights(self._layers.current_parameters()).tensors
        by_rule: tuple[list[Tensor], list[Tensor]] = ([tensor for tensor in weights if tensor is not None], [])
        for module in filter(private.own_buffers, self._layers.modules):
            for name, buffer in private.own_buffers(module).items():
                if is_real(buffer) and is_checked(module, name):
                    by_rule[_buffer_rule(module, name)].append(buffer if type(buffer) is Tensor else local_part(buffer))
        strict, lenient = by_rule
        for optimizer in optimizers:
            strict += _state_tensors(optimizer)
        shards = Shards.alike(strict + lenient)
        rules = [_MUST_BE_FINITE] * len(strict) + [_MAY_BE_INFINITE] * len(lenient)
        if found.add_planned(shards, rules, self._plans[len(optimizers)]):
            return True
        if is_readable := all_can_be_read(shards.tensors):
            found.add_all(shards, rules)
        return is_readable

    def _walk(self, optimizers: Sequence[Any], buffers_only: bool) -> Iterator[_Held]:
        for held in chain(self._walk_model(optimizers, buffers_only), self._walk_states(optimizers)):
            allowed = self._allowed_in(held)
            yield held if allowed is None else held._replace(tensor=held.tensor.masked_fill(allowed, 0))

    def _allowed_in(self, held: _Held) -> Tensor | None:
        allowed = self._allowed.get(held.key)
        return None if allowed is None or allowed.shape != held.tensor.shape else allowed.to(held.tensor.device)

    @staticmethod
    def _may_hold_placeholders(held: _Held) -> bool:
        return held.rule == _MAY_BE_INFINITE and held.tensor.is_floating_point() and is_plain(held.tensor)

    def _allow_constraint(self, held: _Held) -> bool:
        """Allow a weight whose only bad values are -inf that the user's code put there, as a CRF's forbidden moves.

        No gradient flows to such a value, and an optimizer overflows only where one does.
        """
        if held.part != "weight" or not is_plain(held.tensor) or held.tensor.is_complex():
            return False
        forbidden = held.tensor.isneginf()
        if not (forbidden | held.tensor.isfinite()).all():
            return False
        gradient = self._layout.gradients([held.parameter]).tensors[0]  # type: ignore[list-item]
        is_comparable = gradient is not None and is_plain(gradient) and gradient.shape == forbidden.shape
        if held.optimizer is not None and is_comparable and (gradient.nan_to_num(0) * forbidden).any():
            return False
        allowed = self._allowed_in(held)
        self._allowed[held.key] = forbidden if allowed is None else forbidden | allowed
        return True

    def _is_moment(self, held: _Held) -> bool:
        """Whether optimizer state has a value for each of a finite parameter's. A best loss so far may be infinite."""
        name = self._layers.parameter_names().get(id(held.parameter))
        return held.parameter is not None and held.tensor.ndim > 0 and name not in self.from_start

    def _walk_buffers(self, saved: bool) -> Iterator[_Held]:
        for prefix, module in self._layers.root.named_modules():
            for name, buffer in private.own_buffers(module).items():
                if is_real(buffer) and is_checked(module, name) == saved:
                    full_name, values = tensor_name(prefix, name), local_part(buffer)
                    if self._is_readable(full_name, values) if saved else can_be_read(values):
                        layer = self._layers.layer_of(prefix)
                        yield _Held("buffer", full_name, layer, values, _buffer_rule(module, name))

    def _walk_model(self, optimizers: Sequence[Any], buffers_only: bool) -> Iterator[_Held]:
        if not buffers_only:
            yield from self._walk_weights(optimizers)
        yield from self._walk_buffers(saved=True)

    def _walk_weights(self, optimizers: Sequence[Any]) -> Iterator[_Held]:
        holders = {id(p): type(o).__name__ for o in optimizers for p in self._layout.parameters(o) if p.requires_grad}
        packed = packed_weights(self._layers.root.modules())
        for prefix, module in self._layers.root.named_modules():
            layer = self._layers.layer_of(prefix)
            for name, parameter in private.own_parameters(module).items():
                weight = None if parameter is None else self._layout.weights([parameter]).tensors[0]
                if id(parameter) in packed:
                    self._failures.note_unread(tensor_name(prefix, name), PACKED)
                elif weight is not None and self._is_readable(tensor_name(prefix, name), weight):
                    holder = None if id(parameter) in self._written_elsewhere else holders.get(id(parameter))
                    yield _Held("weight", tensor_name(prefix, name), layer, weight, _MUST_BE_FINITE, holder, parameter)

    def _walk_states(self, optimizers: Sequence[Any]) -> Iterator[_Held]:
        names = self._layers.parameter_names() if optimizers else {}
        for optimizer in optimizers:
            holder = type(optimizer).__name__
            for parameter, state in optimizer_state(optimizer).items():
                slot = self._layers.owners.get(id(parameter))
                layer = None if slot is None else self._layers.entries[slot].name
                for path, tensor in find_tensors(state):
                    name = f"{names.get(id(parameter), 'a parameter')}: {'.'.join(map(str, path))}"
                    if self._is_readable(name, values := local_part(tensor)):
                        rule = _MAY_BE_INFINITE if _is_a_score(values, parameter) else _MUST_BE_FINITE
                        yield _Held("optimizer", name, layer, values, rule, holder, parameter)

    def _is_readable(self, name: str, values: Tensor) -> bool:
        if reason := why_unreadable(values):
            self._failures.note_unread(name, reason)
        return reason is None


def _buffer_rule(module: nn.Module, name: str) -> int:
    return _MAY_BE_INFINITE if may_be_infinite(module, name) else _MUST_BE_FINITE


def _is_a_score(state: Tensor, parameter: Any) -> bool:
    """Whether it is one number for a whole parameter, such as a best loss so far."""
    return state.ndim == 0 and isinstance(parameter, Tensor) and parameter.ndim > 0


def _state_tensors(optimizer: Any) -> list[Tensor]:
    states = list(optimizer_state(optimizer).values())
    if {dict}.issuperset(map(type, states)):  # the usual form, which needs no walk
        states = list(chain.from_iterable(map(dict.values, states)))
        if {Tensor}.issuperset(map(type, states)):
            return states
    return list(map(local_part, tensors_in(states)))


def _nonfinite_in(held: _Held) -> NonFiniteTensor | None:
    parts = [(real_values(part), repeats) for part, repeats in contiguous_parts(held.tensor.detach(), 1)]
    if all(part.sum().isfinite() for part, _ in parts):
        return None
    nan, infinite = (
        sum(int(is_bad(part).sum()) * int(n) for part, n in parts) for is_bad in (torch.isnan, torch.isinf)
    )
    if not nan and not (infinite and held.rule == _MUST_BE_FINITE):
        return None
    dtype = str(held.tensor.dtype).removeprefix("torch.")
    return NonFiniteTensor(held.part, held.name, held.layer, nan, infinite, held.tensor.numel(), dtype, held.optimizer)
