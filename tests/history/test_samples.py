"""The committed samples. Those of format 1 are tested beside the code that reads them."""

import json
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from lightning_gradwatch import History, diagnose, reproduce
from lightning_gradwatch.history.reader import Moment
from lightning_gradwatch.history.store import Store
from tests.samples.make_samples import MAKERS, SAMPLES
from tests.support.runs import ROOT, Regressor, python

HISTORY = SAMPLES / "history-2.db"


def test_each_current_format_has_its_sample():
    assert [name for name in MAKERS if not (SAMPLES / name).exists()] == []


def test_a_history_opens_whole():
    history = History.load(HISTORY)
    weights = history["weight_l2"]
    assert (weights.steps.tolist(), weights.layers) == ([0, *range(9, 60, 10)], ["net.0", "net.1", "net.4"])
    assert weights.values[0, 1] == pytest.approx(8**0.5)  # a BatchNorm starts as eight ones and eight zeros
    loss, rate = history.curves["loss"], history.curves["lr"]
    assert (loss.steps.tolist(), np.flatnonzero(np.isnan(loss.values)).tolist()) == (list(range(60)), [3])
    assert set(rate.values) == {0.001}
    (incident,) = history.incidents
    assert (incident.step, incident.action, incident.origin.phase, incident.samples) == (3, "skipped", "input", (26,))
    assert ("not_in_optimizer", ("net.0",)) in [(finding.kind, finding.layers) for finding in diagnose(history)]
    assert history.unchecked == {}


def test_a_history_resumes():
    old, store = History.load(HISTORY), Store(Path("resumed").absolute(), HISTORY, 50)
    store.append(Moment(50, {"loss": 0.5}))
    store.close()
    new = History.load("resumed")
    np.testing.assert_array_equal(new.curves["loss"].values, [*old.curves["loss"].values[:50], 0.5])
    assert new.incidents == old.incidents


def test_the_curves_can_be_read_as_the_docs_say():
    with closing(sqlite3.connect(f"{HISTORY.as_uri()}?mode=ro", uri=True)) as db:
        first, names, data = db.execute("SELECT * FROM curves ORDER BY step DESC").fetchone()
    names = json.loads(names)
    planes = np.frombuffer(zlib.decompress(data), np.uint8).reshape(8 + 9 * len(names), -1)
    at = names.index("loss")
    steps = first + planes[:8].T.copy().view("<i8").cumsum()
    values = planes[8 + 8 * at : 16 + 8 * at].T.copy().view("<f8")[:, 0]
    assert planes[8 + 8 * len(names) + at].all()
    assert (steps[-1], values.tolist()) == (59, History.load(HISTORY).curves["loss"].values[steps].tolist())


@pytest.mark.parametrize("name", ["repro-2", "repro-2-loop"])
def test_a_reproduction_reproduces(name):
    origin = reproduce(SAMPLES / name, Regressor())
    assert origin.phase == "input"
    assert origin.reason == "batch[0] held NaN (1 of 48 values, first at row 2, index [2, 1])"


def test_format_3_has_spikes_terms_and_clipping_and_the_older_ones_have_none():
    history = History.load(SAMPLES / "history-3.db")
    (spike,) = (spike for spike in history.spikes if spike.loss > 100)
    assert (spike.step, spike.samples) == (40, tuple(range(320, 328)))
    assert history["term_cosine"].layers == ["fit", "decay"]
    assert history.curves["clipped_share"].steps.tolist() == [0, *range(9, 60, 10)]
    assert [History.load(SAMPLES / f"history-{version}.db").spikes for version in (1, 2)] == [[], []]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_history_is_diagnosed_and_drawn_without_torch(version):
    """The first format stores no diagnosis, and the rules of the set-up import torch."""
    program = f"""if True:
        import sys
        from lightning_gradwatch import History, plot, write_report

        history = History.load({str(ROOT / f"tests/samples/history-{version}.db")!r})
        write_report(history, "report.html")
        plot.overview(history)
        print("torch" in sys.modules)
    """
    result = python("-c", program)
    assert result.stdout == "False\n", result.stderr
