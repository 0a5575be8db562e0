"""Stands in front of ``optimizer.step`` and ``scaler.step``, and lets a step through or leaves it out.

Leaving the call out is the one way to skip that holds for every optimizer. Zeroed gradients still move the weights
and the state, and gradients set to ``None`` crash clipping, fused steps and users' hooks.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import is_
from typing import Any

import torch

from lightning_gradwatch.guard.rollback import Rollbacks
from lightning_gradwatch.integrations.rates import LoweredRates
from lightning_gradwatch.runtime.devices import is_capturing
from lightning_gradwatch.runtime.patching import Patches, wrapped
from lightning_gradwatch.runtime.private import found_overflow, is_unscaled

_SCHEDULED_RATES = nullcontext()


class _Refused(BaseException):
    """Unwinds ``optimizer.step`` from the end of its closure, before it has changed anything."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class OptimizerStepWrapper:
    """Wraps the optimizers' ``step``. It asks the guard before each, and reports after it.

    Args:
        admit: Is given the optimizer's index, whether its gradients are still scaled, and a way to learn whether a
            scaler will skip non-finite ones. Returns whether it may step.
        done: Is given the index and whether ``admit`` was asked, after each call of ``step`` that did not raise.
        rollbacks: Knows what the learning rate is to be multiplied by during an update.

    Attributes:
        is_open: Whether a step is under way. Otherwise every call passes through.
    """

    def __init__(
        self,
        admit: Callable[[int, bool, Callable[[], bool]], bool],
        done: Callable[[int, bool], None],
        rollbacks: Rollbacks,
    ) -> None:
        self.is_open = False
        self._rollbacks = rollbacks
        # A compiled training step may call the optimizer, and must not take the guard into its graphs.
        self._admit, self._done = torch.compiler.disable(admit), torch.compiler.disable(done)
        self._in_scaler: set[int] = set()
        self._wrappers = Patches()
        self._wrapped: list[Any] = []

    def open(self, optimizers: Sequence[Any], scaler: Any) -> None:
        """Wrap them, unless they are the ones that are wrapped already."""
        self.is_open, owners = True, [*optimizers, scaler]
        is_same = len(owners) == len(self._wrapped) and all(map(is_, owners, self._wrapped))
        if is_same and self._wrappers.are_in_place():
            return
        self._wrappers.close()
        self._wrapped = owners
        for index, optimizer in enumerate(optimizers):
            self._wrappers.add(wrapped(optimizer, "Optimizer.step", partial(self._optimizer_step, index, optimizer)))
        if scaler is not None:
            self._wrappers.add(wrapped(scaler, "GradScaler.step", partial(self._scaler_step, scaler, owners[:-1])))

    def close(self) -> None:
        self.is_open, self._wrapped = False, []
        self._wrappers.close()

    def _optimizer_step(self, index: int, optimizer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.is_open or is_capturing():
            return step(*args, **kwargs)
        factor = self._rollbacks.lr_factor
        rates = None if factor == 1 else LoweredRates(optimizer, factor)
        if index in self._in_scaler:
            with rates or _SCHEDULED_RATES:
                return step(*args, **kwargs)
        positional = bool(args) and callable(args[0])
        closure = args[0] if positional else kwargs.get("closure")
        asked = closure is None

        def checked() -> Any:
            nonlocal asked
            asked = True
            if rates is not None:
                rates.put_back()
            loss = closure()  # type: ignore[misc]
            if not self._admit(index, False, lambda: False):
                raise _Refused(loss)
            if rates is not None:
                rates.lower()
            return loss

        if closure is not None:
            args, kwargs = ((checked, *args[1:]), kwargs) if positional else (args, kwargs | {"closure": checked})
        result = None
        try:
            if closure is not None or self._admit(index, False, lambda: False):
                with rates or _SCHEDULED_RATES:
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
        # It may be a wrapper around a watched one.
        meant = set(map(id, (optimizer, getattr(optimizer, "optimizer", None), *vars(optimizer).values())))
        index = next((at for at, watched in enumerate(optimizers) if id(watched) in meant), None)
        if index is None or not self.is_open or is_capturing():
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
