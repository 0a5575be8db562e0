"""The report, driven in a real browser at the widths of a desktop and a phone."""

from pathlib import Path

import numpy as np
import pytest

from lightning_gradwatch import History, write_report
from lightning_gradwatch.history.stats import STATS
from tests.support.histories import diagnosed, history_of, incident, row
from tests.support.pages import HEATMAP, blocks_run, drag, hover, labels, place, share_of_alarm, steps_in_sight, visit
from tests.support.runs import ROOT

pytestmark = pytest.mark.xdist_group("browser")

HOSTILE = "</script><b onclick='x'>\"&amp;"


def test_the_verdict_comes_first_and_names_stay_text(page):
    rows = [row(step, ["a", HOSTILE, "c"], grad_l2=[20, 0.125, 3], act_rms=[0, np.nan, 1]) for step in range(9)]
    events = [incident(4, message=f"return {HOSTILE}x", samples=(7,)), diagnosed(8, target_leak=HOSTILE)]
    visit(page, history_of([*rows, *events], "<i>run"))
    assert page.title() == "<i>run · GradWatch"
    assert page.inner_text("body").startswith("Step 4 was skipped for non-finite values, on sample 7.\n")
    assert page.inner_text("#verdict pre") == f"return {HOSTILE}x"
    assert page.text_content("#unchecked li") == f"target_leak: {HOSTILE}."
    assert "sample 7 failed once" in page.inner_text("#samples")
    assert labels(page) == ["a", HOSTILE, "c"]
    assert hover(page, HEATMAP, 4) == f"{HOSTILE} (Linear)\ngrad_l2 at step 4: 0.125"
    assert hover(page, HEATMAP, 4, -0.06) == "Step 4: non-finite values, skipped"
    page.select_option("#stat", "act_rms")
    assert hover(page, HEATMAP, 4).endswith("act_rms at step 4: not finite")

    names = page.locator("tbody tr:visible td:nth-child(2)")
    page.click("th >> text=grad_l2")
    assert names.all_text_contents() == [HOSTILE, "c", "a"]
    page.click("th >> text=grad_l2")
    assert names.all_text_contents() == ["a", "c", HOSTILE]
    page.fill("#find", "SCRIPT")
    page.press("#find", "Enter")
    assert names.all_text_contents() == labels(page) == [HOSTILE]
    assert page.inner_text("#layer h2").startswith(f"{HOSTILE} (Linear)")
    assert page.locator("b[onclick], h1 i, strong i").count() == 0


def test_the_zoom_is_shared_and_survives_a_new_statistic_and_back(page):
    visit(page, blocks_run(range(100)))
    drag(page, place(page, HEATMAP, 20), place(page, HEATMAP, 60))
    assert steps_in_sight(page) == {(19.5, 60.5)}
    assert hover(page, "#curves canvas", 50) == "loss at step 50: 8"
    page.select_option("#stat", "act_mean")
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#stat"), steps_in_sight(page)) == ("act_mean", {(19.5, 60.5)})
    assert hover(page, HEATMAP, 30).endswith("act_mean at step 30: -30")
    page.click("#reset")
    assert steps_in_sight(page) == {(-0.5, 99.5)}


def test_blocks_fold_and_a_layer_opens_beside_its_siblings(page):
    visit(page, blocks_run(range(9), diagnosed(8, [("dead_units", ("h.1.mlp",))])))
    page.select_option("#view", "blocks")
    assert page.locator(".stack figcaption").all_text_contents() == ["", "attn", "mlp"]
    page.mouse.click(*place(page, ".stack figure:last-child canvas", 4, 0.6))
    assert page.inner_text("#layer h2").startswith("h.2.mlp")
    page.click("#layer .chips >> text=3")
    assert page.inner_text("#layer h2").startswith("h.3.mlp")
    assert page.locator("#layer .chips button").count() == 4
    page.click("text=Close")
    assert page.is_hidden("#layer")
    page.select_option("#view", "layers")
    page.click("text=Show its layers")
    assert labels(page) == ["h.1.mlp"]


