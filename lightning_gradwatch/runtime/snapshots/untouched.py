"""Running a model's code without leaving a trace on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradwatch.runtime.modules import is_real
from lightning_gradwatch.runtime.private import gradient_hook_tables
from lightning_gradwatch.runtime.snapshots.attributes import Attributes
from lightning_gradwatch.runtime.snapshots.metrics import Metrics, metrics_in
from lightning_gradwatch.runtime.snapshots.randomness import (
    RandomNumbers,
    drawn_by_other_threads,
    user_threads_are_running,
)
from lightning_gradwatch.runtime.snapshots.reachable import (
    Obstacle,
    StepCode,
    obstacles_among,
    roots_of_step,
    tensors_among,
)
from lightning_gradwatch.runtime.snapshots.tensors import ModelTensors, Writes, fitting
from lightning_gradwatch.runtime.snapshots.values import Snapshot, Values, is_plain

_MOST_HELD_BYTES = 2**26

_is_inside = ContextVar("is_inside", default=False)


@contextmanager
def untouched(root: nn.Module, device: torch.device, others: Sequence[Any] = ()) -> Iterator[RandomNumbers]:
    """Hide the gradients; afterwards put back them, the buffers, the attributes and the random state.

    Writes into other tensors, and into large buffers, are undone by the tracer, which sees each of them happen.

    Args:
        others: What the code that is run uses beside the model. It is put back too.

    Yields:
        The random number generators that may be set, which are those that no other thread draws from.
    """
    modules, writes = list(root.modules()), Writes()
    writes.is_trial = False
    generators = RandomNumbers(device, leave=drawn_by_other_threads(device))
    totals = Metrics(metrics_in(modules), active=set())
    attributes = Attributes(modules, StepCode(modules, others).outside)
    with Snapshot(generators, ModelTensors(modules, (), writes), attributes, totals, _Hidden(root)):
        token = _is_inside.set(True)
        try:
            yield generators
        finally:
            _is_inside.reset(token)


def held_tensors(root: nn.Module) -> Values:
    """For code that runs without the tracer: the tensors that are no weights, and that the model's code can reach."""
    if user_threads_are_running():  # nothing tells their writes from ours
        return Values([])
    roots = roots_of_step(list(root.modules()))
    held = [tensor for tensor in tensors_among(roots) if type(tensor) is Tensor and not tensor.requires_grad]
    return Values(fitting(list(filter(is_plain, held)), _MOST_HELD_BYTES))


def obstacles_in(root: nn.Module, others: Sequence[Any]) -> list[Obstacle]:
    """What the model's step may use, and ``untouched`` cannot put back."""
    modules = list(root.modules())
    code = StepCode(modules, others)
    named = [(name, value) for module in modules for name, value in vars(module).items() if name in code.names]
    return obstacles_among([*named, *code.outside])


def is_untouchable() -> bool:
    """Whether this thread is inside ``untouched``, where forward and backward passes are no part of training."""
    return _is_inside.get()


class _Hidden:
    """Takes each parameter's gradient away, and remembers each tensor's memory, its hooks and if it is trained."""

    def __init__(self, root: nn.Module) -> None:
        self._kept = [
            (p, p.data if is_plain(p) else p, p.grad, p.requires_grad)
            for p in chain(root.parameters(), root.buffers())
            if is_real(p) and p.is_leaf
        ]
        self._hook_keys = {key for p, *_ in self._kept for table in gradient_hook_tables(p) for key in table}
        for parameter, *_ in self._kept:
            parameter.grad = None

    def restore(self) -> None:
        for parameter, data, gradient, requires_grad in self._kept:
            parameter.grad = None
            if data is not parameter:
                parameter.data = data
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
            parameter.grad = gradient
            for table in gradient_hook_tables(parameter):
                for key in table.keys() - self._hook_keys:
                    del table[key]
