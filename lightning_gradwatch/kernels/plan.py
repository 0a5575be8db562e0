"""The spans of a list of tensors that is read on step after step, worked out only when the list changes."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.kernels.choice import Kernel, kernel_for
from lightning_gradwatch.kernels.forms import in_memory_order
from lightning_gradwatch.kernels.spans import spans_of
from lightning_gradwatch.model.readable import PLAIN_OR_ABSENT, is_freed

_layout, _form = attrgetter("layout"), attrgetter("dtype", "device")


class ReadPlan:
    """Describes a list of tensors to a fused kernel. Checking that it still holds takes no Python call for a tensor.

    Attributes:
        kernel: That of the tensors' device.
    """

    kernel: Kernel
    device: torch.device

    def __init__(self) -> None:
        self._signature: tuple[Any, ...] = ()
        self._spans: np.ndarray | None = None
        self._addresses: list[int] = []
        self._is_read: list[bool] = []

    def spans(self, tensors: Sequence[Any], rows: Sequence[int], multiplicities: Sequence[float]) -> np.ndarray | None:
        """``None`` if the list needs the general way: it has odd tensors, several devices, or no fused kernel."""
        types = list(map(type, tensors))
        held = list(compress(tensors, map(is_not, tensors, repeat(None))))
        if not PLAIN_OR_ABSENT.issuperset(types) or not {torch.strided}.issuperset(map(_layout, held)):
            return None
        if any(map(attrgetter("is_nested"), held)) or any(map(Tensor.is_neg, held)):
            return None
        sizes, strides = list(map(Tensor.numel, held)), list(map(Tensor.stride, held))
        signature = types, list(map(_form, held)), sizes, strides, rows, multiplicities
        addresses = list(map(Tensor.data_ptr, held))
        if signature != self._signature:
            self._signature, self._addresses = signature, addresses
            self._work_out(tensors, rows, multiplicities)
        elif addresses != self._addresses:
            self._addresses = addresses
            # Only a null address shows that a storage was freed, and an offset hides that.
            is_sound = all(compress(addresses, self._is_read)) and not any(map(Tensor.storage_offset, held))
            if self._spans is not None and is_sound:
                self._spans["address"] = list(compress(addresses, self._is_read))
            elif self._spans is not None:
                self._work_out(tensors, rows, multiplicities)
        return self._spans

    def _work_out(self, tensors: Sequence[Any], rows: Sequence[int], multiplicities: Sequence[float]) -> None:
        held = [(place, tensor) for place, tensor in enumerate(tensors) if tensor is not None]
        self._is_read = [(t.is_floating_point() or t.is_complex()) and t.numel() > 0 for _, t in held]
        self._spans, read = None, list(compress(held, self._is_read))
        devices = {tensor.device for _, tensor in read}
        if len(devices) != 1 or any(is_freed(tensor) for _, tensor in read):
            return
        self.device = devices.pop()
        if (kernel := kernel_for(self.device)) is None:
            return
        # A tensor in another memory format, such as channels-last, is read in the order of its memory.
        views = [tensor if tensor.is_contiguous() else in_memory_order(tensor.detach()) for _, tensor in read]
        places = [place for place, _ in read]
        spans, left = spans_of(views, [rows[at] for at in places], places, [multiplicities[at] for at in places])
        if not left and list(map(Tensor.numel, views)) == [tensor.numel() for _, tensor in read]:
            self.kernel, self._spans = kernel, spans
