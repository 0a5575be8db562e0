"""Curves, notes and the stored diagnosis."""

import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_gradwatch import Finding, History
from lightning_gradwatch.history.curves import Chunk
from lightning_gradwatch.history.reader import Diagnosis, Moment, read_diagnosis, read_timeline
from lightning_gradwatch.history.row import Note
from lightning_gradwatch.history.store import Diagnosed, LoneNote, Store
from tests.support.histories import history_of, row
from tests.support.runs import ROOT

FORMAT_1 = ROOT / "tests/samples/history-1.db"


def moments(steps, every=10):
    for step in steps:
        yield Moment(step, {"loss": step / 7}, row=None if step % every else row(step, ["a"], grad_l2=[step]))


def resumed(history, first_step, records, folder):
    store = Store(Path(folder).absolute(), history.path, first_step)
    store.append(*records)
    store.close()
    return History.load(folder)


@given(
    st.dictionaries(st.integers(0, 2**40), st.dictionaries(st.text(max_size=2), st.floats(), min_size=1), min_size=1)
)
def test_any_points_survive_their_chunk(points):
    chunk = Chunk.unpack(*Chunk.of(sorted(points.items())).pack())
    np.testing.assert_equal(dict(chunk.points(chunk.steps >= 0)), points)


def test_curves_take_a_few_bytes_a_step_and_no_write_of_their_own():
    store, random = Store(Path("run").absolute()), np.random.default_rng(0)
    losses, norms = random.lognormal(size=(2, 3000))
    losses = losses.astype(np.float32).tolist()
    commits = lambda: int.from_bytes(store.file.read_bytes()[24:28], "big")  # noqa: E731 - SQLite's change counter
    before = commits()
    for moment in moments(range(3000), every=50):
        curves = {"loss": losses[moment.step], "grad_l2": norms[moment.step], "lr": 3e-4, "_hidden": 1}
        store.append(moment._replace(curves=curves))
    assert commits() - before == 60
    store.close()
    curves = History.load("run").curves
    assert list(curves) == ["loss", "grad_l2", "lr"]
    assert (curves["loss"].steps.tolist(), curves["loss"].values.tolist()) == (list(range(3000)), losses)
    assert curves["grad_l2"].values.tolist() == norms.tolist()
    with closing(sqlite3.connect(store.file)) as db:
        assert db.execute("SELECT sum(length(data) + length(names)) FROM curves").fetchone()[0] / 3000 < 14


def test_a_run_comes_back_in_the_live_order():
    incident = History.load(FORMAT_1).incidents[0]
    early, own, late = (Note(topic, 0, {"share": [0.5]}) for topic in ("early", "own", "late"))
    live = [
        Moment(-1, {}, (early,)),
        Moment(0, {"loss": 1.0}, (own, own), row(0, ["a"], grad_l2=[1])),
        Moment(0, {}, (late,)),
        Moment(3, {"lr/opt1": math.inf}, incident=incident),
        Moment(3, {}, incident=incident),
    ]
    history = history_of([LoneNote(-1, early), live[1], LoneNote(0, late), *live[3:]])
    assert list(read_timeline(history, ["grad_l2"])) == live


def test_a_bounded_reading_keeps_both_ends_and_every_note():
    history = history_of([*moments(range(2000)), LoneNote(777, Note("validation", 777, {}))])
    read = list(read_timeline(history, most_rows=8))
    assert [each.step for each in read if each.row] == [0, 10, 20, 990, 1960, 1970, 1980, 1990]
    assert [each.step for each in read if each.curves] == [*range(80), 990, *range(1920, 2000)]
    assert [each.step for each in read if each.notes] == [777]


def test_a_resume_drops_what_came_after_its_checkpoint():
    finding = Finding(kind="dead_units", layers=("a",), step=3, message="Dead.", file="train.py", line=7)
    first, second = Diagnosis([], {"dead_units": "too few steps"}), Diagnosis([finding], {})
    history = history_of([Diagnosed(5, first), *moments(range(700)), Diagnosed(600, second)])
    assert read_diagnosis(history) == second
    later = resumed(history, 305, moments(range(305, 320)), "later")
    assert later.curves["loss"].steps.tolist() == list(range(320))
    assert later["grad_l2"].steps.tolist() == list(range(0, 320, 10))
    assert read_diagnosis(later) == first
    assert read_diagnosis(resumed(history, 700, [Diagnosed(700, None)], "undiagnosed")) is None


def test_format_1_is_read_untouched_and_resumes_whole():
    shutil.copy(FORMAT_1, "history.db")
    old = History.load(".")
    values, incidents, losses = old["weight_l2"].values, old.incidents, old.curves["loss"].values
    assert (list(old.curves), read_diagnosis(old)) == (["loss", "grad_l2", "lr"], None)
    assert [(each.step, each.curves) for each in read_timeline(old)] == [(step, {}) for step in range(6)]
    assert Path("history.db").read_bytes() == FORMAT_1.read_bytes()
    for folder in ("elsewhere", "."):
        new = resumed(old, 5, moments([5, 6]), folder)
        np.testing.assert_array_equal(new["weight_l2"].values, values[:5])
        np.testing.assert_array_equal(new.curves["loss"].values, [*losses[:5], 5 / 7, 6 / 7])
        assert new.incidents == incidents
