"""The ids and paths that a batch has for its rows. They go to loggers and reports, so free text is never one."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from os import PathLike
from typing import Any

from torch import Tensor

from lightning_gradwatch.model.nested import Path, children_of, spell_path

_ID_KEY = re.compile(r"(?i:(^|_)(ids?|idx|index|indices|u?uids?))$|[a-z]Ids?$")
_PATH_KEY = re.compile(r"(^|_)(file)?(path|file|filename|file_name|fname)s?$", re.IGNORECASE)
_FILE_OF_DATA = re.compile(
    r"[^\s@]+\.(jpe?g|png|bmp|gif|tiff?|webp|exr|dcm|nii|wav|flac|mp3|ogg|opus|mp4|avi|mov|mkv|webm|np[yz]|pth?|pkl"
    r"|h5|hdf5|nc|zarr|mat|csv|tsv|jsonl?|txt|xml|parquet|arrow|ply|obj|pdb|sdf|bin|gz|tar|zip)",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\s@]+")
# A path may have spaces in it, if its key says that it is one and it ends as a file's name does.
_FILE_NAME = re.compile(r"[^\n]+\.\w{1,5}")
_MOST_ROWS, _MOST_FIELDS, _LONGEST = 3, 3, 100
_DEEPEST, _MOST_CHILDREN = 3, 64


def quotes_of(batch: Any, size: int, rows: Sequence[int]) -> list[str]:
    """Such as ``batch['path'][5] is 'a.png'``."""
    fields = list(labels_in(batch, size))[:_MOST_FIELDS] if rows else []
    return [
        f"{spell_path('batch', (*path, row))} is {_shortened(values[row])}"
        for row in rows[:_MOST_ROWS]
        for path, values in fields
    ]


def labels_in(value: Any, size: int, path: Path = ()) -> Iterator[tuple[Path, Sequence[Any]]]:
    """The fields that have a path for each row, or a number or a word under a name such as ``image_id``."""
    key = str(path[-1]) if path else ""
    if isinstance(value, Tensor):
        if _ID_KEY.search(key) and value.shape == (size,) and not value.is_floating_point():
            yield path, value.tolist()
    elif isinstance(value, list | tuple) and len(value) == size and all(_is_label(key, item) for item in value):
        yield path, value
    elif len(path) < _DEEPEST and not (type(value) is list and len(value) > _MOST_CHILDREN):
        for name, child in islice(children_of(value, objects=True), _MOST_CHILDREN):
            yield from labels_in(child, size, (*path, name))


def _is_label(key: str, item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, PathLike) or (isinstance(item, int) and _ID_KEY.search(key) is not None)
    if _PATH_KEY.search(key):
        return bool(_WORD.fullmatch(item) or _FILE_NAME.fullmatch(item))
    return bool((_WORD if _ID_KEY.search(key) else _FILE_OF_DATA).fullmatch(item))


def _shortened(label: Any) -> str:
    text = repr(label if isinstance(label, int) else str(label))
    return text if len(text) <= _LONGEST else f"{text[:40]}...{text[43 - _LONGEST :]}"
