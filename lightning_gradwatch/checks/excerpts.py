"""A few of a tensor's values, which are enough to tell whether it has changed."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from lightning_gradwatch.model.readable import local_part
from lightning_gradwatch.state.values import is_plain, unexpanded

T = TypeVar("T")


def excerpt(tensor: Tensor, most: int = 256) -> Tensor:
    """A float32 copy of evenly spaced values. It is empty for a tensor whose values cannot be indexed."""
    values = unexpanded(local_part(tensor))
    if not is_plain(values):
        return torch.zeros(0, dtype=torch.float32, device="cpu")
    stride = values.numel() // most | 1  # an odd one does not stay in one column
    values = values.reshape(-1)[::stride][:most]
    return (values.real if values.is_complex() else values).to(torch.float32, copy=True)


def spread_over(items: Sequence[T], most: int = 8) -> list[T]:
    """Evenly spaced items, with the first and the last."""
    return list(items) if len(items) <= most else [items[at * (len(items) - 1) // (most - 1)] for at in range(most)]


class Baseline:
    """Remembers excerpts of some tensors, without reading from the device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._kept = [(tensor, excerpt(tensor)) for tensor in spread_over(tensors)]

    def has_moved(self) -> bool:
        return any(not torch.equal(excerpt(tensor).cpu(), then.cpu()) for tensor, then in self._kept)
