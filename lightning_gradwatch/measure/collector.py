"""Decides which steps are measured, and turns each into a summary and a row."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.row import UNCHECKED, Note, Row
from lightning_gradwatch.history.stats import CLIPPED_SHARE, SUMMARY
from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.gradients import GradientCheck, Gradients, GradNormResult
from lightning_gradwatch.measure.measurement import Measured, Measurement, MeasurementContext
from lightning_gradwatch.measure.summary import Curves, PeakNorms
from lightning_gradwatch.origin.extra_pass import ExtraPass
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.private import outside_subclasses
from lightning_gradwatch.step import Step, UpdateRequest

_NOT_MEASURED = nullcontext()


def why_unseen(layers: Layers, in_functions: Sequence[str], why_no_extra_pass: str | None) -> str | None:
    """Why some activations are not measured, in words that follow "because"; ``None`` if all are.

    ``in_functions`` are the layers that a compiled function calls.
    """
    reasons = [
        f"activations inside {kind} code ({listing(parts)}) cannot be seen"
        + (f", and {why_no_extra_pass}" if kind == "compiled" else "")
        for kind, parts in unseen_parts(layers, in_functions, why_no_extra_pass).items()
    ]
    return "; ".join(reasons) or None


def unseen_parts(layers: Layers, in_functions: Sequence[str], why_no_extra_pass: str | None) -> dict[str, list[str]]:
    parts: dict[str, list[str]] = {}
    for name, kind in (dict.fromkeys(in_functions, "compiled") | layers.opaque).items():
        if kind != "compiled" or why_no_extra_pass:
            parts.setdefault(kind, []).append(name or "the whole module")
    return parts


class Checkups:
    """Measures the weights and the activations of the steps that the rollback asks for. Nothing is logged or stored.

    Attributes:
        next_step: The first step that is to be measured. The rollback sets it, alike on every rank.
        measurement: That of the open step, if it is measured.
    """

    def __init__(self, adapter: Adapter, layers: Layers, options: Options, failures: Failures) -> None:
        self.next_step: float = math.inf
        self.measurement: Measurement | None = None
        self._context = MeasurementContext(
            adapter, layers, replace(options, sources=("weight", "act"), histograms=False), failures
        )

    def open(self) -> None:
        self.measurement = Measurement(self._context, whole=True)

    def finish(self, step: Step) -> Measured:
        """Of the open step, which must be one that is measured. Every rank must call it."""
        measurement, self.measurement = self.measurement, None
        assert measurement is not None
        return measurement.finish(step.overflowed)


class StatsCollector:
    """Collects a run's statistics. An optimizer that does not step in a measured step is measured at its next one.

    Attributes:
        is_due: Whether the open step is measured whole.
        hooked: The measurements whose hooks are on, until ``end_forward``.
        owing: The optimizers whose next gradients are to be recorded.
        curves: What is kept of every step.
        checkups: The rollback's own measurements, which are told of the same events.
    """

    def __init__(
        self, adapter: Adapter, layers: Layers, options: Options, every: int, extra: ExtraPass, failures: Failures
    ) -> None:
        self.is_due, self.curves = False, Curves(adapter)
        self.checkups = Checkups(adapter, layers, options, failures)
        self._extra = extra
        self._hooked_sources = [source for source in ("act", "act_grad") if source in options.sources]
        self._why_unseen: str | None = None
        self._adapter, self._layers, self._every, self._failures = adapter, layers, every, failures
        self._with_gradients = "grad" in options.sources
        self._context = MeasurementContext(adapter, layers, options, failures)
        self._peaks = PeakNorms(adapter, layers, keeps_peaks=self._with_gradients and every > 0)
        self._hooks = ExitStack()
        self.hooked: list[Measurement] = []
        self.owing: set[int] = set()
        self._measurement: Measurement | None = None
        self._result: Measured | None = None
        self._gradients: dict[int, Accumulator] = {}
        self._readings: dict[int, GradNormResult] = {}
        self._measured: set[int] = set()

    def open(self, step: int, is_first: bool) -> None:
        self.is_due = self._every > 0 and (is_first or (step + 1) % self._every == 0)
        needs_checkup = step >= self.checkups.next_step
        if self.is_due or needs_checkup or self._layers.waiting:
            self._layers.refresh(grow=True)
        if needs_checkup:
            self.checkups.open()
        if self.is_due:
            self._measurement = Measurement(self._context, whole=True)
            self.owing = set(range(len(self._adapter.optimizers())))

    def before_forward(self, arguments: tuple[Any, ...] | None) -> None:
        if self._measurement is not None:
            self._hook_or_run_extra_pass(self._measurement, arguments)
        if self.checkups.measurement is not None:
            self._hook(self.checkups.measurement)

    def before_backward(self, loss: Tensor) -> AbstractContextManager[Any]:
        if not self.hooked:
            return _NOT_MEASURED
        with outside_subclasses(), ExitStack() as stack:
            for measurement in self.hooked:
                stack.enter_context(measurement.backward(loss))
            return stack.pop_all()

    def end_forward(self) -> None:
        self.hooked = []
        self._hooks.close()

    def reduce(
        self, check: GradientCheck, optimizer: int, parameters: Sequence[Tensor], scale: Tensor | None
    ) -> Gradients:
        """The guard's one read of an optimizer's gradients, made deep enough to record them if that is owed."""
        if not (optimizer in self.owing and self._with_gradients):
            return check.reduce(parameters, scale)
        gradients = check.reduce(parameters, scale, self._context.accumulator)
        self._gradients[optimizer] = gradients.accumulator
        if self._measurement is not None:
            self._gradients[optimizer] = self._measurement.uncounted(gradients.accumulator, parameters, scale)
        return gradients

    def on_gradients(self, step: Step, request: UpdateRequest, norms: GradNormResult, overflowed: bool) -> None:
        """An optimizer's gradients have been checked, and it has not stepped yet."""
        optimizer, parameters = request.optimizer, (norms.reduced[2] or norms.reduced[0]).parameters
        self.curves.note_update(step, optimizer)
        if self.checkups.measurement is not None:
            self.checkups.measurement.before_update(self._adapter.optimizers()[optimizer], parameters, None)
        if optimizer in self.owing:
            self.owing.remove(optimizer)
            self._measured.add(optimizer)
            self._measurement = self._measurement or Measurement(self._context, whole=False)
            gradients = self._gradients.pop(optimizer, None)
            holder = self._adapter.optimizers()[optimizer]
            self._measurement.before_update(holder, parameters, None if overflowed else gradients)
        if not overflowed and step.updates[optimizer].under_way is None:  # LBFGS comes back many times in one update
            self._peaks.note(norms, request)
            self._readings.setdefault(optimizer, norms)

    def after_update(self) -> None:
        if self._measurement is not None:
            self._measurement.after_update()
        if self.checkups.measurement is not None:
            self.checkups.measurement.after_update()

    def exchange(self, step: Step, alarm: Tensor | None = None) -> bool:
        """Merge the ranks' measurements, if that is still to do. Returns whether any rank's ``alarm`` is set."""
        if self._measurement is not None and self._result is None:
            self._result = self._measurement.finish(step.overflowed, alarm)
            self.curves.note_measured(self._result.curves)
            self._note_what_is_unseen(step)
        return self._result is not None and self._result.alarm

    def close(self, step: Step, counters: Callable[[], dict[str, float]]) -> tuple[dict[str, float], Row | None]:
        """The summary and the row of the step, as far as it has them. Every rank must call it."""
        if self._measurement is not None:
            self.end_forward()
            self.exchange(step)
        is_reported = self._result is not None or step.incident is not None
        summary, row = self._peaks.totals(self._readings) | counters() if is_reported else {}, None
        if self._result is not None:
            shares = {key.removeprefix(SUMMARY): value for key, value in summary.items() if CLIPPED_SHARE in key}
            self.curves.note_measured(shares)
            with self._failures.contained("record a step"):
                optimizers = sorted(self._measured & self._readings.keys())
                row = self._peaks.row(step.position, self._result, optimizers, summary, step.loss)
        self.discard()
        return summary, row

    def discard(self) -> None:
        """Forget what was collected of the open step."""
        if self.hooked:
            self.end_forward()
        self._measurement = self._result = self.checkups.measurement = None
        self._gradients, self._readings, self._measured = {}, {}, set()
        self.curves.discard()

    def _hook_or_run_extra_pass(self, measurement: Measurement, arguments: tuple[Any, ...] | None) -> None:
        """Where compiled code hides layers, all activations are taken from an extra pass, if there can be one."""
        is_hidden = self._context.unseen or "compiled" in self._layers.opaque.values()
        if arguments is not None and measurement.has_hooks and is_hidden and self._extra.is_ready:
            self._measure_extra_pass(measurement, arguments)
        else:
            self._hook(measurement)

    def _hook(self, measurement: Measurement) -> None:
        self.hooked.append(measurement)
        self._hooks.enter_context(measurement.hooked(with_terms=measurement is self._measurement))

    def _measure_extra_pass(self, measurement: Measurement, arguments: tuple[Any, ...]) -> None:
        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            with measurement.backward(loss):
                self._extra.differentiate(loss, *args, **kwargs)

        task = "measure the activations inside compiled code"
        if not self._extra.run(task, arguments, measurement.hooked_in_extra_pass, backward):
            measurement.forget_activations()

    def _note_what_is_unseen(self, step: Step) -> None:
        """Tell the diagnosis where its silence means nothing. The user has been told of all but compiled functions."""
        reason = why_unseen(self._layers, self._context.unseen, self._extra.why_not)
        if reason != self._why_unseen:
            self._why_unseen = reason
            facts = {UNCHECKED: reason} if reason else {}
            step.notes += [Note(source, step.position.step, facts) for source in self._hooked_sources]
            if self._context.unseen and self._extra.why_not and not self._extra.ran_out_of_memory:
                cause = f"{listing(self._context.unseen)}; {self._extra.why_not}"
                self._failures.report("see the activations inside a compiled function", cause)
