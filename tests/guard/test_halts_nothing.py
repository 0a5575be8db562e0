"""What would have been fine is not halted, and what only looks fine is."""

import math
import warnings
from contextlib import nullcontext
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, watch_loop
from tests.support.runs import Regressor, assert_identical, data, fit, scaler, state_of

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")


class PerClass(Regressor):
    def __init__(self, uses_it=False):
        super().__init__()
        self.register_buffer("errors", torch.zeros(3), persistent=False)
        self.uses_it = uses_it

    def training_step(self, batch, batch_idx):
        errors, weight = (self(batch[0]) - batch[1]).square().mean(1), 1 + self.errors.sum() if self.uses_it else 1
        self.errors.copy_(torch.stack([errors.detach()[: label * batch_idx].mean() for label in range(3)]))
        return errors.mean() * weight


def test_nan_in_a_buffer_that_nothing_stores_halts_nothing():
    def weights(*callbacks):
        return fit(PerClass(), data(), *callbacks, max_epochs=2).lightning_module.state_dict()

    assert_identical(weights(GradWatch(every_n_steps=1, rollback=True, on_nonfinite="skip")), weights())


def test_until_it_reaches_the_loss():
    with pytest.raises(NonFiniteError, match=r"(?s)at step 1 .*'errors' held NaN"):
        fit(PerClass(uses_it=True), data(), GradWatch())


class Distance(nn.Linear):
    """The gradient of its bias is infinite in a batch of zeros, and that of its weight NaN."""

    def __init__(self, with_nan=True):
        torch.manual_seed(0)
        super().__init__(6, 3)
        self.weight.requires_grad_(with_nan)

    def forward(self, x):
        output = super().forward(x)
        return (output - output.detach() + x.abs().sum()).sqrt()


def with_zeros():
    loader = data()
    for at in (0, 3):
        loader.dataset[at][0].zero_()
        loader.dataset[at][1].fill_(1)
    return loader


def gradients(module):
    return [parameter.grad for parameter in module.parameters() if parameter.grad is not None]


def to_zero(module):
    for gradient in gradients(module):
        gradient.nan_to_num_(0, 0, 0)


def to_a_bound(module):
    for gradient in gradients(module):
        gradient.nan_to_num_(0, 1e4, -1e4)


def thrown_away(module):
    if not all(gradient.isfinite().all() for gradient in gradients(module)):
        module.zero_grad()


def clipped(module):
    nn.utils.clip_grad_value_(module.parameters(), 0.5)


def clamped(module):
    for gradient in gradients(module):
        gradient.clamp_(-2, 2)


