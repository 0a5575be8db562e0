import math
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_gradwatch import History, HistoryError
from lightning_gradwatch.history import bins, schema
from lightning_gradwatch.history.reader import read_layers, read_rows, read_steps
from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.stats import STATS
from lightning_gradwatch.history.store import Store
from tests.support.histories import history_of, row
from tests.support.runs import ROOT, Regressor, data, python, watched

SAMPLE = ROOT / "tests/samples/history-1.db"


@given(st.lists(st.one_of(st.none(), st.floats())), st.integers(0, 20))
def test_any_column_survives_its_blob(cells, added):
    present = np.array([cell is not None for cell in cells], bool)
    column = Column.where(present, np.array([cell or 0 for cell in cells], float))
    other = Column(np.ones(len(cells)), np.ones(len(cells), bool))
    _, blob, _ = schema.pack_columns(*Column.stacked([other, column, other], np.arange(len(cells))))
    restored = schema.unpack_column(blob, len(cells) + added)
    np.testing.assert_array_equal(restored.values, [*column.values, *[math.nan] * added])
    assert restored.present.tolist() == present.tolist() + [False] * added


def test_a_run_can_write_while_a_long_statistic_is_read(monkeypatch):
    store, unpack = Store(Path("run").absolute()), schema.unpack_columns
    store.append(*(row(step, ["a"], grad_l2=[step]) for step in range(1200)))
    history, last_steps = History.load("run"), []

    def unpack_while_training(*arguments):
        store.append(row(1200 + len(last_steps), ["new", "a"], grad_l2=[-1, -1]))
        last_steps.append(read_steps(history)[-1])
        return unpack(*arguments)

    monkeypatch.setattr(schema, "unpack_columns", unpack_while_training)
    series = history["grad_l2"]
    store.close()
    assert (series.layers, series.values[:, 0].tolist()) == (["a"], list(range(1200)))
    assert last_steps == [1200, 1201, 1202]


def test_layers_that_appear_move_and_vanish():
    history = history_of(
        [
            row(0, ["a", "b"], grad_l2=[1, math.nan]),
            row(1, ["c", "b", "a"], grad_l2=[3, 2, 1]),
            row(5, ["c"], act_l2=[7]),
        ]
    )
    series = history["grad_l2"]
    assert (series.steps.tolist(), series.layers, history.stats) == ([0, 1, 5], ["c", "b", "a"], ["grad_l2", "act_l2"])
    np.testing.assert_array_equal(series.values, [[math.nan, math.nan, 1], [3, 2, 1], [math.nan] * 3])
    assert series.present.astype(int).tolist() == [[0, 1, 1], [1, 1, 1], [0, 0, 0]]
    frame = history.to_frame()
    assert list(frame.columns) == ["step", "layer", "stat", "value"]
    assert frame.dropna().values.tolist()[::4] == [[0, "a", "grad_l2", 1], [5, "c", "act_l2", 7]]
    assert len(frame) == 6


def test_the_sample_of_format_1_opens_whole():
    history = History.load(SAMPLE)
    assert history.stats == [stat for stat in STATS if stat in history and stat != "act_saturated"]
    assert len(history.stats) == 31
    series = history["weight_l2"]
    assert (series.steps.tolist(), series.layers) == (list(range(6)), ["net.0", "net.1", "net.4"])
    assert series.values[0, 1] == pytest.approx(8**0.5)  # a BatchNorm starts as eight ones and eight zeros
    assert np.isnan(history["grad_l2"].values[3]).all()
    (incident,) = history.incidents
    assert (incident.step, incident.action, incident.origin.phase, incident.repro.name) == (
        3,
        "skipped",
        "input",
        "step_3",
    )
    assert [(layer.type, layer.holds) for layer in read_layers(history)][:2] == [
        ("Linear", "matrix"),
        ("BatchNorm1d", "vectors"),
    ]
    first = next(read_rows(history, histograms=["weight"]))
    assert (first.learning_rates, first.summary["gradwatch/skipped_steps"]) == ((0.001,), 0)
    assert first.loss > 0
    counts, edges = bins.occupied(first.histograms["weight"][1])
    assert (counts.tolist(), edges[2]) == ([8, 0, 8], 1.0)


