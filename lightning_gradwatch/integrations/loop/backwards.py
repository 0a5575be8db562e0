"""Notices a loop's backward passes, the optimizers that each gives gradients to, and a scaler that was not passed."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.integrations.loop.host import LoopHost
from lightning_gradwatch.model.graph import leaves_of
from lightning_gradwatch.model.nested import tensors_in
from lightning_gradwatch.model.patching import wrapped
from lightning_gradwatch.model.private import write_counts


class _Seen(NamedTuple):
    """An optimizer's gradients at one moment, and how often each had been written to."""

    gradients: list[Tensor]
    counts: list[int]

    def is_same(self, other: "_Seen") -> bool:
        return self.counts == other.counts and all(map(is_, self.gradients, other.gradients))


class Backwards:
    """Stands in front of ``torch.autograd.backward``, which ``loss.backward()`` calls.

    Args:
        is_the_loops: Whether the code that is running is the loop's own.
        around: Is given the tensor that a backward starts from, and is entered around that backward.
        after: Is then given the optimizers that got gradients from it.
        on_scaler: Is given the scaler of the model's loss, if the host has none.
    """

    def __init__(
        self,
        host: LoopHost,
        is_the_loops: Callable[[], bool],
        around: Callable[[Tensor], AbstractContextManager[None]],
        after: Callable[[list[int]], None],
        on_scaler: Callable[[Any], None],
    ) -> None:
        self._host, self._is_the_loops = host, is_the_loops
        self._around, self._after, self._on_scaler = around, after, on_scaler
        self._counts_left: dict[int, list[int]] = {}
        self._scaler: Any = None

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(wrapped(torch.autograd, "torch.autograd.backward", torch.compiler.disable(self._backward)))
        if self._host.scaler is None:
            base: type = torch.amp.GradScaler
            for cls in (base, *base.__subclasses__()):
                if "scale" in vars(cls):
                    undo.enter_context(wrapped(cls, "GradScaler.scale", self._scale))

    def were_cleared(self, optimizers: Collection[int]) -> bool:
        """Whether the loop has thrown away the gradients that these were given. It reads only if they have changed."""
        if self._host.is_sharded:  # FSDP moves them about between passes
            return False
        for optimizer in optimizers:
            held = self._held(optimizer)
            if held.counts == self._counts_left[optimizer] or any(map(torch.any, held.gradients)):
                return False
        return True

    def _scale(self, scale: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._scaler = scaler
        return scale(scaler, *args, **kwargs)

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_the_loops() or not (roots := tensors_in(tensors)):
            return backward(tensors, *args, **kwargs)
        self._look_for_scaler(roots[0])
        optimizers = range(len(self._host.optimizers()))
        with self._around(roots[0]):
            before = list(map(self._held, optimizers))
            backward(tensors, *args, **kwargs)
        after = list(map(self._held, optimizers))
        given = [at for at in optimizers if self._host.is_sharded or not after[at].is_same(before[at])]
        self._counts_left |= {at: after[at].counts for at in given}
        return self._after(given)

    def _look_for_scaler(self, root: Tensor) -> None:
        """Without it, the gradients that a backward leaves would be taken at their scaled size."""
        scaler, self._scaler = self._scaler, None
        if self._host.scaler is None and scaler is not None and scaler.is_enabled():
            own = set(map(id, self._host.module.parameters()))
            if self._host.is_sharded or any(id(leaf) in own for leaf in leaves_of(root)):
                self._on_scaler(scaler)

    def _held(self, optimizer: int) -> _Seen:
        parameters = self._host.layout.parameters(self._host.optimizers()[optimizer])
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        return _Seen(gradients, write_counts(gradients))
