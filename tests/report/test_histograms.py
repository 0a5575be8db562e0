import numpy as np
import pytest
import torch
from torch import nn

from lightning_gradwatch.report.histograms import read_distributions
from tests.support.runs import Regressor, data, watched


def test_a_bell_curve_has_one_peak_and_the_shares_of_its_values():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Identity(), nn.ReLU(), nn.Linear(100, 3))
    loader = data(1, shape=(400, 100), out=(400, 3))
    history = watched(Regressor(net), loader, histograms=True).history
    bell, rectified = read_distributions(history, "act", ["net.0", "net.1"], [0], 15)
    expected = np.histogram(next(iter(loader))[0].clamp(bell.low, bell.high), 15, (bell.low, bell.high))[0] / 40_000
    assert bell.shares[0] == pytest.approx(expected, abs=0.005)
    assert bell.shares[0].argmax() == 7
    assert (rectified.low, rectified.shares[0, 0] > 0.5) == (pytest.approx(0), True)
