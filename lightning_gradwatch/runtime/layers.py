"""A model as a list of layers: their names, parameters and running order."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import is_, methodcaller
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradwatch.history.options import is_selected, matches
from lightning_gradwatch.history.row import Holds, Layer
from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.runtime.hooks import opaque_kind, takes_hooks
from lightning_gradwatch.runtime.modules import ancestors, called_modules, clean_name, is_real, tensor_name
from lightning_gradwatch.runtime.private import own_children, own_parameters
from lightning_gradwatch.runtime.readable import all_can_be_read, can_be_read, packed_weights

_values = methodcaller("values")


class Targets(NamedTuple):
    """Where a hook on a module can go: as the module is, and while compiled code is run eagerly."""

    usual: nn.Module | None = None
    eager: nn.Module | None = None


@dataclass
class Entry:
    """One layer, with its module and its parameters."""

    name: str
    selected: bool
    module: nn.Module | None = None
    """The module inside any wrappers; ``None`` if it was removed, or exists only on another rank."""
    parameters: list[Tensor] = field(default_factory=list)


class Layers:
    """The layers of a model. A layer keeps its index for good, whatever is added or replaced later.

    A slot is a layer's row in the tables of partial sums, and is the same on all ranks. A last slot is for optimized
    tensors that are not part of the model.
    """

    def __init__(
        self, root: nn.Module, include: Sequence[Any] = (), exclude: Sequence[Any] = (), blocks: Sequence[Any] = ()
    ) -> None:
        self.root = root
        self.entries: list[Entry] = []
        self.modules: list[nn.Module] = []
        self.owners: dict[int, int] = {}
        """The layer of each parameter, by ``id``."""
        self.parameters: list[Tensor] = []
        """The parameters of all layers, in the order of ``owners``."""
        self.packed: set[int] = set()
        """The ``id`` of the parameters that hold quantization codes, and no values."""
        self.selected = np.zeros(1, bool)
        """Whether each slot is to be measured."""
        self.opaque: dict[str, str] = {}
        """The modules with layers that hooks cannot see, each with the reason."""
        self.targets: dict[str, Targets] = {}
        """For every module, whether it is a layer or not."""
        self.traced: set[int] = set()
        """What the run's ``Hooks`` have learnt: the ``id`` of modules on which a hook would cost a new graph."""
        self.version = 0
        """It rises whenever the model is found to have changed, so that a plan can tell whether it still holds."""
        self.waiting = False
        """Whether there are new layers that have no slot yet."""
        self._include, self._exclude, self._blocks = include, exclude, blocks
        self._indices: dict[str, int] = {}
        self._module_layers: dict[str, str] = {}
        self._closed = False
        self._called: dict[int, None] = {}
        self._table: tuple[tuple[Layer, ...], np.ndarray] | None = None
        self._scan(grow=True)

    @property
    def slots(self) -> int:
        return len(self.entries) + 1

    @property
    def outside(self) -> int:
        return len(self.entries)

    def refresh(self, grow: bool = False) -> None:
        """Notice modules and parameters that were added or replaced. New layers wait for ``grow``, between steps."""
        grow = grow and not self._closed
        if (grow and self.waiting) or self._contents() != self._scanned:
            self._scan(grow)

    def notice_modules(self) -> None:
        """``refresh``, if a module was added or replaced. It is cheap enough for every step."""
        children = itertools.chain.from_iterable(map(_values, self._tables_with_children))
        if sum(map(len, self._child_tables)) != len(self._children) or not all(map(is_, children, self._children)):
            self._scan(grow=False)

    def agree_on(self, names_by_rank: Sequence[Sequence[str]]) -> None:
        """Give every rank the same slots, for good: collectives of different sizes would hang."""
        self.entries, self._indices = [], {}
        for names in names_by_rank:
            for name in names:
                self._entry(name, grow=True)
        self._closed = True
        self._scan(grow=False)

    def current_parameters(self) -> list[Any]:
        """What the modules' tables of parameters hold now, with repeats and with ``None`` for an empty place."""
        return list(itertools.chain.from_iterable(map(_values, filter(len, map(own_parameters, self.modules)))))

    def slots_of(self, parameters: Sequence[Tensor]) -> np.ndarray:
        slots: list[Any] = list(map(self.owners.get, map(id, parameters)))
        if None in slots:  # the model has changed, or the optimizer also holds tensors from outside it
            self.refresh()
            slots = [self.owners.get(id(parameter), self.outside) for parameter in parameters]
        return np.array(slots, np.intp)

    def measured(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those of the parameters that are in a selected layer, and whose values can be read."""
        selected = list(itertools.compress(parameters, self.selected[self.slots_of(parameters)].tolist()))
        if not self.packed and all_can_be_read(selected):
            return selected
        return [parameter for parameter in selected if id(parameter) not in self.packed and can_be_read(parameter)]

    def layer_of(self, module_name: str) -> str:
        return self._module_layers.get(module_name, clean_name(module_name))

    def is_selected(self, name: str) -> bool:
        return is_selected(name, self._include, self._exclude)

    def module_named(self, name: str) -> nn.Module:
        """The one inside any wrappers."""
        return self._chains[name][-1]

    def name_of(self, module: nn.Module) -> str | None:
        """``None`` for a module that is no part of the model."""
        return self._names.get(id(module))

    def parameter_names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for prefix, module in self.root.named_modules():
            for name, parameter in own_parameters(module).items():
                names.setdefault(id(parameter), tensor_name(prefix, name))
        return names

    def complaints(self) -> Iterator[str]:
        """One sentence for each choice of layers that cannot be what the user meant."""
        names = [entry.name for entry in self.entries]
        chains = called_modules(self.root) if self._blocks else {}
        for pattern in self._include:
            if not any(matches([pattern], name) for name in names):
                yield f"`include` has {pattern!r}, which matches no layer. The layers are {listing(names, 8)}."
        for block in self._blocks:
            if not any(_is_block([block], name, chain) for name, chain in chains.items()):
                classes = dict.fromkeys(type(chain[-1]).__name__ for chain in chains.values())
                yield (
                    f"`blocks` has {block!r}, which matches no module. The modules are "
                    f"{listing(filter(None, chains), 8)}, of the classes {listing(classes, 8)}."
                )

    def note_calls(self, calls: Sequence[int]) -> None:
        """Place each layer that ran for the first time behind the one that ran just before it."""
        followers: dict[int | None, list[int]] = {}
        known = None
        for index in dict.fromkeys(calls):
            if index in self._called:
                known = index
            else:
                followers.setdefault(known, []).append(index)
        if followers:
            self._called = dict.fromkeys(_weave(list(self._called), followers))
            self._table = None

    def table(self) -> tuple[tuple[Layer, ...], np.ndarray]:
        """The selected layers in running order, and the index of each."""
        if self._table is None:
            # A layer that never ran follows its neighbour in the definition.
            followers: dict[int | None, list[int]] = {}
            neighbour = None
            for index in range(len(self.entries)):
                if index in self._called:
                    neighbour = index
                else:
                    followers.setdefault(neighbour, []).append(index)
            order = [index for index in _weave(list(self._called), followers) if self.entries[index].selected]
            self._table = tuple(_describe(self.entries[index]) for index in order), np.array(order, int)
        return self._table

    def _contents(self) -> list[int]:
        tables = filter(len, itertools.chain(self._child_tables, self._parameter_tables))
        return list(map(id, itertools.chain.from_iterable(map(_values, tables))))

    def _entry(self, name: str, grow: bool) -> Entry | None:
        if name not in self._indices:
            if not grow:
                self.waiting = not self._closed
                return None
            self._indices[name] = len(self.entries)
            self.entries.append(Entry(name, self.is_selected(name)))
        return self.entries[self._indices[name]]

    def _scan(self, grow: bool) -> None:
        named = list(self.root.named_modules())
        self._chains = chains = called_modules(self.root)
        self._names = {id(module): name for name, chain in chains.items() for module in chain}
        blocks = {name for name, chain in chains.items() if _is_block(self._blocks, name, chain)}
        opaque = {name: kind for name, chain in chains.items() if (kind := opaque_kind(chain))}
        lineage = {name: ancestors(name) for name in chains}
        parents = {above[-1] for above in lineage.values() if above}
        homes = {name: next((a for a in above if a in blocks), name) for name, above in lineage.items()}
        self._module_layers = {name: homes[clean_name(name)] for name, _ in named}
        metrics = {name for name, chain in chains.items() if isinstance(chain[-1], Metric)}
        owning = {self._module_layers[name] for name, module in named if _has_parameters(module)}

        self.modules = [module for _, module in named]
        self.owners, self.parameters, self.opaque, self._table, self.waiting = {}, [], {}, None, False
        for old in self.entries:
            old.module, old.parameters = None, []
        self.targets = {}
        for name, chain in chains.items():
            hidden_by = next((a for a in lineage[name] if a in opaque), None if takes_hooks(chain[0]) else name)
            is_scripted = any(opaque.get(part) == "scripted" for part in (*lineage[name], name))
            self.targets[name] = Targets(chain[0] if hidden_by is None else None, None if is_scripted else chain[0])
            is_layer = homes[name] == name and (name in blocks or name in owning or name not in parents)
            if metrics.intersection((*lineage[name], name)):  # it scores the model, unless it is trained with it
                is_layer &= any(parameter.requires_grad for parameter in chain[-1].parameters())
            if is_layer and (entry := self._entry(name, grow)):
                entry.module = chain[-1]
                if hidden_by is not None and entry.selected:
                    self.opaque[hidden_by] = opaque[hidden_by]
        for name, module in named:
            index = self._indices.get(self._module_layers[name])
            for parameter in own_parameters(module).values():
                if index is not None and parameter is not None and id(parameter) not in self.owners:
                    self.owners[id(parameter)] = index
                    self.parameters.append(parameter)
                    self.entries[index].parameters.append(parameter)
        self.selected = np.array([entry.selected for entry in self.entries] + [False])
        self.packed = packed_weights(self.modules)
        self._child_tables = list(map(own_children, self.modules))
        self._tables_with_children = [table for table in self._child_tables if len(table)]
        self._children = list(itertools.chain.from_iterable(map(_values, self._child_tables)))
        self._parameter_tables = list(map(own_parameters, self.modules))
        self._scanned = self._contents()
        self.version += 1


def _has_parameters(module: nn.Module) -> bool:
    return any(parameter is not None for parameter in own_parameters(module).values())


def _is_block(blocks: Sequence[Any], name: str, chain: Sequence[nn.Module]) -> bool:
    if not blocks:
        return False
    classes = [cls for module in chain for cls in type(module).__mro__]
    patterns = [block for block in blocks if not isinstance(block, type)]
    return any(cls in blocks or cls.__name__ in blocks for cls in classes) or (bool(name) and matches(patterns, name))


def _weave(order: list[int], followers: dict[int | None, list[int]]) -> list[int]:
    """``order``, with the followers of each index behind it, and those of ``None`` in front."""
    return [*followers.get(None, ()), *(i for index in order for i in (index, *followers.get(index, ())))]


def _describe(entry: Entry) -> Layer:
    holds: Holds = "vectors" if entry.parameters else "nothing"
    # Sharding flattens parameters, so a module's own word on its shape counts too.
    shaped = any(hasattr(entry.module, name) for name in ("in_features", "in_channels", "embed_dim", "hidden_size"))
    if entry.parameters and isinstance(entry.module, nn.Embedding | nn.EmbeddingBag):
        holds = "embedding"
    elif any(shaped or not is_real(p) or sum(size > 1 for size in p.shape) > 1 for p in entry.parameters):
        holds = "matrix"
    return Layer(entry.name, "" if entry.module is None else type(entry.module).__name__, holds)
