"""What a step can reach through a model's attributes and its code, and what of that cannot be put back."""

import queue
import socket
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import partial
from inspect import unwrap
from multiprocessing import connection, queues
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.quasirandom import SobolEngine
from torch.utils.data import Dataset

from lightning_gradwatch.history.errors import tolerated
from lightning_gradwatch.runtime.nested import attributes_of, builtin_base
from lightning_gradwatch.runtime.snapshots.randomness import is_generator

Named = Iterable[tuple[str, Any]]

MOST_ARRAY_BYTES = 2**28
"""Arrays beyond this many bytes in all are not copied."""
QUEUE, ITERATOR = "a queue or a connection", "an iterator or an open file"

# The items of a longer container are data, and not bookkeeping.
_MOST_ITEMS = 2**16
# Their objects are not the user's bookkeeping, and some belong to other threads.
_FOREIGN = frozenset(
    {"builtins", "collections", "torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_gradwatch"}
    | {"logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "wandb", "mlflow", "comet_ml"}
)
# The compiled classes of these packages hold values, and no state that a step moves on.
_STATELESS = frozenset({"numpy", "pandas", "scipy", "pyarrow", "tokenizers", "sentencepiece", "tiktoken", "regex"})
# These are torch's, and yet a step may move their state on.
_MOVED_BY_A_STEP = (Dataset, Optimizer, LRScheduler, SobolEngine)
_QUEUES = (queue.Queue, queue.SimpleQueue, queues.Queue, queues.SimpleQueue, connection.Connection, socket.socket)
_ENDS = (str, bytes, int, float, type(None), type, Enum, ModuleType, FunctionType, Tensor, nn.Module)
_CONTAINERS = (dict, list, deque, set, tuple, frozenset)
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "lightning_gradwatch", "torchmetrics.", "builtins")
# These hold what the user's code has seen, such as a list of losses. The manual says that they are not put back.
_BARE_CONTAINERS = (list, dict, set, tuple)


class Obstacle(NamedTuple):
    """Something whose state cannot be put back.

    Attributes:
        name: That of the attribute or the variable from which it is reached.
        kind: What it is, such as ``QUEUE``.
    """

    name: str
    kind: str


def reachable(roots: Named) -> Iterator[tuple[str, Any]]:
    """Each object once, at any depth, with the name of its root."""
    seen: dict[int, Any] = {}
    for name, root in roots:
        waiting = [root]
        while waiting:
            value = waiting.pop()
            if not issubclass(type(value), _ENDS) and id(value) not in seen:
                seen[id(value)] = value
                yield name, value
                waiting += _held_by(value)


def tensors_among(roots: Named) -> list[Tensor]:
    """Each tensor once, at any depth."""
    roots = list(roots)
    held = [*(root for _, root in roots), *(item for _, value in reachable(roots) for item in _held_by(value))]
    return list({id(value): value for value in held if issubclass(type(value), Tensor)}.values())


def obstacles_among(roots: Named) -> list[Obstacle]:
    found, array_bytes = [], 0
    for name, value in reachable(roots):
        cls = type(value)
        is_compiled = builtin_base(cls) not in (object, SimpleNamespace) and not issubclass(cls, _CONTAINERS)
        if issubclass(cls, np.ndarray):
            array_bytes += value.nbytes * value.flags.writeable
            if array_bytes > MOST_ARRAY_BYTES and value.flags.writeable:
                found.append(Obstacle(name, "more NumPy data than is copied"))
        elif issubclass(cls, _QUEUES):
            found.append(Obstacle(name, QUEUE))
        elif hasattr(cls, "__next__") and (is_compiled or _package(cls) in _FOREIGN):
            found.append(Obstacle(name, ITERATOR))
        elif is_compiled and not is_generator(value) and not _is_stateless(cls):
            found.append(Obstacle(name, f"an object of the compiled class {cls.__name__}"))
    return found


def has_own_attributes(value: Any) -> bool:
    """Whether its attributes are the user's business, and not a framework's."""
    cls = type(value)
    return (_package(cls) not in _FOREIGN or issubclass(cls, _MOVED_BY_A_STEP)) and not is_generator(value)


