"""Anomaly mode without its checks, turned on in a way that the user's code cannot see."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from lightning_gradwatch.model.patching import replaced

_set_mode = torch.set_anomaly_enabled


class _UsersMode:
    """The setting that the user's code reads and writes while ours is in force.

    Code that saves the setting and puts it back would otherwise leave the whole run in anomaly mode.
    """

    def __init__(self) -> None:
        self.is_enabled = False
        self.checks_nan = True
        self.holders = 0
        self.undo = ExitStack()

    def set(self, enabled: bool, check_nan: bool = True) -> None:
        self.is_enabled, self.checks_nan = enabled, check_nan
        _set_mode(True, enabled and check_nan)

    def take_over(self) -> None:
        self.undo.callback(lambda: _set_mode(self.is_enabled, self.checks_nan))
        self.set(torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        self.undo.enter_context(replaced(torch, "torch.set_anomaly_enabled", self.set))
        self.undo.enter_context(replaced(torch, "torch.is_anomaly_enabled", lambda: self.is_enabled))
        self.undo.enter_context(replaced(torch, "torch.is_anomaly_check_nan_enabled", lambda: self.checks_nan))


_users_mode = _UsersMode()


@contextmanager
def nodes_keep_their_stacks() -> Iterator[None]:
    """Have autograd keep a stack with each new node. Several watches may ask for that, and end in any order."""
    _users_mode.holders += 1
    try:
        if _users_mode.holders == 1:
            _users_mode.take_over()
        yield
    finally:
        _users_mode.holders -= 1
        if not _users_mode.holders:
            _users_mode.undo.close()
