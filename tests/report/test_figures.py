import io
import math

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from lightning_gradwatch import History, plot
from lightning_gradwatch.history.reader import Moment, NotRecordedError
from lightning_gradwatch.history.row import Column
from lightning_gradwatch.report.figures.style import ALARM, SPECIAL_CELLS
from tests.support.histories import diagnosed, history_of, incident, row
from tests.support.runs import ROOT, Regressor, data, watched

SAMPLE = History.load(ROOT / "tests/samples/history-1.db")
FLOWS = {
    kind: lambda history, kind=kind, **more: plot.flow(history, kind=kind, **more)
    for kind in ("heatmap", "3d", "lines")
}
FIGURES = FLOWS | {name: getattr(plot, name) for name in plot.__all__ if name not in ("flow", "curves", "terms")}
FIGURES["compare"] = lambda history, **more: plot.compare(history, history, **more)


def texts(figure):
    figure.savefig(io.BytesIO())
    return {text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))}


def colour_at(figure, x, y):
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())
    column, height = figure.axes[0].transData.transform((x, y))
    return tuple(pixels[len(pixels) - 1 - int(height), int(column), :3] / 255)


@pytest.mark.parametrize("name", sorted(FIGURES.keys() - {"blocks"}))
def test_each_figure_has_labels_marks_incidents_and_takes_a_filter(name):
    figure = FIGURES[name](SAMPLE)
    assert isinstance(figure, Figure)
    assert {"step", "net.0", "non-finite" if name == "compare" else "incident"} <= texts(figure)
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
    assert len(figure.axes[0].get_yticks()) <= 50
    assert "model.blocks.333" in texts(figure)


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


def pixels_of(figure):
    figure.canvas.draw()
    box, pixels = figure.axes[0].bbox, np.asarray(figure.canvas.buffer_rgba())[::-1]
    return pixels[int(box.y0) + 8 : int(box.y1) - 8, int(box.x0) + 3 : int(box.x1) - 3, :3] / 255


def test_tiny_cells_do_not_stretch_the_colours_and_a_spike_stays_on_them():
    values = np.random.default_rng(0).lognormal(-4, 1, (60, 20))
    values[:, 3], values[40, 7] = 1e-31, 37
    figure = plot.flow(history_of(row(step, list("abcdefghijklmnopqrst"), grad_l2=values[step]) for step in range(60)))
    norm = figure.axes[0].collections[0].norm
    assert 1e-6 < norm.vmin < 1e-3
    assert norm.vmax == pytest.approx(37)
    assert any("down to 1e-31" in text for text in texts(figure))


def test_means_keep_their_sign():
    figure = plot.flow(history_of([row(0, list("abc"), act_mean=[-2, 0, 2])]), "act_mean")
    negative, zero, positive = (colour_at(figure, 0, layer) for layer in range(3))
    assert min(zero) > 0.9
    assert (np.argmax(negative), np.argmax(positive)) == (2, 1)  # purple and green


def test_rounding_noise_looks_flat():
    noise = np.random.default_rng(0).normal(0, 1e-7, 50)
    history = history_of(
        row(step, ["norm"], act_mean=[each], act_std=[1 + each], act_rms=[1 + each]) for step, each in enumerate(noise)
    )
    for axes in plot.stats(history).axes:
        assert np.ptp(axes.transData.transform(axes.lines[0].get_xydata())[:, 1]) < 1
    assert np.ptp(pixels_of(plot.flow(history, "act_std")), axis=(0, 1)).max() < 0.02


@pytest.mark.parametrize("by", ["step", "epoch"])
def test_a_bad_step_is_as_wide_as_it_was(by):
    def share(bad, folder):
        rows = (row(step, ["a"], grad_l2=[math.nan if step in bad else 1]) for step in range(0, 120, 5))
        return (np.abs(pixels_of(plot.flow(history_of(rows, folder), by=by)) - to_rgb(ALARM)).max(-1) < 0.1).mean()

    assert 0.01 < share([10, 40, 70, 100], "four") < {"step": 0.04, "epoch": 0.18}[by]
    assert share(range(60, 120), "half") == pytest.approx(0.5, abs=0.03)


def test_of_many_layers_the_blamed_and_the_outstanding_are_named():
    names = [f"net.{index}" for index in range(300)]
    rows = [row(step, names, grad_l2=np.where(np.arange(300) == 201, 0.5**step, 1)) for step in range(9)]
    history = history_of([*rows, incident(3, layers=("net.77",)), diagnosed(8, [("dead_units", ("net.131",))])])
    for kind in FLOWS:
        assert {"net.77", "net.131", "net.201", "incident", "finding: dead units"} <= texts(FLOWS[kind](history))
    legend = [text.get_text() for text in FLOWS["lines"](history).axes[0].get_legend().texts]
    assert len(legend) <= 7
    assert legend[-1] == f"{301 - len(legend)} others"


