"""Tensors inside batches and outputs: in tuples, mappings, dataclasses, and objects such as graphs."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

Path = tuple[Any, ...]

# Objects can refer to anything, themselves included. Real batches are far shallower than this.
_DEEPEST = 8
# A longer container in a batch is not searched if its first, middle and last items hold no tensor.
_LONG_SEQUENCE, _LONG_MAPPING = 16, 64
_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, Dataset, FunctionType, MethodType, ModuleType)


class Attribute(str):
    """A step of a path that is taken with a dot."""


def find_tensors(value: object, objects: bool = False) -> Iterator[tuple[Path, Tensor]]:
    """Each tensor with the keys that lead to it. ``objects`` also opens instances that are not dataclasses."""
    return _found(value, objects, {}, ())


def _found(value: object, objects: bool, opened: dict[int, object], path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif len(path) < _DEEPEST and id(value) not in opened and not (objects and _is_plain_data(value, len(path))):
        opened[id(value)] = value  # holding it keeps its id from being used again
        for key, child in _children(value, objects):
            yield from _found(child, objects, opened, (*path, key))


def tensors_in(value: object) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for _, tensor in find_tensors(value)]


def map_tensors(function: Callable[[Tensor], Any], value: Any, objects: bool = False) -> Any:
    """A copy of the structure with each tensor replaced. Containers are always new; other objects only if needed."""
    return _mapped(function, value, objects, {}, 0)


def _mapped(function: Callable[[Tensor], Any], value: Any, objects: bool, done: dict[int, Any], depth: int) -> Any:
    """What is reached twice is copied once. A reference back to a parent keeps pointing at the original."""
    if isinstance(value, _OPAQUE) or (depth >= _DEEPEST and not isinstance(value, Tensor)):
        return value
    if id(value) not in done:
        done[id(value)] = value, value
        if isinstance(value, Tensor):
            done[id(value)] = value, function(value)
        elif objects and _is_plain_data(value, depth):
            done[id(value)] = value, copy.copy(value)
        else:
            children = dict(_children(value, objects))
            mapped = {key: _mapped(function, item, objects, done, depth + 1) for key, item in children.items()}
            done[id(value)] = value, _rebuilt(value, children, mapped)
    return done[id(value)][1]


def _is_plain_data(value: Any, depth: int) -> bool:
    """Whether it is a long container of ids, words or pairs, which would take longer to search than the step takes."""
    if type(value) is dict and len(value) > _LONG_MAPPING:
        value = list(value.values())
    elif type(value) not in (list, tuple) or len(value) <= _LONG_SEQUENCE:
        return False
    probes = [value[0], value[len(value) // 2], value[-1]]
    return next(_found(probes, True, {}, (None,) * depth), None) is None


def _rebuilt(value: Any, children: dict[Any, Any], mapped: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        items = list(mapped.values())
        # `_make` passes over checks in `__new__`, such as PackedSequence's.
        return type(value)._make(items) if hasattr(value, "_make") else type(value)(items)  # type: ignore[union-attr]
    if isinstance(value, Mapping):
        if not isinstance(value, MutableMapping):
            return mapped
        result = _shallow_copy(value)
        for key, item in mapped.items():
            result[key] = item
        return result
    if all(mapped[key] is item for key, item in children.items()):
        return value
    result = copy.copy(value)
    for key, item in mapped.items():
        object.__setattr__(result, key, item)  # dataclasses can be frozen
    return result


def spell_path(root: str, path: Path) -> str:
    return root + "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path)


def _shallow_copy(mapping: Any) -> Any:
    """A mapping class usually keeps its items in a dict, which ``copy.copy`` would leave shared."""
    result = copy.copy(mapping)
    attributes = getattr(result, "__dict__", {})
    attributes.update({name: dict(item) for name, item in attributes.items() if type(item) is dict})
    return result


def _children(value: Any, objects: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, _OPAQUE):
        return ()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", None)
        return zip(map(Attribute, names), value, strict=True) if names else enumerate(value)
    if dataclasses.is_dataclass(value):
        return [(Attribute(f.name), getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return [(Attribute(name), item) for name, item in getattr(value, "__dict__", {}).items()] if objects else ()
