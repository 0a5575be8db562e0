"""A saved reproduction: writing the folder, and reading it without running code from it."""

import itertools
import json
import pickle
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradwatch.history.errors import describe_error, pass_on_if_not_ours, warn
from lightning_gradwatch.history.files import for_the_owner
from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.origin.batch_cache import Microbatch
from lightning_gradwatch.origin.invocation import Invocation
from lightning_gradwatch.runtime.modules import device_of, inner_modules, is_real, named_state, tensor_name
from lightning_gradwatch.runtime.nested import map_tensors, take_apart, tensors_in
from lightning_gradwatch.runtime.private import own_buffers
from lightning_gradwatch.runtime.readable import can_be_read, is_freed, local_part
from lightning_gradwatch.runtime.snapshots.randomness import get_generator_state, is_generator
from lightning_gradwatch.runtime.snapshots.reachable import is_helper
from lightning_gradwatch.runtime.snapshots.values import alias_of, bytes_to_copy, copy_of, is_plain

# An attribute that is larger than this is a table or a data set, which the module brings along by itself.
MOST_ATTRIBUTE_BYTES = 2**24
_NUMBERS = (bool, int, float, type(None))

FORMAT = 2
MOST_WEIGHT_BYTES = 10**9
_INDEX, _BATCHES, _WEIGHTS = "repro.json", "batches.pt", "weights.pt"
_REQUIRED = ("weights", "precision", "global_step", "epoch", "accumulate_grad_batches")
_KINDS: dict[str, Any] = {
    "weights": bool,
    "precision": str,
    **dict.fromkeys(("global_step", "epoch", "accumulate_grad_batches", "max_steps"), int),
    **dict.fromkeys(("max_epochs", "batches_per_epoch"), int | None),
    **dict.fromkeys(("rates", "schedule_steps", "bad_from_start"), list),
}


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


class UnsafeBatchError(Exception):
    """The batch holds objects that only unpickling arbitrary code could bring back."""


class Saved(NamedTuple):
    """What a saved reproduction holds."""

    folder: Path
    has_weights: bool
    contents: Contents


def save(
    parent: Path,
    step: int,
    module: nn.Module,
    microbatches: Sequence[Microbatch],
    setting: dict[str, Any],
    sharded: bool,
) -> Saved:
    """Write a new folder for its owner alone, or leave nothing behind. Buffers must be as the step found them."""
    parent.mkdir(parents=True, exist_ok=True)
    names = (f"step_{step}" + (f"_{n}" if n else "") for n in itertools.count())
    folder = next(parent / name for name in names if not (parent / name).exists())
    folder.mkdir(mode=0o700)
    try:
        contents = Contents(module)
        _write(folder / _BATCHES, list(map(contents.of, microbatches)))
        try:
            torch.load(folder / _BATCHES, map_location="meta", weights_only=True)
        except pickle.UnpicklingError as error:
            classes = torch.serialization.get_unsafe_globals_in_checkpoint(folder / _BATCHES)
            raise UnsafeBatchError(listing(sorted(classes))) from error
        state = dict(named_state(module))
        is_whole = not sharded and all(map(can_be_read, state.values()))
        has_weights = is_whole and sum(map(bytes_to_copy, state.values())) <= MOST_WEIGHT_BYTES
        if has_weights:
            _write(folder / _WEIGHTS, {name: _weight(tensor) for name, tensor in state.items()})
        with open(folder / _INDEX, "w", opener=for_the_owner) as file:
            print(json.dumps({"format": FORMAT, "weights": has_weights, **setting}, indent=2), file=file)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        pass_on_if_not_ours(error)
        if isinstance(error, pickle.PicklingError | AttributeError | TypeError):  # not even pickle can store it
            raise UnsafeBatchError(f"an object that cannot be pickled ({type(error).__name__})") from error
        raise
    return Saved(folder, has_weights, contents)


def _write(path: Path, value: Any) -> None:
    with open(path, "wb", opener=for_the_owner) as file:
        torch.save(value, file)


def _weight(tensor: Tensor) -> Tensor:
    return own_values(local_part(tensor))