def test_curves_show_every_steps_extremes():
    losses = np.where(np.arange(5000) == 3333, 90.0, 2.0)
    losses[100] = math.nan
    figure = plot.curves(history_of(Moment(step, {"loss": loss, "lr/opt1": 0.1}) for step, loss in enumerate(losses)))
    assert figure.axes[0].collections[0].get_paths()[0].vertices[:, 1].max() == 90
    assert {"loss", "learning rate", "non-finite value"} <= texts(figure)
    with pytest.raises(ValueError, match="no step yet"):
        plot.curves(History())


def test_a_short_log_axis_has_more_than_one_number():
    axes = plot.curves(history_of(Moment(step, {"loss": loss}) for step, loss in enumerate([0.15, 8]))).axes[0]
    assert {"0.3", "1", "3"} <= {label.get_text() for label in axes.get_yticklabels()}


def test_the_overview_opens_with_the_verdict_and_shows_attention_on_a_log_scale():
    rows = [row(step, ["a"], grad_l2=[1], attn_logit_max=[10**step]) for step in range(4)]
    figure = plot.overview(history_of([*rows, incident(7), diagnosed(3, [("dead_units", ("a",))])], "$hot$"))
    assert (
        figure.get_suptitle() == r"\$hot\$. From step 3: dead units in 'a'. Step 7 was skipped for non-finite values."
    )
    panels = {axes.get_title(): axes for axes in figure.axes if axes.get_title()}
    assert {axes.get_xlim() for axes in panels.values()} == {(-0.5, 7.5)}
    assert panels["attn_logit_max"].collections[0].norm(10) == pytest.approx(1 / 3)


def test_the_overview_shows_steps_that_were_not_measured_as_absent():
    points = [Moment(step, {"loss": 1.0}) for step in range(95)]
    figure = plot.overview(history_of([*(row(step, ["a"], grad_l2=[1]) for step in (0, 49)), *points], "run"))
    (heatmap,) = (axes for axes in figure.axes if axes.get_title() == "grad_l2")
    assert heatmap.get_facecolor()[:3] == to_rgb(SPECIAL_CELLS["absent"])


@pytest.mark.filterwarnings("ignore:`include`")
@pytest.mark.parametrize(("options", "why"), [({"every_n_steps": 0}, "no step was"), ({"include": "none"}, "no layer")])
def test_the_overview_of_a_run_without_layers_has_its_curves(options, why):
    history = watched(Regressor(), data(), **options).history
    assert [len(axes.lines) > 0 for axes in plot.overview(history).axes] == [True, True]
    with pytest.raises(NotRecordedError, match=why):
        plot.flow(history)


def test_a_curve_beyond_any_axis_is_marked_as_off_the_scale():
    def key(size):
        return texts(plot.curves(history_of([Moment(step, {"loss": size * step}) for step in range(9)], f"{size}")))

    assert ["scale" in " ".join(key(size)) for size in (1.0, 1e150)] == [False, True]


def test_blocks_fold_into_a_grid():
    names = ["embed", *(f"h.{block}.{role}" for block in range(3) for role in ("attn", "mlp"))]
    figure = plot.blocks(history_of(row(step, names, grad_l2=range(1, 8)) for step in range(2)))
    assert [axes.get_title() for axes in figure.axes[:2]] == ["attn", "mlp"]
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["h.0", "h.1", "h.2"]
    assert figure.axes[1].collections[0].get_array()[:, 0].tolist() == [3, 5, 7]
    assert {"net.0", "incident", "non-finite"} <= texts(plot.blocks(SAMPLE))
    with pytest.raises(ValueError, match="No block repeats among the layers 'embed'"):
        plot.blocks("run", include="embed")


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


def test_the_curves_mark_the_spikes_and_the_terms_have_a_figure():
    history = History.load(ROOT / "tests/samples/history-3.db")
    figure = plot.curves(history)
    marks = [line.get_xydata().tolist() for line in figure.axes[0].lines if line.get_marker() == "^"]
    assert marks == [[[spike.step, spike.loss] for spike in history.spikes]]
    assert figure.axes[-1].get_ylabel() == "share clipped"
    figure = plot.terms(history)
    assert [axes.get_ylabel() for axes in figure.axes] == ["term_value", "term_grad_l2", "term_cosine"]
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == ["fit", "decay"]
    with pytest.raises(KeyError, match="loss_terms"):
        plot.terms(History.load(ROOT / "tests/samples/history-2.db"))
