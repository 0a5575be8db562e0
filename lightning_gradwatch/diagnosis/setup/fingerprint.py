"""A few plain values that a checkpoint keeps of a run, so that a resumed one can be held against them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lightning_gradwatch.diagnosis.setup.check import excerpt, spread_over
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.layout import is_sharded
from lightning_gradwatch.runtime.modules import is_real, learning_rate, optimizer_state

STEPS_BEFORE, STEPS_AFTER = 20, 5
"""The level of the loss before a resume and after it are medians over so many steps."""
_VALUES = 16


def fingerprint(adapter: Adapter, layers: Layers, losses: Sequence[float]) -> dict[str, Any]:
    """Of this rank. It reads a few values from the device, and sends no collective."""
    layers.refresh()
    names, plan = layers.parameter_names(), adapter.plan()
    has_shards = is_sharded(adapter.module) or adapter.layout.hides_weights
    weights = [] if has_shards else spread_over(list(filter(is_real, layers.parameters)))
    return {
        "ranks": adapter.layout.ranks.size,
        "optimizers": [_of_optimizer(optimizer, names) for optimizer in adapter.optimizers()],
        "schedule_steps": [_number(vars(each).get("last_epoch")) for each, _ in plan.schedules] if plan else [],
        "planned_steps": plan and plan.steps,
        "trainable": trainable(layers),
        "weights": {names[id(weight)]: excerpt(weight, _VALUES).tolist() for weight in weights},
        "loss": _level(np.array([loss for loss in losses if loss is not None], float)),
    }


def trainable(layers: Layers) -> str:
    """A 1 or a 0 for each parameter."""
    return "".join("01"[parameter.requires_grad] for parameter in layers.parameters)


def _of_optimizer(optimizer: Any, names: Mapping[int, str]) -> dict[str, Any]:
    states = {
        names.get(id(key), str(at)): state
        for at, (key, state) in enumerate(optimizer_state(optimizer).items())
        if isinstance(state, dict) and state
    }
    chosen = {name: states[name] for name in spread_over(sorted(states))}
    return {
        "name": type(optimizer).__name__,
        "rates": list(map(learning_rate, optimizer.param_groups)),
        "steps": max((_number(state.get("step")) or 0 for state in chosen.values()), default=0),
        "moments": {
            f"{name}/{key}": excerpt(value, _VALUES).tolist()
            for name, state in chosen.items()
            for key, value in state.items()
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 1
        },
    }


def _number(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1) else None


def _level(losses: np.ndarray) -> dict[str, float] | None:
    """With the largest rise that the run has made by itself, as it may with each new epoch."""
    losses = losses[np.isfinite(losses)]
    if len(losses) < STEPS_BEFORE + STEPS_AFTER:
        return None
    windows, latest = sliding_window_view(losses, STEPS_BEFORE + STEPS_AFTER), losses[-STEPS_BEFORE:]
    rises = np.median(windows[:, STEPS_BEFORE:], 1) - np.median(windows[:, :STEPS_BEFORE], 1)
    deviation = np.median(abs(np.diff(latest)))
    return {"level": float(np.median(latest)), "deviation": float(deviation), "largest_rise": float(rises.max())}
