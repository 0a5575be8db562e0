"""Layers that a published model carries along without using them, such as BERT's pooler under a head of one's own."""

from collections import Counter
from collections.abc import Collection, Mapping

LIBRARIES = "libraries"
"""The topic of the note whose ``borders`` say where an installed library's modules begin (true) and end (false)."""

# More of a library's model than this is cut off by the way in which it is used, as adapters are by checkpointing.
_SPARE_SHARE = 0.2


def without_spare_layers(starved: Collection[str], fed: Collection[str], borders: Mapping[str, bool]) -> list[str]:
    """Those of the layers without a gradient that the user can do something about."""
    starved_in, fed_in = (Counter(_library_of(name, borders) for name in names) for names in (starved, fed))
    lenient = {part for part, count in starved_in.items() if count <= _SPARE_SHARE * (count + fed_in[part])} - {None}
    return [name for name in starved if _library_of(name, borders) not in lenient]


def _library_of(name: str, borders: Mapping[str, bool]) -> str | None:
    """The outermost module of a library around this layer, with none of the user's own in between."""
    while name and name not in borders:
        name = name.rpartition(".")[0]
    return name if borders.get(name) else None
