"""The numbers that are kept of every step, and the chunks in which they are stored."""

import json
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.history.stats import SUMMARY
from lightning_gradwatch.pickles import pickled_by_name

Point = tuple[int, Mapping[str, float]]


@pickled_by_name
@dataclass(frozen=True)
class Curve:
    """One number over a run.

    Attributes:
        steps: The steps that have it.
        values: Its value at each of them. A NaN is a real NaN.
    """

    steps: np.ndarray
    values: np.ndarray


class Chunk(NamedTuple):
    """A stretch of steps. ``values`` and ``present`` are names by steps."""

    names: list[str]
    steps: np.ndarray
    values: np.ndarray
    present: np.ndarray

    @classmethod
    def of(cls, points: Sequence[Point]) -> "Chunk":
        names = list(dict.fromkeys(name for _, point in points for name in point))
        values = np.array([[point.get(name, 0.0) for _, point in points] for name in names], float)
        present = np.array([[name in point for _, point in points] for name in names], bool)
        return cls(names, np.array([step for step, _ in points], int), values, present)

    @classmethod
    def unpack(cls, step: int, names: str, data: bytes) -> "Chunk":
        known = json.loads(names)
        planes = np.frombuffer(zlib.decompress(data), np.uint8).reshape(8 + 9 * len(known), -1)
        words = np.ascontiguousarray(planes[: 8 + 8 * len(known)].T)
        steps = step + words.view("<i8")[:, 0].cumsum()
        return cls(known, steps, words.view("<f8")[:, 1:].T, planes[8 + 8 * len(known) :].astype(bool))

    def pack(self) -> tuple[int, str, bytes]:
        """Like bytes of neighbouring steps stand together, so that a steady rate and unused digits compress away."""
        gaps = np.diff(self.steps, prepend=self.steps[0]).astype("<i8")
        words = np.ascontiguousarray(np.column_stack([gaps, self.values.T.astype("<f8").view("<i8")]))
        data = words.view(np.uint8).T.tobytes() + self.present.tobytes()
        return int(self.steps[0]), json.dumps(self.names), zlib.compress(data, 1)

    def points(self, chosen: np.ndarray) -> Iterator[tuple[int, dict[str, float]]]:
        columns = self.steps[chosen].tolist(), self.values.T[chosen].tolist(), self.present.T[chosen].tolist()
        for step, values, present in zip(*columns, strict=True):
            yield step, {name: value for name, value, has in zip(self.names, values, present, strict=True) if has}


def read_chunks(db: sqlite3.Connection) -> list[Chunk]:
    return [Chunk.unpack(*stored) for stored in db.execute("SELECT step, names, data FROM curves ORDER BY step")]


def read_curves(db: sqlite3.Connection) -> dict[str, Curve]:
    """Steps from before format 2 have what their measured steps recorded."""
    chunks = read_chunks(db)
    older = "SELECT step, facts FROM steps WHERE step < coalesce((SELECT min(step) FROM curves), step + 1)"
    if points := [(step, point) for step, facts in db.execute(older) if (point := _point(json.loads(facts)))]:
        chunks.insert(0, Chunk.of(points))
    parts: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for chunk in chunks:
        for name, values, present in zip(chunk.names, chunk.values, chunk.present, strict=True):
            if not name.startswith("_") and present.any():
                parts.setdefault(name, []).append((chunk.steps[present], values[present]))
    return {name: Curve(*map(np.concatenate, zip(*pieces, strict=True))) for name, pieces in parts.items()}


def _point(facts: dict) -> dict[str, float]:
    point = {} if facts["loss"] is None else {"loss": facts["loss"]}
    for key, value in facts["summary"].items():
        if (name := key.removeprefix(SUMMARY)).partition("/")[0] in ("grad_l2", "loss_scale"):
            point[name] = value
    # The rates are listed by group, which tells nothing of where a second optimizer's begin.
    if facts["learning_rates"] and not any("/opt" in key for key in facts["summary"]):
        point["lr"] = facts["learning_rates"][0]
    return point
