import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lightning_gradwatch import GradWatch, plot
from lightning_gradwatch.history.reader import Moment
from lightning_gradwatch.report.grid import Grid
from lightning_gradwatch.report.scale import Scale
from tests.support.histories import history_of, row
from tests.support.runs import Regressor, data, fit


def grid_of(values, stat="act_mean"):
    steps, layers = np.arange(len(values)), list(map(str, range(values.shape[1])))
    return Grid.of_cells(stat, steps, layers, values, np.ones(values.shape, bool), Scale.of(stat, values))


def painted(grid):
    cells = np.zeros(grid.values.shape, bool)
    for start, end, first, last in grid.patches:
        cells[math.ceil(start) : math.ceil(end), int(first) : int(last) + 1] = True
    return cells


@settings(max_examples=25)
@given(st.integers(0, 4999), st.integers(0, 39), st.sampled_from([1e9, -1e9]))
def test_thinning_never_hides_a_spike(step, layer, value):
    values = np.ones((5000, 40))
    values[step, layer] = value
    grid = grid_of(values).thinned(100).grouped(6)
    assert grid.values.shape == (100, 7)
    np.testing.assert_array_equal(grid.values[grid.values != 1], [value])
    assert abs(grid.times[(grid.values != 1).any(axis=1)] - step) <= 26


@given(arrays(bool, (9, 5)))
def test_patches_cover_exactly_the_bad_cells(bad):
    np.testing.assert_array_equal(painted(grid_of(np.where(bad, np.nan, 1))), bad)


def test_scattered_bad_cells_take_a_bounded_number_of_patches_and_none_is_lost():
    bad = np.random.default_rng(0).random((3000, 50)) < 0.1
    grid = grid_of(np.where(bad, np.nan, 1))
    assert len(grid.patches) <= 4000
    assert painted(grid)[bad].all()


@given(arrays(float, (4, 3), elements=st.floats(allow_infinity=False)), st.sampled_from(["grad_l2", "act_mean"]))
def test_any_values_get_a_scale_that_can_be_drawn(values, stat):
    for scale in (Scale.of(stat, values), Scale.of_curve(values.ravel())):
        assert np.isfinite(scale[1:]).all()
        assert scale.low < scale.high
        assert scale.kind != "log" or scale.low > 0


def test_gradients_that_vanish_with_depth_are_no_outliers():
    scale = Scale.of("grad_l2", np.logspace(-12, 0, 20)[None])
    assert (scale.low, scale.high, scale.beyond) == (pytest.approx(1e-12), pytest.approx(1), "")


@pytest.mark.parametrize("stat", ["grad_l2", "grad_l2_peak"])
def test_a_skipped_step_between_measured_ones_is_drawn_at_its_own_step(stat):
    watch = GradWatch(every_n_steps=10, on_nonfinite="skip", diagnose=False)
    with pytest.warns(UserWarning, match="Non-finite"):
        fit(Regressor(), data(40, bad=[13, 15]), watch)
    grid = Grid.of(watch.history, stat)
    assert grid.patches[:, :2].tolist() == [[12.5, 13.5], [14.5, 15.5]]
    assert np.isfinite(grid.values[grid.present]).all()
    line = plot.flow(watch.history, stat, "lines").axes[0].lines[0]
    assert line.get_xdata()[np.isnan(line.get_ydata())].tolist() == [13, 15]
    assert Grid.of(watch.history, "act_rms").patches.size == 0


def test_an_overflow_that_was_no_incident_is_dated_by_the_total_norm():
    peaks = {0: [1, 1], 10: [np.inf, 5]}
    rows = {step: row(step, ["a", "b"], grad_l2=[1, 1], grad_l2_peak=each) for step, each in peaks.items()}
    history = history_of(Moment(s, {"grad_l2": np.inf if s == 4 else 1}, row=rows.get(s)) for s in range(11))
    grid = Grid.of(history, "grad_l2_peak")
    assert (grid.patches.tolist(), grid.values.tolist()) == ([[3.5, 4.5, 0, 0]], [[1, 1], [1, 5]])
