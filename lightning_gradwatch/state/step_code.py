"""What the code of a model's step refers to, as far as its names tell."""

from collections.abc import Iterator, Sequence
from inspect import unwrap
from types import CodeType, FunctionType
from typing import Any

from lightning_gradwatch.model.nested import attributes_of
from lightning_gradwatch.records.problems import tolerated

_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "lightning_gradwatch.", "torchmetrics.", "builtins")
# These hold what the user's code has seen, such as a list of losses. The manual says that they are not put back.
_BARE_CONTAINERS = (list, dict, set, tuple)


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
