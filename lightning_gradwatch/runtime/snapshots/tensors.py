"""Copies of those buffers and parameters that a step may write to, chosen so that the cost follows what it does write.

BatchNorm's statistics, or a codebook, are spoiled by the forward, before any check can run. But most of a model is
changed only by its optimizer, which the guard can hold back, or by nothing at all.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from operator import is_, methodcaller

from torch import Tensor, nn

from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.modules import is_real
from lightning_gradwatch.runtime.private import tensor_versions
from lightning_gradwatch.runtime.readable import stored_tensors
from lightning_gradwatch.runtime.snapshots.values import Snapshot, Values, bytes_to_copy, is_plain

_values = methodcaller("values")

ON_SUSPICION = 2**22
"""Bytes of buffers, and as many of parameters without gradients, that are copied although nothing wrote to them yet."""
WRITTEN_PARAMETERS = 2**26
"""Bytes of parameters that are copied because something other than their optimizer was seen to write to them."""
ON_TRIAL = 2**24
"""Bytes of other parameters that a trial copies."""
# A trial compares this many values of each parameter that it does not copy.
_FINGERPRINT = 256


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


class Writes:
    """What the steps of a run have been seen to write to.

    torch counts the writes to a tensor, but not those through ``.data``. So the first step, and the first after the
    model has changed, is a *trial*, which copies more and compares values afterwards.

    Attributes:
        written: The tensors that were written to, by ``id``.
        idle: The trainable parameters that got no gradient, by ``id``.
    """

    def __init__(self) -> None:
        self.written: set[int] = set()
        self.idle: set[int] = set()
        self.is_trial = True

    def choose(self, buffers: Sequence[Tensor], parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The buffers and the parameters to copy."""
        unwritten = [buffer for buffer in buffers if id(buffer) not in self.written]
        left_out = set(map(id, unwritten)) - set(
            map(id, unwritten if self.is_trial else fitting(unwritten, ON_SUSPICION))
        )
        written, idle, others = (list[Tensor]() for _ in range(3))
        for parameter in filter(is_plain, parameters):
            is_idle = not parameter.requires_grad or id(parameter) in self.idle
            (written if id(parameter) in self.written else idle if is_idle else others).append(parameter)
        chosen = fitting(written, WRITTEN_PARAMETERS) + fitting(idle, ON_SUSPICION)
        return [b for b in buffers if id(b) not in left_out], chosen + fitting(others, ON_TRIAL * self.is_trial)


