"""Small questions about modules, optimizers and scalers: their names, their buffers and their state."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.private import own_buffers, own_parameters

WRAPPED = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"})
PARAMETRIZATIONS = "parametrizations"


def is_a(value: object, class_name: str) -> bool:
    """``isinstance`` by name, which imports nothing, and holds under both of Lightning's package names."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def is_real(tensor: Tensor | None) -> bool:
    """False for an empty slot, and for a lazy tensor, which raises on every use."""
    return tensor is not None and not nn.parameter.is_lazy(tensor)


def device_of(root: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(root.parameters(), root.buffers())), torch.device("cpu"))


def require_module(module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be a torch.nn.Module, but got a {type(module).__name__}.")
    return module


def clean_name(name: str) -> str:
    """A parametrization is a part of the module that it acts on, so all beneath it takes that module's name."""
    parts = [part for part in name.split(".") if part not in WRAPPED]
    return ".".join(parts[: parts.index(PARAMETRIZATIONS)] if PARAMETRIZATIONS in parts else parts)


def tensor_name(module_name: str, name: str) -> str:
    return ".".join(part for part in (*module_name.split("."), name) if part and part not in WRAPPED)


def named_state(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Every initialised parameter and buffer, a tied one under its first name."""
    seen = set()
    for prefix, module in root.named_modules():
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if is_real(tensor) and id(tensor) not in seen:
                seen.add(id(tensor))
                yield tensor_name(prefix, name), tensor


def called_modules(root: nn.Module) -> dict[str, list[nn.Module]]:
    """For each clean name, the module that is called under it, followed by those that it wraps."""
    chains: dict[str, list[nn.Module]] = {}
    for name, module in root.named_modules():
        if PARAMETRIZATIONS not in name.split("."):
            chains.setdefault(clean_name(name), []).append(module)
    return chains


def inner_modules(root: nn.Module) -> dict[str, nn.Module]:
    """For each clean name, the module itself, without its wrappers."""
    return {name: wrappers[-1] for name, wrappers in called_modules(root).items()}


def ancestors(name: str) -> list[str]:
    """The names above this one, outermost first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def is_checked(module: nn.Module, buffer_name: str) -> bool:
    """One that no checkpoint stores does harm only through the loss or a gradient. Running statistics always do."""
    return private.is_persistent(module, buffer_name) or not may_be_infinite(module, buffer_name)


def may_be_infinite(module: nn.Module, buffer_name: str) -> bool:
    """Masks and quantization observers hold infinities by design. Running statistics never do."""
    return not (isinstance(module, private.NORM_WITH_STATISTICS) or buffer_name in ("running_mean", "running_var"))


def optimizer_state(optimizer: Any) -> Any:
    """Its state by parameter. ZeroRedundancyOptimizer keeps this rank's in an inner optimizer."""
    return getattr(getattr(optimizer, "optim", optimizer), "state", {})


def learning_rate(group: dict[str, Any], key: str = "lr") -> float:
    """A group's rate. It is NaN if there is none, or if it lives on an accelerator, where asking would cost a read."""
    rate = group.get(key)
    return math.nan if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)


def active_scaler(scaler: Any) -> Any:
    return scaler if scaler is not None and scaler.is_enabled() else None


def scale_of(scaler: Any, device: torch.device) -> Tensor | None:
    """The loss scale, as a tensor. ``get_scale`` would wait for the device."""
    return None if scaler is None else scaler.scale(torch.ones((), dtype=torch.float32, device=device))