def train(place, treat, with_nan, *callbacks, **settings):
    class Earlier(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            treat(module)

    class Manual(Regressor):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            treat(self)
            self.optimizers().step()

    module = (Manual if place == "manual" else Regressor)(Distance(with_nan))
    module.automatic_optimization = place != "manual"
    if hasattr(module, place):
        setattr(module, place, lambda *_, **__: treat(module))
    return state_of(fit(module, with_zeros(), *[Earlier()] * (place == "callback"), *callbacks, **settings))


PLACES = ["on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "callback", "manual"]


@pytest.mark.parametrize("with_nan", [False, True])
@pytest.mark.parametrize("treat", [to_zero, to_a_bound, thrown_away])
@pytest.mark.parametrize("place", PLACES)
def test_gradients_that_the_user_mends_cost_one_warning_with_the_origin(place, treat, with_nan):
    with pytest.warns(GradWatchWarning) as warned:
        state = train(place, treat, with_nan, watch := GradWatch(diagnose=False))
    (message,) = (str(warning.message) for warning in warned if warning.category is GradWatchWarning)
    assert "at step 0, and your code made them finite" in message
    assert "Origin: the backward of sqrt gave" in message
    assert watch.incidents == []
    assert_identical(state, train(place, treat, with_nan))


@pytest.mark.parametrize("settings", [lambda: {"accumulate_grad_batches": 2}, lambda: {"plugins": scaler()}])
def test_also_with_accumulation_or_a_scaler(settings):
    with pytest.warns(GradWatchWarning, match="made them finite"):
        state = train("on_after_backward", to_zero, True, GradWatch(diagnose=False), **settings())
    assert_identical(state, train("on_after_backward", to_zero, True, **settings()))


@pytest.mark.parametrize("treat", [clipped, clamped])
@pytest.mark.parametrize("place", [*PLACES, "trainer"])
def test_clipping_is_no_mending(place, treat):
    settings = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": "value"} if place == "trainer" else {}
    hook = ("on_after_backward", lambda _: None) if place == "trainer" else (place, treat)
    train(*hook, False, watch := GradWatch(on_nonfinite="skip", diagnose=False), **settings)
    assert [(incident.step, incident.origin.op) for incident in watch.incidents] == [(0, "sqrt"), (3, "sqrt")]


@pytest.mark.parametrize(("treat", "steps"), [(to_zero, []), (clipped, [0, 3])])
def test_a_loop_is_judged_alike(treat, steps):
    model = Distance(with_nan=False)
    optimizer = torch.optim.SGD(model.parameters())
    with warnings.catch_warnings(record=True) as caught, watch_loop(model, optimizer, on_nonfinite="skip") as watch:
        warnings.simplefilter("always")
        for x, y in with_zeros():
            optimizer.zero_grad()
            watch.call(lambda x, y: F.mse_loss(model(x), y), x, y).backward()
            treat(model)
            optimizer.step()
    assert [incident.step for incident in watch.incidents] == steps
    assert "Origin: the backward of sqrt" in str(caught[0].message)


def test_mending_does_not_excuse_spoiled_buffers():
    module = Regressor()
    module.on_before_optimizer_step = lambda _: to_zero(module)
    with pytest.raises(NonFiniteError, match="running_mean"):
        fit(module, data(bad=[2]), GradWatch())
    assert module.net[1].running_mean.isfinite().all()


class Outlier(Regressor):
    def __init__(self, optimizer, factor=1e22, at=2):
        super().__init__(optimizer=optimizer)
        self.factor, self.at = factor, at

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (self.factor if batch_idx == self.at else 1)


class Lamb(torch.optim.SGD):
    """Another library's, which is known only by its state."""

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("exp_avg_sq", torch.zeros_like(parameter)).add_(parameter.grad**2)


OPTIMIZERS = torch.optim


@pytest.mark.parametrize(
    ("optimizer", "at"),
    [
        *((getattr(OPTIMIZERS, name), 0) for name in ("Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adafactor")),
        (partial(OPTIMIZERS.Adam, fused=True), 2),
        (Lamb, 2),
    ],
)
def test_a_gradient_that_is_too_large_to_square_is_skipped_before_the_update(optimizer, at):
    def outcome(factor):
        trainer = fit(Outlier(optimizer, factor, at), data(), watch := GradWatch(on_nonfinite="skip", diagnose=False))
        return state_of(trainer), watch.incidents

    state, (incident,) = outcome(1e22)
    assert (incident.step, incident.action, incident.origin.phase) == (at, "skipped", "optimizer")
    assert "too large to square" in incident.message and "net.4" in incident.layers
    assert_identical(state, outcome(math.nan)[0])


@pytest.mark.parametrize(
    ("optimizer", "factor", "settings"),
    [
        (partial(OPTIMIZERS.SGD, lr=1e-25, momentum=0.9), 1e22, {}),
        (OPTIMIZERS.Adamax, 1e22, {}),
        (OPTIMIZERS.Rprop, 1e22, {}),
        (OPTIMIZERS.Adam, 1e17, {}),
        (OPTIMIZERS.Adam, 1e22, {"gradient_clip_val": 1.0}),
        (OPTIMIZERS.Adam, 1e22, {"gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"}),
        (OPTIMIZERS.Adam, 1e22, {"precision": "64-true"}),
        (partial(OPTIMIZERS.Adam, eps=1e-3), 2e3, {"precision": "16-true"}),
    ],
)
def test_one_that_is_never_squared_or_fits_is_left_alone(optimizer, factor, settings):
    def outcome(*callbacks):
        return state_of(fit(Outlier(optimizer, factor), data(), *callbacks, **settings))

    assert_identical(outcome(GradWatch(diagnose=False)), outcome())


@pytest.mark.parametrize("policy", ["raise", "skip", "warn"])
@pytest.mark.parametrize(("name", "value"), [("exp_avg_sq", math.inf), ("exp_avg", math.nan)])
def test_optimizer_state_that_arrives_spoiled_is_reported_before_it_is_used(name, value, policy):
    fit(Regressor(), data()).save_checkpoint("last.ckpt")
    saved = torch.load("last.ckpt", weights_only=False)
    saved["optimizer_states"][0]["state"][0][name][0] = value
    torch.save(saved, "last.ckpt")
    module, watch = Regressor(), GradWatch(on_nonfinite=policy, diagnose=False)
    with nullcontext() if policy == "warn" else pytest.raises(NonFiniteError, match="an earlier checkpoint"):
        fit(module, data(), watch, ckpt_path="last.ckpt", max_epochs=2)
    incident = watch.incidents[0]
    assert (incident.step, incident.origin.phase) == (6, "setup")
    assert f"'net.0.weight: {name}' held" in incident.origin.reason
    if policy != "warn":
        assert_identical(module.state_dict(), saved["state_dict"])
