import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lightning_gradwatch import History, write_report
from lightning_gradwatch.records.stats import STATS
from tests.support.histories import history_of, row
from tests.support.runs import ROOT

HOSTILE = "</script><b>"


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page, problems = browser.new_page(offline=True), []
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        yield page
        browser.close()
    assert problems == []


def test_the_report_draws_offline_and_names_stay_text(page):
    incident = replace(History.load(ROOT / "tests/samples/history-1.db").incidents[0], message=f"return {HOSTILE}x")
    rows = [row(step, ["a", HOSTILE, "c"], grad_l2=[20, 0.125, 3], act_rms=[0, np.nan, 1]) for step in range(9)]
    page.goto(write_report(history_of([*rows, incident]), "report.html").absolute().as_uri())
    assert page.locator("section").first.inner_text().startswith("Needs attention: 1 incident.")
    assert page.inner_text("#incidents pre") == f"return {HOSTILE}x"
    assert page.locator("#heatmap .ytick text").all_text_contents() == ["a", HOSTILE, "c"]

    def hover():
        page.mouse.move(0, 0)
        page.locator("#heatmap .nsewdrag").hover(force=True)
        return page.locator("#heatmap .hovertext").text_content()

    assert hover() == f"{HOSTILE}step 4: 0.125"
    page.select_option("#stat", "act_rms")
    page.wait_for_timeout(200)  # plotly throttles its hover labels
    assert hover() == f"{HOSTILE}step 4: NaN"
    assert page.locator("b").count() == 0

    names = page.locator("#layers tbody tr:visible td:nth-child(2)")
    page.click("th >> text=grad_l2")
    assert names.all_text_contents() == [HOSTILE, "c", "a"]
    page.click("th >> text=grad_l2")
    assert names.all_text_contents() == ["a", "c", HOSTILE]
    page.fill("#filter", "SCRIPT")
    assert names.all_text_contents() == [HOSTILE]


def test_the_report_of_an_empty_run(page):
    page.goto(write_report(History(), "report.html").absolute().as_uri())
    assert "0 measured steps" in page.inner_text("body")


def test_the_size_is_bounded():
    """400 steps already give the most columns that any longer run gets. The benchmark has 10,000."""
    names = [f"model.encoder.layers.{index}.attention.output" for index in range(500)]
    history = history_of(row(step, names, **dict.fromkeys(STATS, np.ones(500))) for step in range(400))
    assert write_report(history, Path("report.html")).stat().st_size < 15e6
