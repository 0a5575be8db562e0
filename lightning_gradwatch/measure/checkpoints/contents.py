"""The tensors of a checkpoint by name, whatever its format."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from lightning_gradwatch.measure.checkpoints.stored import CheckpointError, StoredTensor
from lightning_gradwatch.measure.checkpoints.torch_files import Lazy, read_torch_file

Part = Literal["model", "optimizer", "other"]

_SAFETENSORS = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64},
}
_LONGEST_HEADER, _DEEPEST = 100_000_000, 64
_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")
# Where a pickled module keeps its parts, and what torch.compile adds. Neither is part of a name.
_UNNAMED = ("_modules", "_parameters", "_buffers", "_orig_mod")
_FOREIGN = {
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to get the file itself",
    b"SQLite format 3": "is a database. For a history, use `gradwatch show`",
    b"<": "is a web page, as a download that failed leaves one",
    b"GGUF": "is in the GGUF format, which is not supported",
}
_WEIGHTS_IN_A_FOLDER = ("*.index.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.ckpt", "*.pt*")
_OPTIMIZERS_IN_A_FOLDER = ("optimizer.pt", "optimizer*.bin")  # of a Hugging Face Trainer, and of accelerate
# A callback's best score begins as infinity.
_SCORE = re.compile("^callbacks|best|score|worst", re.IGNORECASE)


class Entry(NamedTuple):
    """One floating-point tensor.

    Attributes:
        role: What it shares with its siblings: its name without numbers, or the key of an optimizer's state.
    """

    name: str
    part: Part
    role: str
    tensor: StoredTensor

    @property
    def is_score(self) -> bool:
        return self.part == "other" and self.tensor.size == 1 and _SCORE.search(self.name) is not None


def entries_of(path: str | os.PathLike[str]) -> list[Entry]:
    """Of a file, an index of shards, or a folder with those. Raises ``CheckpointError`` with the cause."""
    given = Path(path).expanduser()
    entries = [entry for file in _files(given) for entry in _in_file(file)]
    if not entries:
        raise CheckpointError(f"{given} holds no floating-point tensor.")
    return entries


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise CheckpointError(f"There is no checkpoint at {path}: no such file or folder.")
    if path.is_dir():
        return _in_folder(path)
    if path.suffix != ".json":
        return [path]
    try:
        shards = [
            path.parent / Path(name).name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{path} is no index of shards: it has no `weight_map`.") from None
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise CheckpointError(f"{path} lists the shard {missing[0]!r}, which is missing.")
    return shards


def _in_folder(folder: Path) -> list[Path]:
    if any(folder.glob("*.distcp")):
        raise CheckpointError(f"{folder} is a distributed checkpoint. Make one file of it with `fabric consolidate`.")
    for pattern in _WEIGHTS_IN_A_FOLDER:
        if found := sorted(folder.glob(pattern)):
            are_shards = all(re.search(r"-\d+-of-\d+\.", file.name) for file in found)
            if len(found) > 1 and not (are_shards or pattern.endswith("json")):
                raise CheckpointError(f"{folder} holds several checkpoints. Name one, such as {found[-1]}.")
            weights = found if are_shards else _files(found[0])
            optimizers = (file for pattern in _OPTIMIZERS_IN_A_FOLDER for file in sorted(folder.glob(pattern)))
            return list(dict.fromkeys([*weights, *optimizers]))
    raise CheckpointError(f"{folder} holds no checkpoint.")


def _in_file(file: Path) -> Iterator[Entry]:
    with file.open("rb") as stream:
        head = stream.read(32)
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < _LONGEST_HEADER:
        return _in_safetensors(file, int.from_bytes(head[:8], "little"))
    if head.startswith((b"PK", b"\x80")):
        return _in_torch_file(file, is_zip=head.startswith(b"PK"))
    what = next((words for start, words in _FOREIGN.items() if head.startswith(start)), None)
    raise CheckpointError(f"{file} {what or ('is neither safetensors nor from torch.save' if head else 'is empty')}.")


def _in_safetensors(file: Path, length: int) -> Iterator[Entry]:
    try:
        with file.open("rb") as stream:
            header = json.loads(stream.read(8 + length)[8:])
        tensors = {
            name: StoredTensor.contiguous(file, 8 + length + int(own["data_offsets"][0]), dtype, _shape(own["shape"]))
            for name, own in header.items()
            if name != "__metadata__" and (dtype := _SAFETENSORS.get(own["dtype"]))
        }
    except (ValueError, LookupError, TypeError):
        raise CheckpointError(f"{file} is damaged or cut short: its safetensors header cannot be read.") from None
    if any(tensor.end > file.stat().st_size for tensor in tensors.values()):
        raise CheckpointError(f"{file} is cut short: it lacks some of a tensor's values.")
    return (_named(name.split("."), "model", tensor) for name, tensor in tensors.items())


def _shape(sizes: list[Any]) -> tuple[int, ...]:
    if min(shape := tuple(map(int, sizes)), default=0) < 0:
        raise ValueError
    return shape


def _in_torch_file(file: Path, is_zip: bool) -> Iterator[Entry]:
    content, locate = read_torch_file(file, is_zip)
    keys = [key for key in _MODEL_KEYS if isinstance(content, dict) and isinstance(content.get(key), dict)][:1]
    found = [(path, locate(lazy), holder) for path, lazy, holder in _walk(content, (), None, set())]
    floats = [each for each in found if each[1].dtype.is_floating_point or each[1].dtype.is_complex]
    model = [
        _named(path[len(keys) :], "model", tensor)
        for path, tensor, optimizer in floats
        if optimizer is None and list(path[: len(keys)]) == keys
    ]
    yield from model
    optimizers = {id(optimizer): optimizer for *_, optimizer in floats if optimizer is not None}
    names = {key: _parameter_names(optimizer, model) for key, optimizer in optimizers.items()}
    for path, tensor, optimizer in floats:
        if optimizer is not None:
            later_file = [file.stem] if re.fullmatch(r"optimizer_\d+", file.stem) else []
            entry = _named([*later_file, *path], "optimizer", tensor)._replace(role=str(path[-1]))
            owner = names[id(optimizer)].get(path[-2]) if len(path) > 1 else None
            yield entry._replace(name=f"{entry.name} (of {owner})") if owner else entry
        elif list(path[: len(keys)]) != keys:
            yield _named(path, "other", tensor)


def _walk(value: Any, path: tuple[Any, ...], optimizer: Any, seen: set[int]) -> Iterator[tuple[Any, Lazy, Any]]:
    """Each tensor, with its path and the state dict of the optimizer that holds it, if one does."""
    if isinstance(value, Lazy):
        yield path, value, optimizer
    elif isinstance(value, dict | list | tuple) and id(value) not in seen and len(path) < _DEEPEST:
        seen.add(id(value))
        if isinstance(value, dict) and "state" in value and "param_groups" in value:
            optimizer = value
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*path, key if isinstance(key, str | int) else ""), optimizer, seen)


def _named(path: Any, part: Part, tensor: StoredTensor) -> Entry:
    words = [word for key in path for word in str(key).split(".") if word and word not in _UNNAMED]
    name = ".".join(words) or "tensor"
    return Entry(name, part, re.sub(r"\d+", "#", name), tensor)


def _parameter_names(optimizer: Mapping[str, Any], model: list[Entry]) -> dict[Any, str]:
    """An optimizer only numbers its parameters, in any order. Several of one shape cannot be told apart for sure."""
    weights = [entry for entry in model if not entry.name.endswith(("running_mean", "running_var"))]
    shapes = {
        key: next((each.shape for each in state.values() if isinstance(each, Lazy) and each.shape), ())
        for key, state in (optimizer["state"].items() if isinstance(optimizer["state"], dict) else ())
        if isinstance(state, dict)
    }
    is_one_group = isinstance(optimizer["param_groups"], list) and len(optimizer["param_groups"]) == 1
    alike = {key: [entry.name for entry in weights if entry.tensor.shape == shape] for key, shape in shapes.items()}
    certain = {key: names[0] for key, names in alike.items() if len(names) == 1}
    if is_one_group and shapes == {at: entry.tensor.shape for at, entry in enumerate(weights)}:
        likely = {at: f"{entry.name}, if the optimizer has the model's order" for at, entry in enumerate(weights)}
        return likely | certain
    return certain
