import random

import pytest
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError
from tests.support.runs import Regressor, assert_identical, data, fit, random_state, watched


def test_an_incident_is_told_before_the_error_is_raised():
    told = []
    with pytest.raises(NonFiniteError) as raised:
        fit(Regressor(), data(bad=[2]), GradWatch(notify=told.append))
    assert told == [raised.value.incident]


def test_a_finding_is_told_before_its_warning_is_raised():
    net, told = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), []
    nn.init.constant_(net[0].bias, -50)
    watch = GradWatch(every_n_steps=5, notify=told.append)
    with pytest.raises(GradWatchWarning):
        fit(Regressor(net), data(60), watch)
    assert told == watch.findings != []


def test_a_function_that_raises_costs_one_warning_and_no_random_number():
    def notify(event):
        told.append((event.step, random.random()))
        raise ConnectionError("no route")

    told, states = [], []
    for given in (None, notify):
        with pytest.warns(GradWatchWarning) as warned:
            watched(Regressor(), data(bad=[1, 3]), on_nonfinite="skip", notify=given)
        states.append(random_state())
    assert [str(w.message) for w in warned if "notify" in str(w.message)] == [
        "GradWatch could not call `notify` (ConnectionError: no route). Training goes on."
    ]
    assert [step for step, _ in told] == [1, 3]
    assert_identical(*states)
