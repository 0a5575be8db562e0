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
_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, Dataset, FunctionType, MethodType, ModuleType)


class Attribute(str):
    """A step of a path that is taken with a dot."""


def find_tensors(value: object, objects: bool = False, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Each tensor with the keys that lead to it. ``objects`` also opens instances that are not dataclasses."""
    if isinstance(value, Tensor):
        yield path, value
    elif len(path) < _DEEPEST:
        for key, item in _children(value, objects):
            yield from find_tensors(item, objects, (*path, key))


def tensors_in(value: object) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for _, tensor in find_tensors(value)]


def map_tensors(function: Callable[[Tensor], Any], value: Any, objects: bool = False, depth: int = 0) -> Any:
    """A copy of the structure with each tensor replaced. Containers are always new; other objects only if needed."""
    if isinstance(value, Tensor):
        return function(value)
    if depth >= _DEEPEST or isinstance(value, _OPAQUE):
        return value
    children = dict(_children(value, objects))
    mapped = {key: map_tensors(function, item, objects, depth + 1) for key, item in children.items()}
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
