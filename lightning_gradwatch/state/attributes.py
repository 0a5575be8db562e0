"""The plain attributes of modules, and the containers and helper objects among them."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_gradwatch.model.private import own_children, own_parameters
from lightning_gradwatch.state.randomness import (
    get_generator_state,
    is_generator,
    set_generator_state,
)
from lightning_gradwatch.state.threads import user_threads_are_running

# An array or a container that is larger than this is data, and not bookkeeping.
_MOST_BYTES, _MOST_ITEMS = 2**24, 2**16
# How far below a module its attributes are followed: far enough for a meter in a dict, or a list in a meter.
_DEEPEST = 4
# Their objects are not the user's bookkeeping, and some belong to other threads.
_FOREIGN = frozenset(
    {"builtins", "collections", "torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_gradwatch"}
    | {"logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "wandb", "mlflow", "comet_ml"}
)


class Attributes:
    """The modules' plain attributes, as a part of a snapshot.

    While other threads of the user's run, only the attributes themselves are put back, and not what is in them.

    Nothing tells their changes to a container from ours, and an item too many does less harm than a lost one.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._restorers: list[Callable[[], object]] = []
        seen: set[int] = set()
        depth = _DEEPEST if user_threads_are_running() else 0
        for module in modules:
            for table in (vars(module), own_children(module), own_parameters(module)):
                _keep(table, self._restorers, seen, depth)
            for generator in filter(is_generator, vars(module).values()):
                _keep(generator, self._restorers, seen, 0)

    def restore(self) -> None:
        for restore in reversed(self._restorers):
            restore()


def _keep(value: Any, undo: list[Callable[[], object]], seen: set[int], depth: int) -> None:
    if depth > _DEEPEST or id(value) in seen or isinstance(value, nn.Module | Tensor | str | int | float | type):
        return
    seen.add(id(value))
    items: Any = ()
    if isinstance(value, dict):
        undo.append(partial(refill_dict, value, dict(value)))
        items = value.values()
    elif isinstance(value, list | deque | set):
        undo.append(partial(_refill, value, list(value)))
        items = value
    elif isinstance(value, tuple):
        items = value
    elif is_generator(value):
        undo.append(partial(set_generator_state, value, get_generator_state(value)))
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and value.flags.owndata and value.nbytes <= _MOST_BYTES:
            undo.append(partial(np.copyto, value, value.copy()))
    elif is_helper(value):
        _keep(vars(value), undo, seen, depth)
    for item in list(items) if len(items) <= _MOST_ITEMS else ():
        _keep(item, undo, seen, depth + 1)


def is_helper(value: Any) -> bool:
    """Whether it is an object of the user's that may keep state, such as a meter."""
    is_foreign = isinstance(value, nn.Module | Tensor | type) or type(value).__module__.partition(".")[0] in _FOREIGN
    return not is_foreign and isinstance(getattr(value, "__dict__", None), dict)


def refill_dict(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    """Only what differs is written, since some mappings refuse it, and another thread may be reading."""
    for key in [key for key in list(mapping) if key not in items]:
        del mapping[key]
    for key, item in items.items():
        if key not in mapping or mapping[key] is not item:
            mapping[key] = item


def _refill(container: Any, items: list[Any]) -> None:
    if len(container) != len(items) or any(a is not b for a, b in zip(container, items, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
