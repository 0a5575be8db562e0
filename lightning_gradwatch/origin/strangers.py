"""Names the holder of a non-finite value that was there before the replay."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import Tensor, nn

from lightning_gradwatch.model.names import clean_name, named_state, tensor_name
from lightning_gradwatch.model.nested import find_tensors, spell_path
from lightning_gradwatch.origin import reasons
from lightning_gradwatch.origin.births import Birth
from lightning_gradwatch.origin.provenance import dense
from lightning_gradwatch.origin.reasons import Cause, Reason
from lightning_gradwatch.origin.sites import Site

_MODULES_OWN = frozenset(vars(nn.Module())) | {"_trainer", "_fabric"}


def in_the_model(
    root: nn.Module, values: Tensor, bad: Tensor, site: Site | None, from_start: Collection[str]
) -> Birth | None:
    """The birth of values in a parameter, a buffer or an attribute. ``from_start`` were bad before training too."""
    storage = values.untyped_storage()
    for name, tensor, is_attribute in _held(root):
        if type(tensor) in (Tensor, nn.Parameter) and dense(tensor) is tensor and tensor.untyped_storage() is storage:
            cause = Cause.WEIGHT if isinstance(tensor, nn.Parameter) else Cause.CARRIED
            holder = f"the attribute {name!r}" if is_attribute else repr(name)
            birth = before_the_step(holder, cause, values, bad, site)
            if name in from_start and birth.mask is None:
                text = f"{holder} held {birth.gave}{reasons.place_of(bad)} before training began"
                owner = Site("", clean_name(name.rpartition(".")[0]), None, None, None, False, False)
                return replace(birth, phase="setup", site=owner, reason=Reason(cause, text))
            return birth
    return None


def before_the_step(holder: str, cause: Cause, values: Tensor, bad: Tensor, site: Site | None) -> Birth:
    """Its site is the first call that read it. An infinity that is not a weight's counts as a mask."""
    gave = reasons.kind_of(values, bad)
    reason = Reason(cause, f"{holder} held {gave}{reasons.place_of(bad)} before the step began")
    is_mask = gave in ("inf", "-inf") and cause is not Cause.WEIGHT
    return replace(
        Birth.of(values, bad, "forward", site, reason), mask=math.copysign(math.inf, float(gave)) if is_mask else None
    )


def _held(root: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    for name, tensor in named_state(root):
        yield name, tensor, False
    for prefix, module in root.named_modules():
        for key in vars(module).keys() - _MODULES_OWN:
            for path, tensor in find_tensors(vars(module)[key], objects=True):
                yield spell_path(tensor_name(prefix, key), path), tensor, True
