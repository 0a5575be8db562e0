"""The report keeps its place, its charts tell the truth, and its controls do what they say."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lightning_gradwatch import plot
from lightning_gradwatch.cli import main
from lightning_gradwatch.history import bins
from lightning_gradwatch.history.reader import Moment
from lightning_gradwatch.history.row import Column
from lightning_gradwatch.report.digest import COLUMNS
from tests.support.histories import diagnosed, history_of, incident, row
from tests.support.pages import HEATMAP, blocks_run, drag, hover, labels, place, steps_in_sight, visit

pytestmark = pytest.mark.xdist_group("browser")

ROLES = [f"self_attn.{each}_proj" for each in "qkvo"] + [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
ROLES += ["input_layernorm", "post_attention_layernorm"]
LLAMA = [f"model.model.layers.{block}.{role}" for block in range(16) for role in ROLES]
ROLLBACK = "Rolled back from step 70 to the start of step 40 (rollback 1 of at most 3)."


def llama_run(*more):
    """Block n has values of n + 1. Only the projections of queries have logits."""
    values = np.arange(len(LLAMA)) // len(ROLES) + 1.0
    stats = dict.fromkeys(COLUMNS, values) | {"attn_logit_max": Column(values, np.char.endswith(LLAMA, "q_proj"))}
    counts = np.zeros((len(LLAMA), bins.BIN_COUNT), np.int64)
    counts[:, bins.ZERO_BIN + 20] = 9
    rows = {s: replace(row(s, LLAMA, act_inf=values, **stats), histograms={"act": counts}) for s in range(0, 100, 10)}
    return history_of([*(Moment(s, {"loss": 2, "grad_l2": 1}, row=rows.get(s)) for s in range(100)), *more])


def at_rest(page):
    """The scroll position, once it has stopped changing."""
    return page.evaluate(
        """async () => {
            for (let still = 0, last; still < 8; last = scrollY, await new Promise(requestAnimationFrame)) {
                still = scrollY === last ? still + 1 : 0;
            }
            return scrollY;
        }"""
    )


def value_range(page, selector):
    return page.locator(selector).evaluate("({chart}) => [chart.scale.low, chart.scale.high]")


def swipe(page, start, end):
    session = page.context.new_cdp_session(page)
    for at, (x, y) in enumerate(np.linspace(start, end, 8).tolist()):
        kind = "touchMove" if at else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_the_page_stays_where_it_is(page):
    visit(page, llama_run())
    page.locator("#controls").evaluate("form => form.scrollIntoView()")
    before, box = at_rest(page), page.locator(HEATMAP).bounding_box()
    assert before > 300
    for act in (
        lambda: drag(page, *((box["x"] + share * box["width"], box["y"] + 200) for share in (0.5, 0.8))),
        lambda: page.click("#reset"),
        lambda: page.select_option("#stat", "act_rms"),
    ):
        address = page.url
        act()
        assert page.url != address
        assert at_rest(page) == before
    page.mouse.click(box["x"] + 0.7 * box["width"], box["y"] + 200)
    at_rest(page)
    assert 0 <= page.locator("#layer h2").bounding_box()["y"] < 100


def test_back_undoes_one_choice_at_a_time(page):
    visit(page, blocks_run(range(100)))
    drag(page, place(page, HEATMAP, 20), place(page, HEATMAP, 60))
    page.select_option("#stat", "act_mean")
    page.locator("#find").press_sequentially("mlp")
    page.click("#matches >> text=h.1.mlp")
    for is_undone in (
        "document.querySelector('#layer').hidden",
        "document.querySelector('#find').value === ''",
        "document.querySelector('#stat').value === 'grad_l2'",
        "document.querySelector('#reset').disabled",
    ):
        assert not page.evaluate(is_undone)
        page.go_back()
        at_rest(page)
        assert page.evaluate(is_undone)
    assert steps_in_sight(page) == {(-0.5, 99.5)}


def test_a_zoom_rescales_the_values_and_a_rollback_is_marked(page):
    def moment(step):
        loss, rate = (1e6, 1.0) if 50 <= step <= 70 else (2 + step % 2, 1e-3 if step < 50 else 5e-4)
        return Moment(step, {"loss": loss, "lr": rate}, row=row(step, ["a"], grad_l2=[loss]))

    rollback = incident(70, kind="divergence", action="rolled_back", message=ROLLBACK)
    visit(page, history := history_of([*map(moment, range(100)), rollback]))
    page.click("td >> text=a")
    at_rest(page)
    assert hover(page, "#curves canvas", 40, -0.08) == "Step 40: rolled back to here from 70"
    assert value_range(page, "#curves canvas >> nth=0") == [2, 1e6]
    drag(page, place(page, HEATMAP, 75), place(page, HEATMAP, 95))
    assert value_range(page, "#curves canvas >> nth=0") == [2, 3]
    assert value_range(page, "#curves canvas >> nth=1") == pytest.approx([4.5e-4, 5.5e-4])
    assert value_range(page, "#layer canvas")[1] < 10
    assert "rolled back to" in [text.get_text() for text in plot.curves(history).legends[0].texts]


def test_an_opened_layer_gives_its_own_numbers_and_says_which_histograms_it_shows(page):
    visit(page, llama_run())
    page.select_option("#stat", "grad_l2")
    page.click(f"td >> text={LLAMA[3 * len(ROLES)]}")
    at_rest(page)
    for height in (0.05, 0.5, 0.95):
        assert hover(page, "#layer canvas", 50, height) == f"{LLAMA[3 * len(ROLES)]}\ngrad_l2 at step 50: 4"
    assert page.inner_text("#layer h3") == "Distribution of activations, in the nearest 10 of 16 blocks"
    assert page.get_by_label("% of the step's values in a bin").is_visible()


def test_a_skipped_step_is_drawn_at_its_own_step_and_in_its_own_layers(page):
    rows = [row(s, ["a", "b"], grad_l2=[1, 2], grad_l2_peak=[np.nan if s == 20 else 3, 4]) for s in range(0, 41, 10)]
    visit(page, history_of([*rows[:2], incident(13, layers=("a",)), *rows[2:]]))
    for stat, later in (("grad_l2", "1"), ("grad_l2_peak", "at least 1")):
        page.select_option("#stat", stat)
        assert hover(page, HEATMAP, 13, 0.25).endswith("step 13: not finite")
        assert "step 10: " in hover(page, HEATMAP, 13, 0.75)
        assert hover(page, HEATMAP, 20, 0.25).endswith(f"step 20: {later}")
    page.goto(f"{page.url}&stat=grad_l2&layer=a")
    has_line = """({chart}, step) => {
        const {data} = chart.pen.getImageData(chart.x(step), chart.top, 1, chart.height);
        return data.some((red, at) => at % 4 === 0 && data[at + 2] > red + 100);
    }"""
    assert [page.locator("#layer canvas").evaluate(has_line, step) for step in (5, 16, 25)] == [True, False, True]


def test_a_finding_shows_all_its_layers_in_its_statistic(page):
    flagged = tuple(LLAMA[:: len(ROLES)][:6])
    visit(page, llama_run(diagnosed(99, [("dead_units", (LLAMA[4],)), ("attention_collapsed", flagged)])))
    page.click("#finding-1 button")
    assert (page.input_value("#stat"), tuple(labels(page))) == ("attn_logit_max", flagged)
    drawn = page.locator(HEATMAP).evaluate(
        "({chart}) => chart.labels.map(l => [l.text, l.colour, chart.view.theme.flag])"
    )
    for block, (text, colour, flag) in enumerate(drawn):
        assert (str(block) in text, colour) == (True, flag)
    if page.viewport_size["width"] >= 1280:
        assert page.locator("#table .list").evaluate("list => list.scrollWidth <= list.clientWidth")


def test_the_marker_of_a_lone_incident_leads_to_its_words(page):
    visit(page, llama_run(incident(55)))
    x, _ = place(page, HEATMAP, 55, 0)
    page.locator(HEATMAP).evaluate("canvas => canvas.scrollIntoView()")
    at_rest(page)
    page.mouse.click(x, page.locator(HEATMAP).bounding_box()["y"] + 7)
    at_rest(page)
    assert page.inner_text(".chosen pre") == "Bad step 55."
    assert page.locator(".chosen").bounding_box()["y"] > 0


def test_find_takes_whole_numbers_and_looks_beyond_the_zoom(page):
    visit(page, llama_run())
    page.goto(f"{page.url}#top={LLAMA[90]}&bottom={LLAMA[99]}")
    for words in ("1 down_proj", "layers.1 down", "1.mlp.down"):
        page.fill("#find", words)
        assert labels(page) == ["model.model.layers.1.mlp.down_proj"]
    page.fill("#find", "(")
    assert "No layer" in page.inner_text("#network")


def test_the_block_grid_shows_every_role(page):
    visit(page, llama_run())
    page.select_option("#view", "blocks")
    edges = page.eval_on_selector_all(".stack .timed", "all => all.map(c => c.getBoundingClientRect().right)")
    assert max(edges) <= page.viewport_size["width"]
    assert [
        text.replace("\u200b", "") for text in page.locator(".stack figcaption").all_text_contents() if text
    ] == ROLES


@pytest.mark.parametrize("page", ["phone"], indirect=True)
def test_only_a_level_stroke_over_a_wide_chart_zooms(page):
    visit(page, llama_run())
    for view, selector, (across, down), zooms in (
        ("blocks", ".stack figure:nth-child(2) canvas", (50, 0), False),
        ("layers", HEATMAP, (90, -60), False),
        ("layers", HEATMAP, (90, 4), True),
    ):
        page.select_option("#view", view)
        x, y = place(page, selector, 10)
        swipe(page, (x, y), (x + across, y + down))
        at_rest(page)
        assert (page.is_enabled("#reset"), page.is_hidden("#layer")) == (zooms, True)


def test_a_comparison_as_a_page(page, capsys):
    for name, factor in (("a", 1), ("<b>", 50)):
        rows = (row(s, ["x", "y"], grad_l2=[1, factor if s >= 60 else 1]) for s in range(100))
        history_of((Moment(each.step, {"loss": factor}, row=each) for each in rows), name)
    assert main(["compare", "a", "<b>", "-o", "out/both.html"]) == 0
    assert "Wrote the comparison to out" in capsys.readouterr().out
    page.goto(Path("out/both.html").absolute().as_uri())
    assert page.inner_text("h1").startswith("The runs part at step 60, in grad_l2")
    assert page.locator("#verdict strong").all_text_contents() == ["a", "<b>"]
    assert hover(page, "#curves canvas", 50) == "first at step 50: 1\nsecond at step 50: 50"
    assert hover(page, HEATMAP, 80, 0.75) == "y (Linear)\ngrad_l2 at step 80: 50"
