"""``watch_loop``, and what it returns."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, ParamSpec, Protocol, TypeVar

from torch import nn

from lightning_gradwatch.history.options import Options, as_tuple, check_choice, show_options, wrong
from lightning_gradwatch.history.writer import given_folder, new_version
from lightning_gradwatch.integrations.builder import DEFAULT_INTERVAL, build, checked_options, sync_ranks
from lightning_gradwatch.integrations.exceptions import note_device_assert
from lightning_gradwatch.integrations.loggers import WriterLogger
from lightning_gradwatch.integrations.loop.adapter import LoopAdapter
from lightning_gradwatch.integrations.loop.hooks import LoopHooks
from lightning_gradwatch.integrations.loop.rendezvous import Rendezvous
from lightning_gradwatch.integrations.results import HasResults, Results
from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.runtime.modules import is_a, require_module

P = ParamSpec("P")
R = TypeVar("R")


@pickled_by_name
class LoopWatch(HasResults):
    """What ``watch_loop`` returns. Its results stay readable after the ``with`` block."""

    def __init__(self, adapter: LoopAdapter, options: Options, loggers: Sequence[Any]) -> None:
        self._adapter: LoopAdapter | None = adapter
        self._options, self._loggers = options, loggers
        self._results = Results()
        self._steps: LoopHooks | None = None
        self._undo = ExitStack()

    def __enter__(self) -> "LoopWatch":
        adapter, options, results, self._adapter = self._adapter, self._options, self._results, None
        if adapter is None:
            raise RuntimeError("What `watch_loop` returns is entered once. Call it again for another loop.")
        if adapter.layout.ranks.rank == 0:
            results.folder = str(given_folder(options.dirpath, self._loggers) or new_version(None))
        with ExitStack() as undo:
            watcher, recorder = build(adapter, options, results, self._loggers, DEFAULT_INTERVAL, undo)
            watcher.start()
            rendezvous = Rendezvous(adapter, options, lambda: sync_ranks(adapter, watcher, results), recorder.tell)
            rendezvous.sign_in(undo)
            undo.push(lambda error, *_: None if error else watcher.finish())
            undo.callback(watcher.abandon)
            undo.callback(rendezvous.before_leaving)
            undo.push(lambda _, error, __: note_device_assert(error, adapter.position(), watcher))
            self._steps = LoopHooks(adapter, watcher, rendezvous, undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._steps = None
        self._undo.__exit__(*error)

    def call(self, compute_loss: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Return ``compute_loss(*args, **kwargs)``, and show the watch the batch and the loss.

        With those, an incident gets its origin and a saved reproduction, the history gets the loss, and the set-up
        is checked. Under ``no_grad``, and outside the ``with`` block, it is a plain call.

        Args:
            compute_loss: Returns the loss: alone, first in a tuple, or under the key ``"loss"``. A failing step runs
                it again, so leave the backward and the logging outside it.
            args: Those that hold tensors are the batch, and so are such ``kwargs``.

        Raises:
            TypeError: If it returns no loss.

        Example::

            loss = watch.call(compute_loss, model, batch)
        """
        if not callable(compute_loss):
            raise TypeError(
                f"`watch.call` takes the function that computes the loss, but got a {type(compute_loss).__name__}. "
                "Write `watch.call(compute_loss, batch)`, and not `watch.call(compute_loss(batch))`."
            )
        return compute_loss(*args, **kwargs) if self._steps is None else self._steps.call(compute_loss, args, kwargs)


class _WatchLoop(Protocol[P]):
    def __call__(
        self, module: nn.Module, optimizer: Any, logger: Any = None, scaler: Any = None, *_: P.args, **options: P.kwargs
    ) -> LoopWatch: ...


def _takes(_: Callable[P, Options]) -> Callable[[Callable[..., LoopWatch]], _WatchLoop[P]]:
    """Gives ``watch_loop`` the options as its further arguments, for type checkers and at run time."""

    def decorate(function: Any) -> Any:
        show_options(function, every_n_steps=DEFAULT_INTERVAL)
        return function

    return decorate


@_takes(Options)
def watch_loop(module: nn.Module, optimizer: Any, logger: Any = None, scaler: Any = None, **options: Any) -> LoopWatch:
    """Watch an unchanged training loop, for the length of a ``with`` block.

    A step ends with ``optimizer.step()`` or ``scaler.step(optimizer)``. Gradients are recorded as the last backward
    left them, and checked again as the optimizer gets them. The keyword arguments are those of ``GradWatch``, except
    that ``on_nonfinite`` has no ``"stop"``. Whatever needs the batch or the loss needs ``watch.call``.

    Args:
        module: The model. It may be compiled, wrapped for DDP or FSDP, or come from ``fabric.setup``.
        optimizer: Its optimizer, or a list of them.
        logger: A Lightning logger or a ``SummaryWriter``, or a list of them.
        scaler: The loop's ``GradScaler``. If it is left out, it is found when it first scales the loss.

    Returns:
        A context manager with ``call``, ``history``, ``incidents``, ``findings`` and ``dirpath``.

    Example::

        with watch_loop(model, optimizer, SummaryWriter("logs")) as watch:
            for batch in loader:
                optimizer.zero_grad()
                watch.call(compute_loss, model, batch).backward()
                optimizer.step()
    """
    check_choice("on_nonfinite", options.get("on_nonfinite", "raise"), ("raise", "skip", "warn"))
    checked = checked_options(options)
    optimizers = as_tuple(optimizer)
    if not optimizers or not all(hasattr(each, "param_groups") and hasattr(each, "step") for each in optimizers):
        raise wrong("optimizer", optimizer, "one torch optimizer, or a list of them")
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise wrong("scaler", scaler, "None or a GradScaler")
    loggers = [WriterLogger(each) if is_a(each, "SummaryWriter") else each for each in as_tuple(logger or None)]
    if not all(hasattr(each, "log_metrics") for each in loggers):
        raise wrong("logger", logger, "None, a Lightning logger or a SummaryWriter, or a list of them")
    adapter = LoopAdapter(require_module(module), list({id(each): each for each in optimizers}.values()), scaler)
    return LoopWatch(adapter, checked, loggers)
