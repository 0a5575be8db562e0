"""The plain attributes that go into a checkpoint, through ``get_extra_state`` or a callback's ``state_dict``.

They are known by the names in those methods' code, so a healthy step calls none of them.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lightning_gradwatch.model.finite import count_nonfinite
from lightning_gradwatch.model.nested import attributes_of, set_attribute
from lightning_gradwatch.state.attributes import refill, refill_dict
from lightning_gradwatch.state.reachable import is_helper
from lightning_gradwatch.state.step_code import StepCode
from lightning_gradwatch.state.values import Values, bytes_to_copy, is_plain

EXTRA_STATE, CALLBACK_STATE, OTHER_KEYS = "get_extra_state", "state_dict", "on_save_checkpoint"

# They are copied before each step. What is larger, as an average of the weights is, is left to the checkpoint's check.
_MOST_BYTES, _MOST_ITEMS, _DEEPEST = 2**22, 256, 4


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
