"""Sends numbers, histograms, pictures and text to loggers. What is special about a logger is one row of a table."""

import math
import re
import textwrap
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from lightning.fabric.loggers import TensorBoardLogger

from lightning_gradwatch.history import bins
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.row import Row
from lightning_gradwatch.history.stats import SUMMARY, TERM_STATS, shown_name
from lightning_gradwatch.runtime.modules import is_a

FIGURE_KEY = f"{SUMMARY}flow"
_MLFLOW_LONGEST_KEY = 250 - 30  # leaves room for the logger's own prefix

Histograms = dict[str, tuple[np.ndarray, np.ndarray]]
"""Counts and edges, by key."""


class LoggerAdapter(NamedTuple):
    """What is special about one kind of logger."""

    key: Callable[[str], str] | None = None
    histograms: Callable[[Any, Histograms, int], dict[str, Any]] | None = None
    """Returns what has to go into the step's one ``log_metrics`` call."""
    image: Callable[[Any, np.ndarray, int], object] | None = None
    text: Callable[[Any, str, str, int], object] | None = None
    """Is given the key, the text and the step."""
    flush: Callable[[Any], object] | None = None
    takes_nonfinite: bool = True


def _tensorboard_histograms(logger: Any, histograms: Histograms, step: int) -> dict[str, Any]:
    for key, (counts, edges) in histograms.items():
        middles = (edges[:-1] + edges[1:]) / 2
        sums = float(counts.sum()), float(counts @ middles), float(counts @ middles**2)
        # TensorBoard takes right edges, so an empty bin in front gives the first real one its left edge.
        logger.experiment.add_histogram_raw(
            key, edges[0], edges[-1], *sums, edges.tolist(), [0, *counts.tolist()], step
        )
    return {}


def _wandb_histograms(logger: Any, histograms: Histograms, step: int) -> dict[str, Any]:
    import wandb

    def fitted(counts: np.ndarray, edges: np.ndarray) -> Any:
        starts = np.arange(0, len(counts), -(-len(counts) // wandb.Histogram.MAX_LENGTH))
        return np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])

    return {key: wandb.Histogram(np_histogram=fitted(*histogram)) for key, histogram in histograms.items()}


def _tensorboard_text(logger: Any, key: str, text: str, step: int) -> None:
    """TensorBoard reads Markdown, in which an indented block stays as it is."""
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, 120, subsequent_indent="    ")]
    logger.experiment.add_text(key, textwrap.indent("\n".join(lines), "    "), step)


def _mlflow_key(key: str) -> str:
    """MLflow rejects a whole call for one bad key. A key that must change gets a checksum, so that it stays unique."""
    safe = re.sub(r"[^a-zA-Z0-9_/. -]|(?<=/)[/.]|/$", "_", key)
    if safe == key and len(key) <= _MLFLOW_LONGEST_KEY:
        return key
    return f"{safe[: _MLFLOW_LONGEST_KEY - 9]}-{zlib.crc32(key.encode()):08x}"


ADAPTERS = {
    "TensorBoardLogger": LoggerAdapter(
        histograms=_tensorboard_histograms,
        image=lambda logger, pixels, step: logger.experiment.add_image(FIGURE_KEY, pixels, step, dataformats="HWC"),
        text=_tensorboard_text,
        flush=lambda logger: logger.experiment.flush(),
    ),
    "WandbLogger": LoggerAdapter(
        histograms=_wandb_histograms,
        image=lambda logger, pixels, step: logger.log_image(FIGURE_KEY, [pixels], step),
        text=lambda logger, key, text, step: logger.log_text(key, ["step", "message"], [[step, text]], step=step),
    ),
    "MLFlowLogger": LoggerAdapter(
        key=_mlflow_key,
        image=lambda logger, pixels, step: logger.experiment.log_image(
            logger.run_id, pixels, f"{FIGURE_KEY}_{step}.png"
        ),
        text=lambda logger, key, text, step: logger.experiment.log_text(logger.run_id, text, f"{key}_{step}.txt"),
    ),
    "CometLogger": LoggerAdapter(
        image=lambda logger, pixels, step: logger.experiment.log_image(pixels, FIGURE_KEY, step=step),
        text=lambda logger, key, text, step: logger.experiment.log_text(text, step=step, metadata={"key": key}),
    ),
    # It drops each non-finite value with a warning of its own. `gradwatch/nonfinite_steps` still tells of them.
    "LitLogger": LoggerAdapter(takes_nonfinite=False),
}


