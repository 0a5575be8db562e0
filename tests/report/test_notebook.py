"""The short forms that a notebook and a prompt show."""

from pathlib import Path

import pytest

from lightning_gradwatch import Finding, GradWatch, GradWatchWarning
from lightning_gradwatch.history.files import run_name
from tests.support.histories import history_of, incident, row
from tests.support.runs import Regressor, data, watched


def test_a_watch_before_and_after_its_run():
    assert repr(GradWatch()) == "<GradWatch: 0 findings, 0 incidents>"
    assert "It has no history." in GradWatch()._repr_html_()
    with pytest.warns(GradWatchWarning):
        watch = watched(Regressor(), data(bad=[3]), on_nonfinite="skip", dirpath="baseline")
    assert repr(watch) == "<GradWatch: 0 findings, 1 incident, in baseline>"
    assert repr(watch.history) == "<History of baseline: 6 measured steps (0 to 5), 5 layers>"
    assert "was skipped for non-finite" in watch._repr_html_()


def test_an_incident_and_a_finding_are_one_line_and_a_card():
    bad = incident(3, message="x < y")
    found = Finding(kind="dead_units", layers=("a",), step=5, message="x < y")
    assert repr([bad, found]) == "[<Incident: nonfinite at step 3, skipped>, <Finding: dead_units from step 5>]"
    assert all("x &lt; y" in each._repr_html_() and str(each) == "x < y" for each in (bad, found))


def test_markup_stays_text_and_a_lost_file_still_has_a_repr():
    history = history_of([row(0, ["a"], grad_l2=[1]), incident(0, message="<script>")], "<i>")
    assert "<script>" not in history._repr_html_()
    assert "&lt;i&gt;: 1 measured step" in history._repr_html_()
    history.path.unlink()
    assert "no longer at" in repr(history)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("/logs/baseline/version_3/gradwatch/history.db", "baseline/version_3"),
        ("/project/gradwatch/version_0/history.db", "gradwatch/version_0"),
        ("/runs/big/run_1/history.db", "big/run_1"),
        ("/runs/big/history.0a1b.db", "big/history.0a1b.db"),
        ("/history.db", "history.db"),
    ],
)
def test_the_name_of_a_run(file, name):
    assert run_name(Path(file)) == name
