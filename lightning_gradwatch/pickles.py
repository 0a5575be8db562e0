"""Keeps pickles apart from the layout of the package. A pickle names each class's module, and must load for good."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

_PACKAGE = "lightning_gradwatch"
# Modules that pickles of 0.1 and 0.2 name, and that are gone. A real module of such a name would be shadowed.
_OLD_MODULES = (
    "integrations.callback",
    "integrations.capture",
    "measure.checks",
    "measure.metric",
    "outputs",
    "outputs.results",
    "records",
    "records.curves",
    "records.events",
    "records.history",
    "records.options",
    "records.problems",
    "tools",
    "tools.checks",
    "tools.metric",
    "tools.tracker",
    "views",
    "views.comparison",
)


def pickled_by_name(cls: T) -> T:
    """Makes a class pickle as ``lightning_gradwatch.<name>``. That name must be in the package's ``_HOMES``."""
    cls.__module__ = _PACKAGE
    return cls


class _Forwarder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if not name[:1].isupper():  # tools that walk `sys.modules` ask for all sorts, and must not import torch
            raise AttributeError(name)
        return getattr(import_module(_PACKAGE), name)


def forward_old_modules() -> None:
    sys.modules.update({f"{_PACKAGE}.{old}": _Forwarder(f"{_PACKAGE}.{old}") for old in _OLD_MODULES})
