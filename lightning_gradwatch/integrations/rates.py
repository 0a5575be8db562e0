"""Lowers the learning rate for the length of an update, so that schedulers and loggers never see it changed."""

from typing import Any

from torch import Tensor


class LoweredRates:
    def __init__(self, optimizer: Any, factor: float) -> None:
        self._optimizer, self._factor = optimizer, factor
        self._kept: list[tuple[dict[str, Any], Any]] = []

    def __enter__(self) -> "LoweredRates":
        self.lower()
        return self

    def __exit__(self, *_: object) -> None:
        self.put_back()

    def lower(self) -> None:
        for group in (group for group in self._optimizer.param_groups if group.get("lr") is not None):
            self._kept.append((group, group["lr"].clone() if isinstance(group["lr"], Tensor) else group["lr"]))
            _set_rate(group, group["lr"] * self._factor)

    def put_back(self) -> None:
        while self._kept:
            _set_rate(*self._kept.pop())


def _set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], Tensor):  # a compiled or captured update reads it at its address
        group["lr"].copy_(rate)
    else:
        group["lr"] = rate