class ModelTensors:
    """A model's buffers and parameters, as far as ``writes`` chooses to copy them. Those that it leaves are watched.

    Args:
        earlier: The part of an earlier step, whose choice and memory are used again if they still fit.
    """

    _watched_buffers: list[Tensor]
    _watched_parameters: list[Tensor]

    def __init__(
        self,
        modules: Sequence[nn.Module],
        parameters: Sequence[Tensor],
        writes: Writes,
        earlier: "ModelTensors | None" = None,
    ) -> None:
        self._tables, self._writes, self._parameters = Buffers(modules), writes, parameters
        self._knowledge = len(writes.written), len(writes.idle), writes.is_trial
        buffers = self._tables.tensors
        if earlier is not None and earlier._fits(buffers, parameters, self._knowledge):
            chosen = earlier._buffer_values.tensors, earlier._parameter_values.tensors
            self._watched_buffers, self._watched_parameters = earlier._watched_buffers, earlier._watched_parameters
        else:
            chosen = writes.choose(buffers, parameters)
            copied = set(map(id, chain(*chosen)))
            self._watched_buffers = [b for b in buffers if id(b) not in copied]
            self._watched_parameters = [p for p in parameters if id(p) not in copied and is_real(p)]
        self._buffer_values: Values = Values(chosen[0], earlier._buffer_values if earlier else None)
        self._parameter_values: Values = Values(chosen[1], earlier._parameter_values if earlier else None)
        self._copied = [*self._buffer_values.tensors, *self._parameter_values.tensors]
        self._count_writes()
        on_trial = filter(is_plain, self._watched_parameters) if writes.is_trial else ()
        self._fingerprints = [(parameter, _fingerprint(parameter)) for parameter in on_trial if parameter.numel()]
        self._fingerprint_values = Values([sample for _, sample in self._fingerprints])

    def take_again(self, parameters: Sequence[Tensor]) -> bool:
        """Begin another step with the same choice and memory. False if the model or the run's knowledge has changed."""
        writes = self._writes
        is_same = parameters is self._parameters and not writes.is_trial and self._tables.still_hold()
        if not is_same or self._knowledge != (len(writes.written), len(writes.idle), False):
            return False
        if not (self._buffer_values.copy_again() and self._parameter_values.copy_again()):
            return False
        self._count_writes()
        return True

    def is_untouched(self) -> bool:
        """Whether nothing that was copied has been replaced or written to since. Only a trial compares the values."""
        if not self._tables.still_hold() or tensor_versions(self._copied) != self._copied_counts:
            return False
        return not (self._writes.is_trial and (self._buffer_values.changed() or self._parameter_values.changed()))

    def note_update(self, parameters: Sequence[Tensor]) -> None:
        """An optimizer's own update of these is under way. It is never undone."""
        self._updated.append(parameters)

    def learn(self) -> None:
        """Add what has been written to so far to the run's knowledge. Only a trial reads from the device."""
        written = _recounted(self._watched_buffers, self._counts[0]) if self._watched_buffers else []
        if self._writes.is_trial:
            written += self._buffer_values.changed() + self._moved(self._parameter_values.changed())
        if self._writes.is_trial or not self._updated:
            uncopied = self._written_uncopied()
            written += self._moved(uncopied) if uncopied else ()
        self._writes.written.update(map(id, written))

    def moved_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those that something other than an optimizer's update has changed: with a copy to go back to, and without."""
        known = [parameter for parameter in self._watched_parameters if id(parameter) in self._writes.written]
        uncopied = {id(parameter): parameter for parameter in (*self._written_uncopied(), *known)}
        return self._moved(self._parameter_values.changed()), self._moved(uncopied.values())

    def restore(self) -> None:
        self._buffer_values.restore()
        self._tables.restore()
        updated = set(map(id, chain(*self._updated)))
        standing = Values([parameter for parameter in self._parameter_values.tensors if id(parameter) in updated])
        self._parameter_values.restore()
        standing.restore()

    def again(self) -> Snapshot:
        """The present state of all that ``restore`` would write to."""
        return Snapshot(self._tables.again(), Values(self._copied))

    def _count_writes(self) -> None:
        buffers = tensor_versions(self._watched_buffers) if self._watched_buffers else []
        self._counts = buffers, tensor_versions(self._watched_parameters)
        self._copied_counts = tensor_versions(self._copied) if self._copied else []
        self._updated: list[Sequence[Tensor]] = []

    def _fits(self, buffers: Sequence[Tensor], parameters: Sequence[Tensor], knowledge: tuple[int, int, bool]) -> bool:
        own = self._tables.tensors
        is_same = len(own) == len(buffers) and all(map(is_, own, buffers))
        return is_same and parameters is self._parameters and knowledge == self._knowledge

    def _written_uncopied(self) -> list[Tensor]:
        written = _recounted(self._watched_parameters, self._counts[1])
        if self._fingerprints:
            changed = set(map(id, self._fingerprint_values.changed()))
            written += [parameter for parameter, sample in self._fingerprints if id(sample) in changed]
        return written

    def _moved(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        parameters = list(parameters)
        updated = set(map(id, chain(*self._updated))) if parameters else ()
        return [parameter for parameter in parameters if id(parameter) not in updated]


def fitting(tensors: Sequence[Tensor], room: int) -> list[Tensor]:
    """As many of the smallest as fit."""
    if not room:
        return []
    sized = sorted(((bytes_to_copy(tensor), at) for at, tensor in enumerate(tensors)))
    totals = accumulate(size for size, _ in sized)
    return [tensors[at] for (_, at), total in zip(sized, totals, strict=True) if total <= room]


def _recounted(tensors: Sequence[Tensor], counts: list[int]) -> list[Tensor]:
    now = tensor_versions(tensors)
    return [] if now == counts else [tensor for tensor, a, b in zip(tensors, counts, now, strict=True) if a != b]


def _fingerprint(parameter: Tensor) -> Tensor:
    """A view of a few values from all over it."""
    step = max(round((parameter.numel() / _FINGERPRINT) ** (1 / max(parameter.ndim, 1))), 1)
    return parameter.data[(slice(None, None, step),) * parameter.ndim]
