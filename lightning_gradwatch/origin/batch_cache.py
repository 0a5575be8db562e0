"""What is kept of a step, so that it can be run again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradwatch.origin.carried import CarriedState
from lightning_gradwatch.origin.invocation import used_by
from lightning_gradwatch.runtime.adapter import Samples
from lightning_gradwatch.runtime.nested import put_together, take_apart, tensors_in
from lightning_gradwatch.runtime.private import tensor_versions
from lightning_gradwatch.runtime.snapshots.attributes import refill_dict
from lightning_gradwatch.runtime.snapshots.randomness import (
    RandomNumbers,
    RandomState,
    get_generator_state,
    set_generator_state,
)
from lightning_gradwatch.runtime.snapshots.values import alias_of, bytes_to_copy, copy_of

MOST_EARLIER_BYTES = 2**26
"""What the earlier batches of an accumulated step may take. Beyond that they are dropped, unless one has failed."""
# A batch can refer to a whole data set.
_MOST_BYTES = 2**30
# What is kept beside each batch: mostly the state of Python's random generator, which is 625 objects.
_BYTES_OF_STATE = 2**16


class Microbatch(NamedTuple):
    """One call of the training step, and the state that it began in."""

    record: Any
    """Its arguments, as ``take_apart`` gives them. No object of the user's is made until a step has failed."""
    batch_idx: int
    random: RandomState
    attributes: Iterable[tuple[Any, dict[str, Any]]]
    """Of the user's modules, and of the helper objects that those hold."""
    generators: list[tuple[Any, Any]]
    trainable: list[tuple[Tensor, bool]]
    samples: Samples | None = None
    arrival: "Microbatch | None" = None
    """The call of the batch-transfer hooks that made its batch."""
    number: int = 0
    """How many calls came before it in its step."""
    nbytes: int = 0

    @property
    def arguments(self) -> tuple[Any, ...]:
        """To be looked at. Their tensors are the kept ones."""
        return tuple(put_together(self.record))

    def fresh_arguments(self) -> tuple[Any, ...]:
        """For a step to consume."""
        return tuple(put_together(self.record, fresh))

    @property
    def others(self) -> list[Any]:
        """What the step uses beside its batch and the model."""
        return used_by(self.arguments)

    def with_arguments(self, *arguments: Any) -> "Microbatch":
        return self._replace(record=take_apart(alias_of, arguments, objects=True))

    def rewind(self, generators: RandomNumbers) -> None:
        generators.set(self.random)
        for owner, attributes in self.attributes:
            refill_dict(vars(owner), attributes)
        for generator, state in self.generators:
            set_generator_state(generator, state)
        self.untoggle()

    def untoggle(self) -> None:
        for parameter, requires_grad in self.trainable:
            parameter.requires_grad_(requires_grad)


class BatchCache:
    """The batches of the current step, as they arrived.

    Args:
        copies: Whether to copy the tensors, which the step may change in place. Otherwise they are only held.

    Attributes:
        indices: The data-set indices of all the step's samples, also of batches that are kept no longer.
        incomplete: Why the batches were not kept, in words that follow "because".
    """

    def __init__(self, device: torch.device, copies: bool = True) -> None:
        self.device = device
        self._copies = copies
        self._carried, self._random = CarriedState((), copies), RandomNumbers(device)
        self._arrival: tuple[Microbatch, list[Tensor], list[int]] | None = None
        self._transfer_writes: bool | None = None
        self.close()

    @property
    def is_full(self) -> bool:
        """Whether ``make_room`` must be called before another batch is kept."""
        return self._bytes > MOST_EARLIER_BYTES

    def close(self) -> None:
        self.microbatches: list[Microbatch] = []
        self.indices: list[int] = []
        self.incomplete: str | None = None
        self._bytes = self._calls = 0
        self._holds_failure = False

    def keep_last(self, count: int) -> None:
        kept = self.microbatches[max(len(self.microbatches) - count, 0) :]
        self.microbatches = [microbatch._replace(number=number) for number, microbatch in enumerate(kept)]
        self._bytes, self._calls = sum(microbatch.nbytes for microbatch in kept), len(kept)
        self._holds_failure = False

    def make_room(self, all_is_finite: Callable[[], bool]) -> None:
        """Drop the batches if none has failed. Otherwise they stay, and each later one replaces the one before it."""
        if self._holds_failure:
            self.microbatches.pop()
        elif all_is_finite():
            self.microbatches, self._bytes = [], 0
        else:
            self._holds_failure = True

    def note_arrival(self, modules: Sequence[nn.Module], batch: Any) -> None:
        """Before the batch-transfer hooks. Only the first batch is copied, unless they are seen to write in place."""
        tensors = tensors_in(batch, objects=True)
        arrival = self._microbatch(modules, (batch,), -1, self._copies and self._transfer_writes is not False)
        self._arrival = arrival, tensors, tensor_versions(tensors)

    def keep(
        self,
        modules: Sequence[nn.Module],
        arguments: tuple[Any, ...],
        batch_idx: int,
        toggled: Sequence[Tensor] = (),
        samples: Samples | None = None,
    ) -> None:
        """``toggled`` are the parameters whose ``requires_grad`` the training step may switch."""
        arrival = self._intact_arrival()
        if self.incomplete:
            return
        self.incomplete = "its batch could not be copied"  # stands if the next statement raises
        microbatch = self._microbatch(modules, arguments, batch_idx, self._copies)
        if microbatch.nbytes > _MOST_BYTES:
            self.close()
            self.incomplete = "its batch takes over 1 GB, and was not kept"
            return
        nbytes = microbatch.nbytes + (arrival.nbytes if arrival else 0)
        trainable = [(parameter, parameter.requires_grad) for parameter in toggled] if toggled else []
        self.microbatches.append(
            microbatch._replace(
                trainable=trainable, samples=samples, arrival=arrival, number=self._calls, nbytes=nbytes
            )
        )
        self.indices += samples.indices if samples else ()
        self._bytes += nbytes
        self._calls += 1
        self.incomplete = None

    def _microbatch(
        self, modules: Sequence[nn.Module], arguments: tuple[Any, ...], batch_idx: int, copies: bool
    ) -> Microbatch:
        nbytes = _BYTES_OF_STATE

        def take(tensor: Tensor) -> Tensor:
            nonlocal nbytes
            nbytes += bytes_to_copy(tensor)
            return copy_of(tensor) if copies and nbytes <= _MOST_BYTES else alias_of(tensor)

        if modules is not self._carried.modules:
            self._carried = CarriedState(modules, self._copies)
        generators = self._carried.generators
        return Microbatch(
            record=take_apart(take, arguments, objects=True),
            batch_idx=batch_idx,
            random=self._random.get(),
            attributes=self._carried.keep(),
            generators=list(zip(generators, map(get_generator_state, generators), strict=True)),
            trainable=[],
            nbytes=nbytes,
        )

    def _intact_arrival(self) -> Microbatch | None:
        if self._arrival is None:
            return None
        (arrival, tensors, counts), self._arrival = self._arrival, None
        was_copied, was_written = (
            self._copies and self._transfer_writes is not False,
            tensor_versions(tensors) != counts,
        )
        self._transfer_writes = was_written or bool(self._transfer_writes)
        return arrival if was_copied or not was_written else None


def fresh(value: Any) -> Any:
    """A copy of a tensor or an array of a batch, which a step that is run again may write to."""
    if issubclass(type(value), Tensor):
        return copy_of(value)
    return value.copy() if type(value) is np.ndarray and value.nbytes <= _MOST_BYTES else value
