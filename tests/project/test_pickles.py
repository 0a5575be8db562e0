"""Objects that release 0.1.0 pickled, wherever their classes live now."""

import pickle

import pytest

from lightning_gradwatch import Norms
from tests.support.runs import ROOT, Regressor, data, fit


@pytest.fixture
def objects():
    return pickle.loads((ROOT / "tests/samples/objects-0.1.0.pickle").read_bytes())


def test_results_come_back_whole(objects):
    assert objects["watch"].incidents == [objects["error"].incident]
    assert objects["error"].incident.origin.phase == "input"
    assert [stash.first_value.item() for stash in objects["tracker"]] == [6, 1]
    assert objects["metric"].compute() == {"grad_l2/_root": 3, "grad_inf/_root": 3}
    assert objects["norms"] == {"": Norms(3, 3)}


def test_callbacks_still_train(objects):
    watch, capture = objects["watch"], objects["capture"]
    with pytest.raises(type(objects["error"]), match="step 4"):
        fit(Regressor(), data(bad=[4]), watch, capture)
    assert list(capture.trackers) == [3]
