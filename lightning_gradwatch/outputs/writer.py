"""Keeps whatever is wrong with the history's folder away from training."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from lightning_gradwatch.records.connections import reading_patience
from lightning_gradwatch.records.problems import Failures
from lightning_gradwatch.records.store import Store
from lightning_gradwatch.records.tables import Record

T = TypeVar("T")

WRITING = "write the history"
PATIENCE_S = 3.0
"""How long training waits for a file system that does not answer."""
LOCK_PATIENCE_S = 0.5
"""How long it waits for a history that another program has locked."""
_LONGEST_BACKLOG = 1000


class Errand(threading.Thread, Generic[T]):
    """Work on the file system. A call into a dead mount cannot be interrupted, only left behind in its thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(name="gradwatch-history", daemon=True)
        self._work = work
        self._outcome: Future[T] = Future()
        self.start()

    def run(self) -> None:
        try:
            with reading_patience(LOCK_PATIENCE_S):
                self._outcome.set_result(self._work())
        except Exception as error:
            self._outcome.set_exception(error)

    def result(self, waits: bool = True) -> T:
        self.join(PATIENCE_S if waits else 0)
        if not self._outcome.done():
            raise TimeoutError(f"the folder did not answer within {PATIENCE_S:g} s")
        return self._outcome.result()


class Writer:
    """Writes to a store, and waits only so long.

    A step waits for its write, so that a killed run has all its steps. After one write has hung, none waits.
    """

    def __init__(self, store: Store, failures: Failures) -> None:
        self._store, self._failures = store, failures
        self._backlog: list[Record] = []
        self._write: Errand[None] | None = None
        self.has_hung = False

    def append(self, *records: Record) -> None:
        self._backlog += records
        if self._is_busy():
            del self._backlog[:-_LONGEST_BACKLOG]
        elif self._hand_over():
            self.flush()

    def flush(self) -> None:
        if not self._is_busy():
            self._hand_over()
            self._run(self._store.flush, waits=not self.has_hung)

    def close(self) -> None:
        earlier = self._write

        def close() -> None:
            if earlier is not None:
                earlier.join()
            self._hand_over()
            self._store.close()

        self._run(close, waits=True)

    def _is_busy(self) -> bool:
        return self._write is not None and self._write.is_alive()

    def _hand_over(self) -> bool:
        records, self._backlog = self._backlog, []
        return self._store.queue(*records)

    def _run(self, work: Callable[[], None], waits: bool) -> None:
        with self._failures.contained(WRITING):
            self._write = Errand(work)
            try:
                self._write.result(waits)
            except TimeoutError:
                self.has_hung = True
                raise
