"""Saved state that can be put back, and its simplest part: the values of tensors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from operator import is_
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.readable import PLAIN, is_freed, is_opaque, local_part, stored_tensors

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Part(Protocol):
    """One kind of state, as it was when the part was made."""

    def restore(self) -> None:
        """Put it back, in place. The part stays good for another restore."""


class Snapshot:
    """Parts that are restored together, the last first. As a context manager, it restores them on the way out.

    A skip, a replay and a rollback differ only in their parts.
    """

    def __init__(self, *parts: Part) -> None:
        self.parts = list(parts)

    def restore(self) -> None:
        with ExitStack() as stack:  # one that fails does not keep the others from their turn
            for part in self.parts:
                stack.callback(part.restore)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


class Values:
    """Copies of tensors. Each gets its values back at its old address, since views and CUDA graphs hold that.

    Args:
        tensors: Of any kind. Of a sharded one, this rank's part is copied.
        earlier: Copies that are no longer needed. If they are of the same tensors, their memory is used again.
        on_host: Whether to keep the copies in host memory.
    """

    _memory: list[Tensor]
    _sources: list[Tensor]
    _copies: list[Tensor]

    def __init__(self, tensors: Sequence[Tensor], earlier: "Values | None" = None, on_host: bool = False) -> None:
        self.tensors, self._on_host = tensors, on_host
        self._plain = plain = [tensor for tensor in tensors if is_plain(tensor)]
        self._odd = [tensor for tensor in tensors if not is_plain(tensor)] if len(plain) < len(tensors) else []
        self._places = _places(plain)
        if earlier is not None and earlier._places == self._places and all(map(is_, earlier._plain, plain)):
            self._memory, self._sources, self._copies = earlier._memory, earlier._sources, earlier._copies
        else:
            # `.data` is the same memory, outside any graph and with a count of writes of its own.
            self._memory = [tensor.data for tensor in plain]
            self._sources = list(map(unexpanded, self._memory))
            self._copies = [torch.empty_like(s, device="cpu" if on_host else None) for s in self._sources]
        alike: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for copy, source in zip(self._copies, self._sources, strict=True):
            copies, sources = alike[source.dtype, source.device]
            copies.append(copy)
            sources.append(source)
        self._lists = list(alike.values())
        self._copy()

    def copy_again(self) -> bool:
        """Take the present values, into the same memory. False, and nothing is done, if a tensor has moved."""
        if not self.tensors:
            return True
        if _places(self._plain) != self._places:
            return False
        self._copy()
        return True

    def _copy(self) -> None:
        if self._lists:
            private.foreach_copy(self._lists)
        self._others: list[tuple[Tensor, Tensor]] = []
        for tensor in self._odd:
            for part in stored_tensors(tensor):
                self._others.append((part, part.to("cpu" if self._on_host else part.device, copy=True)))

    def changed(self) -> list[Tensor]:
        """The plain tensors that are no longer as they were. It takes one read from each accelerator."""
        return [self._plain[at] for at in self._changed()]

    def restore(self) -> None:
        # What has not changed is not written to: it may be mapped read-only.
        for at in self._changed():
            with torch.inference_mode():
                self._sources[at].copy_(self._copies[at])
            if self._has_moved(at):
                self._plain[at].data = self._memory[at].data
        with torch.no_grad():
            for part, copy in self._others:
                if not is_freed(part):
                    part.copy_(copy)

    def _has_moved(self, at: int) -> bool:
        return (self._plain[at].data_ptr(), self._plain[at].shape) != (
            self._memory[at].data_ptr(),
            self._memory[at].shape,
        )

    def _changed(self) -> list[int]:
        changed, unread = [], defaultdict(list)
        for at, (source, copy) in enumerate(zip(self._sources, self._copies, strict=True)):
            if is_freed(source):
                continue
            if self._has_moved(at) or source.device != copy.device:
                changed.append(at)
            elif not source.is_cpu:
                unread[source.device].append((at, (_bits(source) != _bits(copy)).any()))
            elif not torch.equal(_bits(source), _bits(copy)):
                changed.append(at)
        for pairs in unread.values():
            answers = torch.stack([differs for _, differs in pairs]).tolist()
            changed += [at for (at, _), differs in zip(pairs, answers, strict=True) if differs]
        return changed


def _places(tensors: list[Tensor]) -> tuple[list[int], list[int]]:
    return list(map(Tensor.data_ptr, tensors)), list(map(Tensor.numel, tensors))


def is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in PLAIN and tensor.layout is torch.strided
    return is_dense and not (tensor.is_quantized or tensor.is_nested or is_freed(tensor))


def unexpanded(tensor: Tensor) -> Tensor:
    """A view with length 1 in each dimension that only repeats its values."""
    is_dense = type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    if not is_dense or 0 not in (strides := tensor.stride()) or not is_plain(tensor):
        return tensor
    return tensor.as_strided(
        [size if step else min(size, 1) for size, step in zip(tensor.shape, strides, strict=True)], strides
    )


def copy_of(tensor: Tensor) -> Tensor:
    """A copy outside any graph. An expanded tensor stays one, unless it wants a gradient of its own."""
    if type(tensor) not in PLAIN and not type(tensor).__module__.startswith("torch."):
        return _of_subclass(copy_of, tensor)
    if is_freed(tensor):
        return tensor
    if tensor.requires_grad:
        return tensor.detach().clone().requires_grad_()
    return tensor.clone() if (stored := unexpanded(tensor)) is tensor else stored.clone().expand_as(tensor)


def alias_of(tensor: Tensor) -> Tensor:
    """The same memory in a new object, outside any graph."""
    if type(tensor) not in PLAIN and not type(tensor).__module__.startswith("torch."):
        return _of_subclass(alias_of, tensor)
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _of_subclass(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply it to the plain values, and give the result the class and the attributes. An opaque one is only held."""
    if is_opaque(tensor):
        return tensor
    with private.outside_subclasses():
        result = private.as_subclass(function(local_part(tensor).requires_grad_(tensor.requires_grad)), type(tensor))
    vars(result).update(vars(tensor))
    return result


def bytes_to_copy(tensor: Tensor) -> int:
    if type(tensor) not in PLAIN:
        return sum(part.numel() * part.element_size() for part in map(unexpanded, stored_tensors(tensor)))
    return unexpanded(tensor).numel() * tensor.element_size()


def _bits(tensor: Tensor) -> Tensor:
    """The values as integers, among which a NaN equals itself."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.resolve_neg().view(_INTEGERS[real.element_size()])
