"""Notices a loop's forward and backward passes, and a scaler that was not passed."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradwatch.integrations.loop.adapter import LoopAdapter
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.graph import leaves_of
from lightning_gradwatch.runtime.hooks import Hooks, opaque_kind, takes_hooks
from lightning_gradwatch.runtime.nested import tensors_in
from lightning_gradwatch.runtime.patching import wrapped
from lightning_gradwatch.runtime.private import tensor_versions


class FirstForward:
    """Hooks the model, and also its parts for as long as the loop is not known to call the model itself.

    Args:
        is_the_loops: Whether the code that is running is the loop's own.
        on_forward: Is called before the first forward after each ``expect``.

    Attributes:
        has_come: Whether that of the present step has begun.
    """

    def __init__(self, root: nn.Module, is_the_loops: Callable[[], bool], on_forward: Callable[[], None]) -> None:
        self._root, self._is_the_loops, self._on_forward = root, is_the_loops, on_forward
        self._hooks = Hooks()
        self._hooks_parts: bool | None = None
        self._first: nn.Module | None = None

    @property
    def has_come(self) -> bool:
        return self._first is not None

    def expect(self) -> None:
        self._hooks.leave_traced_modules()
        needs_parts, self._first = self._first is not self._root, None
        if needs_parts != self._hooks_parts:
            self._hooks_parts = needs_parts
            self._hooks.close()
            modules = list(filter(takes_hooks, [self._root, *(_parts(self._root) if needs_parts else ())]))
            self._hooks.before(modules, self._on_call)
            self._hooks.keep_fast_paths([self._root, *modules])

    def announce(self) -> None:
        """The loop has said that a forward begins."""
        self._begin(self._root)

    def close(self) -> None:
        self._hooks.close()

    def _on_call(self, module: nn.Module, *_: Any) -> None:
        may_write = self._first is None and (module.training or private.gradients_wanted())
        if may_write and self._is_the_loops() and not private.in_function_transform():
            self._begin(module)

    def _begin(self, module: nn.Module) -> None:
        if self._first is None:
            self._first = module
            self._on_forward()


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The modules next below it that can be called."""
    for child in () if opaque_kind([module]) else module.children():
        yield from _parts(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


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
        on_scaler: Is given the scaler of the model's loss, if the adapter has none.
    """

    def __init__(
        self,
        adapter: LoopAdapter,
        is_the_loops: Callable[[], bool],
        around: Callable[[Tensor], AbstractContextManager[None]],
        after: Callable[[list[int]], None],
        on_scaler: Callable[[Any], None],
    ) -> None:
        self._adapter, self._is_the_loops = adapter, is_the_loops
        self._around, self._after, self._on_scaler = around, after, on_scaler
        self._counts_left: dict[int, list[int]] = {}
        self._scaler: Any = None

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(wrapped(torch.autograd, "torch.autograd.backward", torch.compiler.disable(self._backward)))
        if self._adapter.scaler is None:
            base: type = torch.amp.GradScaler
            for cls in (base, *base.__subclasses__()):
                if "scale" in vars(cls):
                    undo.enter_context(wrapped(cls, "GradScaler.scale", self._scale))

    def were_cleared(self, optimizers: Collection[int]) -> bool:
        """Whether the loop has thrown away the gradients that these were given. It reads only if they have changed."""
        if self._adapter.is_sharded:  # FSDP moves them about between passes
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
        optimizers = range(len(self._adapter.optimizers()))
        with self._around(roots[0]):
            before = list(map(self._held, optimizers))
            backward(tensors, *args, **kwargs)
        after = list(map(self._held, optimizers))
        given = [at for at in optimizers if self._adapter.is_sharded or not after[at].is_same(before[at])]
        self._counts_left |= {at: after[at].counts for at in given}
        return self._after(given)

    def _look_for_scaler(self, root: Tensor) -> None:
        """Without it, the gradients that a backward leaves would be taken at their scaled size."""
        scaler, self._scaler = self._scaler, None
        if self._adapter.scaler is None and scaler is not None and scaler.is_enabled():
            own = set(map(id, self._adapter.module.parameters()))
            if self._adapter.is_sharded or any(id(leaf) in own for leaf in leaves_of(root)):
                self._on_scaler(scaler)

    def _held(self, optimizer: int) -> _Seen:
        parameters = self._adapter.layout.parameters(self._adapter.optimizers()[optimizer])
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        return _Seen(gradients, tensor_versions(gradients))
