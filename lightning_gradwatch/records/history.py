"""Reading a history."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.records import schema
from lightning_gradwatch.records.curves import Curve, read_curves
from lightning_gradwatch.records.events import Incident, incident_from_json
from lightning_gradwatch.records.files import decoding, find_file, find_run, reading, run_in, run_name
from lightning_gradwatch.records.problems import HistoryError, import_extra
from lightning_gradwatch.records.row import Column, Layer, Row
from lightning_gradwatch.records.stats import STATS, source_of
from lightning_gradwatch.records.wording import counted, printable

if TYPE_CHECKING:
    import pandas

_ROWS_PER_READ = 32
_BLOBS_PER_READ = 512
_RECORDED_WHEN = {
    "act_dead": " It exists only for ReLU layers, and with 'act_grad' for layers that feed a functional ReLU.",
    "act_saturated": " It exists only for bounded activations, such as Tanh and Sigmoid.",
    "attn_logit_max": " It exists only for attention that gets a gradient, and not for other libraries' kernels.",
}


@pickled_by_name
class NotRecordedError(KeyError, ValueError):
    """The run did not record what was asked for. It is a bad key to a history and a bad value to a figure."""

    def __str__(self) -> str:
        return str(self.args[0])


@pickled_by_name
@dataclass(frozen=True)
class Series:
    """One statistic over a run.

    Attributes:
        steps: The measured steps, with their ``epochs``.
        layers: The layers that ever had this statistic, in the order in which they run.
        values: Steps by layers. An absent cell holds NaN.
        present: Steps by layers: whether the layer had a value at that step.
    """

    steps: np.ndarray
    epochs: np.ndarray
    layers: list[str]
    values: np.ndarray
    present: np.ndarray


@pickled_by_name
class History:
    """Every statistic of every measured step of a run, and its incidents.

    It holds no data and no open file. Each access reads the file, so it shows a running fit's latest step.

    Example::

        history = History.load("lightning_logs/version_0/gradwatch")
        history["grad_l2"].values
    """

    def __init__(self, file: Path | None = None, run: str | None = None) -> None:
        self._file = file
        self._run = run

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "History":
        """Open a history from its file, its folder, or any folder above that. Of several, it takes the newest.

        Raises:
            HistoryError: If it is missing, damaged, or of a newer format. The file is left untouched.
        """
        file = find_file(path)
        return cls(file, run_in(file))

    @property
    def path(self) -> Path | None:
        """The file, also after a later run has moved it aside. ``None`` if nothing was written."""
        return self._file if self._file is None or self._run is None else find_run(self._file, self._run)

    @property
    def stats(self) -> list[str]:
        """The names of the statistics that were recorded."""
        with reading(self.path) as db:
            stored = schema.names_in(db, "stats")
        others = [stat for stat in stored if stat not in STATS and not stat.startswith("_")]
        return [stat for stat in STATS if stat in stored] + others

    @property
    def incidents(self) -> list[Incident]:
        with reading(self.path) as db:
            rows = db.execute("SELECT data FROM incidents ORDER BY rowid").fetchall()
            return [incident_from_json(json.loads(data)) for (data,) in rows]

    @property
    def curves(self) -> dict[str, Curve]:
        """``"loss"``, ``"grad_l2"``, ``"lr"`` and ``"loss_scale"`` at every step, as far as the run has them.

        With several optimizers, the names take suffixes: ``"lr/opt0"``.
        """
        with reading(self.path) as db:
            return read_curves(db)

    @property
    def unchecked(self) -> dict[str, str]:
        """The kinds of finding that could not be judged in this run, each with the reason."""
        from lightning_gradwatch.diagnosis.diagnoser import diagnosis_of  # a run may have stored no diagnosis

        return diagnosis_of(self).unchecked

    def __repr__(self) -> str:
        try:
            extent = describe_extent(read_steps(self), len(read_layers(self)))
        except HistoryError as error:
            extent = str(error)
        return f"<History of {printable(run_name(self._file))}: {printable(extent)}>"

    def _repr_html_(self) -> str:
        from lightning_gradwatch.report.digest import as_card

        return as_card(self)

    def __contains__(self, stat: object) -> bool:
        return stat in self.stats

    def __iter__(self) -> Iterator[str]:
        return iter(self.stats)

    def __getitem__(self, stat: str) -> Series:
        if stat not in STATS and stat not in self.stats:
            raise NotRecordedError(f"{stat!r} is not a statistic. Choose from {', '.join(STATS)}.")
        with reading(self.path) as db:
            layers, ids = _layers(db)
            times = np.array(db.execute("SELECT step, epoch FROM steps ORDER BY step").fetchall(), int).reshape(-1, 2)
        values = np.full((len(times), len(ids)), np.nan)
        present = np.zeros(values.shape, bool)
        for steps, columns in _stretches(self, stat, times[:, 0]):
            at = times[:, 0].searchsorted(steps)
            values[at], present[at] = columns.values[:, ids], columns.present[:, ids]
        seen = present.any(axis=0)
        if not seen.any():
            raise NotRecordedError(_why_missing(stat, len(times)))
        if not seen.all():
            values, present = values.compress(seen, axis=1), present.compress(seen, axis=1)
        names = [layers[at].name for at in np.flatnonzero(seen)]
        return Series(times[:, 0], times[:, 1], names, values, present)

    def to_frame(self) -> "pandas.DataFrame":
        """The long form, with the columns ``step``, ``layer``, ``stat`` and ``value``. Absent cells have no row."""
        pandas = import_extra("pandas", "pandas")
        frames = []
        for stat in self.stats:
            series = self[stat]
            at, which = np.nonzero(series.present)
            layers = np.array(series.layers, object)[which]
            columns = {"step": series.steps[at], "layer": layers, "stat": stat, "value": series.values[at, which]}
            frames.append(pandas.DataFrame(columns))
        if not frames:
            return pandas.DataFrame(columns=["step", "layer", "stat", "value"])
        return pandas.concat(frames).sort_values("step", kind="stable", ignore_index=True)


def as_history(history: object) -> History:
    """People pass a path where a history is expected, and it can only mean one thing."""
    if isinstance(history, str | os.PathLike):
        return History.load(history)
    if not isinstance(history, History):
        got = type(history).__name__
        raise TypeError(f"`history` must be a History, such as `watch.history`, or its path, but got a {got}.")
    return history


def describe_extent(steps: Sequence[int], layer_count: int) -> str:
    span = f" ({steps[0]:,} to {steps[-1]:,})" if steps else ""
    return f"{counted(len(steps), 'measured step')}{span}, {counted(layer_count, 'layer')}"


def read_steps(history: History) -> list[int]:
    with reading(history.path) as db:
        return [step for (step,) in db.execute("SELECT step FROM steps ORDER BY step")]


def read_layers(history: History) -> tuple[Layer, ...]:
    with reading(history.path) as db:
        return _layers(db)[0]


def read_rows(
    history: History, stats: Sequence[str] = (), histograms: Sequence[str] = (), steps: Sequence[int] | None = None
) -> Iterator[Row]:
    """The rows one by one, with only what was asked for. No lock is held while the caller works on them."""
    steps = read_steps(history) if steps is None else steps
    for start in range(0, len(steps), _ROWS_PER_READ):
        with reading(history.path) as db:
            layers, ids = _layers(db)
            rows = [_row(db, step, layers, ids, stats, histograms) for step in steps[start : start + _ROWS_PER_READ]]
        yield from filter(None, rows)


def _stretches(history: History, stat: str, steps: np.ndarray) -> Iterator[tuple[list[int], Column]]:
    """A statistic at ``steps``, by layer id. A reader's lock keeps a running fit from writing, so each is short."""
    query = "SELECT step, data FROM stats WHERE stat = ? AND step BETWEEN ? AND ?"
    for start in range(0, len(steps), _BLOBS_PER_READ):
        wanted = steps[start : start + _BLOBS_PER_READ].tolist()
        with reading(file := history.path) as db:
            (layer_count,) = db.execute("SELECT count(*) FROM layers").fetchone()
            blobs = dict(db.execute(query, (stat, wanted[0], wanted[-1])))
        if stored := [step for step in wanted if step in blobs]:
            with decoding(file):
                columns = schema.unpack_columns([blobs[step] for step in stored], layer_count)
            yield stored, columns