class Loggers:
    """The loggers of a run.

    ``self.log`` costs 0.3 ms a key and repeats old values, so each logger gets one direct call for each step.
    """

    def __init__(self, loggers: Sequence[Any], log_stats: Sequence[str], failures: Failures) -> None:
        self._loggers = [(logger, _adapter_for(logger)) for logger in loggers]
        self._log_stats, self._failures = (*log_stats, *TERM_STATS) if log_stats else (), failures
        self._layers: tuple[Any, ...] = ()
        self._keys: dict[str, np.ndarray] = {}

    @property
    def take_images(self) -> bool:
        return any(adapter.image for _, adapter in self._loggers)

    def log_step(self, step: int, summary: dict[str, float], row: Row | None) -> None:
        if not self._loggers:
            return
        scalars, histograms = dict(summary), {}
        if row is not None:
            scalars |= self._layer_scalars(row)
            if any(adapter.histograms for _, adapter in self._loggers):
                histograms = self._histograms(row)
        for logger, adapter in self._loggers:
            with self._failures.contained(_task(logger)):
                metrics = {adapter.key(k): v for k, v in scalars.items()} if adapter.key else dict(scalars)
                if not adapter.takes_nonfinite:
                    metrics = {key: value for key, value in metrics.items() if math.isfinite(value)}
                if adapter.histograms and histograms:
                    metrics |= adapter.histograms(logger, histograms, step)
                logger.log_metrics(metrics, step)
                logger.save()

    def log_image(self, pixels: np.ndarray, step: int) -> None:
        for logger, adapter in self._loggers:
            if adapter.image:
                with self._failures.contained(_task(logger)):
                    adapter.image(logger, pixels, step)

    def log_text(self, name: str, text: str, step: int) -> None:
        for logger, adapter in self._loggers:
            if adapter.text:
                with self._failures.contained(_task(logger)):
                    adapter.text(logger, f"{SUMMARY}{name}", text, step)

    def flush(self) -> None:
        for logger, adapter in self._loggers:
            if adapter.flush:
                with self._failures.contained(_task(logger)):
                    adapter.flush(logger)

    def _layer_keys(self, row: Row, name: str) -> np.ndarray:
        if row.layers is not self._layers:
            self._layers, self._keys = row.layers, {}
        if name not in self._keys:
            self._keys[name] = np.array([f"{name}/{shown_name(layer.name)}" for layer in row.layers], object)
        return self._keys[name]

    def _layer_scalars(self, row: Row) -> dict[str, float]:
        columns = {stat: row.stats[stat] for stat in self._log_stats if stat in row.stats}
        # No logger's histogram has a place for these, and they must not vanish.
        counts = {f"{source}_nonfinite": all_bins[:, bins.NONFINITE_BIN] for source, all_bins in row.histograms.items()}
        scalars: dict[str, float] = {}
        for name, (values, present) in (columns | {name: (count, count > 0) for name, count in counts.items()}).items():
            scalars.update(zip(self._layer_keys(row, name)[present].tolist(), values[present].tolist(), strict=True))
        return scalars

    def _histograms(self, row: Row) -> Histograms:
        return {
            key: bins.occupied(counts)
            for source, all_bins in row.histograms.items()
            for key, counts in zip(self._layer_keys(row, f"{source}_hist"), all_bins, strict=True)
            if counts[: bins.NONFINITE_BIN].any()
        }


def _adapter_for(logger: Any) -> LoggerAdapter:
    return next((adapter for name, adapter in ADAPTERS.items() if is_a(logger, name)), LoggerAdapter())


def _task(logger: Any) -> str:
    return f"log to {type(logger).__name__}"


class WriterLogger(TensorBoardLogger):
    """Logs to the user's own writer, of torch or of tensorboardX, and leaves closing it to them."""

    def __init__(self, writer: Any) -> None:
        super().__init__(writer.get_logdir() if hasattr(writer, "get_logdir") else writer.logdir, name="", version="")
        self._writer = writer

    @property
    def experiment(self) -> Any:
        return self._writer
