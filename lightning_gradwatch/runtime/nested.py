"""Tensors inside batches and outputs: in tuples, mappings, dataclasses, and objects such as graphs.

An object of the user's class is read through its ``__dict__``, its slots and the built-in container that it derives
from. None of its own methods runs, except in ``find_tensors``, which is for a step that has failed.
"""

import re
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

Path = tuple[Any, ...]

# Objects can refer to anything, themselves included. Real batches are far shallower than this.
_DEEPEST = 8
# A longer container in a batch is not searched if its first, middle and last items hold no tensor.
_LONG_SEQUENCE, _LONG_MAPPING = 16, 64
_CONTAINERS = (list, tuple, dict, OrderedDict, defaultdict, MappingProxyType)
_BASES = frozenset({*_CONTAINERS, SimpleNamespace, object})
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_NAME = re.compile(r"[^\s@]{1,64}")


class Sealed:
    """The base class of our own objects that travel among a step's arguments, and are no part of its batch."""

    __slots__ = ()


_NEVER_OPENED = (Sealed, nn.Module, Dataset, Enum, PurePath)


class Attribute(str):
    """A step of a path that is taken with a dot."""


@dataclass(slots=True, eq=False)
class _Parts:
    """A container or an object that was taken apart.

    Attributes:
        base: The built-in class that makes an instance of ``cls`` and holds its items.
    """

    cls: type
    base: Any
    keys: list[Any] | None = None
    items: list[Any] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class _WeakReference:
    """As the parts of a graph hold to the whole."""

    target: _Parts


def tensors_in(value: object, objects: bool = False) -> list[Tensor]:
    """The tensors in a structure. ``objects`` also opens instances that are neither mappings nor dataclasses."""
    if issubclass(type(value), Tensor):
        return [value]  # type: ignore[list-item]
    found: list[Tensor] = []
    _collect(value, objects, found, set(), 0)
    return found


def _collect(value: Any, objects: bool, found: list[Tensor], opened: set[int], depth: int) -> None:
    if depth >= _DEEPEST or id(value) in opened or (base := _base_of(type(value), objects)) is None:
        return
    opened.add(id(value))
    children = _items_of(value, base) if base in _CONTAINERS else list(attributes_of(value).values())
    if objects and _is_plain_data(value, children, depth):
        return
    for child in children:
        if issubclass(type(child), Tensor):
            found.append(child)
        elif type(child) not in _ATOMS:
            _collect(child, objects, found, opened, depth + 1)


def take_apart(function: Callable[[Tensor], Any], value: Any, objects: bool = False) -> Any:
    """A record of the structure as it is now, with each tensor replaced. ``put_together`` makes a copy from it."""
    return _taken_apart(function, value, objects, {}, 0)


def _taken_apart(function: Callable[[Tensor], Any], value: Any, objects: bool, done: dict[int, Any], depth: int) -> Any:
    cls = type(value)
    if cls in _ATOMS:
        return value
    if id(value) in done:
        return done[id(value)]
    if issubclass(cls, Tensor):
        done[id(value)] = function(value)
        return done[id(value)]
    if cls is weakref.ref and isinstance(done.get(id(value())), _Parts):
        return _WeakReference(done[id(value())])
    if depth >= _DEEPEST or (base := _base_of(cls, objects)) is None or hasattr(cls, "__del__"):
        return value
    parts = done[id(value)] = _Parts(cls, base)
    if base in _CONTAINERS:
        parts.keys = None if issubclass(cls, list | tuple) else list(base.keys(value))
        parts.items = _items_of(value, base)
        if not (objects and _is_plain_data(value, parts.items, depth)):
            parts.items = [_taken_apart(function, item, objects, done, depth + 1) for item in parts.items]
    if cls not in (list, tuple, dict):
        attributes = attributes_of(value)
        parts.attributes = {key: _taken_apart(function, v, objects, done, depth + 1) for key, v in attributes.items()}
        if base not in _CONTAINERS and all(parts.attributes[key] is v for key, v in attributes.items()):
            done[id(value)] = value  # it holds nothing to copy, and may be known by its identity
    return done[id(value)]


