"""Format 3 of ``history.db``: its tables, and how arrays become blobs. docs/formats.md describes it for readers."""

import sqlite3
import zlib
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from lightning_gradwatch.history.bins import BIN_COUNT
from lightning_gradwatch.history.row import Column

FILE_NAME = "history.db"
FORMAT = 3
APPLICATION_ID = 0x47726457  # "GrdW"

_NEWER_TABLES = {
    "curves": "step INTEGER PRIMARY KEY, names TEXT NOT NULL, data BLOB NOT NULL",
    "notes": "step INTEGER NOT NULL, alone INTEGER NOT NULL, data TEXT NOT NULL",
    "diagnoses": "step INTEGER PRIMARY KEY, data TEXT NOT NULL",
    "spikes": "step INTEGER PRIMARY KEY, size REAL NOT NULL, data TEXT NOT NULL",
}
UPGRADE = (
    *(f"CREATE TABLE IF NOT EXISTS {table} ({columns})" for table, columns in _NEWER_TABLES.items()),
    f"PRAGMA user_version = {FORMAT}",
)
# Values are blobs because a REAL column turns NaN into NULL, and a row per value is 75 times slower to write.
# Small pages keep the unused tail of each blob's last page short.
SCHEMA = f"""
PRAGMA page_size = 1024;
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
CREATE TABLE run (id TEXT NOT NULL);
CREATE TABLE layers (id INTEGER PRIMARY KEY, position INTEGER NOT NULL, name TEXT NOT NULL, type TEXT, holds TEXT);
CREATE TABLE steps (step INTEGER PRIMARY KEY, epoch INTEGER NOT NULL, facts TEXT NOT NULL);
CREATE TABLE stats (stat TEXT NOT NULL, step INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (stat, step));
CREATE TABLE histograms (source TEXT NOT NULL, step INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (source, step));
CREATE TABLE incidents (step INTEGER NOT NULL, data TEXT NOT NULL);
{"; ".join(UPGRADE)};
COMMIT;
"""
STEP_TABLES = ("steps", "incidents", "curves", "notes", "diagnoses", "spikes")
NAMED_TABLES = {"stats": "stat", "histograms": "source"}
"""The tables whose key is a name and then the step."""


def stand_in_for_newer_tables(db: sqlite3.Connection) -> None:
    """Give an older file empty tables in memory, so that a reader needs one set of queries and changes nothing."""
    stored = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    for table in _NEWER_TABLES.keys() - stored:
        db.execute(f"CREATE TEMP TABLE {table} ({_NEWER_TABLES[table]})")


def names_in(db: sqlite3.Connection, table: str) -> list[str]:
    """One look into the index for each name: SELECT DISTINCT would walk all of it."""
    column, names = NAMED_TABLES[table], [""]
    while name := db.execute(f"SELECT min({column}) FROM {table} WHERE {column} > ?", names[-1:]).fetchone()[0]:
        names.append(name)
    return names[1:]


def pack_columns(values: np.ndarray, present: np.ndarray) -> list[bytes]:
    """One blob for each row of two arrays of statistics by layers."""
    count, data = present.shape[1].to_bytes(4, "little"), values[present].astype("<f8").tobytes()
    ends = (8 * present.sum(1).cumsum()).tolist()
    blobs = zip(np.packbits(present, 1), [0, *ends], ends, strict=False)
    return [count + mask.tobytes() + data[start:end] for mask, start, end in blobs]


def unpack_column(data: bytes, layer_count: int) -> Column:
    """Layers that were added after the blob was written are absent."""
    count = int.from_bytes(data[:4], "little")
    mask_bytes = (count + 7) // 8
    present = np.zeros(layer_count, bool)
    present[:count] = np.unpackbits(np.frombuffer(data, np.uint8, mask_bytes, 4), count=count)
    values = np.full(layer_count, np.nan)
    values[present] = np.frombuffer(data, "<f8", offset=4 + mask_bytes)
    return Column(values, present)


def unpack_columns(blobs: Iterable[bytes], layer_count: int) -> Column:
    """Steps by layers. Neighbours that have the same layers are unpacked at once."""

    def head(data: bytes) -> bytes:
        return data[: 4 + (int.from_bytes(data[:4], "little") + 7) // 8]

    values, present = [], []
    for start, group in groupby(blobs, head):
        alike = list(group)
        mask = unpack_column(alike[0], layer_count).present
        stored = np.frombuffer(b"".join([data[len(start) :] for data in alike]), "<f8")
        values.append(np.full((len(alike), layer_count), np.nan))
        values[-1][:, mask] = stored.reshape(len(alike), mask.sum())
        present.append(np.broadcast_to(mask, values[-1].shape))
    return Column(np.concatenate(values), np.concatenate(present))


def pack_histograms(counts: np.ndarray) -> bytes:
    return zlib.compress(counts.astype("<f4").tobytes(), 1)


def unpack_histograms(data: bytes, layer_count: int) -> np.ndarray:
    counts = np.frombuffer(zlib.decompress(data), "<f4").reshape(-1, BIN_COUNT)
    return np.pad(counts, ((0, layer_count - len(counts)), (0, 0)))
