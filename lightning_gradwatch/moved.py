"""Where released classes used to live. A pickle names its classes' modules, and must load in every later release."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGE = __name__.rpartition(".")[0]
_MOVES = {
    "integrations.callback": ("integrations.lightning.callback", {"GradWatch"}),
    "integrations.capture": ("integrations.lightning.capture", {"TensorCapture"}),
    "integrations.results": ("outputs.results", {"Mailbox", "Results"}),
    "measure.checks": ("tools.checks", {"Norms"}),
    "measure.metric": ("tools.metric", {"GradNorms"}),
    "measure.tracker": ("tools.tracker", {"Stash", "TrackOptions", "Tracker"}),
}


class _Forwarder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        home, names = _MOVES[self.__name__.removeprefix(f"{_PACKAGE}.")]
        if name not in names:  # tools that walk `sys.modules` ask for all sorts, and must not import torch
            raise AttributeError(name)
        return getattr(import_module(f"{_PACKAGE}.{home}"), name)


def forward_old_modules() -> None:
    sys.modules.update({f"{_PACKAGE}.{old}": _Forwarder(f"{_PACKAGE}.{old}") for old in _MOVES})
