"""A ``SummaryWriter`` in the shape of a Lightning logger."""

from typing import Any

from lightning.fabric.loggers import TensorBoardLogger


class WriterLogger(TensorBoardLogger):
    """Logs to the user's own writer, of torch or of tensorboardX, and leaves closing it to them."""

    def __init__(self, writer: Any) -> None:
        super().__init__(writer.get_logdir() if hasattr(writer, "get_logdir") else writer.logdir, name="", version="")
        self._writer = writer

    @property
    def experiment(self) -> Any:
        return self._writer
