"""Brings named arrays to the host, from this rank or from all of them."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.kernels.devices import to_device
from lightning_gradwatch.model.private import plain_arithmetic
from lightning_gradwatch.model.ranks import Ranks

Parts = Mapping[str, Tensor | np.ndarray]
"""Tensors among them must be our own: NumPy gets to see them, which leaves a storage unable to be resized."""
Received = dict[str, np.ndarray]

_Entry = tuple[str, str, tuple[int, ...]]  # a name, a dtype and a shape
_LENGTHS = 16  # a message begins with its own length and that of its index


class Exchange:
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
        with plain_arithmetic():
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
