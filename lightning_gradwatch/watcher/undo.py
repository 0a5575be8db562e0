"""What is kept of the model's state while a step runs, so that the step can be dropped or run again."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.records.problems import Failures
from lightning_gradwatch.state.buffers import Buffers
from lightning_gradwatch.state.snapshot import Snapshot


class Undo:
    def __init__(self, host: Host, layers: Layers, failures: Failures) -> None:
        self._host, self._layers, self._failures = host, layers, failures
        self._snapshot = Snapshot()
        self._buffers: Buffers | None = None

    def before_forward(self) -> None:
        if not self._snapshot.parts:
            with self._failures.contained("copy the buffers, so a dropped step may leave them spoiled"):
                self._buffers = Buffers(self._layers.modules, self._buffers)
                self._snapshot = Snapshot(self._buffers)

    def close(self) -> None:
        self._snapshot = Snapshot()

    def drop(self) -> None:
        """Put back what the step has changed so far."""
        self._snapshot.restore()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The model as the step's first forward met it, for the length of the block."""
        with Snapshot(Buffers(self._layers.modules)):
            self._snapshot.restore()
            yield


class NoUndo(Undo):
    """For a policy that changes nothing. The state is kept only for the replay."""

    def drop(self) -> None:
        pass
