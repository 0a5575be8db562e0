"""Module names without the parts that wrappers add."""

from collections.abc import Iterator

from torch import Tensor, nn

from lightning_gradwatch.model.modules import is_real
from lightning_gradwatch.model.private import own_buffers, own_parameters

WRAPPED = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"})
PARAMETRIZATIONS = "parametrizations"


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
