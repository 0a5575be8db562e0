"""The processes of a run, and the collectives that we use."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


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

    def share(self, value: T) -> list[T]:
        """Every rank's object. It is pickled, and read from the device in several parts, so it is for rare events."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self._on_device():  # NCCL sends objects through whichever device is current
            dist.all_gather_object(values, value)
        return values

    def _on_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.device.type == "cpu" else torch.get_device_module(self.device).device(self.device)
