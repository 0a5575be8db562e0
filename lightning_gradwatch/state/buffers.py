"""A copy of a model's buffers. BatchNorm's are spoiled by the forward, before any check can run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradwatch.model import private
from lightning_gradwatch.model.names import is_real


class Buffers:
    """Takes the copy in one operator for each dtype, into the memory of an ``earlier`` one that is no longer needed."""

    def __init__(self, modules: Sequence[nn.Module], earlier: "Buffers | None" = None) -> None:
        self._modules = modules
        self._tables = {id(module): dict(table) for module in modules if (table := private.own_buffers(module))}
        self._lazy: set[int] = set()
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._spare: dict[tuple[torch.dtype, torch.device], list[Tensor]] = earlier._spare if earlier else {}
        groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        with torch.no_grad():
            for owner, table in self._tables.items():
                for buffer in table.values():
                    if _is_plain(buffer):
                        groups.setdefault((buffer.dtype, buffer.device), []).append(buffer)
                    elif is_real(buffer):
                        self._saved.append((buffer, buffer.clone()))
                    elif buffer is not None:
                        self._lazy.add(owner)
            for key, buffers in groups.items():
                copies = self._spare.get(key, [])
                if [copy.shape for copy in copies] != [buffer.shape for buffer in buffers]:
                    copies = self._spare[key] = [torch.empty_like(buffer) for buffer in buffers]
                private.foreach_copy(copies, buffers)
                self._saved += zip(buffers, copies, strict=True)

    def restore(self) -> None:
        """Put back the same tensor objects with their old values. The copy stays good for another restore."""
        with torch.no_grad():
            for buffer, copy in self._saved:
                if type(buffer) is Tensor:
                    # Not `copy_`: the buffer may be resized or expanded, or be part of a live graph.
                    buffer.data = copy.clone()
                else:
                    buffer.copy_(copy)
        for module in self._modules:
            table = private.own_buffers(module)
            saved = self._tables.get(id(module), {})
            for name in list(table.keys()):
                if name not in saved and _is_spoiled(table[name]):  # registered since, so it has no earlier value
                    del table[name]
            for name, buffer in saved.items():
                table[name] = buffer
            if id(module) in self._lazy and isinstance(module, private.NORM_WITH_STATISTICS):
                module.reset_running_stats()


def _is_plain(buffer: Any) -> bool:
    return type(buffer) is Tensor and buffer.layout is torch.strided and not (buffer.is_quantized or buffer.is_nested)


def _is_spoiled(buffer: Tensor | None) -> bool:
    return buffer is not None and is_real(buffer) and bool(buffer.isnan().any())
