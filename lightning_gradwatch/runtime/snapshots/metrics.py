"""The state of torchmetrics Metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_gradwatch.runtime.snapshots.values import Values, bytes_to_copy

# A metric with more state than this, as FID has, is copied only once a training step has been seen to update it.
_LARGE = 2**20
# A longer list is not copied. It only grows, so it is cut back to its length.
_LONG = 1024


class Metrics:
    """What the metrics have accumulated. The value of the latest call, which is what a step logs, is left as it is.

    Args:
        metrics: All that might be updated.
        active: The ``id`` of each that a training step has updated before. ``learn`` adds to it.
    """

    def __init__(self, metrics: Iterable[Metric], active: set[int], earlier: "Metrics | None" = None) -> None:
        self._active, self._counts = active, [(metric, metric.update_count) for metric in metrics]
        self._kept: list[tuple[Metric, dict[str, Any], dict[str, tuple[int, list[Any] | None]]]] = []
        tensors: list[Tensor] = []
        for metric, _ in self._counts:
            states = metric.metric_state
            own = [state for state in states.values() if isinstance(state, Tensor)]
            if id(metric) in active or sum(map(bytes_to_copy, own)) <= _LARGE:
                lists = {
                    n: (len(s), list(s) if len(s) <= _LONG else None) for n, s in states.items() if isinstance(s, list)
                }
                self._kept.append((metric, vars(metric).copy(), lists))
                tensors += own
        self._values: Values = Values(tensors, earlier._values if earlier else None)

    def learn(self) -> None:
        self._active.update(id(metric) for metric, count in self._counts if metric.update_count != count)

    def restore(self) -> None:
        self._values.restore()
        # These two names are torchmetrics's own: the count of updates, and the value of the latest call.
        for metric, attributes, lists in self._kept:
            was_reset, latest = metric.update_count < attributes["_update_count"], vars(metric)["_forward_cache"]
            items = {
                name: getattr(metric, name)[:length] if kept is None else kept for name, (length, kept) in lists.items()
            }
            vars(metric).update(attributes)
            for name, kept in items.items():
                getattr(metric, name)[:] = kept
            if was_reset:  # the reset was meant, and what came after it is the dropped step's
                metric.reset()
                attributes.update(vars(metric))
                lists.update(dict.fromkeys(lists, (0, [])))
            vars(metric)["_forward_cache"] = latest


def metrics_in(holders: Iterable[Any]) -> list[Metric]:
    """The metrics among these objects, and those that they hold as attributes or in plain lists and dicts."""
    found: dict[int, Metric] = {}
    for holder in holders:
        attributes = {} if type(holder).__module__.startswith("torch.") else getattr(holder, "__dict__", {})
        values = [value for name, value in attributes.items() if name != "_modules"]
        containers = (v.values() if isinstance(v, Mapping) else v for v in values if type(v) in (dict, list, tuple))
        for value in (holder, *values, *(item for items in containers if len(items) <= _LONG for item in items)):
            if isinstance(value, nn.Module) and (value is not holder or isinstance(value, Metric)):
                found.update((id(part), part) for part in value.modules() if isinstance(part, Metric))
    return list(found.values())
