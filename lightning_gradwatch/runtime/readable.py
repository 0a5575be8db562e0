"""The plain tensor behind a subclass, and why some tensors have no values that we can read."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn

from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.nested import attributes_of, tensors_in

PLAIN = frozenset({Tensor, nn.Parameter})
PLAIN_OR_ABSENT = PLAIN | {type(None)}
PACKED = "of packed quantization codes"


def is_distributed(tensor: Any) -> bool:
    return hasattr(type(tensor), "device_mesh")


def is_partial_sum(tensor: Any) -> bool:
    return is_distributed(tensor) and any(place.is_partial() for place in tensor.placements)


def is_opaque(tensor: Tensor) -> bool:
    """Whether only the code of its class, which is not torch's, knows its values, as for 8-bit optimizer state."""
    cls = type(tensor)
    return cls not in PLAIN and private.has_own_operators(cls) and not cls.__module__.startswith("torch.")


def local_part(tensor: Any) -> Tensor:
    """This rank's values, outside any graph. No method of a subclass is called, and an opaque one stays as it is."""
    if type(tensor) in PLAIN:
        return tensor.detach()
    if is_opaque(tensor):
        return tensor
    with private.outside_subclasses():
        if is_distributed(tensor):
            return local_part(private.local_tensor(tensor))
        return Tensor.detach(tensor.wait() if hasattr(type(tensor), "trigger_wait") else tensor)


def why_unreadable(tensor: Tensor) -> str | None:
    """For what ``local_part`` gave: why its values cannot be read, in words that follow "because"."""
    if is_opaque(tensor):
        return f"the class {type(tensor).__name__} keeps values in a form of its own"
    return "the storage has been freed" if is_freed(tensor) else None


def can_be_read(tensor: Tensor) -> bool:
    if type(tensor) in PLAIN:
        return not is_freed(tensor)
    return nn.parameter.is_lazy(tensor) or why_unreadable(local_part(tensor)) is None


def all_can_be_read(tensors: Sequence[Tensor]) -> bool:
    """The usual list, of plain tensors with memory, takes no Python call for a tensor."""
    is_plain = PLAIN.issuperset(map(type, tensors)) and all(map(private.has_storage, tensors))
    if is_plain and all(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))):
        return True
    return all(map(can_be_read, tensors))


def is_freed(tensor: Tensor) -> bool:
    """Whether it has lost its memory, as FSDP's gathered weights do. Reading it would crash the process."""
    if type(tensor) not in PLAIN or not private.has_storage(tensor) or tensor.untyped_storage().nbytes():
        return False
    return tensor.numel() > 0 and not private.is_zero_tensor(tensor)


def packed_weights(modules: Iterable[nn.Module]) -> set[int]:
    """The ``id`` of bitsandbytes' 4-bit weights. For FSDP it keeps their codes in a float tensor, some as NaN."""
    packed = set()
    for module in modules:
        for name, parameter in private.own_parameters(module).items():
            holders = (parameter, module) if name == "weight" else (parameter,)
            if parameter is not None and any(vars(holder).get("quant_state") is not None for holder in holders):
                packed.add(id(parameter))
    return packed


def stored_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors whose memory holds this rank's values, in whatever form. An opaque one keeps them as attributes."""
    local = local_part(tensor)
    if not is_opaque(local):
        return [] if is_freed(local) else [local]
    return [stored for inner in tensors_in(attributes_of(local), objects=True) for stored in stored_tensors(inner)]
