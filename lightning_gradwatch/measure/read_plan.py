"""Describes a list of tensors to the fused kernels once, for callers who read such a list on many steps."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.history.errors import pass_on_if_not_ours
from lightning_gradwatch.measure.kernels.choice import Kernel, kernel_for
from lightning_gradwatch.measure.kernels.spans import SPAN, span_of
from lightning_gradwatch.runtime.layout import Shards
from lightning_gradwatch.runtime.readable import PLAIN_OR_ABSENT, is_freed

_dtype, _device = attrgetter("dtype"), attrgetter("device")


class Launch(NamedTuple):
    """The tensors of one device. ``members`` says of each tensor that is not ``None`` whether it is among them."""

    kernel: Kernel
    device: torch.device
    spans: np.ndarray
    members: list[bool]


class ReadPlan:
    """It holds no tensor. Checking that it still fits a list takes no Python call for a tensor."""

    def __init__(self) -> None:
        self._signature: tuple[Any, ...] = ()
        self._addresses: list[int] = []
        self._devices: list[torch.device] = []
        self._launches: list[Launch] | None = None

    def launches(self, shards: Shards, rows: Sequence[int]) -> list[Launch] | None:
        """``None`` if the list needs the general way: it has odd or unreadable tensors, or a device with no kernel."""
        types = list(map(type, held := shards.tensors))
        if not PLAIN_OR_ABSENT.issuperset(types):
            return None
        if NoneType in types:
            held = list(compress(held, map(is_not, held, repeat(None))))
        try:
            addresses = list(map(Tensor.data_ptr, held))
            strides = None if all(map(Tensor.is_contiguous, held)) else list(map(Tensor.stride, held))
        except RuntimeError as error:  # one is sparse or nested
            pass_on_if_not_ours(error)
            return None
        if any(map(Tensor.is_neg, held)):
            return None
        signature = types, list(map(_dtype, held)), list(map(Tensor.numel, held)), strides, rows, shards.multiplicities
        if signature != self._signature or (addresses != self._addresses and not self._follow(held, addresses)):
            self._signature = ()  # until the plan is whole
            self._devices, self._launches = list(map(_device, held)), _launches(shards, rows)
        self._signature, self._addresses = signature, addresses
        return self._launches

    def _follow(self, held: Sequence[Tensor], addresses: list[int]) -> bool:
        """Point the spans at new addresses, if nothing else has changed. Gradients move on most steps."""
        if list(map(_device, held)) != self._devices:
            return False
        for launch in self._launches or ():
            own, tensors = list(compress(addresses, launch.members)), list(compress(held, launch.members))
            # Only a null address shows that a storage was freed, and an offset hides that.
            if not all(own) or any(map(Tensor.storage_offset, tensors)):
                return False
            launch.spans["address"] = own
        return True


def _launches(shards: Shards, rows: Sequence[int]) -> list[Launch] | None:
    held = {place: tensor for place, tensor in enumerate(shards.tensors) if tensor is not None}
    if any(map(is_freed, held.values())):
        return None
    devices = {at: t.device for at, t in held.items() if (t.is_floating_point() or t.is_complex()) and t.numel()}
    launches = []
    for device in dict.fromkeys(devices.values()):
        if (kernel := kernel_for(device)) is None:
            return None
        members = [devices.get(place) == device for place in held]
        spans = [span_of(held[at], rows[at], at, shards.multiplicities[at]) for at in compress(held, members)]
        if None in spans:
            return None
        launches.append(Launch(kernel, device, np.array(spans, SPAN), members))
    return launches
