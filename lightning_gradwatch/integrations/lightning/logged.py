"""What ``self.log`` has accumulated in training, as a part of a snapshot. It relies on private names of Lightning."""

from typing import Any

import torch

_TOTALS = ("value", "cumulated_batch_size")


class LoggedValues:
    """The running values of ``self.log``.

    Lightning replaces these tensors and never writes to them, so nothing has to be copied.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._kept = {key: vars(result).copy() for key, result in self._results.items()}

    def restore(self) -> None:
        """Take the step out of every epoch's total. Its own values stay, for the loggers."""
        for key, result in self._results.items():
            result._computed = None
            if result.is_tensor and result.meta.on_epoch:
                before = self._kept.get(key, result._defaults)
                for name in filter(before.__contains__, _TOTALS):
                    setattr(result, name, before[name].to(getattr(result, name).device, copy=True))

    def show_earlier_values(self) -> None:
        """Once the loggers have the step's own values, let those who monitor them see the last good step's."""
        for key, result in self._results.items():
            if isinstance(earlier := self._kept.get(key, {}).get("_forward_cache"), torch.Tensor):
                result._forward_cache = earlier
        self._trainer._logger_connector._callback_metrics.update(self._results.metrics(on_step=True)["callback"])
