import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_gradwatch
from lightning_gradwatch import GradWatch, GradWatchWarning, observe, watch_loop
from lightning_gradwatch.history.bins import NONFINITE_BIN
from lightning_gradwatch.history.reader import read_rows
from tests.integrations.test_compile import outcome
from tests.support.reference import MEASURES, statistics
from tests.support.runs import Memory, Regressor, assert_identical, data, fit, needs_torchscript, scaler, watched


class Gate(nn.Module):
    def __init__(self, name="logits", mask=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)
        self.name, self.mask = name, mask

    def forward(self, x):
        logits = self.first(x) * 2 + 1
        if self.mask is not None:
            logits = logits.masked_fill(torch.arange(8) > 4, self.mask)
        return self.last(self.look(lightning_gradwatch.observe(self.name, logits)).softmax(-1))

    def look(self, logits):
        return logits


class Remembering(Gate):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.values, self.gradients = [], []

    def look(self, logits):
        self.values.append(logits.detach().clone())
        if logits.requires_grad:
            logits.register_hook(self.gradients.append)
        return logits


def check(history, source, layer, by_step):
    for measure in MEASURES:
        grid = history[f"{source}_{measure}"]
        expected = [statistics(tensors)[measure] for tensors in by_step]
        tolerance = {"abs": 0.03} if measure == "near_zero" else {"rel": 1e-5, "abs": 1e-9}
        assert grid.values[:, grid.layers.index(layer)] == pytest.approx(expected, **tolerance), measure


@pytest.mark.parametrize("scale", [1, 256])
def test_a_tensor_and_its_gradient_are_a_layer_in_running_order(scale):
    gate, logger = Remembering(), Memory()
    settings = {"accumulate_grad_batches": 2, "logger": logger, "plugins": scaler() if scale > 1 else None}
    history = watched(Regressor(gate), data(4), settings).history
    assert history["act_l2"].layers == ["net.first", "net.logits", "net.last"]
    assert history["grad_l2"].layers == ["net.first", "net.last"]
    check(history, "act", "net.logits", [gate.values[:2], gate.values[2:]])
    gradients = [gradient.double() / scale for gradient in gate.gradients]
    check(history, "act_grad", "net.logits", [gradients[:2], gradients[2:]])
    assert list(logger.series("act_l2/net.logits")) == [0, 1]


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo().min])
def test_a_mask_does_not_drown_the_statistics(mask):
    gate = Remembering(mask=mask)
    history = watched(Regressor(gate), data(2), histograms=True).history
    check(history, "act", "net.logits", [[values[:, :5]] for values in gate.values])
    counts = next(read_rows(history, histograms=["act"])).histograms["act"][1]
    assert (counts.sum(), counts[NONFINITE_BIN]) == (40, 0)


def test_terms_of_the_loss_counts_and_values_that_are_not_finite():
    class Terms(Regressor):
        def training_step(self, batch, batch_idx):
            for name, value in {"nan": [math.nan, -math.inf], "log of 0": -math.inf, "counts": [3, 4]}.items():
                observe(name, torch.tensor(value))
            if batch_idx == 1:
                observe("net", torch.ones(4))
            return 3 * observe("error", super().training_step(batch, batch_idx))

    history = watched(Terms(), data(3)).history
    norms = dict(zip(history["act_l2"].layers, history["act_l2"].values.T, strict=True))
    assert list(norms)[:3] == ["nan", "log of 0", "counts"]
    assert np.isnan(norms["nan"]).all()
    assert (norms["log of 0"][0], norms["counts"][0]) == (math.inf, pytest.approx(5))
    assert norms["error"] == pytest.approx(history.curves["loss"].values / 3)
    assert norms["net_observed"] == pytest.approx([math.nan, 2, math.nan], nan_ok=True)
    assert history["act_grad_l2"].values[:, -1].tolist() == [3, 3, 3]


def test_a_name_that_a_module_has_and_one_that_is_excluded():
    assert "net.first_observed" in watched(Regressor(Gate("first")), data(1)).history["act_l2"].layers
    assert watched(Regressor(Gate()), data(1), exclude="logits").history["act_l2"].layers == ["net.first", "net.last"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_under_checkpointing_it_counts_once(reentrant):
    class Checkpointed(Regressor):
        def forward(self, x):
            return checkpoint(self.net, x.requires_grad_(), use_reentrant=reentrant)

    history, plain = watched(Checkpointed(Gate()), data(2)).history, watched(Regressor(Gate()), data(2)).history
    for stat in ("act_l2", "act_grad_l2"):
        assert history[stat].values == pytest.approx(plain[stat].values)


def test_a_replay_is_not_observed():
    with pytest.warns(GradWatchWarning, match="not applied"):
        history = watched(Regressor(gate := Remembering()), data(2, bad_labels=[1]), on_nonfinite="skip").history
    check(history, "act", "net.logits", [[values] for values in gate.values[:2]])


def test_in_a_plain_loop_evaluation_is_left_out():
    gate = Remembering()
    optimizer = torch.optim.SGD(gate.parameters(), 0.1)
    with watch_loop(gate, optimizer, every_n_steps=1) as watch:
        for x, y in data(2):
            with torch.no_grad():
                gate(x * 100)
            F.mse_loss(gate(x), y).backward()
            optimizer.step()
    check(watch.history, "act", "logits", [[values] for values in gate.values[1::2]])


def test_compiled_code_is_left_whole_and_the_extra_pass_observes():
    def make(backend):
        return Regressor(torch.compile(Gate(), backend=backend, fullgraph=True))

    state, graphs = outcome(make, "eager", watch := GradWatch(every_n_steps=1, extra_pass=True))
    assert_identical((state, graphs), (outcome(make, "eager")[0], 1))
    fit(Regressor(gate := Remembering()), data(12))
    check(watch.history, "act_grad", "net.logits", [[gradient] for gradient in gate.gradients])


@pytest.mark.parametrize(
    "export", [pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript), torch.fx.symbolic_trace]
)
def test_a_model_that_observes_can_be_scripted_and_traced(export):
    class Plain(nn.Module):
        def forward(self, x):
            return observe("double", 2 * x)

    for model in (export(Plain()), Plain()):
        assert model(torch.ones(())) == 2


def test_wrong_arguments_are_named_also_outside_a_measured_step():
    with pytest.raises(TypeError, match="a name and then a tensor, but got a Tensor and a str"):
        observe(torch.ones(1), "name")
    with pytest.raises(ValueError, match="not empty"):
        observe("", torch.ones(1))
