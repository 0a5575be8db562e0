"""Running a model's code without leaving a trace on it."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradwatch.model.buffers import BufferCopy
from lightning_gradwatch.model.names import is_real
from lightning_gradwatch.model.randomness import (
    get_generator_state,
    is_generator,
    random_state_kept,
    set_generator_state,
)

# How far below a module its attributes are followed: far enough for a meter in a dict, or a list in a meter.
_DEEPEST = 4
# Their objects are not the user's bookkeeping, and some belong to other threads.
_FOREIGN = frozenset(
    {"builtins", "torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_gradwatch"}
    | {"logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "wandb", "mlflow", "comet_ml"}
)


@contextmanager
def untouched(root: nn.Module, device: torch.device) -> Iterator[None]:
    """Hide the gradients; afterwards put back them, the buffers, the attributes and the random state.

    Writes into other tensors are undone by the tracer, which sees each of them happen.
    """
    modules = list(root.modules())
    with ExitStack() as undo:
        undo.enter_context(random_state_kept(device))
        undo.callback(BufferCopy().take(modules).restore)
        seen: set[int] = set()
        for module in modules:
            _keep(vars(module), undo, seen, 0)
        for parameter in root.parameters():
            if is_real(parameter):
                undo.callback(_put_back, parameter, parameter.data, parameter.grad, parameter.requires_grad)
                parameter.grad = None
        yield


def _put_back(parameter: Tensor, data: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    parameter.grad = None
    if type(parameter) is nn.Parameter:
        parameter.data = data
    parameter.requires_grad_(requires_grad)
    parameter.grad = grad


def _keep(value: Any, undo: ExitStack, seen: set[int], depth: int) -> None:
    if id(value) in seen or depth > _DEEPEST or isinstance(value, nn.Module | Tensor | str | int | float | type):
        return
    seen.add(id(value))
    items: Any = ()
    if isinstance(value, dict):
        undo.callback(_refill_dict, value, dict(value))
        items = value.values()
    elif isinstance(value, list | deque | set):
        undo.callback(_refill, value, list(value))
        items = value
    elif isinstance(value, tuple):
        items = value
    elif is_generator(value):
        undo.callback(set_generator_state, value, get_generator_state(value))
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and value.flags.owndata:
            undo.callback(np.copyto, value, value.copy())
    elif type(value).__module__.partition(".")[0] not in _FOREIGN and hasattr(value, "__dict__"):
        _keep(vars(value), undo, seen, depth)
    for item in list(items):
        _keep(item, undo, seen, depth + 1)


def _refill_dict(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    # Only one that changed is written to, since some refuse it.
    if len(mapping) != len(items) or any(key not in mapping or mapping[key] is not items[key] for key in items):
        mapping.clear()
        for key, item in items.items():
            mapping[key] = item


def _refill(container: Any, items: list[Any]) -> None:
    if len(container) != len(items) or any(a is not b for a, b in zip(container, items, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
