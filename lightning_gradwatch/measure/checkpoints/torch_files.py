"""Reads what ``torch.save`` wrote. Nothing that the file names is imported or called."""

import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from lightning_gradwatch.measure.checkpoints.stored import CheckpointError, StoredTensor

_STORAGES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Bool": torch.bool},
}
_MAGIC = 0x1950A86A20F9469CFC6C
"""What the format from before torch 1.6 begins with."""


class Inert(dict[Any, Any]):
    """Stands in for any object. It keeps what it is given as its items, and does nothing."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        made = super().__new__(cls)
        made.update({("argument", at): argument for at, argument in enumerate(args)})
        return made

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype


class Lazy(NamedTuple):
    """A tensor whose place in the file is not known until the pickle has been read."""

    storage: _Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Each callable is made anew, so that a pickle can set nothing on one that lasts."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.storages: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "torch":
            if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            if name.endswith("Storage"):
                return _STORAGES.get(name.removesuffix("Storage"), torch.uint8)
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
                return lambda *arguments: _lazy(*arguments)
            if name.startswith("_rebuild_parameter"):
                return lambda tensor, *_: tensor
            if name == "_rebuild_from_type_v2":
                return lambda rebuild, _, arguments, __: rebuild(*arguments)
        return type(name, (Inert,), {})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":
            return type("Module", (Inert,), {})
        self.storages[saved[2]] = saved[1]
        return _Storage(saved[2], saved[1])


def _lazy(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Lazy:
    dtype = next((each for each in rest if isinstance(each, torch.dtype)), storage.dtype)
    numbers = [int(number) for number in (offset, *shape, *strides)]
    if min(numbers) < 0 or len(shape) != len(strides):
        raise ValueError("a tensor has an impossible shape")
    return Lazy(storage, dtype, numbers[0], tuple(numbers[1 : 1 + len(shape)]), tuple(numbers[1 + len(shape) :]))


def read_torch_file(file: Path, is_zip: bool) -> tuple[Any, Callable[[Lazy], StoredTensor]]:
    """Its content with a ``Lazy`` for each tensor, and the way from that to the values."""
    try:
        content, places = (_of_a_zip if is_zip else _of_the_old_format)(file)
    except CheckpointError:
        raise
    except (zipfile.BadZipFile, struct.error, EOFError) as error:
        raise CheckpointError(f"{file} is damaged or cut short, as by a run that was killed while it saved.") from error
    except Exception as error:  # a pickle can fail in any way
        raise CheckpointError(f"{file} is damaged: its index cannot be read ({type(error).__name__}).") from error

    def locate(lazy: Lazy) -> StoredTensor:
        start, length = places.get(lazy.storage.key, (0, -1))
        tensor = StoredTensor(file, start + lazy.offset * lazy.dtype.itemsize, lazy.dtype, lazy.shape, lazy.strides)
        if tensor.size and tensor.end > start + length:
            raise CheckpointError(f"{file} is damaged or cut short: it lacks some of a tensor's values.")
        return tensor

    return content, locate


def _of_a_zip(file: Path) -> tuple[Any, dict[str, tuple[int, int]]]:
    with zipfile.ZipFile(file) as archive, file.open("rb") as stream:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in entries:
            raise CheckpointError(f"{file} is a zip archive, but not one that torch.save wrote.")
        places = {}
        for name, entry in entries.items():
            if name.startswith("data/"):
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise CheckpointError(f"{file} has been zipped anew with compression, which torch.save never uses.")
                stream.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                places[name.removeprefix("data/")] = start, entry.file_size
        return _Unpickler(io.BytesIO(archive.read(entries["data.pkl"]))).load(), places


def _of_the_old_format(file: Path) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Five pickles, and then each storage behind its number of values."""
    with file.open("rb") as stream:
        if _Unpickler(stream).load() != _MAGIC:
            raise CheckpointError(f"{file} is a pickle, but not one that torch.save wrote.")
        for _ in ("protocol", "system"):
            _Unpickler(stream).load()
        content, places = (reader := _Unpickler(stream)).load(), {}
        for key in _Unpickler(stream).load():
            length = struct.unpack("<q", stream.read(8))[0] * reader.storages[key].itemsize
            places[key] = stream.tell(), min(length, file.stat().st_size - stream.tell())
            stream.seek(length, io.SEEK_CUR)
        return content, places
