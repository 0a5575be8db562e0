"""Which tensor each module holds under each name of a buffer. ``Values`` keeps what is in them."""

from collections.abc import Sequence
from itertools import chain
from operator import is_, methodcaller

from torch import Tensor, nn

from lightning_gradwatch.model import private
from lightning_gradwatch.model.modules import is_real
from lightning_gradwatch.model.readable import stored_tensors
from lightning_gradwatch.state.snapshot import Snapshot
from lightning_gradwatch.state.values import Values

_values = methodcaller("values")


class Buffers:
    """The modules' tables of buffers. A buffer that the forward replaces needs no copy, since the old one is kept.

    Args:
        modules: A root, and then all the modules beneath it.

    Attributes:
        tensors: The buffers that have values.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._tables = {id(module): dict(table) for module in modules if (table := private.own_buffers(module))}
        held = [buffer for buffer in chain.from_iterable(map(dict.values, self._tables.values())) if buffer is not None]
        self.tensors: list[Tensor] = list(filter(is_real, held))
        self._all_tables = list(map(private.own_buffers, modules))
        self._filled_tables = [table for table in self._all_tables if len(table)]
        self._listed = list(chain.from_iterable(map(_values, self._filled_tables)))
        self._lazy = set() if len(held) == len(self.tensors) else set(map(id, held)) - set(map(id, self.tensors))

    def still_hold(self) -> bool:
        """Whether the modules have the very same buffers. It takes no Python call for each."""
        if self._lazy or sum(map(len, self._all_tables)) != len(self._listed):
            return False
        return all(map(is_, chain.from_iterable(map(_values, self._filled_tables)), self._listed))

    def again(self) -> Snapshot:
        """The present state of all that ``restore`` would write to."""
        modules = list(self._modules[0].modules()) if self._modules else []
        now, known = Buffers(modules), set(map(id, self.tensors))
        return Snapshot(now, Values([buffer for buffer in now.tensors if id(buffer) not in known]))

    def restore(self) -> None:
        known = set(map(id, self._modules))
        for module in self._modules:
            table, saved = private.own_buffers(module), self._tables.get(id(module), {})
            for name in list(table.keys()):
                if name not in saved and _is_spoiled(table[name]):  # registered since, so it has no earlier value
                    del table[name]
            for name, buffer in saved.items():
                table[name] = buffer
            if self._lazy.intersection(map(id, saved.values())):
                _start_afresh(module)
            for child in private.own_children(module).values():
                for new in child.modules() if child is not None and id(child) not in known else ():
                    if any(map(_is_spoiled, private.own_buffers(new).values())):
                        _start_afresh(new)


def _start_afresh(module: nn.Module) -> None:
    """A norm layer that came to life in the step has no earlier statistics, and gets those that it began with."""
    if isinstance(module, private.NORM_WITH_STATISTICS):
        module.reset_running_stats()


def _is_spoiled(buffer: Tensor | None) -> bool:
    return buffer is not None and is_real(buffer) and any(part.isnan().any() for part in stored_tensors(buffer))
