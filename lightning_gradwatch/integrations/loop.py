"""The same watch, around a plain PyTorch or Fabric loop."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gradwatch.integrations import internals
from lightning_gradwatch.integrations.builder import build
from lightning_gradwatch.integrations.gate import Gate, active_scaler, scale_of
from lightning_gradwatch.measure.probes import declared_stats
from lightning_gradwatch.model.host import NoReplay, Replay
from lightning_gradwatch.model.layout import compute_device, is_sharded, layout_of
from lightning_gradwatch.model.names import require_module
from lightning_gradwatch.model.ranks import Ranks
from lightning_gradwatch.outputs.folders import given_folder, new_version
from lightning_gradwatch.outputs.results import HasResults, Results
from lightning_gradwatch.records.events import NonFiniteError
from lightning_gradwatch.records.options import (
    DEFAULT_LOG_STATS,
    Notify,
    Options,
    Rollback,
    check_choice,
    check_options,
)
from lightning_gradwatch.records.outcome import StepOutcome
from lightning_gradwatch.records.row import Position
from lightning_gradwatch.records.selection import Blocks, Patterns, as_tuple, wrong
from lightning_gradwatch.records.stats import SOURCES
from lightning_gradwatch.state.snapshot import Part

_DEFAULT_INTERVAL = 50


class LoopHost:
    sees_batches = step_is_a_call = shows_forward_writes = gathers_by_hand = is_dev_run = False
    transfer: Callable[[Any], Any] | None = None
    cannot_roll_back: str | None = None
    replay: Replay | NoReplay = NoReplay(
        "a plain loop shows neither its batch nor its loss; `find_origin(compute_loss, module)` finds it from those"
    )

    def __init__(self, module: nn.Module, optimizer: Any, scaler: Any) -> None:
        module = internals.fabric_module(module)
        self._optimizer, strategy = internals.fabric_optimizer(optimizer)
        self.scaler = active_scaler(scaler or getattr(getattr(strategy, "precision", None), "scaler", None))
        self.module = module.module if isinstance(module, DistributedDataParallel) else module
        ranks = Ranks(compute_device(module))
        replicated = any(isinstance(part, DistributedDataParallel) for part in module.modules())
        if dist.is_initialized() and (replicated or is_sharded(module)):
            ranks = Ranks.of_process_group(ranks.device, internals.tensor_parallel_size(strategy))
        self.layout = layout_of(self.module, ranks)
        self.step = 0

    def position(self) -> Position:
        return Position(self.step, epoch=0, batch_idx=-1)

    def samples(self) -> None:
        return None

    def optimizers(self) -> Sequence[Any]:
        return [self._optimizer]

    def loss_scale(self) -> Tensor | None:
        return scale_of(self.scaler, self.layout.ranks.device)

    def callbacks(self) -> list[Any]:
        return []

    def logged_values(self) -> list[Part]:
        return []

    def setting(self) -> dict[str, Any]:
        return {}

    def limits(self) -> list[str]:
        return []

    def on_outcome(self, outcome: StepOutcome) -> None:
        pass


class LoopWatch(HasResults):
    """What ``watch_loop`` returns. Its results stay readable after the ``with`` block."""

    def __init__(self, host: LoopHost, options: Options, loggers: Sequence[Any]) -> None:
        self._host: LoopHost | None = host
        self._options, self._loggers = options, loggers
        self._results = Results()
        self._undo = ExitStack()

    def __enter__(self) -> "LoopWatch":
        host, options, self._host = self._host, self._options, None
        if host is None:
            raise RuntimeError("What `watch_loop` returns is entered once. Call it again for another loop.")
        if host.layout.ranks.rank == 0:
            self._results.folder = str(given_folder(options.dirpath, self._loggers) or new_version(None))
        with ExitStack() as undo:
            watcher, _ = build(host, options, self._results, self._loggers, _DEFAULT_INTERVAL, undo)
            watcher.start()

            def next_step() -> None:
                watcher.end_batch()
                host.step += 1
                watcher.begin_forward(None)

            def admit(index: int, scaled: bool, skips_overflow: Callable[[], bool]) -> bool:
                try:
                    return watcher.admit(index, host.loss_scale() if scaled else None, skips_overflow)
                except NonFiniteError:
                    next_step()  # the loop may catch it and go on
                    raise

            def done(index: int, _: bool) -> None:
                try:
                    watcher.note_update(index)
                    watcher.close_step()
                finally:
                    next_step()

            undo.push(lambda error, *_: None if error else watcher.check_state())
            undo.callback(watcher.abandon)
            Gate(admit, done, lambda: watcher.rollbacks.lr_factor).install(undo, host.optimizers(), host.scaler)
            watcher.begin_forward(None)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._undo.__exit__(*error)


def watch_loop(
    module: nn.Module,
    optimizer: Any,
    logger: Any = None,
    scaler: Any = None,
    *,
    every_n_steps: int | None = _DEFAULT_INTERVAL,
    sources: str | Sequence[str] = SOURCES,
    log_stats: str | Sequence[str] = DEFAULT_LOG_STATS,
    histograms: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    blocks: Blocks = None,
    on_nonfinite: str = "raise",
    max_skips: int = 10,
    spike_threshold: float | None = None,
    explain: bool = True,
    save_repro: bool = True,
    diagnose: bool = True,
    log_figures: bool = True,
    dirpath: str | os.PathLike[str] | None = None,
    rollback: bool | Rollback = False,
    extra_pass: bool | None = None,
    notify: Notify | None = None,
) -> LoopWatch:
    """Watch an unchanged training loop, for the length of a ``with`` block.

    A step is a call of ``optimizer.step()`` or ``scaler.step(optimizer)``, and gradients are seen as that call gets
    them. The keyword arguments are those of ``GradWatch``. A loop shows neither its loss nor its batch, so ``explain``
    and ``save_repro`` have nothing to work with, and ``on_nonfinite`` has no ``"stop"``.

    Args:
        module: The model. It may be compiled, wrapped for DDP or FSDP, or come from ``fabric.setup``.
        optimizer: Its optimizer.
        logger: A Lightning logger, or a list of them.
        scaler: The loop's ``GradScaler``. Fabric's is found without it.

    Returns:
        A context manager with ``history``, ``incidents``, ``findings`` and ``dirpath``.

    Example::

        with watch_loop(model, optimizer, TensorBoardLogger("logs")) as watch:
            for x, y in loader:
                ...
                optimizer.step()
    """
    check_choice("on_nonfinite", on_nonfinite, ("raise", "skip", "warn"))
    options = check_options(locals(), declared_stats())
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise wrong("optimizer", optimizer, "one torch optimizer")
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise wrong("scaler", scaler, "None or a GradScaler")
    loggers = as_tuple(logger or None)
    if not all(hasattr(each, "log_metrics") for each in loggers):
        raise wrong("logger", logger, "None, a Lightning logger such as TensorBoardLogger, or a list of them")
    return LoopWatch(LoopHost(require_module(module), optimizer, scaler), options, loggers)
