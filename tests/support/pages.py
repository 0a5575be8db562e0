"""Drives the report in a browser."""

from lightning_gradwatch import write_report
from lightning_gradwatch.history.reader import Moment
from tests.support.histories import history_of, row

HEATMAP = "#network canvas"
BLOCKS = [f"h.{block}.{role}" for block in range(4) for role in ("attn", "mlp")]


def visit(page, history):
    page.goto(write_report(history, "report.html").absolute().as_uri())
    assert page.outside == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def place(page, selector, step, height=0.5):
    """Where a step is on the screen, at a share of the height of a chart's plotting area."""
    page.locator(selector).first.evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
    page.evaluate("new Promise(requestAnimationFrame)")
    return page.locator(selector).first.evaluate(
        """(canvas, [step, height]) => {
            const [box, chart] = [canvas.getBoundingClientRect(), canvas.chart];
            return [box.left + chart.x(step), box.top + chart.top + height * chart.height];
        }""",
        [step, height],
    )


def hover(page, *where):
    page.mouse.move(*place(page, *where))
    return page.inner_text("#tip")


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def steps_in_sight(page):
    return {tuple(each) for each in page.eval_on_selector_all(".timed", "all => all.map(c => c.chart.view.steps)")}


def share_of_alarm(page):
    return page.locator(HEATMAP).evaluate(
        """({chart}) => {
            const {data} = chart.pen.getImageData(chart.left, chart.top + chart.height / 2, chart.width, 1);
            return data.filter((red, at) => at % 4 === 0 && red > 150 && red > 1.5 * data[at + 1]).length / chart.width;
        }"""
    )


def labels(page):
    return page.get_attribute(HEATMAP, "aria-label").partition(" of ")[2].split(", ")


def blocks_run(steps, *more):
    return history_of(
        [
            Moment(step, {"loss": 9 - step / 50}, row=row(step, BLOCKS, grad_l2=range(1, 9), act_mean=[-step] * 8))
            for step in steps
        ]
        + list(more)
    )