def is_helper(value: Any) -> bool:
    """Whether it is an object of the user's that may keep state, such as a meter."""
    cls = type(value)
    return not issubclass(cls, _ENDS) and _package(cls) not in _FOREIGN and cls.__dictoffset__ != 0


def _held_by(value: Any) -> list[Any]:
    cls, held = type(value), []
    if cls in (MethodType, BuiltinMethodType, MethodWrapperType):
        held = [value.__self__]
    elif cls is partial:
        held = [value.func, value.args, value.keywords]
    elif issubclass(cls, _CONTAINERS):
        base: Any = next(base for base in _CONTAINERS if issubclass(cls, base))
        if base.__len__(value) <= _MOST_ITEMS:
            held = list(dict.values(value) if base is dict else base.__iter__(value))
    return [*held, *attributes_of(value).values()] if has_own_attributes(value) else held


def _is_stateless(cls: type) -> bool:
    package, is_pybind_enum = _package(builtin_base(cls)), "__members__" in vars(cls)
    return is_pybind_enum or package in _FOREIGN or package in _STATELESS or package in sys.stdlib_module_names


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


class StepCode:
    """Follows names from some methods of a model into the methods and functions that they may call.

    Args:
        owners: A model's modules with the root first, or any other objects.
        others: More functions that the step calls, and objects that it is given.
        entries: The methods to start from.

    Attributes:
        names: Every attribute and variable that this code mentions.
        outside: The objects outside the model that it mentions, such as a global simulator or the data module.
    """

    def __init__(
        self, owners: Sequence[Any], others: Sequence[Any] = (), entries: Sequence[str] = ("training_step", "forward")
    ) -> None:
        self.names = set(entries)
        self.outside: list[tuple[str, Any]] = [(type(other).__name__, other) for other in others]
        classes = {cls for owner in owners for cls in type(owner).__mro__}
        members = [item for cls in classes if not cls.__module__.startswith(_FRAMEWORKS) for item in vars(cls).items()]
        members += [item for owner in owners for item in attributes_of(owner).items() if type(item[1]) is FunctionType]
        members += [(entries[0], getattr(other, "__func__", other)) for other in others]
        read: set[FunctionType | None] = {None}
        while waiting := {_function(member) for name, member in members if name in self.names} - read:
            read |= waiting
            for function in filter(None, waiting):
                members += self._read(function)
        if "datamodule" in self.names:
            self.outside.append(("datamodule", getattr(vars(owners[0]).get("_trainer"), "datamodule", None)))

    def _read(self, function: FunctionType) -> list[tuple[str, Any]]:
        """Note what one function mentions, and return the other functions among that."""
        names = {*_names_in(function.__code__), *function.__code__.co_freevars}
        self.names |= names
        file = function.__code__.co_filename
        if "site-packages" in file or "dist-packages" in file:  # a library's globals are its registries and caches
            return []
        variables = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with tolerated(ValueError):  # it is empty
                variables[name] = cell.cell_contents
        self.outside += [item for item in variables.items() if not isinstance(item[1], _BARE_CONTAINERS)]
        return [item for item in variables.items() if type(item[1]) is FunctionType]


def roots_of_step(modules: Sequence[nn.Module], others: Sequence[Any] = ()) -> list[tuple[str, Any]]:
    """The modules' attributes, and the objects outside the model that the step's code mentions."""
    return [*(item for module in modules for item in vars(module).items()), *StepCode(modules, others).outside]


def names_in_step(modules: Sequence[nn.Module], hooks: Sequence[Any]) -> set[str]:
    """What the step's code mentions, also in its hooks and in the methods of the objects that it can reach."""
    functions = [hook.func if type(hook) is partial else hook for hook in hooks]
    helpers = [value for _, value in reachable(roots_of_step(modules, hooks)) if is_helper(value)]
    return StepCode([*modules, *helpers], functions, ("training_step", "forward", "__call__")).names


def _function(member: Any) -> FunctionType | None:
    """The function behind a method, a property or a decorator."""
    if isinstance(member, property):
        member = member.fget
    if not isinstance(member, FunctionType | staticmethod | classmethod):
        return None
    function = unwrap(member)  # type: ignore[arg-type]
    return function if type(function) is FunctionType else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # for `getattr`
            yield constant
