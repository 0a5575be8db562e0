import numpy as np
import pytest

from lightning_gradwatch import plot, write_report
from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.stats import STATS, TERM_STATS
from lightning_gradwatch.measure import probes
from lightning_gradwatch.measure.probes.probe import Probe
from tests.support.runs import Memory, Regressor, data, watched


class Width(Probe):
    stats, source = ("act_width",), "act"

    def __init__(self, run):
        super().__init__(run)
        self.widths = np.zeros(run.layers.slots)

    def on_output(self, layer, output):
        self.widths[layer] = output.shape[-1]

    def notes(self):
        return {"widths": self.widths}

    def columns(self, totals, notes):
        widths = np.max([rank["widths"] for rank in notes], axis=0)
        return {"act_width": Column.where(widths > 0, widths)}


@pytest.fixture
def with_a_new_probe():
    probes.PROBES.append(Width)
    yield
    probes.PROBES.remove(Width)


@pytest.mark.usefixtures("with_a_new_probe")
def test_a_new_statistic_needs_only_its_probe():
    logger = Memory()
    history = watched(Regressor(), data(2), {"logger": logger}, log_stats="act_width").history
    assert logger.series("act_width/net.4") == {0: 3, 1: 3}
    assert history["act_width"].values.tolist() == [[8, 8, 8, 8, 3]] * 2
    assert "act width" in plot.flow(history, "act_width").get_suptitle()
    assert "act_width" in write_report(history, "report.html").read_text("utf-8")


def test_the_probes_give_every_released_statistic_but_the_guards():
    assert set(STATS) - set(probes.declared_stats()) == {"grad_l2_peak", *TERM_STATS}
