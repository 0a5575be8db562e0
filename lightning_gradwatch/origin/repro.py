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

from lightning_gradwatch.model.modules import device_of, is_real
from lightning_gradwatch.model.names import inner_modules, named_state, tensor_name
from lightning_gradwatch.model.nested import map_tensors
from lightning_gradwatch.origin.invocation import Invocation
from lightning_gradwatch.origin.window import Microbatch
from lightning_gradwatch.records.problems import describe_error, warn
from lightning_gradwatch.records.wording import listing
from lightning_gradwatch.state.attributes import is_helper
from lightning_gradwatch.state.randomness import get_generator_state, is_generator
from lightning_gradwatch.state.values import bytes_to_copy, is_plain

FORMAT = 2
MOST_WEIGHT_BYTES = 10**9
# An attribute that is larger than this is a table or a data set, which the module brings along by itself.
MOST_ATTRIBUTE_BYTES = 2**24
_INDEX, _BATCHES, _WEIGHTS = "repro.json", "batches.pt", "weights.pt"
_REQUIRED = ("weights", "precision", "global_step", "epoch", "accumulate_grad_batches")
_KINDS: dict[str, Any] = {
    "weights": bool,
    "precision": str,
    **dict.fromkeys(("global_step", "epoch", "accumulate_grad_batches", "max_steps"), int),
    **dict.fromkeys(("max_epochs", "batches_per_epoch"), int | None),
    **dict.fromkeys(("rates", "schedule_steps", "bad_from_start"), list),
}
_PLAIN = (bool, int, float, str, type(None), Tensor)


class UnsafeBatchError(Exception):
    """The batch holds objects that only unpickling arbitrary code could bring back."""


class Saved(NamedTuple):
    """What a saved reproduction holds."""

    folder: Path
    has_weights: bool
    large_attributes: list[str]


def save(
    parent: Path,
    step: int,
    module: nn.Module,
    microbatches: Sequence[Microbatch],
    setting: dict[str, Any],
    sharded: bool,
) -> Saved:
    """Write a new folder, or leave nothing behind. The buffers must be as they were when the step began."""
    parent.mkdir(parents=True, exist_ok=True)
    names = (f"step_{step}" + (f"_{n}" if n else "") for n in itertools.count())
    folder = next(parent / name for name in names if not (parent / name).exists())
    folder.mkdir()
    try:
        large: dict[str, None] = {}
        torch.save([_stored(microbatch, module, large) for microbatch in microbatches], folder / _BATCHES)
        try:
            torch.load(folder / _BATCHES, map_location="meta", weights_only=True)
        except pickle.UnpicklingError as error:
            classes = torch.serialization.get_unsafe_globals_in_checkpoint(folder / _BATCHES)
            raise UnsafeBatchError(listing(sorted(classes))) from error
        state = {name: tensor.detach() for name, tensor in named_state(module)}
        has_weights = not sharded and sum(map(bytes_to_copy, state.values())) <= MOST_WEIGHT_BYTES
        if has_weights:
            torch.save(state, folder / _WEIGHTS)
        (folder / _INDEX).write_text(json.dumps({"format": FORMAT, "weights": has_weights, **setting}, indent=2) + "\n")
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, pickle.PicklingError | AttributeError | TypeError):  # not even pickle can store it
            raise UnsafeBatchError(f"an object that cannot be pickled ({describe_error(error)})") from error
        raise
    return Saved(folder, has_weights, list(large))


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
    wrong = [n for n, t in own.items() if isinstance(t, nn.Parameter) and (n not in state or state[n].shape != t.shape)]
    if wrong := wrong + [name for name in state if name not in own]:
        raise ValueError(f"The module is not the one that was saved: they differ in {listing(wrong)}.")
    for name, saved in state.items():
        own[name].data = saved.to(device)


def _stored(microbatch: Microbatch, module: nn.Module, large: dict[str, None]) -> dict[str, Any]:
    """``large`` gets the names of the attributes that are left out."""

    def is_saved(owner: str, key: str, value: Any) -> bool:
        if key.startswith("_") or not _is_plain(value):
            return False
        if is_large := _stored_bytes(value) > MOST_ATTRIBUTE_BYTES:
            large[tensor_name(owner, key)] = None
        return not is_large

    attributes = {id(owner): kept for owner, kept in microbatch.attributes}
    generators = {id(generator): state for generator, state in microbatch.generators}
    trainable = {id(parameter): flag for parameter, flag in microbatch.trainable}
    modules = {name: attributes.get(id(inner), vars(inner)) for name, inner in inner_modules(module).items()}
    return {
        "arguments": _plain(tuple(a.stored(module) if isinstance(a, Invocation) else a for a in microbatch.arguments)),
        "batch_idx": microbatch.batch_idx,
        "random": _without_arrays(microbatch.random),
        "attributes": {
            name: {key: _plain(value) for key, value in kept.items() if is_saved(name, key, value)}
            for name, kept in modules.items()
        },
        "helpers": {
            (name, key): {
                k: _plain(v) for k, v in attributes[id(value)].items() if is_saved(tensor_name(name, key), k, v)
            }
            for name, kept in modules.items()
            for key, value in kept.items()
            if is_helper(value) and id(value) in attributes
        },
        "generators": {
            (name, key): _without_arrays(generators.get(id(value), get_generator_state(value)))
            for name, kept in modules.items()
            for key, value in kept.items()
            if is_generator(value)
        },
        "arrival": microbatch.arrival and _stored(microbatch.arrival, module, large),
        "trainable": {
            n: trainable.get(id(t), t.requires_grad) for n, t in named_state(module) if isinstance(t, nn.Parameter)
        },
    }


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
        arguments=on(batch_device, stored["arguments"]),
        batch_idx=stored["batch_idx"],
        random=stored["random"],
        attributes=[(owner, vars(owner) | on(device_of(module), kept)) for owner, kept in owners],
        generators=[(generator, saved) for generator, saved in generators if is_generator(generator)],
        trainable=[(state[name], flag) for name, flag in stored["trainable"].items() if name in state],
        arrival=_restored(stored["arrival"], module, torch.device("cpu")) if stored.get("arrival") else None,
    )


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (tuple, list) else type(value) in _PLAIN


def _stored_bytes(value: Any) -> int:
    """A view is saved with all of its storage."""
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes() if is_plain(value) else bytes_to_copy(value)
    return sum(map(_stored_bytes, value)) if type(value) in (tuple, list) else sys.getsizeof(value)


def _plain(value: Any) -> Any:
    """Mapping classes, such as a tokenizer's, are stored as the dicts that they act like."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def _without_arrays(value: Any) -> Any:
    """NumPy takes its generators' state back as lists."""
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_without_arrays, value))
    return value.tolist() if isinstance(value, np.ndarray) else value
