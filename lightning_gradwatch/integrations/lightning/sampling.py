"""Learns which samples a batch holds, by listening to the loader's sampler. It relies on private names."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from operator import index
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_gradwatch.model.host import Samples
from lightning_gradwatch.model.patching import replaced, wrapped


class SampleListener:
    """Has each training loader remember the indices that it draws.

    A loader's iterator keeps the sampler that it was made with, so the loader has ours only for that moment.

    Lightning may make the first iterator as early as in ``configure_optimizers``, so this must be there before.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._undo = trainer, ExitStack()
        loop = trainer.fit_loop
        self._undo.enter_context(wrapped(loop, "FitLoop.setup_data", self._setup_data))
        self._undo.enter_context(wrapped(loop.epoch_loop, "TrainingEpochLoop.on_run_start", self._start_epoch))

    def close(self) -> None:
        self._undo.close()

    def _setup_data(self, setup_data: Callable[[], None]) -> None:
        with ExitStack() as undo:

            def listen(process: Callable[[Any], Any], loader: Any) -> Any:
                _listen(loader := process(loader), undo)
                return loader

            undo.enter_context(wrapped(self._trainer.strategy, "Strategy.process_dataloader", listen))
            setup_data()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        with ExitStack() as undo:
            for loader in fetcher.combined_loader.flattened:
                _listen(loader, undo)
            start(fetcher)


def present_samples(trainer: Any) -> Samples | None:
    """Those of the training batch that was fetched last, if it comes from one loader that was listened to."""
    fetcher = trainer.fit_loop._data_fetcher
    iterators: Any = getattr(getattr(getattr(fetcher, "iterator", None), "_iterator", None), "iterators", ())
    if len(iterators) != 1 or not isinstance(
        sampler := getattr(iterators[0], "_index_sampler", None), _RememberingSampler
    ):
        return None
    return sampler.samples(iterators[0]._num_yielded - 1 - len(getattr(fetcher, "batches", ())))


def _listen(loader: Any, undo: ExitStack) -> None:
    is_stock = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if is_stock and getattr(loader, "in_order", True) and not isinstance(loader.dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        undo.enter_context(replaced(loader, f"DataLoader.{name}", _RememberingSampler(getattr(loader, name), loader)))


class _RememberingSampler:
    """Stands in for a sampler, and remembers what it gave for the batches that the workers may be ahead by."""

    def __init__(self, sampler: Any, loader: DataLoader) -> None:
        self.__wrapped__ = sampler
        self._is_order_known = loader.collate_fn is default_collate or loader.batch_sampler is None
        self._given: deque[tuple[int, Any]] = deque(maxlen=loader.num_workers * (loader.prefetch_factor or 0) + 4)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        return self._passing(iter(self.__wrapped__))  # a sampler that draws in `iter` must do so at the same moment

    def samples(self, batch: int) -> Samples | None:
        given: Any = next((indices for number, indices in reversed(self._given) if number == batch), None)
        indices = given.tolist() if hasattr(given, "tolist") else given
        try:
            return Samples(
                tuple(map(index, indices if isinstance(indices, list | range) else [indices])), self._is_order_known
            )
        except TypeError:  # the data set's keys are no whole numbers
            return None

    def _passing(self, batches: Iterator[Any]) -> Iterator[Any]:
        for number, indices in enumerate(batches):
            self._given.append((number, list(indices) if type(indices) is list else indices))
            yield indices