def test_the_histograms_of_a_stored_run(page):
    visit(page, History.load(ROOT / "tests/samples/history-1.db"))
    page.click("td >> text=net.4")
    assert page.locator("#layer .multiples").count() == 4
    assert page.locator("#layer .multiples figcaption").all_text_contents()[:2] == ["net.0", "net.4"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_an_empty_run(page):
    visit(page, History())
    assert "0 measured steps" in page.inner_text("body")
    assert page.is_hidden("#explorer")


def test_four_bad_steps_are_thin_lines(page):
    bad = (50, 150, 250, 350)
    visit(page, history_of(row(s, ["a"], grad_l2=[np.nan if s in bad else 1]) for s in range(0, 401, 50)))
    assert 0 < share_of_alarm(page) < 0.07
    assert hover(page, HEATMAP, 150).endswith("step 150: not finite")
    assert hover(page, HEATMAP, 135).endswith("step 100: 1")


@pytest.mark.heavy
def test_a_long_run_keeps_its_spike_and_names_its_row(page):
    names = [f"blocks.{index}.linear" for index in range(500)]
    spike = np.where(np.arange(500) == 333, 1e4, 1)
    visit(page, history_of(row(s, names, grad_l2=spike if s == 7777 else np.ones(500)) for s in range(10_000)))
    assert "blocks.333.linear" in labels(page)
    assert len(labels(page)) < 60
    drag(page, place(page, HEATMAP, 7000, 0.64), place(page, HEATMAP, 8500, 0.7))
    first = names.index(labels(page)[0])
    assert labels(page) == names[first : first + len(labels(page))]
    page.fill("#find", "333")
    page.goto(f"{page.url}&from=7750&to=7800")
    page.wait_for_function("document.querySelector('.timed').chart.view.steps[0] > 7700")  # the event comes later
    assert hover(page, HEATMAP, 7777).endswith(": 1e4")


@pytest.mark.heavy
def test_2000_incidents(page):
    rows = [row(step, ["a"], grad_l2=[np.nan if step % 10 == 0 else 1]) for step in range(20_000)]
    visit(page, history_of(rows + [incident(step) for step in range(0, 20_000, 10)]))
    assert page.inner_text("h1").startswith("2,000 steps from 0 to 19990 were skipped")
    assert page.locator("#incidents details").count() == 200
    page.goto(f"{page.url}#from=0&to=100")
    assert share_of_alarm(page) == pytest.approx(0.1, abs=0.04)
    page.mouse.click(*place(page, HEATMAP, 50, -0.2))
    assert page.inner_text("#incidents details[open] pre") == "Bad step 50."


@pytest.mark.heavy
def test_the_size_is_bounded():
    """700 steps already give the most columns that any longer run gets. The benchmark has 10,000."""
    names = [f"model.encoder.layers.{index}.attention.output" for index in range(500)]
    history = history_of(row(step, names, **dict.fromkeys(STATS, np.ones(500))) for step in range(700))
    assert write_report(history, Path("report.html")).stat().st_size < 12e6


def test_spikes_terms_and_clipping(page):
    visit(page, History.load(ROOT / "tests/samples/history-3.db"))
    assert "Samples: 320, 321" in page.inner_text("#spikes")
    assert hover(page, "#curves canvas", 40, 0.95).startswith("Step 40: loss 1.25e+03 (usually 1.31)")
    assert page.inner_text("#clipping").startswith("Clipping acted on 70% of the steps")
    assert page.get_attribute("#curves canvas >> nth=-1", "aria-label") == "share clipped"
    page.click("#terms >> text=decay")
    charts = page.eval_on_selector_all("#layer canvas", "all => all.map(canvas => canvas.ariaLabel.split(':')[0])")
    assert charts == ["term_value", "term_grad_l2", "term_cosine"]
