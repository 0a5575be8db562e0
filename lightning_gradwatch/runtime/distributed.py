"""The processes of a run, and the collectives that bring their arrays to the host."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradwatch.runtime.devices import to_device
from lightning_gradwatch.runtime.private import no_grad_no_autocast

T = TypeVar("T")

Parts = Mapping[str, Tensor | np.ndarray | float]
"""Tensors among them must be our own: NumPy gets to see them, which leaves a storage unable to be resized."""
Received = dict[str, np.ndarray]

_Entry = tuple[str, str, tuple[int, ...]]  # a name, a dtype and a shape
_LENGTHS = 16  # a message begins with its own length and that of its index


@dataclass
class Ranks:
    """The processes of a run.

    Every rank must make the same calls in the same order, whatever has gone wrong on it.

    Attributes:
        device: Where this rank's partial sums are collected.
        tensor_parallel: How many neighbouring ranks work on the same batch.
        data_parallel: Over how many batches the gradients are averaged.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    tensor_parallel: int = 1
    data_parallel: int = field(init=False)

    def __post_init__(self) -> None:
        self.data_parallel = self.size // self.tensor_parallel

    @classmethod
    def of_process_group(cls, device: torch.device, tensor_parallel: int = 1) -> "Ranks":
        return cls(device, dist.get_rank(), dist.get_world_size(), tensor_parallel)

    def go_alone(self) -> None:
        """Make no more collectives, for the other ranks may not be there to answer them."""
        self.rank, self.size = 0, 1

    def rejoin(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def gather(self, vector: Tensor) -> Tensor:
        """Every rank's vector, as rows. Unlike gloo's ``all_reduce(MAX)``, this never drops a NaN."""
        if self.size == 1:
            return vector[None]
        rows = vector.new_empty(self.size, len(vector))
        dist.all_gather(list(rows), vector)
        return rows

    def sum(self, values: Tensor) -> Tensor:
        """Add up the ranks' tensors, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's object. It is pickled, and read from the device in several parts, so it is for rare events."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self._on_device():  # NCCL sends objects through whichever device is current
            dist.all_gather_object(values, value)
        return values

    def _on_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.device.type == "cpu" else torch.get_device_module(self.device).device(self.device)


class AllGather:
    """Gathers every rank's parts in one collective and one host read. Nothing is pickled.

    Ranks may give different parts. They all send ``capacity`` bytes, and if one needed more, all raise it alike and
    send again.
    """

    def __init__(self, ranks: Ranks, capacity: int = _LENGTHS) -> None:
        self._ranks, self._capacity = ranks, capacity

    def gather(self, parts: Parts) -> list[Received]:
        """Every rank must call it."""
        if self._ranks.size == 1:
            return [read(parts)]
        with no_grad_no_autocast():
            return self._gather(_message(parts, self._ranks.device))

    def _gather(self, message: Tensor) -> list[Received]:
        while True:
            sent = torch.nn.functional.pad(message, (0, self._capacity - len(message)))
            rows = self._ranks.gather(sent).cpu().numpy()
            lengths = rows[:, :_LENGTHS].copy().view(np.int64)
            if (longest := int(lengths[:, 0].max())) <= self._capacity:
                bodies = zip(rows[:, _LENGTHS:], lengths[:, 1], strict=True)
                return [_unpacked(json.loads(body[:end].tobytes()), body[end:]) for body, end in bodies]
            self._capacity = longest + longest // 8


def read(parts: Parts) -> Received:
    """The parts as NumPy arrays, in one read for each accelerator that holds any."""
    received, by_device = _sorted(parts)
    for tensors in by_device.values():
        received |= _unpacked(_index(tensors), _bytes(tensors).cpu().numpy())
    return received


def _sorted(parts: Parts) -> tuple[Received, dict[torch.device, dict[str, Tensor]]]:
    on_host: Received = {}
    by_device: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, part in parts.items():
        if isinstance(part, Tensor) and not part.is_cpu:
            by_device[part.device][name] = part
        else:
            on_host[name] = part.numpy() if isinstance(part, Tensor) else np.asarray(part)
    return on_host, by_device


def _message(parts: Parts, device: torch.device) -> Tensor:
    on_host, by_device = _sorted(parts)
    index = json.dumps(sum(map(_index, by_device.values()), _index(on_host))).encode()
    head = b"".join([index, *(array.tobytes() for array in on_host.values())])
    bodies = [_bytes(tensors).to(device) for tensors in by_device.values()]
    lengths = np.array([_LENGTHS + len(head) + sum(map(len, bodies)), len(index)], np.int64)
    first = torch.frombuffer(bytearray(lengths.tobytes() + head), dtype=torch.uint8)
    return torch.cat([to_device(first, device, torch.uint8), *bodies])


def _index(parts: Mapping[str, Any]) -> list[_Entry]:
    return [(name, str(part.dtype).removeprefix("torch."), tuple(part.shape)) for name, part in parts.items()]


def _bytes(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors.values()])


def _unpacked(index: list[_Entry], data: np.ndarray) -> Received:
    received, start = {}, 0
    for name, dtype, shape in index:
        end = start + int(np.prod(shape)) * np.dtype(dtype).itemsize
        received[name], start = data[start:end].copy().view(dtype).reshape(shape), end
    return received
