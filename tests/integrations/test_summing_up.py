import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradwatch import GradWatchWarning
from tests.support.runs import Regressor, data, watched


def test_a_run_ends_by_naming_the_samples_that_failed():
    x, y = torch.ones(80, 6).cumsum(0), torch.zeros(80, 3)
    x[[7, 33, 70], 0] = float("nan")
    with pytest.warns(GradWatchWarning) as warned:
        watched(Regressor(), DataLoader(TensorDataset(x, y), 8), {"max_epochs": 4}, on_nonfinite="skip", diagnose=False)
    messages = [str(each.message) for each in warned if each.category is GradWatchWarning]
    assert [message for message in messages if "failed 12" in message] == messages[-1:]
    assert messages[-1] == "Non-finite steps in this run: 12. Of the data set, samples 7, 33 and 70 failed 12 times."


def test_a_run_ends_with_a_count_if_some_incidents_had_no_warning():
    with pytest.warns(GradWatchWarning) as warned:
        watched(Regressor(), iter(list(data(26, bad=range(0, 26, 2)))), on_nonfinite="skip", diagnose=False)
    assert [str(each.message) for each in warned if each.category is GradWatchWarning][-1] == (
        "Non-finite steps in this run: 13."
    )