def read_setting(folder: Path) -> dict[str, Any]:
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"{folder} is not a saved reproduction: it has no {_INDEX}. Pass `incident.repro`.")
    try:
        setting = json.loads((folder / _INDEX).read_bytes())
        newer = setting["format"] > FORMAT
        if not newer:
            _check(setting)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / _INDEX} is damaged: {describe_error(error)}.") from error
    if newer:
        raise ValueError(
            f"{folder} has the newer format {setting['format']}, and this version reads up to {FORMAT}. "
            "Upgrade lightning-gradwatch."
        )
    return dict(setting)


def _check(setting: dict[str, Any]) -> None:
    required = ("weights", "accumulate_grad_batches") if setting.get("loop") else _REQUIRED
    for key, kind in _KINDS.items():
        if (key in required or key in setting) and not isinstance(setting[key], kind):
            raise TypeError(f"{key!r} is {setting[key]!r}")


def load_into(folder: Path, module: nn.Module, has_weights: bool) -> list[Microbatch]:
    """Give the module the saved state, and return the saved batches. The caller must keep the module ``untouched``."""
    if has_weights:
        with reading(folder / _WEIGHTS):
            _load_weights(_read(folder / _WEIGHTS), module)
    else:
        warn(f"{folder} holds no weights, so the module's own are used. Load the run's checkpoint into it first.")
    with reading(folder / _BATCHES):
        microbatches = [_restored(stored, module, device_of(module)) for stored in _read(folder / _BATCHES)]
        if not microbatches or not all(
            microbatch.arguments and isinstance(microbatch.random, dict) for microbatch in microbatches
        ):
            raise LookupError("it has no batch, or no random state")
    return microbatches


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Whatever is missing from a file, or of the wrong kind, is reported as damage."""
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged: {describe_error(error)}.") from error


def _read(file: Path) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(
            f"{file} is damaged, or holds more than tensors and plain values, so it was not loaded."
        ) from error


def _load_weights(state: dict[str, Tensor], module: nn.Module) -> None:
    own, device = dict(named_state(module)), device_of(module)
    lazy = [name for name, tensor in (*module.named_parameters(), *module.named_buffers()) if not is_real(tensor)]
    if lazy:
        raise ValueError(f"The module has lazy tensors ({listing(lazy)}). Run one batch through it first.")
    holders = inner_modules(module)
    for name in state.keys() - own.keys():  # a cache that the first forward fills
        prefix, _, key = name.rpartition(".")
        if (holder := holders.get(prefix)) is not None and own_buffers(holder).get(key, ()) is None:
            own[name] = own_buffers(holder)[key] = state[name].to(device)
    wrong = [n for n, t in own.items() if isinstance(t, nn.Parameter) and (n not in state or state[n].shape != t.shape)]
    if wrong := wrong + [name for name in state if name not in own]:
        raise ValueError(f"The module is not the one that was saved: they differ in {listing(wrong)}.")
    for name, saved in state.items():
        own[name].data = saved.to(device)


def _restored(stored: dict[str, Any], module: nn.Module, batch_device: torch.device) -> Microbatch:
    def on(device: torch.device, value: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(device), value)

    modules = inner_modules(module)
    state = dict(named_state(module))
    generators = [(getattr(modules.get(name), key, None), s) for (name, key), s in stored["generators"].items()]
    helpers = [(getattr(modules.get(name), key, None), kept) for (name, key), kept in stored.get("helpers", {}).items()]
    owners: list[Any] = [(modules[name], kept) for name, kept in stored["attributes"].items() if name in modules]
    owners += [(helper, kept) for helper, kept in helpers if is_helper(helper)]
    return Microbatch(
        record=take_apart(lambda tensor: tensor.to(batch_device), stored["arguments"]),
        batch_idx=stored["batch_idx"],
        random=stored["random"],
        attributes=[(owner, vars(owner) | on(device_of(module), kept)) for owner, kept in owners],
        generators=[(generator, saved) for generator, saved in generators if is_generator(generator)],
        trainable=[(state[name], flag) for name, flag in stored["trainable"].items() if name in state],
        arrival=_restored(stored["arrival"], module, torch.device("cpu")) if stored.get("arrival") else None,
    )
