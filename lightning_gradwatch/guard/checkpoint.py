"""Looks through what is about to be written for values that a bad step left."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from lightning_gradwatch.runtime.modules import may_be_infinite, tensor_name
from lightning_gradwatch.runtime.nested import spell_path
from lightning_gradwatch.runtime.nonfinite import Counts, NonFinite, count_nonfinite, find_nonfinite_values
from lightning_gradwatch.runtime.private import own_buffers, own_parameters
from lightning_gradwatch.runtime.readable import packed_weights
from lightning_gradwatch.runtime.snapshots.attributes import (
    CALLBACK_STATE,
    EXTRA_STATE,
    OTHER_KEYS,
    SavedAttributes,
    Saver,
)
from lightning_gradwatch.step import NonFiniteTensor

_SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters")
_EXTRA_STATE_KEY = "_extra_state"


class _Rule(NamedTuple):
    forbids_nan: bool
    forbids_infinity: bool


def extra_states(root: nn.Module) -> dict[str, Any]:
    """The part of the model's ``state_dict`` that is neither a parameter nor a buffer."""
    with_own = ((n, m) for n, m in root.named_modules() if type(m).get_extra_state is not nn.Module.get_extra_state)
    return {tensor_name(name, _EXTRA_STATE_KEY): module.get_extra_state() for name, module in with_own}


def spoiled_in(checkpoint: Mapping[str, Any], root: nn.Module, savers: Sequence[Saver]) -> list[NonFiniteTensor]:
    """For a run that has had a bad step, and whose own weights and buffers have just passed their check."""
    found = list(find_nonfinite_values({key: part for key, part in checkpoint.items() if key not in _SETTINGS}))
    if not found:
        return []
    meant, tensors = _meant_by_method(savers), _rules_for_copies(root)
    return [
        NonFiniteTensor(
            "checkpoint", spell_path("checkpoint", each.path), None, *each.counts, each.size, each.dtype, None
        )
        for each in found
        if _is_spoiled(each, meant, tensors)
    ]


def _is_spoiled(found: NonFinite, meant: Mapping[str, Counts], tensors: Mapping[str, _Rule]) -> bool:
    """Infinities are usual, as a best score so far. They count only in copies of the weights, and in extra state."""
    key, (nan, infinite) = tensor_name("", str(found.path[-1])), found.counts
    if any(str(step).endswith(_EXTRA_STATE_KEY) for step in found.path):
        return bool((nan and not meant[EXTRA_STATE].nan) or (infinite and not meant[EXTRA_STATE].infinite))
    if names := [name for name in tensors if f".{key}".endswith(f".{name}")]:
        rule = tensors[max(names, key=len)]
        return bool((nan and rule.forbids_nan) or (infinite and rule.forbids_infinity))
    return bool(nan and not meant[CALLBACK_STATE if found.path[0] == "callbacks" else OTHER_KEYS].nan)


def _meant_by_method(savers: Sequence[Saver]) -> dict[str, Counts]:
    """What is not finite in attributes that were put back after each bad step. Healthy steps have put it there."""
    meant = {}
    for method in (EXTRA_STATE, CALLBACK_STATE, OTHER_KEYS):
        kept = [saver for saver in savers if saver.method == method and SavedAttributes(saver).is_whole]
        meant[method] = count_nonfinite([saver.attributes() for saver in kept])
    return meant


def _rules_for_copies(root: nn.Module) -> dict[str, _Rule]:
    """By the name of each parameter and buffer. A copy must be finite if the model's own tensor is."""
    packed, rules = packed_weights(root.modules()), {}
    for prefix, module in root.named_modules(remove_duplicate=False):
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            is_finite = id(tensor) not in packed and not sum(count_nonfinite(tensor))
            is_strict = name in own_parameters(module) or not may_be_infinite(module, name)
            rules[tensor_name(prefix, name)] = _Rule(is_finite, is_finite and is_strict)
    return rules
