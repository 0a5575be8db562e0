"""Makes a step's batch again from some of its samples, to learn which of them it fails with.

A collate function or a hook may sort the rows of a batch, so a guilty row says nothing of its sample until then.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate

from lightning_gradwatch.origin.batch_cache import Microbatch, fresh
from lightning_gradwatch.origin.evidence import holds_nonfinite
from lightning_gradwatch.runtime.nested import map_tensors, put_together, take_apart, tensors_in
from lightning_gradwatch.runtime.snapshots.values import alias_of

WithoutTrace = Callable[[Callable[[], Any], Microbatch, Sequence[Any]], Any]
"""Runs a function from the state that a microbatch began in. It puts back the model and the given objects."""


class Recollation:
    """The samples of one batch, each known by its place among the indices that the sampler gave.

    If the loader kept their order, they are the rows of its batch. Otherwise they are fetched once more.
    """

    def __init__(self, microbatch: Microbatch, without_trace: WithoutTrace) -> None:
        assert microbatch.samples is not None
        self._microbatch, self._samples, self._without_trace = microbatch, microbatch.samples, without_trace
        loader = self._samples.loader
        self._arrival = microbatch.arrival if keeps_order(loader) else None
        self._items: list[Any] | None = None
        if self._arrival is None and loader.batch_sampler is not None and not _fetches_batches(loader.dataset):
            items = self._run(lambda: [loader.dataset[index] for index in self._samples.indices])
            self._items = [take_apart(alias_of, item, objects=True) for item in items]

    def with_nonfinite_values(self) -> set[int]:
        """The samples that held some before any hook or collate function saw them."""
        places = range(len(self._samples.indices))
        if self._arrival is not None:
            (batch,) = self._arrival.arguments
            return {place for place in places if holds_nonfinite(reordered(batch, len(places), [place]))}
        if self._items is not None:
            return {place for place in places if holds_nonfinite(put_together(self._items[place]))}
        return self._run(lambda: {place for place in places if holds_nonfinite(self._fetched([place]))})

    def microbatch_of(self, order: Sequence[int]) -> Microbatch:
        """The same call of the step, with a batch that is made from the samples at these places."""
        batch = self._run(lambda: self._samples.transfer(self._collated(order)))
        return self._microbatch.with_arguments(batch, *self._microbatch.arguments[1:])

    def _collated(self, order: Sequence[int]) -> Any:
        loader = self._samples.loader
        if self._arrival is not None:
            return reordered(self._arrival.fresh_arguments()[0], len(order), order)
        if self._items is not None:
            return loader.collate_fn([put_together(self._items[place], fresh) for place in order])
        return loader.collate_fn(self._fetched(order))

    def _fetched(self, places: Sequence[int]) -> Any:
        """From a data set that is asked for whole batches."""
        loader, indices = self._samples.loader, [self._samples.indices[place] for place in places]
        dataset: Any = loader.dataset
        return dataset[indices] if loader.batch_sampler is None else dataset.__getitems__(indices)

    def _run(self, function: Callable[[], Any]) -> Any:
        loader = self._samples.loader
        used = [] if self._arrival is not None else [loader.dataset, loader.collate_fn]
        return self._without_trace(function, self._microbatch.arrival or self._microbatch, used)


def keeps_order(loader: DataLoader) -> bool:
    """Whether only torch's code decides in which rows of its batches the samples land."""
    is_stock = loader.batch_sampler is not None and loader.collate_fn is default_collate
    return is_stock and not _fetches_batches(loader.dataset)


def batch_axis(shape: Sequence[int], size: int) -> int | None:
    """Samples lie along the first axis, or along the second after time."""
    return next((axis for axis, length in enumerate(shape[:2]) if length == size), None)


def is_packed(batch: Any, size: int) -> bool:
    """Whether a tensor has no row for each sample, as where the tokens or the nodes of all lie end to end.

    The other tensors may then hold offsets or lengths. Swapping their rows can put an index out of range, and on CUDA
    that is a device-side assert, which ends the run.
    """
    tensors = [tensor for tensor in tensors_in(batch, objects=True) if tensor.ndim]
    return any(tensor.is_nested or batch_axis(tensor.shape, size) is None for tensor in tensors)


def reordered(batch: Any, size: int, order: Sequence[int]) -> Any:
    """A batch whose tensors have these rows."""

    def rows_of(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided or (axis := batch_axis(tensor.shape, size)) is None:
            return tensor
        chosen = tensor.detach().index_select(axis, torch.tensor(order, device=tensor.device))
        return chosen.requires_grad_(tensor.requires_grad)

    return map_tensors(rows_of, batch, objects=True)


def _fetches_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return getattr(dataset, "__getitems__", None) is not None
