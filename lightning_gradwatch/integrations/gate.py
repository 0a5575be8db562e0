"""Stands in front of ``optimizer.step`` and ``scaler.step``, and lets a step through or leaves it out.

Leaving the call out is the one way to skip that holds for every optimizer. Zeroed gradients still move the weights
and the state, and gradients set to ``None`` crash clipping, fused steps and users' hooks.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lightning_gradwatch.integrations.rates import LoweredRates
from lightning_gradwatch.model.patching import wrapped
from lightning_gradwatch.model.private import found_overflow, is_unscaled


class _Refused(BaseException):
    """Unwinds ``optimizer.step`` from the end of its closure, before it has changed anything."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Gate:
    """Asks before each step, and reports after it.

    Args:
        admit: Is given the optimizer's index, whether its gradients are still scaled, and a way to learn whether a
            scaler will skip non-finite ones. Returns whether it may step.
        done: Is given the index and whether ``admit`` was asked, after each call of ``step`` that did not raise.
        lr_factor: Gives what the learning rate is to be multiplied by during an update.
    """

    def __init__(
        self,
        admit: Callable[[int, bool, Callable[[], bool]], bool],
        done: Callable[[int, bool], None],
        lr_factor: Callable[[], float],
    ) -> None:
        self._lr_factor = lr_factor
        # A compiled training step may call the optimizer, and must not take the guard into its graphs.
        self._admit, self._done = torch.compiler.disable(admit), torch.compiler.disable(done)
        self._in_scaler: set[int] = set()

    def install(self, undo: ExitStack, optimizers: Sequence[Any], scaler: Any) -> None:
        for index, optimizer in enumerate(optimizers):
            step = partial(self._optimizer_step, index, LoweredRates(optimizer, self._lr_factor))
            undo.enter_context(wrapped(optimizer, "Optimizer.step", step))
        if scaler is not None:
            self.install_scaler(undo, optimizers, scaler)

    def install_scaler(self, undo: ExitStack, optimizers: Sequence[Any], scaler: Any) -> None:
        undo.enter_context(wrapped(scaler, "GradScaler.step", partial(self._scaler_step, scaler, optimizers)))

    def _optimizer_step(
        self, index: int, rates: LoweredRates, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if index in self._in_scaler:
            with rates:
                return step(*args, **kwargs)
        positional = bool(args) and callable(args[0])
        closure = args[0] if positional else kwargs.get("closure")
        asked = closure is None

        def checked() -> Any:
            nonlocal asked
            asked = True
            rates.put_back()
            loss = closure()  # type: ignore[misc]
            if not self._admit(index, False, _never):
                raise _Refused(loss)
            rates.lower()
            return loss

        if closure is not None:
            args, kwargs = ((checked, *args[1:]), kwargs) if positional else (args, kwargs | {"closure": checked})
        result = None
        try:
            if closure is not None or self._admit(index, False, _never):
                with rates:
                    result = step(*args, **kwargs)
        except _Refused as refusal:
            result = refusal.loss
        self._done(index, asked)
        return result

    def _scaler_step(
        self,
        scaler: Any,
        optimizers: Sequence[Any],
        step: Callable[..., Any],
        optimizer: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        inner = getattr(optimizer, "optimizer", optimizer)
        index = next((at for at, watched in enumerate(optimizers) if watched in (optimizer, inner)), None)
        if index is None:
            return step(optimizer, *args, **kwargs)
        scaled, result = not is_unscaled(scaler, optimizer), None
        # The scaler checks when it unscales, and never learns of what is spoiled after that.
        if self._admit(index, scaled, lambda: scaled or found_overflow(scaler, optimizer)):
            self._in_scaler.add(index)
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self._in_scaler.discard(index)
        elif scaled:
            scaler.unscale_(optimizer)  # `update` insists that something was checked
        self._done(index, True)
        return result


def _never() -> bool:
    return False


def active_scaler(scaler: Any) -> Any:
    return scaler if scaler is not None and scaler.is_enabled() else None


def scale_of(scaler: Any, device: torch.device) -> torch.Tensor | None:
    """The loss scale, as a tensor. ``get_scale`` would wait for the device."""
    return None if scaler is None else scaler.scale(torch.ones((), dtype=torch.float32, device=device))
