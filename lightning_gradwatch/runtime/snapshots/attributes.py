"""Snapshots of the plain attributes of modules, helper objects and callbacks.

Those that go into a checkpoint, through ``get_extra_state`` or a callback's ``state_dict``, are known by the names in
those methods' code, so a healthy step calls none of them.
"""

import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradwatch.runtime.nested import attributes_of, set_attribute
from lightning_gradwatch.runtime.nonfinite import count_nonfinite
from lightning_gradwatch.runtime.private import own_children, own_parameters
from lightning_gradwatch.runtime.snapshots.randomness import (
    get_generator_state,
    is_generator,
    set_generator_state,
    user_threads_are_running,
)
from lightning_gradwatch.runtime.snapshots.reachable import (
    MOST_ARRAY_BYTES,
    Named,
    StepCode,
    has_own_attributes,
    is_helper,
    reachable,
)
from lightning_gradwatch.runtime.snapshots.values import Values, bytes_to_copy, is_plain

EXTRA_STATE, CALLBACK_STATE, OTHER_KEYS = "get_extra_state", "state_dict", "on_save_checkpoint"

# They are copied before each step. What is larger, as an average of the weights is, is left to the checkpoint's check.
_MOST_BYTES, _MOST_ITEMS, _DEEPEST = 2**22, 256, 4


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
            self._restorers.append(partial(_reset_class, module, type(module), _parametrized(type(module))))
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


def optimizer_attributes(optimizers: Iterable[Any]) -> Attributes:
    """Their groups and the entries of their state, also of one inside another, whose step is not held back."""
    return Attributes([], [("optimizer", each) for each in optimizers if isinstance(each, Optimizer)])


def _parametrized(cls: type) -> dict[str, property]:
    """A parametrized module has a class of its own, with a property for each such tensor."""
    if not cls.__name__.startswith("Parametrized"):
        return {}
    return {name: value for name, value in vars(cls).items() if isinstance(value, property)}


def _reset_class(module: nn.Module, cls: type, properties: dict[str, property]) -> None:
    if type(module) is not cls:
        object.__setattr__(module, "__class__", cls)
    for name in _parametrized(cls).keys() - properties.keys():
        delattr(cls, name)
    for name in properties.keys() - vars(cls).keys():
        setattr(cls, name, properties[name])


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


class Saver(NamedTuple):
    """An object with a method of the user's that puts state into a checkpoint."""

    owner: Any
    method: str
    names: frozenset[str]
    """What that method mentions, and so may save."""

    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in attributes_of(self.owner).items() if name in self.names}


def savers_among(modules: Sequence[nn.Module], callbacks: Iterable[Any]) -> list[Saver]:
    methods = [(m, EXTRA_STATE) for m in modules if type(m).get_extra_state is not nn.Module.get_extra_state]
    methods += [(modules[0], OTHER_KEYS), *((c, method) for c in callbacks for method in (CALLBACK_STATE, OTHER_KEYS))]
    savers = (Saver(owner, method, frozenset(StepCode([owner], entries=[method]).names)) for owner, method in methods)
    return [saver for saver in savers if len(saver.names) > 1]


class SavedAttributes:
    """One saver's attributes, as a part of a snapshot.

    Extra state is a part of the model, and is always put back. A callback may count batches or time, which must go on,
    so its attributes are put back only if that rids them of a non-finite value.

    Attributes:
        is_whole: Whether nothing was too large to keep.
    """

    def __init__(self, saver: Saver) -> None:
        self.saver, self._attributes = saver, saver.attributes()
        self._restorers: list[Callable[[], object]] = []
        self._tensors: list[Tensor] = []
        self._room, self.is_whole = _MOST_BYTES, True
        for value in self._attributes.values():
            self._keep(value, depth=0)
        self._values = Values(self._tensors)

    def is_spoiled(self) -> bool:
        """Whether the attributes hold more non-finite values than they did. It reads from the device."""
        if not (now := sum(count_nonfinite(self.saver.attributes()))):
            return False
        present = SavedAttributes(self.saver)
        self._put_back()
        before = sum(count_nonfinite(self.saver.attributes()))
        present._put_back()
        return now > before

    def restore(self) -> None:
        if self.saver.method == EXTRA_STATE or self.is_spoiled():
            self._put_back()

    def _put_back(self) -> None:
        _reset(self.saver.owner, self._attributes, self.saver.attributes())
        for restore in self._restorers:
            restore()
        self._values.restore()

    def _keep(self, value: Any, depth: int) -> None:
        cls = type(value)
        held: dict[Any, Any] = {}
        if cls is Tensor and is_plain(value):
            self._tensors += [value] * self._has_room(bytes_to_copy(value))
        elif cls is np.ndarray and value.flags.writeable:
            self._restorers += [partial(np.copyto, value, value.copy())] if self._has_room(value.nbytes) else []
        elif issubclass(cls, list) and len(value) > _MOST_ITEMS:  # it only grows, so it is cut back to its length
            self._restorers.append(partial(value.__delitem__, slice(len(value), None)))
        elif issubclass(cls, nn.Module) or (issubclass(cls, dict | deque | tuple) and len(value) > _MOST_ITEMS):
            self.is_whole = False
        elif issubclass(cls, dict):
            held = dict(dict.items(value))
            self._restorers.append(partial(refill_dict, value, held))
        elif issubclass(cls, list | deque):
            held = dict(enumerate(value))
            self._restorers.append(partial(refill, value, list(value)))
        elif issubclass(cls, tuple):
            held = dict(enumerate(value))
        elif is_helper(value):
            held = attributes_of(value)
            self._restorers.append(lambda: _reset(value, held, attributes_of(value)))
        self.is_whole &= not held or depth < _DEEPEST
        for item in held.values() if held and depth < _DEEPEST else ():
            self._keep(item, depth + 1)

    def _has_room(self, nbytes: int) -> bool:
        if nbytes > self._room:
            self.is_whole = False
            return False
        self._room -= nbytes
        return True


def _reset(owner: Any, before: dict[str, Any], now: dict[str, Any]) -> None:
    for name in now.keys() - before.keys():
        object.__delattr__(owner, name)
    for name, value in before.items():
        set_attribute(owner, name, value)
