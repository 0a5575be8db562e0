import re
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
from tensorboard.plugins.base_plugin import TBContext
from werkzeug.test import Client

from lightning_gradwatch.history.files import is_being_written
from lightning_gradwatch.history.store import Store
from lightning_gradwatch.report.tensorboard_tab import Plugin
from tests.support.histories import history_of, incident, row
from tests.support.runs import python


def get(plugin, route, **query):
    return Client(plugin.get_plugin_apps()[route]).get(query_string=query)


def test_only_the_runs_below_the_log_folder_are_served():
    assert not Plugin(TBContext(logdir="logs")).is_active()
    for folder in ("logs/a/version_0/gradwatch", "logs/gradwatch/version_0", "other"):
        history_of([row(0, ["a"], grad_l2=[1])], folder)
    plugin = Plugin(TBContext(logdir="logs/"))
    assert {run["name"] for run in get(plugin, "/runs").json} == {"a/version_0", "gradwatch/version_0"}
    assert "1 measured step" in get(plugin, "/page", run="a/version_0").text
    assert get(plugin, "/page", run="../other").status_code == 404
    plugin = Plugin(TBContext(logdir="", flags=Namespace(logdir_spec="mine:logs/a,other,gs://bucket/logs")))
    assert {run["name"] for run in get(plugin, "/runs").json} == {"mine/version_0", "other"}


def test_a_damaged_history_and_a_missing_extra_are_told_in_the_tab(monkeypatch):
    history_of([row(0, ["a"], grad_l2=[1])], "logs/good")
    shutil.copy(__file__, "logs/history.db")
    plugin = Plugin(TBContext(logdir="logs"))
    assert "is damaged" in get(plugin, "/page", run="logs").text
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "lightning-gradwatch[report]" in get(plugin, "/page", run="good").text


def test_tensorboard_starts_without_our_extras_and_without_torch():
    code = "import sys, lightning_gradwatch.report.tensorboard_tab; print(*sys.modules)"
    imported = set(python("-c", code, check=True).stdout.split())
    assert not imported & {"jinja2", "pandas", "numba", "matplotlib", "torch", "lightning"}


@pytest.fixture
def tensorboard():
    """A real one, which finds the tab through the entry point of the installed package."""
    history_of([], "logs/empty")
    history_of([row(0, ["<b>x"], grad_l2=[1]), *map(incident, range(2000))], "logs/<b>bad")
    flags = ["--logdir", "logs", "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *flags], stderr=subprocess.PIPE, text=True) as it:
        try:
            yield next(found[0] for line in it.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            it.terminate()


@pytest.mark.heavy
def test_the_tab_follows_a_run_while_it_trains(page, tensorboard):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    store = Store(Path("logs/live/gradwatch").absolute())
    store.append(*(row(step, ["a", "b"], grad_l2=[1, 2], act_rms=[3, 4]) for step in range(5000)))
    page.goto(f"{tensorboard}/#gradwatch")
    tab = page.frame_locator("iframe[src*=gradwatch]")
    line = tab.locator("#runs tr", has_text="live")
    expect(line.locator("td")).to_have_text(["", "live", "running", "4,999", "No findings and no incidents."])
    line.locator("button").click()
    expect(tab.locator("#verdict")).to_contain_text("5,000 measured steps")
    tab.locator("#stat").select_option("act_rms")
    tab.locator("#table td >> text=b").first.click()
    store.append(row(5000, ["a", "b"], grad_l2=[1, 2], act_rms=[3, 4]), incident(5000))
    store.close()
    expect(tab.locator("h1")).to_contain_text("Step 5000 was skipped")
    expect(tab.locator("#network canvas")).to_have_attribute("aria-label", "act_rms of a, b")
    expect(tab.locator("#layer h2")).to_contain_text("b (Linear)")
    assert tab.locator("html").evaluate("root => root.scrollWidth <= innerWidth")

    tab.locator("#all").click()
    expect(line.locator("td").nth(2)).to_have_text("ended")
    tab.locator("#runs button", has_text="<b>bad").click()
    expect(tab.locator("h1")).to_contain_text("2,000 steps")
    expect(tab.locator("#table td button")).to_have_text("<b>x")
    tab.locator("#run").select_option("empty")
    expect(tab.locator("#verdict")).to_contain_text("0 measured steps")


@pytest.mark.heavy
def test_the_tab_keeps_each_view_in_the_address_and_compares_two_runs(page, tensorboard):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    for name, factor in (("one run", 1), ("two&", 50)):
        rows = [row(s, ["a", "b"], grad_l2=[1, factor if s >= 60 else 1], act_rms=[3, 4]) for s in range(100)]
        history_of(rows + [incident(99, action="raised")] * (factor > 1), f"logs/{name}")
    page.goto(f"{tensorboard}/#gradwatch")
    tab = page.frame_locator("iframe[src*=gradwatch]")
    expect(tab.locator("#runs tr", has_text="two&").locator("td").nth(2)).to_have_text("halted")
    assert tab.locator("html").evaluate("root => root.scrollWidth <= innerWidth")
    tab.locator("#runs button", has_text="one run").click()
    tab.locator("#stat").select_option("act_rms")
    link, heatmap = page.url + "&gw-from=10&gw-to=20", tab.locator("#network canvas")
    page.goto("about:blank")
    page.goto(link)
    expect(heatmap).to_have_attribute("aria-label", "act_rms of a, b")
    expect(tab.locator("#verdict strong")).to_have_text("one run")
    assert heatmap.evaluate("canvas => canvas.chart.view.steps") == [10, 20]

    tab.locator("#run").select_option("two&")
    expect(tab.locator("#verdict strong")).to_have_text("two&")
    assert heatmap.evaluate("canvas => canvas.chart.view.steps") == [-0.5, 99.5]
    page.evaluate("history.back()")
    expect(tab.locator("#verdict strong")).to_have_text("one run")
    assert heatmap.evaluate("canvas => canvas.chart.view.steps") == [10, 20]

    tab.locator("#all").click()
    for name in ("one run", "two&"):
        tab.get_by_label(f"Compare {name}").check()
    tab.locator("#compare").click()
    expect(tab.locator("h1")).to_contain_text("The runs part at step 60")
    page.reload()
    expect(tab.locator("h1")).to_contain_text("The runs part at step 60")


def test_a_run_is_running_while_it_holds_its_folder():
    store = Store(Path("logs/live").absolute())
    store.append(row(7, ["a"], grad_l2=[1]))
    plugin = Plugin(TBContext(logdir="logs"))
    assert [run["isRunning"] for run in get(plugin, "/runs").json] == [True]
    assert get(plugin, "/summary", run="live").json["lastStep"] == 7
    store.close()
    assert not is_being_written(store.file)
    assert "no such run" in get(plugin, "/page", run="live", other="../x").text
