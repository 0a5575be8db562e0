"""Runs a step again under the tracer."""

import math
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_gradwatch.history.errors import describe_error, pass_on_if_not_ours, warn
from lightning_gradwatch.history.events import Origin
from lightning_gradwatch.origin.batch_cache import Microbatch
from lightning_gradwatch.origin.invocation import loss_in
from lightning_gradwatch.origin.reasons import Cause
from lightning_gradwatch.origin.replay_mode import (
    Float32Mode,
    Lockstep,
    NanToNumMode,
    NeedsOtherRanks,
    NormMode,
    ReplayMode,
)
from lightning_gradwatch.origin.sites import Line, failing_line
from lightning_gradwatch.origin.tracer import Found, Trace, Tracer
from lightning_gradwatch.runtime.adapter import Replay, Rerun
from lightning_gradwatch.runtime.hooks import hooks_muted
from lightning_gradwatch.runtime.modules import device_of, require_module
from lightning_gradwatch.runtime.nested import find_tensors
from lightning_gradwatch.runtime.snapshots.randomness import RandomNumbers
from lightning_gradwatch.runtime.snapshots.reachable import ITERATOR, QUEUE, obstacles_among
from lightning_gradwatch.runtime.snapshots.untouched import untouched


def find_origin(compute_loss: Callable[[], Any], module: nn.Module) -> Origin | None:
    """Run ``compute_loss()`` and its backward, and say where the value that spoils them is born.

    The module's weights, gradients, buffers and attributes, and the random state, are left as they were.

    Args:
        compute_loss: Takes no arguments and returns the loss. If the model is random, seed it in there.
        module: The model, from which layers take their names.

    Returns:
        The origin, or ``None`` if the loss and the gradients are finite.

    Example::

        find_origin(lambda: F.mse_loss(model(x), y), model)
    """
    if not callable(compute_loss):
        raise TypeError(
            f"`compute_loss` must be a function that returns the loss, but got a {type(compute_loss).__name__}."
        )

    def run(tracer: ReplayMode) -> None:
        tracer.backward(loss_in(compute_loss()))

    def trace(wanted: int | None) -> Trace | None:
        with untouched(module, device_of(module)):
            _run_under(tracer := Tracer(module, outside_tensors_are_inputs=True, wanted=wanted), run)
        return tracer.trace

    require_module(module)
    found = _in_full(trace)
    return found.origin if found else None