def damaged(file):
    content = bytearray(SAMPLE.read_bytes())
    file.write_bytes(content[: len(content) // 2])


def newer(file):
    shutil.copy(SAMPLE, file)
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 99")


def foreign(file):
    with closing(sqlite3.connect(file)) as db:
        db.execute("CREATE TABLE other (x)")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (damaged, "is damaged"),
        (lambda file: file.write_text("step,loss\n" * 99), "is damaged"),
        (Path.touch, "is damaged"),
        (foreign, "not a GradWatch history"),
        (newer, "newer format 99.*Upgrade"),
    ],
)
def test_a_bad_file_gives_a_clear_error_and_is_left_untouched(make, message):
    make(file := Path("history.db"))
    before = file.read_bytes()
    with pytest.raises(HistoryError, match=message):
        History.load(".")["grad_l2"]
    assert (os.listdir(), file.read_bytes()) == (["history.db"], before)
    history_of([row(0, ["a"], grad_l2=[1])], ".")
    assert [kept.read_bytes() for kept in Path().glob("history.*.db")] == [before]


def test_a_missing_history_and_paths_as_people_type_them(monkeypatch, tmp_path):
    with pytest.raises(HistoryError, match="no such file or folder"):
        History.load("nowhere")
    with pytest.raises(HistoryError, match=r"There is no history\.db in"):
        History.load(".")
    assert os.listdir() == []
    monkeypatch.setenv("HOME", str(tmp_path))
    history_of([row(0, ["a"], grad_l2=[1])], "a b?#%20/gradwatch")
    for path in ("~/a b?#%20/gradwatch/", "a b?#%20", Path("a b?#%20/gradwatch/history.db")):
        assert History.load(path).stats == ["grad_l2"]


def test_asking_for_what_is_not_there_names_what_records_it(monkeypatch):
    history = watched(Regressor(), data(1), sources="grad").history
    with pytest.raises(KeyError, match="`sources` includes 'act'"):
        history["act_l2"]
    with pytest.raises(KeyError, match=r"not a statistic\. Choose from grad_l2"):
        history["grad"]
    with pytest.raises(KeyError, match="`every_n_steps`"):
        History()["grad_l2"]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r'pip install "lightning-gradwatch\[pandas\]"'):
        history.to_frame()


@pytest.mark.parametrize(("steps", "lets_go"), [(5, True), (5, False), (150, False)])
def test_a_reader_that_holds_on_costs_no_row(steps, lets_go):
    store = Store(Path("run").absolute())
    store.append(row(0, ["a"], grad_l2=[0]))
    with closing(sqlite3.connect(store.file)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM steps").fetchall()
        for step in range(1, steps):
            store.append(row(step, ["a"], grad_l2=[step]))
            assert len(store._waiting) < 64
        if lets_go:
            reader.rollback()
        store.close()
    assert History.load("run")["grad_l2"].values[:, 0].tolist() == list(range(steps))


KILLED = """
import os, signal, sys
from tests.support.runs import *

class Killer(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        assert len(watch.history.stats) > 20 if batch_idx else True  # it is readable while the run writes
        if batch_idx == 7:
            db = watch._fit._recorder._writer._store._db  # die inside a write that has already reached the file
            db.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM stats;")
            os.kill(os.getpid(), signal.SIGKILL)

watch = GradWatch(every_n_steps=1, dirpath="run")
fit(Regressor(), data(20), watch, Killer())
"""


def test_after_kill_9_every_finished_step_is_there():
    assert python("-c", KILLED).returncode == -signal.SIGKILL
    series = History.load("run")["grad_l2"]
    assert series.steps.tolist() == list(range(7))
    assert series.present.all()
    assert watched(Regressor(), data(1), dirpath="run").dirpath.name == "run"  # the lock died with its process


@pytest.mark.parametrize("layers", [260, 500])
def test_the_file_takes_at_most_ten_bytes_a_value(layers):
    names = [f"layer{index}" for index in range(layers)]
    history = history_of(row(step, names, **dict.fromkeys(STATS, np.ones(layers))) for step in range(60))
    assert history.path.stat().st_size / (60 * layers * len(STATS)) <= 10
