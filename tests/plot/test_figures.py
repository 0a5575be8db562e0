import io
import math

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from lightning_gradwatch import History, plot
from lightning_gradwatch.plot.style import SPECIAL_CELLS
from lightning_gradwatch.records.row import Column
from tests.support.histories import history_of, row
from tests.support.runs import ROOT, Regressor, data, watched

SAMPLE = History.load(ROOT / "tests/samples/history-1.db")
FLOWS = {
    kind: lambda history, kind=kind, **more: plot.flow(history, kind=kind, **more)
    for kind in ("heatmap", "3d", "lines")
}
FIGURES = FLOWS | {name: getattr(plot, name) for name in plot.__all__ if name != "flow"}


def texts(figure):
    figure.savefig(io.BytesIO())
    return {text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))}


def colour_at(figure, x, y):
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())
    column, height = figure.axes[0].transData.transform((x, y))
    return tuple(pixels[len(pixels) - 1 - int(height), int(column), :3] / 255)


@pytest.mark.parametrize("name", FIGURES)
def test_each_figure_has_labels_marks_incidents_and_takes_a_filter(name):
    figure = FIGURES[name](SAMPLE)
    assert isinstance(figure, Figure)
    assert {"step", "incident"} <= texts(figure)
    assert any("layer (in net)" in text for text in texts(figure))
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "net.4" in texts(FIGURES[name](SAMPLE, include="net", exclude="[0-3]"))
    with pytest.raises(ValueError, match=r"leave no layer.*'net\.0'"):
        FIGURES[name](SAMPLE, include="nope")


def test_zero_absent_and_non_finite_cells_each_look_different():
    cells = Column(np.array([0, math.nan, math.nan, math.inf, 1, 1e-9]), np.array([1, 0, 1, 1, 1, 1], bool))
    figure = plot.flow(history_of([row(0, list("abcdef"), grad_l2=cells), row(1, list("abcdef"), grad_l2=[1] * 6)]))
    colours = [colour_at(figure, 0, layer) for layer in range(6)]
    expected = [to_rgb(SPECIAL_CELLS[name]) for name in ("zero", "absent", "non-finite", "non-finite")]
    assert colours[:4] == [pytest.approx(colour, abs=0.01) for colour in expected]
    assert len(set(colours)) == 5
    assert {"zero", "absent", "non-finite"} <= texts(figure)


def test_one_spike_among_500_layers_and_2000_steps_gets_its_pixels():
    names = [f"model.blocks.{index}" for index in range(500)]
    history = history_of(
        row(step, names, grad_l2=1 + 1e6 * (np.arange(500) == 333) * (step == 1234)) for step in range(2000)
    )
    figure = plot.flow(history)
    figure.canvas.draw()
    box, pixels = figure.axes[0].bbox, np.asarray(figure.canvas.buffer_rgba())[::-1]
    inside = pixels[int(box.y0) + 3 : int(box.y1) - 3, int(box.x0) + 3 : int(box.x1) - 3]
    assert 0 < (inside[..., 0] > 200).sum() < 20
    assert len(figure.axes[0].get_yticks()) <= 42


@pytest.mark.parametrize("kind", FLOWS)
@pytest.mark.parametrize("values", [[0.0], [math.nan], [1e-300, 1e300], [2.0, 2.0]])
def test_odd_values_and_names_draw_without_a_warning(kind, values, recwarn):
    names = [r"$\frac$", "b\x1b[31m"][: len(values)]
    assert r"\$\frac\$" in texts(FLOWS[kind](history_of([row(0, names, grad_l2=values)])))
    assert [
        str(w.message)
        for w in recwarn
        if w.category is not DeprecationWarning and "pars" not in str(w.category).lower()
    ] == []


def test_by_epoch_shows_each_epochs_highest():
    history = history_of(row(step, ["a"], grad_l2=[step % 7]) for step in range(0, 30, 3))
    line = plot.flow(history, kind="lines", by="epoch").axes[0].lines[0]
    assert line.get_xydata().tolist() == [[0, 6], [1, 5], [2, 6]]


def test_smoothing():
    history = history_of(
        row(step, ["a"], act_mean=[value], act_std=[1]) for step, value in enumerate([3, 0, math.nan, 0])
    )
    line = plot.stats(history, smooth=0.5).axes[0].lines[0]
    assert line.get_ydata() == pytest.approx([3, 1, math.nan, 3 / 7], nan_ok=True)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (plot.stats, "`sources` includes 'act'"),
        (plot.updates, "`sources` includes 'weight'"),
        (lambda history: plot.distributions(history, "grad"), "`histograms=True`"),
        (lambda history: plot.flow(history, kind="bar"), "`kind` must be one of 'heatmap', '3d', 'lines'"),
        (lambda history: plot.flow(history, by="time"), "`by` must be one of"),
        (lambda history: plot.near_zero(history, "acts"), "`source` must be one of"),
        (lambda history: plot.stats(history, "grad", 1), "`smooth` must be"),
    ],
)
def test_errors_name_the_argument(draw, message):
    history = watched(Regressor(), data(2), sources="grad").history
    with pytest.raises(ValueError, match=message):
        draw(history)
    assert "grad_l2" in texts(plot.overview(history))