def _layers(db: sqlite3.Connection) -> tuple[tuple[Layer, ...], np.ndarray]:
    """The layers in running order, and where each stands in a blob."""
    rows = db.execute("SELECT id, name, type, holds FROM layers ORDER BY position").fetchall()
    return tuple(Layer(*row[1:]) for row in rows), np.array([row[0] for row in rows], int)


def _row(
    db: sqlite3.Connection,
    step: int,
    layers: tuple[Layer, ...],
    ids: np.ndarray,
    stats: Sequence[str],
    histograms: Sequence[str],
) -> Row | None:
    def blobs(query: str, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        return ((name, data) for name in names for (data,) in db.execute(query, (name, step)).fetchall())

    found = db.execute("SELECT epoch, facts FROM steps WHERE step = ?", (step,)).fetchone()
    if found is None:  # a resumed run has just replaced it
        return None
    facts = json.loads(found[1])
    columns = blobs("SELECT data FROM stats WHERE stat = ? AND step = ?", stats)
    counts = blobs("SELECT data FROM histograms WHERE source = ? AND step = ?", histograms)
    return Row(
        step=step,
        epoch=found[0],
        layers=layers,
        stats={stat: schema.unpack_column(data, len(ids)).take(ids) for stat, data in columns},
        histograms={source: schema.unpack_histograms(data, len(ids))[ids] for source, data in counts},
        summary=facts["summary"],
        loss=facts["loss"],
        learning_rates=tuple(facts["learning_rates"]),
    )


def _why_missing(stat: str, step_count: int) -> str:
    if step_count == 0:
        return f"{stat!r} was not recorded, because no step was measured. `every_n_steps` above 0 measures steps."
    needed = f"It is recorded when `sources` includes {source_of(stat)!r}."
    return f"{stat!r} was not recorded. {needed}{_RECORDED_WHEN.get(stat, '')}"
