"""The plain attributes of modules, and the containers and helper objects among them."""

import array
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from lightning_gradwatch.model.nested import attributes_of, set_attribute
from lightning_gradwatch.model.private import own_children, own_parameters
from lightning_gradwatch.state.randomness import get_generator_state, is_generator, set_generator_state
from lightning_gradwatch.state.reachable import MOST_ARRAY_BYTES, Named, has_own_attributes, reachable
from lightning_gradwatch.state.threads import user_threads_are_running


class Attributes:
    """The modules' plain attributes, and what is in them at any depth, as a part of a snapshot.

    While other threads of the user's run, only the attributes themselves are put back, and not what is in them.
    Nothing tells their changes to a container from ours, and an item too many does less harm than a lost one.

    Args:
        others: Objects outside the modules to keep too.
    """

    def __init__(self, modules: Sequence[nn.Module], others: Named = ()) -> None:
        self._restorers: list[Callable[[], object]] = []
        self._array_bytes = 0
        roots = [item for module in modules for item in vars(module).items()]
        for module in modules:
            for table in (vars(module), own_children(module), own_parameters(module)):
                if isinstance(table, dict):  # a scripted module's are views into its compiled form
                    self._restorers.append(partial(refill_dict, table, dict(table)))
        if user_threads_are_running():
            kept = [value for _, value in roots if is_generator(value)]
        else:
            kept = [value for _, value in reachable([*roots, *others])]
        for value in kept:
            self._keep(value)

    def restore(self) -> None:
        for restore in reversed(self._restorers):
            restore()

    def _keep(self, value: Any) -> None:
        cls = type(value)
        if is_generator(value):
            self._restorers.append(partial(set_generator_state, value, get_generator_state(value)))
        elif issubclass(cls, dict):
            self._restorers.append(partial(refill_dict, value, dict(dict.items(value))))
        elif issubclass(cls, list | deque | set):
            self._restorers.append(partial(refill, value, list(value)))
        elif issubclass(cls, bytearray | array.array):
            self._restorers.append(partial(_refill_bytes, value, value[:]))
        elif issubclass(cls, np.ndarray) and value.flags.writeable:
            self._array_bytes += value.nbytes
            if self._array_bytes <= MOST_ARRAY_BYTES:
                self._restorers.append(partial(_refill_array, value, np.array(value)))
        if has_own_attributes(value):
            self._restorers.append(partial(_reset_attributes, value, attributes_of(value)))


def refill_dict(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    """Only what differs is written, since some mappings refuse it, and another thread may be reading."""
    for key in [key for key in list(dict.keys(mapping)) if key not in items]:
        del mapping[key]
    for key, item in items.items():
        if dict.get(mapping, key, items) is not item:
            mapping[key] = item


def refill(container: Any, items: list[Any]) -> None:
    if len(container) != len(items) or any(a is not b for a, b in zip(container, items, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_bytes(container: Any, items: Any) -> None:
    container[:] = items


def _refill_array(values: np.ndarray, copy: np.ndarray) -> None:
    """One that has not changed is not written to, since it may be a file that is mapped into memory."""
    if values.shape == copy.shape and values.tobytes() != copy.tobytes():
        np.copyto(values, copy)


def _reset_attributes(value: object, attributes: dict[str, Any]) -> None:
    now = attributes_of(value)
    for name in now.keys() - attributes.keys():
        object.__delattr__(value, name)
    for name, item in attributes.items():
        if now.get(name, now) is not item:
            set_attribute(value, name, item)
