"""Reading what an autograd node has saved for its backward. The names that it uses are private to torch."""

from typing import Any

import torch
from torch import Tensor, nn


class Unreadable(Exception):
    """A node has not saved this value, or not where it can be read without harm."""


def saved(node: Any, name: str, default: Any = Unreadable) -> Any:
    """An argument or the result of a node's operator. ``default`` is for an operator that has none of this name.

    No hook is run to get it: checkpointing's would run the user's code again, and an offloading one would copy it.
    """
    if not hasattr(type(node), f"_saved_{name}"):
        if default is Unreadable:
            raise Unreadable
        return default
    if (packed := getattr(node, f"_raw_saved_{name}", None)) is None:
        value = getattr(node, f"_saved_{name}")
        return _signed(value) if type(value) in (int, tuple) else value
    hook = getattr(packed, "unpack_hook", Unreadable)  # older versions of torch do not tell
    # Checkpointing's second run saves tensors as they are.
    if hook is not None and not getattr(hook, "__qualname__", "").startswith("_recomputation_hook"):
        raise Unreadable
    if (tensor := getattr(node, f"_saved_{name}")) is None and default is not Unreadable:
        return default
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or not tensor.untyped_storage().nbytes():  # FSDP frees the storage of a parameter
        raise Unreadable
    return tensor.detach()


def _signed(value: Any) -> Any:
    """Nodes give their integers without a sign."""
    return tuple(map(_signed, value)) if isinstance(value, tuple) else value - 2**64 * (value >= 2**63)
