"""Format 1 of ``history.db``: its tables, and how arrays become blobs. docs/formats.md describes it for readers."""

import sqlite3
import zlib
from pathlib import Path

import numpy as np

from lightning_gradwatch.records.bins import BIN_COUNT
from lightning_gradwatch.records.problems import HistoryError
from lightning_gradwatch.records.row import Column

FILE_NAME = "history.db"
FORMAT = 1
APPLICATION_ID = 0x47726457  # "GrdW"

# Values are blobs because a REAL column turns NaN into NULL, and a row per value is 75 times slower to write.
# Small pages keep the unused tail of each blob's last page short.
SCHEMA = f"""
PRAGMA page_size = 1024;
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE run (id TEXT NOT NULL);
CREATE TABLE layers (id INTEGER PRIMARY KEY, position INTEGER NOT NULL, name TEXT NOT NULL, type TEXT, holds TEXT);
CREATE TABLE steps (step INTEGER PRIMARY KEY, epoch INTEGER NOT NULL, facts TEXT NOT NULL);
CREATE TABLE stats (stat TEXT NOT NULL, step INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (stat, step));
CREATE TABLE histograms (source TEXT NOT NULL, step INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (source, step));
CREATE TABLE incidents (step INTEGER NOT NULL, data TEXT NOT NULL);
COMMIT;
"""
STEP_TABLES = ("steps", "stats", "histograms", "incidents")

# A writer holds its lock for milliseconds, unless the disk is slow.
_READ_TIMEOUT_S = 30


def open_existing(file: Path) -> sqlite3.Connection:
    """Connect to a history without ever creating or changing one.

    The mode is not read-only, because SQLite must roll back the half-written step that a killed run can leave.
    """
    connection = sqlite3.connect(f"{file.absolute().as_uri()}?mode=rw", uri=True, timeout=_READ_TIMEOUT_S)
    try:
        if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise HistoryError(f"{file} is damaged, or is not a GradWatch history.")
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            raise HistoryError(
                f"{file} has the newer format {version}, and this version reads up to {FORMAT}. "
                "Upgrade lightning-gradwatch."
            )
    except BaseException:
        connection.close()
        raise
    return connection


def pack_column(column: Column) -> bytes:
    count = len(column.present).to_bytes(4, "little")
    return count + np.packbits(column.present).tobytes() + column.values[column.present].astype("<f8").tobytes()


def unpack_column(data: bytes, layer_count: int) -> Column:
    """Layers that were added after the blob was written are absent."""
    count = int.from_bytes(data[:4], "little")
    mask_bytes = (count + 7) // 8
    present = np.zeros(layer_count, bool)
    present[:count] = np.unpackbits(np.frombuffer(data, np.uint8, mask_bytes, 4), count=count)
    values = np.full(layer_count, np.nan)
    values[present] = np.frombuffer(data, "<f8", offset=4 + mask_bytes)
    return Column(values, present)


def pack_histograms(counts: np.ndarray) -> bytes:
    return zlib.compress(counts.astype("<f4").tobytes(), 1)


def unpack_histograms(data: bytes, layer_count: int) -> np.ndarray:
    counts = np.frombuffer(zlib.decompress(data), "<f4").reshape(-1, BIN_COUNT)
    return np.pad(counts, ((0, layer_count - len(counts)), (0, 0)))
