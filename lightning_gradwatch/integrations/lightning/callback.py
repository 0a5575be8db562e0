"""The callback."""

import time
from collections.abc import Callable
from copy import deepcopy
from multiprocessing.context import get_spawning_popen
from operator import attrgetter
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import torch
from typing_extensions import override

from lightning_gradwatch.history.options import Options, show_options
from lightning_gradwatch.history.writer import given_folder, new_version
from lightning_gradwatch.integrations import internals
from lightning_gradwatch.integrations.builder import checked_options, checked_state
from lightning_gradwatch.integrations.lightning.hooks import LightningHooks
from lightning_gradwatch.integrations.results import HasResults, LastRun, Mailbox, Results
from lightning_gradwatch.integrations.sampling import SampleListener
from lightning_gradwatch.pickles import pickled_by_name

P = ParamSpec("P")

_NOT_PICKLED = ("_run", "_runs_of_copies", "_lineage", "_fit", "_listener")


def _takes(_: Callable[P, Options]) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Gives a method the options as its arguments, for type checkers and at run time."""

    def decorate(method: Any) -> Any:
        show_options(method)
        return method

    return decorate


@pickled_by_name
class GradWatch(HasResults, internals.BothCallbacks):
    """Logs per-layer norms, keeps a bad step from doing damage, and names the line that caused it.

    A statistic is logged as ``<statistic>/<layer>``, such as ``grad_l2/encoder.0``. The summary is
    ``gradwatch/grad_l2``, ``gradwatch/grad_inf``, ``gradwatch/grad_l2_peak``, ``gradwatch/nonfinite_steps`` and
    ``gradwatch/skipped_steps``, and where they apply ``gradwatch/grad_l2_clipped``, ``gradwatch/clipped_share``,
    ``gradwatch/loss_scale``, ``gradwatch/scaler_overflows``, ``gradwatch/rollbacks`` and ``gradwatch/lr_factor``. It is
    also in ``trainer.callback_metrics``.

    Args:
        every_n_steps: Measure every so many steps, and on the first. ``None`` follows the Trainer's
            ``log_every_n_steps``; if that is 0, every 50th step is measured, and none is logged. ``0`` leaves
            only the guard, which runs on every step.
        sources: What to measure, of ``"grad"``, ``"weight"``, ``"act"`` and ``"act_grad"``.
        log_stats: The per-layer statistics to send to the loggers. The history gets all of them.
        histograms: Whether to record histograms, and log them where the logger can show them.
        include: Regular expressions searched in layer names. Only layers that match are measured.
        exclude: Regular expressions for layers not to measure. Neither narrows the guard or the totals.
        blocks: Module classes, class names or regular expressions. A module that matches counts as one layer.
        on_nonfinite: ``"raise"``, ``"stop"`` or ``"skip"`` drop the step; ``"warn"`` changes nothing.
        max_skips: How many non-finite steps in a row may be skipped. The next one raises.
        spike_threshold: Skip a step whose gradient norm is this many robust standard deviations above normal.
            Healthy runs reach 7, so 10 is a good choice.
        explain: Whether to replay a failing step to find its origin.
        save_repro: Whether to save the batch and the weights of the first non-finite step, and of the last.
        diagnose: Whether to warn about reasons why the run does not learn.
        ignore: The kinds of finding to leave out, such as ``"dead_units"``.
        log_figures: Whether to send the gradient-flow figure to loggers that take images.
        dirpath: The folder for the history and saved incidents. By default it is in the logger's folder.
        rollback: ``True`` or a ``Rollback``. Keep a good state in host memory, and go back to it, with a lower
            learning rate, where the run would otherwise end or be lost. It needs ``on_nonfinite="skip"``.
        extra_pass: Whether a healthy step may be run once more, leaving no trace: on the first step for the checks
            that need it, and on measured steps for activations inside compiled code. ``None`` means only under
            ``fast_dev_run``.
        notify: Is called on rank zero with each ``Incident`` and ``Finding``, before any error is raised.

    Raises:
        ValueError: If an argument has a wrong value.

    Example::

        watch = GradWatch()
        Trainer(callbacks=[watch]).fit(model, loader)
        watch.history["grad_l2"].values
    """

    _listener: SampleListener | None = None

    @_takes(Options)
    def __init__(self, **options: Any) -> None:
        self._options = checked_options(options)
        self._run = LastRun()
        self._runs_of_copies: list[LastRun] = []
        self._lineage = [self._runs_of_copies]
        """That list of this callback, and of each one that it was copied from."""
        self._fit: LightningHooks | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Only the copy that is sent to a spawned process reports back to this one.
        mailbox = self._run.mailbox if get_spawning_popen() else None
        own = {name: value for name, value in super().__getstate__().items() if name not in _NOT_PICKLED}
        return own | {"_results": self._latest(), "_state": self._state(), "_mailbox": mailbox}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self._run = LastRun(state.pop("_results"), state.pop("_state"), state.pop("_mailbox") or Mailbox())
        self._runs_of_copies = []
        vars(self).update(state, _lineage=[self._runs_of_copies], _fit=None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradWatch":
        """Some libraries train a copy of the callbacks that they are given. This one then shows the copy's results."""
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        copy._lineage += self._lineage
        for runs in self._lineage:
            runs.append(copy._run)
        return copy

    @override
    def state_dict(self) -> dict[str, Any]:
        state = self._state()
        return state if self._fit is None else state | {"fingerprint": self._fit.fingerprint()}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._run.state = checked_state(state_dict)

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._run.state.pop("fingerprint", None)  # only one that a checkpoint brings next counts
            self._stop_listening()
            self._listener = SampleListener()

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit is None:  # otherwise this ends a test in the middle of the fit
            self._let_go()

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        folder = self._choose_folder(trainer) if trainer.is_global_zero and not trainer.fast_dev_run else None
        self._run.results = Results(folder=trainer.strategy.broadcast(folder and str(folder)), started=time.time())

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        state = self._run.state if self._goes_on(trainer) else {}
        self._fit = LightningHooks(
            trainer, self, self._options, self._run.results, state, self._listener, self._post, self._end
        )
        self._fit.start()

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.on_train_batch_start(batch_idx)

    @override
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.on_after_backward()

    @override
    @torch.compiler.disable
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._fit is not None:
            self._fit.on_before_optimizer_step(optimizer)

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.on_train_batch_end()

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.pause()

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.finish()

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit is None:
            self._let_go()
        elif internals.ends_fit(exception):
            self._let_go()
            self._fit.interrupt(exception)

    def _let_go(self) -> None:
        """A sweep keeps each trial's callback for its results, and that must not keep the model and its data."""
        self._stop_listening()
        self.forget_module()

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def _goes_on(self, trainer: Any) -> bool:
        """Whether the steps continue those of the state. Lightning's count can lag by one after an interruption."""
        step, state = internals.logging_step(trainer), self._run.state
        return bool(state) and (step > 0 or trainer.ckpt_path is not None) and step >= state["next_step"] - 1

    def _choose_folder(self, trainer: Any) -> Path:
        is_second_fit = trainer.ckpt_path is None and self._goes_on(trainer)
        given = given_folder(self._options.dirpath, trainer.loggers)
        return given or (self.dirpath if is_second_fit else None) or new_version(trainer.default_root_dir)

    def _state(self) -> dict[str, Any]:
        """During a fit it lacks the fingerprint, which takes reads from the device."""
        self._run.collect()
        return dict(self._run.state) if self._fit is None else self._fit.state()

    def _post(self) -> None:
        if self._run.mailbox.is_away:
            self._run.mailbox.post(self._run.results, self._state())

    def _end(self) -> None:
        self._run.state, self._fit = self.state_dict(), None

    @override
    def _latest(self) -> Results:
        """Of the run that began last, with this callback or with a copy of it."""
        return max((run.collect() for run in (self._run, *self._runs_of_copies)), key=attrgetter("started"))