def put_together(record: Any, function: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """A new structure from what ``take_apart`` gave. ``function`` replaces each value that is no container."""
    return _put_together(record, function, {})


def _put_together(parts: Any, function: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    if type(parts) in _ATOMS:
        return parts
    if id(parts) in done:
        return done[id(parts)]
    if type(parts) is _WeakReference:
        return weakref.ref(_put_together(parts.target, function, done))
    if type(parts) is not _Parts:
        done[id(parts)] = function(parts)
        return done[id(parts)]
    cls, base = (dict, dict) if parts.base is MappingProxyType else (parts.cls, parts.base)
    if base is tuple:
        items = [_put_together(item, function, done) for item in parts.items]
        # torch's own tuples, such as the result of `max`, can be made only by their class.
        result = done[id(parts)] = cls(items) if _has_builtin_new(cls) else tuple.__new__(cls, items)
    else:
        result = done[id(parts)] = base.__new__(cls)
        items = [_put_together(item, function, done) for item in parts.items]
        if base is list:
            list.extend(result, items)
        for key, item in zip(parts.keys or (), items, strict=False):
            base.__setitem__(result, key, item)
    for name, item in parts.attributes.items():
        set_attribute(result, name, _put_together(item, function, done))
    return result


def map_tensors(function: Callable[[Tensor], Any], value: Any, objects: bool = False) -> Any:
    """A copy of the structure with each tensor replaced. It shares no container with the original."""
    return put_together(take_apart(function, value, objects))


def find_tensors(value: object, objects: bool = False) -> Iterator[tuple[Path, Tensor]]:
    """Each tensor with the keys that the user would write to reach it. It asks a mapping for its items."""
    return _found(value, objects, {}, ())


def _found(value: Any, objects: bool, opened: dict[int, object], path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif len(path) < _DEEPEST and id(value) not in opened:
        opened[id(value)] = value  # holding it keeps its id from being used again
        children = list(children_of(value, objects))
        if not (objects and _is_plain_data(value, [child for _, child in children], len(path))):
            for key, child in children:
                yield from _found(child, objects, opened, (*path, key))


def children_of(value: Any, objects: bool) -> Iterable[tuple[Any, Any]]:
    """What a value holds, under the keys that the user would write."""
    if _base_of(type(value), objects) is None:
        return ()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", None)
        return zip(map(Attribute, names), value, strict=True) if names else enumerate(value)
    return [(Attribute(name), item) for name, item in attributes_of(value).items()]


def spell_path(root: str, path: Path) -> str:
    return root + "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path)


def spell_in_batch(path: Path) -> str:
    """Without the keys that may be the data itself, such as a sentence or an e-mail address."""
    return "batch" + "".join(spell_path("", (key,)) if _is_a_name(key) else "[...]" for key in path)


def _is_a_name(key: object) -> bool:
    return isinstance(key, int | Enum) or (isinstance(key, str) and _NAME.fullmatch(key) is not None)


def attributes_of(value: object) -> dict[str, Any]:
    """What an object has in its ``__dict__`` and its slots."""
    cls = type(value)
    attributes = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
    for name, slot in _slots_of(cls).items():
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:  # it is empty
            continue
    return attributes


def set_attribute(owner: object, name: str, value: Any) -> None:
    """Write one of ``attributes_of``, past any ``__setattr__`` or property."""
    if slot := _slots_of(type(owner)).get(name):
        slot.__set__(owner, value)
    else:
        object.__getattribute__(owner, "__dict__")[name] = value


def builtin_base(cls: type) -> type:
    """The first class among its bases that is not written in Python."""
    return next(base for base in cls.__mro__ if base in _BASES or _has_builtin_new(base))


def _slots_of(cls: type) -> dict[str, Any]:
    owners = (base for base in cls.__mro__ if "__slots__" in vars(base) or base is defaultdict)
    return {name: slot for base in owners for name, slot in vars(base).items() if type(slot) is MemberDescriptorType}


def _base_of(cls: type, objects: bool) -> Any:
    """The built-in class through which an instance is read, or ``None`` if it is not opened."""
    if cls in _CONTAINERS:
        return cls
    if cls in _ATOMS or issubclass(cls, _NEVER_OPENED):
        return None
    base = tuple if issubclass(cls, tuple) else builtin_base(cls)
    if base in _CONTAINERS:
        return base
    is_wanted = objects or issubclass(cls, Mapping) or hasattr(cls, "__dataclass_fields__")
    return base if is_wanted and base in _BASES else None


def _has_builtin_new(cls: type) -> bool:
    return type(vars(cls).get("__new__")) is BuiltinFunctionType


def _items_of(value: Any, base: Any) -> list[Any]:
    return list(base.__iter__(value) if base in (list, tuple) else base.values(value))


def _is_plain_data(value: Any, items: list[Any], depth: int) -> bool:
    """Whether it is a long container of ids, words or pairs, which would take longer to search than the step takes."""
    longest = _LONG_MAPPING if type(value) is dict else _LONG_SEQUENCE
    if type(value) not in (list, tuple, dict) or len(items) <= longest:
        return False
    found: list[Tensor] = []
    _collect([items[0], items[len(items) // 2], items[-1]], True, found, set(), depth)
    return not found
