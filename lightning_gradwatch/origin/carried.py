"""What a model carries from one batch to the next in plain attributes: counters, hidden states and generators."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, TypeGuard

from torch import Tensor, nn

from lightning_gradwatch.history.errors import pass_on_if_not_ours
from lightning_gradwatch.runtime.private import MODULE_ATTRIBUTES
from lightning_gradwatch.runtime.snapshots.randomness import is_generator
from lightning_gradwatch.runtime.snapshots.reachable import is_helper
from lightning_gradwatch.runtime.snapshots.values import is_plain

# A few small tensors among the attributes are copied, since a running mean may be updated in place.
_MOST_STATISTICS, _LARGEST_STATISTIC = 8, 4096
# Every module has these, such as its tables of hooks. They outnumber a module's own attributes, and are not kept.
_TORCH_NAMES = MODULE_ATTRIBUTES - {"training"}


@dataclass(slots=True)
class KeptAttributes:
    """The attributes at one moment. Iterating gives each owner with what its ``__dict__`` was."""

    owners: list[Any]
    names: list[list[str]]
    values: list[Any]

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        values = iter(self.values)
        for owner, names in zip(self.owners, self.names, strict=True):
            kept = dict(zip(names, islice(values, len(names)), strict=True))
            if not isinstance(owner, nn.Module):
                yield owner, kept
            elif len(kept) > 1:
                yield owner, {name: value for name, value in vars(owner).items() if name in _TORCH_NAMES} | kept


class CarriedState:
    """Keeps the attributes of the user's modules, and of the helper objects that those hold, with no call for each.

    Args:
        copies: Whether to copy the few small tensors among them. Otherwise they are only held.

    Attributes:
        generators: The random generators among the modules' attributes.
    """

    def __init__(self, modules: Sequence[nn.Module], copies: bool) -> None:
        self.modules, self._copies = modules, copies
        custom = [module for module in modules if not type(module).__module__.startswith("torch.")]
        held = [value for module in custom for value in vars(module).values()]
        self.generators = list(filter(is_generator, held))
        self._owners = [*custom, *{id(value): value for value in held if is_helper(value)}.values()]
        self._list_names()

    def keep(self) -> KeptAttributes:
        values = self._values() or self._list_names()
        for at in self._statistics:
            if _is_statistic(value := values[at]):
                values[at] = value.clone()
        return KeptAttributes(self._owners, self._names, values)

    def _values(self) -> list[Any] | None:
        """``None`` if the owners no longer have the listed names."""
        tables = list(map(vars, self._owners))
        if list(map(len, tables)) != self._lengths:
            return None
        try:
            return list(map(dict.__getitem__, map(tables.__getitem__, self._places), self._all_names))
        except KeyError as error:
            pass_on_if_not_ours(error)
            return None

    def _list_names(self) -> list[Any]:
        """Returns their values."""
        tables = [vars(owner).copy() for owner in self._owners]
        self._lengths = list(map(len, tables))
        self._names = [
            [name for name in table if not (name in _TORCH_NAMES and isinstance(owner, nn.Module))]
            for owner, table in zip(self._owners, tables, strict=True)
        ]
        self._all_names = list(chain.from_iterable(self._names))
        self._places = [at for place, names in enumerate(self._names) for at in repeat(place, len(names))]
        values = [tables[place][name] for place, name in zip(self._places, self._all_names, strict=True)]
        statistics = (at for at, value in enumerate(values) if self._copies and _is_statistic(value))
        self._statistics = list(islice(statistics, _MOST_STATISTICS))
        return values


def _is_statistic(value: Any) -> TypeGuard[Tensor]:
    is_small = type(value) is Tensor and is_plain(value) and value.numel() <= _LARGEST_STATISTIC
    return is_small and value.is_floating_point() and not value.requires_grad
