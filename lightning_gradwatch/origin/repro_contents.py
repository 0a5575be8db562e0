"""What a reproduction may hold: a batch's own rows, and numbers and tensors that its message names. No strings."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_gradwatch.model.names import inner_modules, named_state, tensor_name
from lightning_gradwatch.model.nested import map_tensors, tensors_in
from lightning_gradwatch.model.readable import is_freed
from lightning_gradwatch.origin.invocation import Invocation
from lightning_gradwatch.origin.window import Microbatch
from lightning_gradwatch.state.randomness import get_generator_state, is_generator
from lightning_gradwatch.state.reachable import is_helper
from lightning_gradwatch.state.values import alias_of, bytes_to_copy, copy_of, is_plain

# An attribute that is larger than this is a table or a data set, which the module brings along by itself.
MOST_ATTRIBUTE_BYTES = 2**24
_NUMBERS = (bool, int, float, type(None))


class Contents:
    """Turns a step's batches into plain values, and notes what went with them.

    Attributes:
        tensors: The names of the attributes that are saved and hold tensors.
        numbers: Those of the other saved attributes. Flags, and the settings of torch's own layers, are not named.
        arguments: The positions and keywords of the plain arguments that ``watch.call`` was given.
        too_large: The names of the attributes that are left out for their size.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.tensors: dict[str, None] = {}
        self.numbers: dict[str, None] = {}
        self.arguments: dict[int | str, None] = {}
        self.too_large: dict[str, None] = {}

    def of(self, microbatch: Microbatch) -> dict[str, Any]:
        kept = {id(owner): attributes for owner, attributes in microbatch.attributes}
        states = {id(generator): state for generator, state in microbatch.generators}
        trainable = {id(parameter): flag for parameter, flag in microbatch.trainable}
        attributes, helpers, generators = {}, {}, {}
        for name, module in inner_modules(self._module).items():
            own = kept.get(id(module), vars(module))
            attributes[name] = self._attributes(name, module, own)
            for key, value in own.items():
                if is_helper(value) and id(value) in kept:
                    helpers[name, key] = self._attributes(tensor_name(name, key), value, kept[id(value)])
                elif is_generator(value):
                    generators[name, key] = _without_arrays(states.get(id(value), get_generator_state(value)))
        parameters = {name: tensor for name, tensor in named_state(self._module) if isinstance(tensor, nn.Parameter)}
        return {
            "arguments": _plain(tuple(map(self._argument, microbatch.arguments))),
            "batch_idx": microbatch.batch_idx,
            "random": _without_arrays(microbatch.random),
            "attributes": attributes,
            "helpers": helpers,
            "generators": generators,
            "arrival": microbatch.arrival and self.of(microbatch.arrival),
            "trainable": {name: trainable.get(id(p), p.requires_grad) for name, p in parameters.items()},
        }

    def _argument(self, argument: Any) -> Any:
        if not isinstance(argument, Invocation):
            return argument
        stored = argument.stored(self._module)
        self.arguments |= dict.fromkeys(stored["plain"])
        return stored

    def _attributes(self, prefix: str, owner: object, attributes: dict[str, Any]) -> dict[str, Any]:
        saved = {}
        for key, value in attributes.items():
            name = tensor_name(prefix, key)
            if key.startswith("_") or not _is_storable(value):
                continue
            if _bytes_of(value) > MOST_ATTRIBUTE_BYTES:
                self.too_large[name] = None
                continue
            saved[key] = _plain(value)
            if tensors_in(value):
                self.tensors[name] = None
            elif not (value is None or type(value) is bool or type(owner).__module__.startswith("torch.")):
                self.numbers[name] = None
        return saved


def own_values(tensor: Tensor) -> Tensor:
    """``torch.save`` writes the whole storage of a view, which may be the whole data set."""
    is_whole = is_plain(tensor) and tensor.untyped_storage().nbytes() <= bytes_to_copy(tensor)
    return alias_of(tensor) if is_whole else copy_of(tensor)


def _is_storable(value: Any) -> bool:
    if type(value) is Tensor:
        return not is_freed(value)
    return all(map(_is_storable, value)) if type(value) in (tuple, list) else type(value) in _NUMBERS


def _bytes_of(value: Any) -> int:
    if isinstance(value, Tensor):
        return bytes_to_copy(value)
    return sum(map(_bytes_of, value)) if type(value) in (tuple, list) else sys.getsizeof(value)


def _plain(value: Any) -> Any:
    """Mapping classes, such as a tokenizer's, are stored as the dicts that they act like."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (tuple, list, set):
        return type(value)(map(_plain, value))
    return map_tensors(own_values, value, objects=True)


def _without_arrays(value: Any) -> Any:
    """NumPy takes its generators' state back as lists."""
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_without_arrays, value))
    return value.tolist() if isinstance(value, np.ndarray) else value
