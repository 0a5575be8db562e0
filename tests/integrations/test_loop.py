import math
from contextlib import nullcontext

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.plugins import MixedPrecision
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_gradwatch import GradWatchWarning, NonFiniteError, watch_loop
from tests.measure.test_true_numbers import Functional
from tests.support.runs import Memory, Regressor, assert_identical, assert_no_hooks, data, scaler, small_net, watched


def train(model, optimizer, loader, scaler=None, backward=torch.Tensor.backward):
    torch.manual_seed(0)
    for x, y in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scaler is not None):
            loss = F.mse_loss(model(x), y)
        if scaler is None:
            backward(loss)
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        with torch.no_grad():
            model.eval()(x * math.nan), model.train()


@pytest.mark.parametrize("scaled", [False, True])
def test_the_callback_and_the_loop_give_the_same_statistics(scaled):
    def make():
        return Regressor(Functional(small_net(), torch.tanh))

    expected = watched(make(), data(), {"plugins": scaler() if scaled else None}).history
    model, own_scaler = make(), torch.amp.GradScaler("cpu", init_scale=256) if scaled else None
    optimizer = model.configure_optimizers()
    with watch_loop(model, optimizer, scaler=own_scaler, every_n_steps=1) as watch:
        train(model, optimizer, data(), own_scaler)
    assert watch.history.stats == expected.stats
    assert "act_saturated" in expected
    for stat in expected:
        assert watch.history[stat].layers == expected[stat].layers
        np.testing.assert_allclose(watch.history[stat].values, expected[stat].values, rtol=1e-9, atol=1e-12)


def test_a_watched_loop_is_bit_identical_and_nothing_stays_behind():
    def outcome(watch):
        model = small_net()
        optimizer = torch.optim.Adam(model.parameters())
        with watch(model, optimizer):
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            train(model, optimizer, data(60))
            schedule.step()
        train(model, optimizer, data(2))
        assert_no_hooks(model)
        return model.state_dict(), torch.get_rng_state()

    logger = Memory()
    assert_identical(outcome(lambda *both: watch_loop(*both, logger)), outcome(lambda *_: nullcontext()))
    assert [step for step, _ in logger.calls] == [0, 49]


def test_one_line_puts_histograms_into_tensorboard():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    optimizer, logger = torch.optim.SGD(model.parameters(), 0.1), TensorBoardLogger("logs")
    with watch_loop(model, optimizer, logger, histograms=True):
        train(model, optimizer, data(1))
    events = EventAccumulator(logger.log_dir).Reload()
    assert {"weight_hist/0", "act_hist/1", "grad_hist/2"} <= set(events.Tags()["histograms"])
    gradient = torch.cat([parameter.grad.flatten() for parameter in model[2].parameters()])
    histogram = events.Histograms("grad_hist/2")[0].histogram_value
    assert histogram.bucket[1:] == np.histogram(gradient.numpy(), histogram.bucket_limit)[0].tolist()


class Blown(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, x):
        return self.second(self.norm(self.first(x)).relu() * math.inf)


@pytest.mark.parametrize("how", ["plain", "scaler", "fabric", "fabric with a scaler"])
def test_a_bad_step_stops_before_the_update(how):
    model = Blown()
    optimizer, before = torch.optim.AdamW(model.parameters()), [p.clone() for p in model.parameters()]
    grad_scaler = torch.amp.GradScaler("cpu", init_scale=8) if "scaler" in how else None
    settings = {"scaler": grad_scaler}
    if how.startswith("fabric"):
        fabric = L.Fabric(accelerator="cpu", plugins=grad_scaler and MixedPrecision("16-mixed", "cpu", grad_scaler))
        model, optimizer = fabric.setup(model, optimizer)
        settings = {"backward": fabric.backward}
    watch = watch_loop(model, optimizer, scaler=settings.get("scaler"))
    with pytest.raises(NonFiniteError, match=r"(?s)find_origin.*'first\.weight'") as caught, watch:
        train(model, optimizer, data(), **settings)
    assert caught.value.incident.step == (3 if grad_scaler else 0)
    assert caught.value.incident.layers == ("first", "norm", "second")
    assert_identical(list(model.parameters()), before)
    assert_no_hooks(model)


@pytest.mark.parametrize("scaled", [False, True])
def test_skipping_puts_back_the_buffers(scaled):
    model, grad_scaler = small_net(), torch.amp.GradScaler("cpu", init_scale=256) if scaled else None
    optimizer = torch.optim.Adam(model.parameters())
    watch = watch_loop(model, optimizer, scaler=grad_scaler, on_nonfinite="skip")
    with pytest.warns(GradWatchWarning, match="at step 2"), watch:
        train(model, optimizer, data(bad=[2]), grad_scaler)
    assert watch.history.incidents == watch.incidents
    assert model[1].num_batches_tracked == 5
    assert model[1].running_mean.isfinite().all()


def test_the_loop_may_catch_the_error_and_go_on():
    model = small_net()
    optimizer = torch.optim.Adam(model.parameters())
    with watch_loop(model, optimizer, every_n_steps=1) as watch:
        with pytest.raises(NonFiniteError):
            train(model, optimizer, data(2, bad=[1]))
        train(model, optimizer, data(2))
    assert np.isfinite(watch.history["act_l2"].values).all(axis=1).tolist() == [True, False, True, True]


def test_a_closure_and_reentrant_checkpointing():
    model, x = nn.Sequential(nn.Linear(6, 3)), torch.ones(2, 6, requires_grad=True)
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.1), model(x).norm().item()
    with watch_loop(model, optimizer) as watch:
        optimizer.step(lambda: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True).sum().backward())
    assert watch.history["act_l2"].values.item() == pytest.approx(expected)
    assert watch.history["act_grad_l2"].values.item() == pytest.approx(6**0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"on_nonfinite": "stop"}, "one of 'raise', 'skip', 'warn', but got 'stop'"),
        ({"logger": "logs"}, "`logger` must be None, a Lightning logger"),
        ({"optimizer": []}, "`optimizer` must be one torch optimizer"),
        ({"scaler": 2.0}, "`scaler` must be None or a GradScaler"),
    ],
)
def test_wrong_arguments(arguments, message):
    model = small_net()
    with pytest.raises(ValueError, match=message):
        watch_loop(model, **{"optimizer": torch.optim.Adam(model.parameters())} | arguments)


def test_what_is_spoiled_after_unscaling_is_no_overflow():
    model, grad_scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(NonFiniteError), watch_loop(model, optimizer, scaler=grad_scaler):
        grad_scaler.scale(model(torch.zeros(2)).sum()).backward()
        grad_scaler.unscale_(optimizer)
        model.weight.grad /= model.weight.grad.norm()
        grad_scaler.step(optimizer)
    assert model.weight.isfinite().all()
