"""A tensor that stays in its file, and is read in pieces."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

# A piece this large stays in the processor's cache between the read and the sum.
_PIECE = 2**19


class CheckpointError(ValueError):
    """A file is damaged, or is no checkpoint. The message says which."""


class StoredTensor(NamedTuple):
    """Where a tensor's values are. ``start`` is in bytes, and the strides are in values."""

    file: Path
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def contiguous(cls, file: Path, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> "StoredTensor":
        return cls(file, start, dtype, shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many stored values lie between its first and its last."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)) if self.size else 0

    @property
    def end(self) -> int:
        return self.start + self.span * self.dtype.itemsize

    def pieces(self, in_order: bool = False) -> Iterator[Tensor]:
        """Its values as float32 or float64. Each piece is overwritten by the next.

        They come as they are stored, unless they must be ``in_order``. Only a view is read whole.
        """
        is_ordered = self.strides == self.contiguous(self.file, 0, self.dtype, self.shape).strides
        if is_ordered or (self.span == self.size and not in_order):
            yield from map(_real, self._read(_PIECE))
        elif self.size:
            for whole in self._read(self.span):
                yield from map(_real, whole.as_strided(self.shape, self.strides).reshape(-1).split(_PIECE))

    def _read(self, most: int) -> Iterator[Tensor]:
        buffer = torch.empty(min(most, self.span) * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        with self.file.open("rb", buffering=0) as stream:
            stream.seek(self.start)
            for first in range(0, self.span, most):
                part = buffer[: min(most, self.span - first) * self.dtype.itemsize]
                view = memoryview(part.numpy())  # type: ignore[arg-type]
                while len(view):
                    if not (count := stream.readinto(view)):
                        raise CheckpointError(f"{self.file} is cut short: it ends in the middle of a tensor.")
                    view = view[count:]
                yield part.view(self.dtype)


def _real(values: Tensor) -> Tensor:
    values = torch.view_as_real(values).reshape(-1) if values.is_complex() else values
    return values if values.dtype is torch.float64 else values.float()
