"""Turns what a plain loop is seen to do into the Watcher's steps."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.setup.check import Baseline
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.events import NonFiniteError
from lightning_gradwatch.integrations.exceptions import lost_loss, survives
from lightning_gradwatch.integrations.loop.adapter import LoopAdapter
from lightning_gradwatch.integrations.loop.passes import Backwards, FirstForward
from lightning_gradwatch.integrations.loop.rendezvous import Rendezvous
from lightning_gradwatch.integrations.loop.successors import Successors
from lightning_gradwatch.integrations.optimizer_step import OptimizerStepWrapper
from lightning_gradwatch.origin.invocation import Invocation, loss_in
from lightning_gradwatch.runtime.devices import is_capturing
from lightning_gradwatch.runtime.private import in_backward, outside_subclasses
from lightning_gradwatch.runtime.readable import local_part
from lightning_gradwatch.runtime.snapshots.untouched import is_untouchable
from lightning_gradwatch.step import UpdateRequest
from lightning_gradwatch.watcher import Watcher

# A loop may throw away the gradients of a few batches in a row.
_MOST_CLEARINGS = 20


class LoopHooks:
    """Turns a loop into the Watcher's calls.

    A step is over when every optimizer has stepped.

    Once one of them has stepped twice before that, as a critic does, a step is over when no gradients are waiting.
    """

    def __init__(self, adapter: LoopAdapter, watcher: Watcher, rendezvous: Rendezvous, undo: ExitStack) -> None:
        self._adapter, self._watcher, self._rendezvous = adapter, watcher, rendezvous
        self._thread, self._sees_all_updates = threading.get_ident(), adapter.sees_all_updates()
        self._optimizer_wrapper = OptimizerStepWrapper(self._admit, self._after_update, watcher.rollbacks)
        self._forward = FirstForward(adapter.module, self._is_the_loops, self._on_forward)
        self._backwards = Backwards(adapter, self._is_the_loops, self._backward, self._after_backward, self._adopt)
        self._failures, self._weights = Failures(), Baseline(())
        self._successors = Successors(adapter, self._failures, undo)
        self._take_turns = self._is_in_call = self._returns_bare_loss = False
        self._open()
        undo.callback(self._forward.close)
        undo.callback(self._optimizer_wrapper.close)
        self._wrap_optimizers()
        self._backwards.install(undo)

    def call(self, compute_loss: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._before_call(compute_loss, args, kwargs):
            return compute_loss(*args, **kwargs)
        try:
            result = compute_loss(*args, **kwargs)
        except Exception as error:
            if not self._survives(error):
                raise
            return lost_loss(self._adapter.module)
        finally:
            self._leave_call()
        self._after_call(result)
        return result

    def _open(self) -> None:
        self._stepped: set[int] = set()
        self._waiting: set[int] = set()
        """The optimizers that have been given gradients since they last stepped."""
        self._reached: list[Tensor] = []
        """The losses that the backward under way has come to."""
        self._losses: list[Tensor] = []
        """The loss of each backward since an optimizer last stepped."""
        self._new_calls = self._clearings = self._adapter.losses = 0
        self._adapter.shows_forward_writes = False
        sees_forwards = self._forward.has_come
        self._forward.expect()
        self._watcher.await_forward(will_be_told=sees_forwards)

    def _next(self) -> None:
        self._watcher.on_batch_end()
        self._adapter.step += 1
        self._open()

    def _is_the_loops(self) -> bool:
        return threading.get_ident() == self._thread and not (in_backward() or is_untouchable() or is_capturing())

    def _on_forward(self) -> None:
        self._adapter.shows_forward_writes = self._sees_all_updates
        self._watcher.note_first_forward()

    @torch.compiler.disable
    def _before_call(self, compute_loss: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._is_in_call or not torch.is_grad_enabled() or not self._is_the_loops():
            return False
        self._forward.announce()
        arguments = Invocation.split(compute_loss, args, kwargs, self._adapter.layout.ranks.device)
        self._watcher.before_forward(arguments, self._losses)
        self._new_calls += 1
        self._is_in_call = True
        return True

    @torch.compiler.disable
    def _leave_call(self) -> None:
        self._is_in_call = False
        self._watcher.setup_checks.after_step_function()

    @torch.compiler.disable
    def _after_call(self, result: Any) -> None:
        """A loss counts only if a backward comes to it. The loop may pass over it, or be validating."""
        if result is None:
            return
        with outside_subclasses():
            self._returns_bare_loss, loss = isinstance(result, Tensor), loss_in(result)
            if loss.grad_fn is not None:
                value = local_part(loss).clone()  # `loss /= batches` is common
                loss.grad_fn.register_prehook(lambda _: None if is_untouchable() else self._reached.append(value))

    @torch.compiler.disable
    def _survives(self, error: Exception) -> bool:
        step, self._adapter.is_cut_short = self._watcher.next_step, True
        try:
            return survives(error, self._watcher, self._returns_bare_loss and not self._rendezvous.has_peers)
        finally:
            self._adapter.is_cut_short = False
            if self._watcher.next_step != step:  # the loop may catch the error and go on
                self._next()

    def _backward(self, root: Tensor) -> AbstractContextManager[None]:
        if self._waiting and not self._stepped and self._backwards.were_cleared(self._waiting):
            self._watcher.forget_backwards(calls_since=self._new_calls)
            self._look_for_unseen_updates()
            self._waiting, self._losses, self._adapter.losses = set(), [], 0
        if new_optimizers := self._successors.take_new():
            for index, optimizer in new_optimizers.items():
                self._adapter.use_optimizer(index, optimizer)
            self._sees_all_updates = self._adapter.sees_all_updates()
            self._wrap_optimizers()
        if self._is_in_call:
            self._watcher.cannot_replay("the function that `watch.call` was given runs a backward pass of its own")
        self._reached, self._new_calls = [], 0
        return self._watcher.before_backward(root)

    def _look_for_unseen_updates(self) -> None:
        """The gradients were cleared, and no optimizer of ours has stepped. Another one may have."""
        self._clearings += 1
        if self._clearings == 1:
            self._weights = Baseline([p for p in self._adapter.module.parameters() if p.requires_grad])
        elif self._clearings == _MOST_CLEARINGS and self._adapter.layout.ranks.rank == 0 and self._weights.has_moved():
            cause = "the weights are moved by an optimizer that `watch_loop` was not given; pass them all, as a list"
            self._failures.report(f"measure or guard the updates from step {self._adapter.step} on", cause)

    def _after_backward(self, given: list[int]) -> None:
        if not given:
            self._reached = []
            return
        self._rendezvous.after_backward()
        self._collect_losses()
        self._waiting.update(given)
        for optimizer in given:
            self._watcher.after_backward(optimizer, self._adapter.loss_scale())

    def _collect_losses(self) -> None:
        if self._reached:
            self._losses.append(sum(self._reached[1:], self._reached[0]))
            self._reached, self._adapter.losses = [], len(self._losses)

    def _adopt(self, scaler: Any) -> None:
        self._adapter.scaler = scaler
        self._wrap_optimizers()

    def _wrap_optimizers(self) -> None:
        self._watched = self._successors.watched
        self._optimizer_wrapper.open([optimizer for _, optimizer in self._watched], self._adapter.scaler)

    def _admit(self, place: int, scaled: bool, skips_overflow: Callable[[], bool]) -> bool:
        optimizer, holder = self._watched[place]
        self._adapter.use_optimizer(optimizer, holder)
        self._rendezvous.settle()
        self._waiting.discard(optimizer)
        self._collect_losses()  # of a loop that takes its gradients from `autograd.grad`
        losses, self._losses = self._losses, []
        for loss in losses:
            self._watcher.note_loss(loss / len(losses) if losses[1:] else loss)
        with self._going_on_after_an_error():
            scale = self._adapter.loss_scale() if scaled else None
            return self._watcher.before_optimizer_step(UpdateRequest(optimizer, scale, skips_overflow, altered=True))

    def _after_update(self, place: int, _: bool) -> None:
        self._watcher.after_optimizer_step(optimizer := self._watched[place][0])
        came_again = optimizer in self._stepped
        self._stepped.add(optimizer)
        self._take_turns |= came_again
        awaited = self._waiting if self._take_turns else set(range(len(self._adapter.optimizers())))
        if came_again or awaited <= self._stepped:
            with self._going_on_after_an_error():
                self._watcher.on_step_end()
            self._next()

    @contextmanager
    def _going_on_after_an_error(self) -> Iterator[None]:
        """The loop may catch it."""
        try:
            yield
        except NonFiniteError:
            self._next()
            raise
