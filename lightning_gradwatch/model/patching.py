"""Replacing an attribute of someone else's object for a while.

A patch is named by its row in ``PATCHES``, as ``"Owner.attribute"``. Patches of one attribute may end in any order.
"""

from collections.abc import Callable
from functools import wraps
from types import MethodType, ModuleType
from typing import Any

from lightning_gradwatch.model.patch_table import PATCHES

_MISSING = object()

active: list["Patch"] = []
"""The patches that are in place, oldest first."""


class Patch:
    """One attribute that is replaced for the length of a ``with`` block.

    If someone else has replaced it again by the end, theirs stays.
    """

    def __init__(self, owner: object, target: str, value: object) -> None:
        if target not in PATCHES:
            raise LookupError(f"{target} has no row in the table of patches.")
        self.owner, self.target, self.value = owner, target, value
        self.name = target.rpartition(".")[2]
        self.shadowed: object = _MISSING
        self.original: Any = None
        """What the attribute gives without this patch."""

    def __enter__(self) -> None:
        self.shadowed = vars(self.owner).get(self.name, _MISSING)
        self.original = getattr(self.owner, self.name, None)
        active.append(self)
        self._write(self.value)

    def __exit__(self, *_: object) -> None:
        later = active[active.index(self) + 1 :]
        active.remove(self)
        for patch in later:
            if patch.owner is self.owner and patch.name == self.name and patch.shadowed is self.value:
                patch.shadowed, patch.original = self.shadowed, self.original
                return
        if vars(self.owner).get(self.name, _MISSING) is self.value:
            self._write(self.shadowed)

    def _write(self, value: object) -> None:
        if isinstance(self.owner, type):
            setattr(self.owner, self.name, value)
        elif value is _MISSING:
            del vars(self.owner)[self.name]
        else:
            vars(self.owner)[self.name] = value


class _Wrapper(Patch):
    def __init__(self, owner: object, target: str, around: Callable[..., Any]) -> None:
        super().__init__(owner, target, None)
        self._around: Callable[..., Any] | None = around
        original = getattr(owner, self.name)

        def function(*args: Any, **kwargs: Any) -> Any:
            if self._around is None:
                return self.original(*args, **kwargs)
            return self._around(self.original, *args, **kwargs)

        def method(_: object, *args: Any, **kwargs: Any) -> Any:
            if self._around is None:
                return self.original(*args, **kwargs)
            return self._around(self.original, *args, **kwargs)

        if isinstance(owner, type | ModuleType):
            self.value = wraps(original)(function)
        else:  # schedulers look for their mark on `optimizer.step`, and wrap it themselves if it is a bound method
            self.value = MethodType(wraps(getattr(original, "__func__", original))(method), owner)

    def __exit__(self, *_: object) -> None:
        self._around = None  # whoever wrapped our wrapper still calls it
        super().__exit__()


class Patches:
    """Patches that stay for many steps. Each step checks that no one has taken them off or covered them."""

    def __init__(self) -> None:
        self._patches: list[Patch] = []

    def add(self, patch: Patch) -> None:
        self._patches.append(patch)
        patch.__enter__()

    def are_in_place(self) -> bool:
        for patch in self._patches:
            top = vars(patch.owner).get(patch.name)
            if top is not patch.value and not any(top is other.value for other in active):  # another watch's
                return False
        return bool(self._patches)

    def close(self) -> None:
        while self._patches:
            self._patches.pop().__exit__()


def replaced(owner: object, target: str, value: object) -> Patch:
    """Give the attribute another value."""
    return Patch(owner, target, value)


def wrapped(owner: object, target: str, around: Callable[..., Any]) -> Patch:
    """Route calls through ``around(original, *args, **kwargs)``. For a class, the instance is the first of ``args``."""
    return _Wrapper(owner, target, around)


def silenced(owner: object, target: str) -> Patch:
    """Make a method do nothing."""
    return Patch(owner, target, lambda *args, **kwargs: None)
