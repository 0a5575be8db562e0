"""Finds the repeated blocks of a network from the names of its layers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_gradwatch.history.row import Layer


class Stack(NamedTuple):
    """Blocks that repeat, and the roles that layers have in them.

    Attributes:
        name: What the blocks' names share, such as ``"model.layers.*"``.
        cells: By block and role: the place of the layer in the list that was given, or -1.
    """

    name: str
    blocks: list[str]
    roles: list[str]
    cells: list[list[int]]


class _Split(NamedTuple):
    stack: str
    block: str
    role: str


def find_stacks(layers: Sequence[Layer]) -> list[Stack]:
    """In running order. A layer that is itself the numbered part, as in a ``Sequential``, has its type as its role."""
    splits = [list(_splits(layer.name)) for layer in layers]
    sizes = Counter(stack for stack, _ in {split[:2] for options in splits for split in options})
    members: dict[str, list[tuple[int, _Split]]] = defaultdict(list)
    for at, options in enumerate(splits):
        if split := next((option for option in options if sizes[option.stack] > 1), None):
            members[split.stack].append((at, split))
    stacks = [_arranged(name, found, layers) for name, found in members.items()]
    return [stack for stack in stacks if len(stack.blocks) > 1]


def _splits(name: str) -> Iterator[_Split]:
    """The ways to read a name as a block and a role: first at an index, then at a part such as ``block3``."""
    parts = name.split(".")
    numbered = [at for at, part in enumerate(parts) if part[-1:].isdecimal()]
    for at in sorted(numbered, key=lambda at: (at == len(parts) - 1, not parts[at].isdecimal())):
        block = ".".join(parts[: at + 1])
        yield _Split(re.sub(r"\d+(?=\.|$)", "*", block), block, ".".join(parts[at + 1 :]))


def _arranged(name: str, members: list[tuple[int, _Split]], layers: Sequence[Layer]) -> Stack:
    rows: dict[str, dict[str, int]] = {}
    bare: list[dict[str, int]] = []
    for at, (_, block, role) in members:
        if role:
            rows.setdefault(block, {})[role] = at
            continue
        if not bare or layers[at].type in bare[-1]:  # a type that comes again begins the next block
            bare.append(rows.setdefault(block, {}))
        bare[-1][layers[at].type] = at
    roles = list(dict.fromkeys(role for row in rows.values() for role in row))
    return Stack(name, list(rows), roles, [[row.get(role, -1) for role in roles] for row in rows.values()])
