"""Finds the NaN that only validation has, and replays its batch once."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.guard import message
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.row import Note
from lightning_gradwatch.integrations import internals
from lightning_gradwatch.integrations.lightning.adapter import TrainerAdapter
from lightning_gradwatch.origin.batch_cache import MOST_EARLIER_BYTES, BatchCache, Microbatch
from lightning_gradwatch.origin.replay import Replayer
from lightning_gradwatch.origin.samples import RowFinder
from lightning_gradwatch.origin.search import ReplayResult, attempt, first_traced
from lightning_gradwatch.runtime.adapter import Rerun
from lightning_gradwatch.runtime.layout import is_sharded
from lightning_gradwatch.runtime.patching import replaced, wrapped
from lightning_gradwatch.runtime.readable import local_part

_LOSS = "the validation loss"


class _Batch(NamedTuple):
    """A validation batch whose values have not been read yet."""

    number: int
    values: dict[str, Tensor]
    microbatches: list[Microbatch]
    incomplete: str | None


class ValidationCheck:
    """Looks at the returned loss, the plain numbers that the step logs, and what callbacks and schedulers monitor.

    Returned targets, and metrics of a class that is absent, hold NaN in healthy runs, so they are left alone.

    A read makes the host wait for an accelerator, so there the batches wait, and many are read together.

    Args:
        explains: Whether to replay.
        is_finite: Whether this rank's weights and buffers are finite.
    """

    def __init__(
        self, adapter: TrainerAdapter, explains: bool, is_finite: Callable[[], bool], on_note: Callable[[Note], None]
    ) -> None:
        self._adapter, self._trainer, self._explains = adapter, adapter.trainer, explains
        self._is_finite, self._on_note, self._failures = is_finite, on_note, Failures()
        self._batch_cache = BatchCache(adapter.layout.ranks.device, copies=False)
        self._modules: list[torch.nn.Module] = []
        self._unread: list[_Batch] = []
        self._unread_bytes = 0
        self._found: tuple[str, ReplayResult] | None = None
        self._is_done = False

    def run(self, validate: Callable[[], Any]) -> Any:
        """Around one run of the validation loop, on every rank."""
        if self._is_done:
            return validate()
        self._modules, self._found, self._unread = list(self._adapter.module.modules()), None, []
        with (
            wrapped(self._trainer.strategy, "Strategy.validation_step", self._step),
            wrapped(internals.validation_loop(self._trainer), "EvaluationLoop.on_run_end", self._before_end_hooks),
        ):
            result = validate()
        with self._contained():
            self._found = self._found or self._monitored()
        reports: list[Any] = self._adapter.layout.ranks.all_gather_object(
            self._found and (*self._found, self._is_finite())
        )
        if (found := [report for report in reports if report]) and all(is_finite for *_, is_finite in found):
            rank = first_traced([report[1] if report else ReplayResult() for report in reports])
            what, replayed, _ = found[0] if rank is None else reports[rank]
            position = self._adapter.position()
            heading = f"Non-finite in validation: {what}, after step {position.step}. The weights are finite."
            replayed = replace(replayed, rank=rank if len(reports) > 1 else None)
            self._is_done = True
            self._on_note(message.note("nonfinite_in_validation", position, heading, replayed))
        return result

    def _step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        if self._found is not None:
            return step(*arguments)
        with self._contained():
            self._batch_cache.close()
            self._batch_cache.keep(self._modules, arguments, batch_idx=-1)
        output = step(*arguments)
        with self._contained():
            values = _loss_in(output) | {f"the logged {n!r}": v for n, v in internals.validation_numbers(self._trainer)}
            values = {name: local_part(value).clone() for name, value in values.items()}
            batch_cache, number = self._batch_cache, internals.validation_batch(self._trainer)
            self._unread.append(_Batch(number, values, batch_cache.microbatches, batch_cache.incomplete))
            self._unread_bytes += sum(microbatch.nbytes for microbatch in batch_cache.microbatches)
            may_wait = not batch_cache.incomplete and self._unread_bytes <= MOST_EARLIER_BYTES
            batch_cache.close()
            if not may_wait or all(value.is_cpu for value in values.values()):
                self._read()
        return output

    def _before_end_hooks(self, end: Callable[[], Any]) -> Any:
        """The model is still in eval mode, and has the weights that it was validated with."""
        with self._contained():
            self._read()
        return end()

    def _read(self) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        if not _all_finite([value for batch in unread for value in batch.values.values()]):
            batch, bad = next((batch, bad) for batch in unread if (bad := _first_bad(batch.values)))
            self._found = f"{bad} in batch {batch.number}", self._result(batch)

    def _result(self, batch: _Batch) -> ReplayResult:
        adapter, microbatches = self._adapter, batch.microbatches
        obstacles = {
            "explain=False": not self._explains,
            "a sharded model's validation is not replayed": is_sharded(adapter.module) or adapter.layout.hides_weights,
            "a validation_step that takes `dataloader_iter` has no batch": internals.takes_iterator(
                adapter.module.validation_step
            ),
            batch.incomplete: True,
        }
        if obstacle := next((reason for reason, holds in obstacles.items() if reason and holds), None):
            return ReplayResult(why_unknown=obstacle)
        result = attempt(
            lambda: Replayer(adapter.module, self._batch_cache.device, self._replaying).trace(microbatches)
        )
        if result.trace is not None:
            result.suspects = RowFinder().from_trace(microbatches, result.trace, passes=lambda _: False)
        return result

    @contextmanager
    def _replaying(self) -> Iterator[Rerun]:
        module, logged = self._adapter.module, list[Any]()

        def log(name: str, value: Any, *_: Any, **__: Any) -> None:
            logged.append(value)

        def log_dict(dictionary: Mapping[str, Any], *_: Any, **__: Any) -> None:
            logged.extend(dictionary.values())

        def rerun(arguments: tuple[Any, ...], backward: Callable[..., None]) -> None:
            with torch.no_grad(), self._trainer.precision_plugin.val_step_context():
                output = module.validation_step(*arguments)
            for value in (*_loss_in(output).values(), *logged):
                if isinstance(value, Tensor | float):
                    backward(value.detach() if isinstance(value, Tensor) else value)

        with (
            self._adapter.replaying(),
            replaced(module, "LightningModule.log", log),
            replaced(module, "LightningModule.log_dict", log_dict),
        ):
            yield rerun

    def _monitored(self) -> tuple[str, ReplayResult] | None:
        watchers = (*self._trainer.callbacks, *self._trainer.lr_scheduler_configs)
        names = [name for watcher in watchers if isinstance(name := getattr(watcher, "monitor", None), str)]
        values = internals.validation_results(self._trainer)
        bad = _first_bad({f"the monitored {name!r}": values[name] for name in names if name in values})
        return (
            (bad, ReplayResult(why_unknown="it was computed after the last batch, from all of them")) if bad else None
        )

    def _contained(self) -> Any:
        return self._failures.contained("check validation for non-finite values")


def _loss_in(output: Any) -> dict[str, Tensor]:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return {_LOSS: loss} if isinstance(loss, Tensor) and loss.ndim == 0 and loss.is_floating_point() else {}


def _all_finite(values: Sequence[Tensor]) -> bool:
    """It takes one read for each device and dtype."""
    by_kind = defaultdict(list)
    for value in values:
        by_kind[value.device, value.dtype].append(value.reshape(()))
    return all(torch.stack(alike).isfinite().all() for alike in by_kind.values())


def _first_bad(values: Mapping[str, Tensor]) -> str | None:
    """``<name> was NaN``."""
    tensors = list(map(local_part, values.values()))
    if _all_finite(tensors):
        return None
    name, number = next((n, t.item()) for n, t in zip(values, tensors, strict=True) if not t.isfinite())
    return f"{name} was {'NaN' if math.isnan(number) else number}"
