"""Notices the first forward of a loop's step. What the loop wrote before it belongs to the step before."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from lightning_gradwatch.model import private
from lightning_gradwatch.model.compiled import opaque_kind, takes_hooks
from lightning_gradwatch.model.hooks import Hooks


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
