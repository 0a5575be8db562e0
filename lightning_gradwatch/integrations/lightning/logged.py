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
        connector = trainer._logger_connector
        self._shown = [(shown, dict(shown)) for shown in (connector._callback_metrics, connector._progress_bar_metrics)]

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
            before = self._kept.get(key, {"has_reset": True})
            if before["has_reset"] and not result.has_reset:
                self._withdraw(result)
            elif isinstance(earlier := before.get("_forward_cache"), torch.Tensor):
                result._forward_cache = earlier
        self._trainer._logger_connector._callback_metrics.update(self._results.metrics(on_step=True)["callback"])

    def _withdraw(self, result: Any) -> None:
        """In this epoch, only the dropped step has logged it. Its mean would be 0 over 0."""
        result.has_reset, result._forward_cache = True, None
        for shown, before in self._shown:
            for name in self._results._forked_name(result, on_step=True):
                shown.pop(name, None)
                shown.update({name: before[name]} if name in before else {})
