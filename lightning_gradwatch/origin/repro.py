"""A saved reproduction: writing the folder, and reading it without running code from it."""

import itertools
import json
import pickle
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_gradwatch.model.modules import device_of, is_real
from lightning_gradwatch.model.names import inner_modules, named_state
from lightning_gradwatch.model.nested import map_tensors, take_apart
from lightning_gradwatch.model.readable import can_be_read, local_part
from lightning_gradwatch.origin.repro_contents import Contents, own_values
from lightning_gradwatch.origin.window import Microbatch
from lightning_gradwatch.records.permissions import for_the_owner
from lightning_gradwatch.records.problems import describe_error, pass_on_if_not_ours, warn
from lightning_gradwatch.records.wording import listing
from lightning_gradwatch.state.randomness import is_generator
from lightning_gradwatch.state.reachable import is_helper
from lightning_gradwatch.state.values import bytes_to_copy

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
