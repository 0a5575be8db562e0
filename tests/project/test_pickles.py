"""Objects that each release pickled, wherever their classes live now."""

import pickle
import pickletools

import pytest

from lightning_gradwatch import History, Norms, Rollback
from tests.samples import make_samples
from tests.support.runs import ROOT, Regressor, data, fit, python

SAMPLES = sorted((ROOT / "tests/samples").glob("objects-*.pickle"))


@pytest.fixture(params=SAMPLES, ids=lambda file: file.stem)
def objects(request):
    return pickle.loads(request.param.read_bytes())


def test_results_come_back_whole(objects):
    assert objects["watch"].incidents == [objects["error"].incident]
    assert objects["error"].incident.origin.phase == "input"
    assert [stash.first_value.item() for stash in objects["tracker"]] == [6, 1]
    assert objects["metric"].compute() == {"grad_l2/_root": 3, "grad_inf/_root": 3}
    assert objects["norms"] == {"": Norms(3, 3)}


@pytest.mark.parametrize("objects", SAMPLES[1:], indirect=True, ids=lambda file: file.stem)
def test_so_does_what_came_with_the_second_release(objects):
    stored = History.load(ROOT / "tests/samples/history-2.db")
    assert [finding.kind for finding in objects["watch"].findings] == ["not_in_optimizer"]
    assert objects["watch"]._options.rollback == Rollback(7)
    assert isinstance(objects["history"], History)
    assert objects["series"].layers == stored["grad_l2"].layers
    assert objects["curve"].steps.tolist() == stored.curves["loss"].steps.tolist()
    assert [str(each) for each in objects["others"]] == ["x"] * 3


@pytest.mark.filterwarnings("ignore:Non-finite")
def test_callbacks_still_train(objects):
    watch, capture = objects["watch"], objects["capture"]
    with pytest.raises(type(objects["error"]), match="step 4"):
        fit(Regressor(), data(bad=[4]), watch, capture)
    assert list(capture.trackers) == [3]


def test_an_old_pickle_is_the_first_to_import_the_package():
    result = python("-c", r"import pickle; print(pickle.loads(b'clightning_gradwatch.records.events\nIncident\n.'))")
    assert result.stdout == "<class 'lightning_gradwatch.Incident'>\n", result.stderr


@pytest.mark.filterwarnings("ignore::lightning_gradwatch.GradWatchWarning")
def test_a_new_pickle_names_no_file_of_the_package(tmp_path):
    make_samples.objects(file := tmp_path / "new.pickle")
    texts = {str(argument) for _, argument, _ in pickletools.genops(file.read_bytes())}
    assert {text for text in texts if "lightning_gradwatch" in text} == {"lightning_gradwatch"}
