"""The averages of the weights that callbacks and helper objects keep beside the model, such as an EMA or SWA."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradwatch.model.modules import is_real
from lightning_gradwatch.model.names import named_state
from lightning_gradwatch.model.nested import Path, attributes_of, find_tensors
from lightning_gradwatch.model.readable import local_part
from lightning_gradwatch.state.reachable import is_helper
from lightning_gradwatch.state.values import bytes_to_copy, is_plain

# What torch and Lightning call the number of models in an average.
_COUNT = "n_averaged"


class WeightAverages:
    """Their values in host memory. Each goes back into the tensor that has its place by then.

    Args:
        earlier: A part that is no longer needed, whose memory is used again.
    """

    def __init__(self, root: nn.Module, callbacks: Sequence[Any], earlier: "WeightAverages | None" = None) -> None:
        self._root, self._callbacks = root, callbacks
        self._copies: dict[Path, Tensor] = {}
        for path, tensor in _tensors(root, callbacks):
            spare = earlier._copies.get(path) if earlier else None
            fits = spare is not None and (spare.shape, spare.dtype) == (tensor.shape, tensor.dtype)
            self._copies[path] = spare.copy_(tensor) if spare is not None and fits else tensor.to("cpu", copy=True)

    def restore(self) -> None:
        """After the model's own weights."""
        with torch.no_grad():
            for path, tensor in _tensors(self._root, self._callbacks):
                if path in self._copies and self._copies[path].shape == tensor.shape:
                    tensor.copy_(self._copies[path])
                elif path[-1] == _COUNT:  # the averaging has begun since
                    tensor.zero_()
            for holder in self._callbacks:
                self._fill_if_empty(holder)

    def _fill_if_empty(self, holder: Any) -> None:
        """An average of no models holds the untrained weights, and may be given to the model with no further update."""
        for average in _modules_in(holder, self._root).values():
            count = getattr(average, _COUNT, getattr(holder, _COUNT, None))
            if count is not None and count == 0:
                inner = getattr(average, "module", average)
                own = dict(named_state(self._root))
                for name, tensor in named_state(inner):
                    if name in own and own[name].shape == tensor.shape:
                        tensor.copy_(own[name])


def bytes_of_averages(root: nn.Module, callbacks: Sequence[Any]) -> int:
    return sum(bytes_to_copy(tensor) for _, tensor in _tensors(root, callbacks))


def _tensors(root: nn.Module, callbacks: Sequence[Any]) -> Iterator[tuple[Path, Tensor]]:
    """Those of the modules that are no part of the model, and of collections with a tensor for each of its weights."""
    own = {id(tensor) for _, tensor in named_state(root)}
    shapes = sorted(tuple(p.shape) for p in root.parameters() if is_real(p) and p.requires_grad)
    for holder in (*callbacks, *filter(is_helper, vars(root).values())):
        modules = _modules_in(holder, root).items()
        found: list[tuple[Path, Tensor]] = [((name, key), t) for name, m in modules for key, t in named_state(m)]
        for name, value in attributes_of(holder).items():
            if name == _COUNT and isinstance(value, Tensor):
                found.append(((name,), value))
            elif isinstance(value, dict | list) or is_helper(value):
                held = [((name, *path), t) for path, t in find_tensors(value, objects=True) if len(path) <= 2]
                found += held if _has_one_of_each(shapes, [tensor for _, tensor in held]) else []
        for path, tensor in found:
            if id(tensor) not in own and is_plain(values := local_part(tensor)):
                yield (id(holder), *path), values


def _modules_in(holder: Any, root: nn.Module) -> dict[str, nn.Module]:
    held = attributes_of(holder).items()
    return {n: m for n, m in held if isinstance(m, nn.Module) and m is not root and not isinstance(m, Metric)}


def _has_one_of_each(shapes: list[tuple[int, ...]], tensors: list[Tensor]) -> bool:
    """It may have the buffers too, but a record of many steps is no average."""
    present = Counter(tuple(tensor.shape) for tensor in tensors)
    wanted = Counter(shapes)
    return bool(wanted) and present >= wanted and not present >= wanted + wanted + wanted