@dataclass(frozen=True)
class Replayer:
    """Runs kept calls of a step again, each time from the state that they began in, and leaves no trace.

    Attributes:
        replaying: Runs the step.
        rewound: Gives the model's tensors the values that the step began with, for the length of a block.
        from_start: The parameters and buffers that were not finite when training began.
        transfer: Makes the step's batch from the one that the loader gave.
    """

    module: nn.Module
    device: torch.device
    replaying: Replay
    rewound: Callable[[], AbstractContextManager[Any]] = nullcontext
    from_start: Collection[str] = ()
    transfer: Callable[[Any], Any] | None = None

    def trace(self, microbatches: Sequence[Microbatch]) -> Trace | None:
        """The trace of the first batch that fails. A collective raises ``NeedsOtherRanks``."""
        trace = self._followed(_in_full(lambda wanted: self._first_trace(microbatches, wanted)), microbatches)
        return trace and self._tried_in_float32(trace, microbatches)

    def trace_together(self, microbatches: Sequence[Microbatch], lockstep: Lockstep) -> Trace | None:
        """The same while all ranks replay, each to the end of its last batch."""
        traces, failed = [], True
        try:
            with self._from_the_start(microbatches) as generators:
                for at, microbatch in enumerate(microbatches):
                    self._run(tracer := Tracer(self.module, lockstep, self.from_start), microbatch, generators)
                    traces += [tracer.trace._replace(microbatch=at)] if tracer.trace else []
            failed = False
        finally:
            lockstep.finish(failed)
        return self._followed(next(iter(traces), None), microbatches)

    def trace_failure(self, microbatches: Sequence[Microbatch], error: Exception) -> Trace | None:
        """The trace of the non-finite value that made the last batch raise. ``None`` if it would raise without one."""
        original, tracer = _Failure.of(error), Tracer(self.module, from_start=self.from_start)
        again = self._failure_under(tracer, microbatches[-1])
        trace = tracer.trace or (tracer.suspect() if again and again.line == original.line else None)
        if trace is None or self._failure_under(NanToNumMode(self.module), microbatches[-1]) == original:
            return None
        trace = self._followed(trace._replace(microbatch=len(microbatches) - 1), microbatches)
        return trace and self._tried_in_float32(trace, microbatches)

    def passes(self, microbatch: Microbatch) -> bool:
        """Whether a batch neither raises nor gives a non-finite loss or gradient."""
        tracer = Tracer(self.module, from_start=self.from_start)
        return self._failure_under(tracer, microbatch) is None and tracer.trace is None

    def gradient_norm(self, microbatch: Microbatch, parameters: Sequence[torch.Tensor]) -> float:
        """That of one batch alone. It is infinite if the step raises."""
        mode = NormMode(self.module, parameters)
        return mode.norm if self._failure_under(mode, microbatch) is None else math.inf

    def without_trace(self, function: Callable[[], Any], start: Microbatch, others: Sequence[Any]) -> Any:
        """Run the user's data code again, from the state that ``start`` began in. ``others`` are put back too."""
        if any(each.kind in (QUEUE, ITERATOR) for each in obstacles_among(("", other) for other in others)):
            raise RuntimeError("Reading from it again would take data away from the run.")
        results = []

        def run(_: ReplayMode) -> None:
            with self.replaying():
                results.append(function())

        with untouched(self.module, self.device, others) as generators:
            start.rewind(generators)
            _run_under(ReplayMode(self.module), run)
        return results[0]

    def _first_trace(self, microbatches: Sequence[Microbatch], wanted: int | None) -> Trace | None:
        with self._from_the_start(microbatches) as generators:
            for at, microbatch in enumerate(microbatches):
                self._run(
                    tracer := Tracer(self.module, from_start=self.from_start, wanted=wanted), microbatch, generators
                )
                if tracer.trace is not None:
                    return tracer.trace._replace(microbatch=at)
        return None

    def _followed(self, trace: Trace | None, microbatches: Sequence[Microbatch]) -> Trace | None:
        """A value that was in the step's batch is followed into the hooks that made the batch."""
        arrival = trace and microbatches[trace.microbatch].arrival
        if trace is None or arrival is None or trace.source.path is None or (transfer := self.transfer) is None:
            return trace

        @contextmanager
        def transferring() -> Iterator[Rerun]:
            def rerun(arguments: tuple[Any, ...], backward: Callable[..., None]) -> None:
                tensors = dict(find_tensors(transfer(arguments[0]), objects=True))
                backward(tensors[trace.source.path or ()].detach())

            with self.replaying():
                yield rerun

        try:
            if earlier := replace(self, replaying=transferring)._first_trace([arrival], None):
                is_made = earlier.source.reason.cause is not Cause.INPUT and earlier.origin.phase != "setup"
                origin = replace(earlier.origin, phase="transfer") if is_made else earlier.origin
                source = replace(earlier.source, path=trace.source.path, spread=trace.source.spread)
                return earlier._replace(origin=origin, source=source, microbatch=trace.microbatch)
        except (Exception, NeedsOtherRanks) as error:
            pass_on_if_not_ours(error)
            warn(
                f"GradWatch could not replay the batch-transfer hooks ({describe_error(error)}). The step's batch "
                "held the non-finite value, and those hooks may have made it."
            )
        return trace

    def _tried_in_float32(self, trace: Trace, microbatches: Sequence[Microbatch]) -> Trace:
        if not trace.uses_16_bits or trace.source.reason.cause not in (Cause.OVERFLOW, Cause.UNDEFINED):
            return trace
        with suppress(NeedsOtherRanks):
            if self._failure_under(mode := Float32Mode(self.module), microbatches[trace.microbatch]) is None:
                return trace._replace(passes_in_float32=mode.is_finite)
        return trace

    def _failure_under(self, mode: ReplayMode, microbatch: Microbatch) -> "_Failure | None":
        with self._from_the_start([microbatch]) as generators:
            try:
                self._run(mode, microbatch, generators)
            except Exception as error:
                pass_on_if_not_ours(error)
                return _Failure.of(error)
        return None

    @contextmanager
    def _from_the_start(self, microbatches: Sequence[Microbatch]) -> Iterator[RandomNumbers]:
        others = [other for microbatch in microbatches for other in microbatch.others]
        with self.rewound(), untouched(self.module, self.device, others) as generators:
            yield generators

    def _run(self, mode: ReplayMode, microbatch: Microbatch, generators: RandomNumbers) -> None:
        microbatch.rewind(generators)
        arguments = microbatch.fresh_arguments()

        def run(mode: ReplayMode) -> None:
            mode.note_batch(arguments[0])
            with self.replaying() as rerun:
                rerun(arguments, mode.backward)
            mode.check_gradients()

        _run_under(mode, run)


class _Failure(NamedTuple):
    """What tells one exception of a step from another."""

    kind: type
    line: Line | None
    names_a_bad_value: bool

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        return cls(type(error), failing_line(error), re.search(r"\b(nan|inf)\b", str(error), re.IGNORECASE) is not None)


def _in_full(trace: Callable[[int | None], Trace | None]) -> Trace | None:
    """A derivative's reason quotes its forward call. If that was too large to keep, a second pass keeps it alone."""
    first = trace(None)
    return first if first is None or first.source.unkept is None else trace(first.source.unkept) or first


def _run_under(mode: ReplayMode, run: Callable[[ReplayMode], None]) -> None:
    with (
        suppress(Found),
        torch.compiler.set_stance("force_eager"),
        torch.autograd.set_detect_anomaly(False),  # it would raise before we have seen where the value goes
        torch.enable_grad(),
        hooks_muted(),
        mode.active(sys._getframe()),
    ):
        run(mode)
