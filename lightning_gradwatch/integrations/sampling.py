"""Learns which samples a batch holds, from torch's own iterator over the loader. It relies on private names."""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, dataloader

from lightning_gradwatch.runtime.patching import wrapped

_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)
# Lightning fetches ahead of the step if a loader has no length.
_FETCHED_AHEAD = 4
_MOST_DATA_SETS = 16


class SampleListener:
    """Remembers the indices that torch's iterators draw. The loader and its sampler are not touched.

    An iterator with workers draws while it is being made, which is why its class is patched and not the instance.
    Lightning may make it as early as in ``configure_optimizers``, so this must be there before.
    """

    def __init__(self, fetched_ahead: int = _FETCHED_AHEAD) -> None:
        self._fetched_ahead = fetched_ahead
        self._drawn: dict[int, tuple[weakref.ref[Any], deque[tuple[int, Any]]]] = {}
        """By the ``id`` of an iterator: the number and the indices of its latest batches."""
        self._newest: dict[int, deque[tuple[int, Any]]] = {}
        """The same by the ``id`` of a data set. It outlasts an iterator that has been read to its end."""
        self._undo = ExitStack()
        self._undo.enter_context(wrapped(dataloader._BaseDataLoaderIter, "_BaseDataLoaderIter._next_index", self._draw))

    def close(self) -> None:
        self._undo.close()

    def latest(self, trainer: Any) -> tuple[tuple[int, ...], DataLoader] | None:
        """The indices of the training batch that was fetched last, and its loader, if that is one ordinary one."""
        fetcher = trainer.fit_loop._data_fetcher
        combined: Any = getattr(getattr(fetcher, "iterator", None), "_iterator", None)
        if len(getattr(combined, "iterators", ())) != 1:
            return None
        (iterator,), (loader,) = combined.iterators, combined.iterables
        if not (isinstance(loader, DataLoader) and getattr(loader, "in_order", True) and self._knows(iterator)):
            return None
        number = getattr(iterator, "_rcvd_idx", iterator._num_yielded) - 1 - len(getattr(fetcher, "batches", ()))
        indices = dict(self._drawn[id(iterator)][1]).get(number)
        return None if indices is None else (indices, loader)

    def newest_over(self, dataset: object) -> deque[tuple[int, Any]]:
        """The latest batches of the iterator over this data set that began last. They are kept up to date."""
        return self._newest.get(id(dataset), deque())

    def _knows(self, iterator: Any) -> bool:
        return id(iterator) in self._drawn and self._drawn[id(iterator)][0]() is iterator

    def _draw(self, next_index: Callable[[Any], Any], iterator: Any) -> Any:
        drawn = next_index(iterator)
        if type(iterator) in _ITERATORS and not isinstance(iterator._dataset, IterableDataset):
            if not self._knows(iterator):
                ahead = iterator._num_workers * getattr(iterator, "_prefetch_factor", 0) + self._fetched_ahead
                self._drawn = {key: entry for key, entry in list(self._drawn.items()) if entry[0]() is not None}
                self._drawn[id(iterator)] = weakref.ref(iterator), deque(maxlen=ahead)
                self._newest = dict([*self._newest.items()][-_MOST_DATA_SETS:])
                self._newest[id(iterator._dataset)] = self._drawn[id(iterator)][1]
            number = getattr(iterator, "_send_idx", iterator._num_yielded)
            self._drawn[id(iterator)][1].append((number, _whole_numbers(drawn)))
        return drawn


def _whole_numbers(drawn: Any) -> tuple[int, ...] | None:
    """The indices as a tuple. ``None`` for other keys, and for a container that only its own code can read."""
    if type(drawn) in (Tensor, np.ndarray):
        drawn = drawn.tolist()
    keys = tuple(drawn) if type(drawn) in (list, tuple, range) else (drawn,)
    if {int}.issuperset(map(type, keys)):
        return keys
    keys = tuple(key.tolist() if type(key) is Tensor or isinstance(key, np.integer) else key for key in keys)
    return keys if {int}.issuperset(map(type, keys)) else None
