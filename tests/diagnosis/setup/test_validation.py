"""Validation that is at chance or in the wrong mode, beside validation that is only poor, late or unusual."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradwatch import GradWatch, watch_loop
from tests.support.cases import batches, digits, mlp
from tests.support.dynamics import shuffled
from tests.support.mistakes import Stepper, classify, kinds, watch_of
from tests.support.runs import assert_identical, fit

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
X, Y = (part[:1500] for part in digits())
NEW_X, NEW_Y = (part[1500:] for part in digits())


class Validated(Stepper):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.step(self, *batch))


class Lagging(Validated):
    """Validates an average of its weights, which has hardly left the first ones."""

    def on_fit_start(self):
        self.average = [copy.deepcopy(self.net)]

    def validation_step(self, batch, batch_idx):
        for old, new in zip(self.average[0].parameters(), self.net.parameters(), strict=True):
            old.data.lerp_(new, 0.002)
        self.log("val_loss", F.cross_entropy(self.average[0](batch[0]), batch[1]))


def regress(module, x, y):
    return F.mse_loss(module.net(x), F.one_hot(y, 10).float())


def validated(*loaders, step=classify, cls=Validated, data=(X, Y), steps=200, every=None, **settings):
    torch.manual_seed(0)
    module = cls(step, net=mlp(64, 64, 10))
    loaders = [batches(*loader, size=32) for loader in loaders]
    settings |= {"validate_on": loaders, "max_epochs": None, "max_steps": steps}
    return watch_of(module, shuffled(*data), {"every_n_steps": every}, **settings)


ORDER = NEW_Y.argsort()
MISMATCHED = {
    "other ids": ((NEW_X, (NEW_Y + 1) % 10), "the same ids for their labels"),
    "other ids, sorted": ((NEW_X[ORDER], (NEW_Y[ORDER] * 3 + 1) % 10), "the same ids for their labels"),
    "out of step": ((NEW_X, NEW_Y[torch.randperm(len(NEW_Y), generator=torch.Generator().manual_seed(0))]), "same ids"),
    "one folder": ((NEW_X, 0 * NEW_Y + 3), "All of them have the label 3."),
    "blank inputs": ((0 * NEW_X, NEW_Y), "It gives all of them the same answer."),
}
HEALTHY = {
    "as it should be": [(NEW_X, NEW_Y)],
    "sorted by class": [(NEW_X[ORDER], NEW_Y[ORDER])],
    "one class only": [(X[Y == 4], Y[Y == 4])],
    "much harder": [(NEW_X + 0.7 * torch.randn(NEW_X.shape, generator=torch.Generator().manual_seed(0)), NEW_Y)],
    "beside a set that is out of its domain": [(NEW_X.flip(1), (NEW_Y + 1) % 10), (NEW_X, NEW_Y)],
    "a handful": [(NEW_X[:6], (NEW_Y[:6] + 1) % 10)],
}


@pytest.mark.parametrize("name", MISMATCHED)
def test_validation_at_chance_beside_training_that_fits(name):
    loader, words = MISMATCHED[name]
    (finding,) = validated(loader).findings
    assert finding.kind == "validation_mismatch"
    assert words in finding.message


def test_a_regression_is_judged_too_and_the_last_validation_of_a_run_is_enough():
    assert kinds(validated(MISMATCHED["other ids"][0], step=regress, steps=400).findings) == ["validation_mismatch"]
    assert kinds(validated(MISMATCHED["other ids"][0], check_val_every_n_epoch=4).findings) == ["validation_mismatch"]


def test_labels_that_were_learnt_by_heart_point_to_the_data():
    noise = torch.randn(256, 64), torch.randint(10, (256,))
    (finding,) = validated((torch.randn(256, 64), torch.randint(10, (256,))), data=noise, every=10).findings
    assert "by heart. Try: look at a few samples with their targets" in finding.message


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("step", [classify, regress])
def test_healthy_validation_is_left_alone(name, step):
    assert validated(*HEALTHY[name], step=step).findings == []


def test_an_average_of_the_weights_that_lags_is_left_alone():
    assert validated((NEW_X, NEW_Y), cls=Lagging).findings == []


class WithAverage(Validated):
    def on_fit_start(self):
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.average(batch[0]), batch[1]))


class Averaging(L.Callback):
    """It swaps its average in for each validation, as Lightning's own does."""

    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.net)

    def on_validation_start(self, trainer, module):
        for ours, theirs in zip(self.average.parameters(), module.net.parameters(), strict=True):
            ours.data, theirs.data = theirs.data, ours.data

    on_validation_end = on_validation_start


class WithCallback(Validated):
    def configure_callbacks(self):
        return Averaging()


@pytest.mark.parametrize("cls", [WithAverage, WithCallback])
def test_one_that_has_learnt_nothing_yet_is_said_to_be_unchecked(cls):
    watch = validated((NEW_X[:64], NEW_Y[:64]), cls=cls)
    assert watch.findings == []
    assert "an average of the weights" in watch.history.unchecked["validation_mismatch"]


def test_an_average_does_not_excuse_answers_that_are_sure_and_wrong():
    class Unused(WithAverage):
        validation_step = Validated.validation_step

    assert kinds(validated(MISMATCHED["other ids"][0], cls=Unused).findings) == ["validation_mismatch"]


def test_validation_without_one_of_torchs_losses_is_said_to_be_unchecked():
    class Accuracy(Validated):
        def validation_step(self, batch, batch_idx):
            self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    assert "none of torch's loss" in validated((NEW_X, NEW_Y), cls=Accuracy).history.unchecked["validation_mismatch"]


def normed():
    torch.manual_seed(0)
    return Stepper(classify, net=nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10)))


@torch.no_grad()
def evaluate(net, count=8):
    for x in NEW_X.split(32)[:count]:
        net(x)


def in_eval_mode(net):
    evaluate(net.eval())
    net.train()


def put_back(net):
    state = copy.deepcopy(net.state_dict())
    evaluate(net)
    net.load_state_dict(state)


def after_each_epoch(function):
    return L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, module: function(module.net))


def found_with(callback):
    fit(watched := normed(), batches(X, Y, size=100), watch := GradWatch(), callback, max_epochs=2)
    fit(plain := normed(), batches(X, Y, size=100), callback, max_epochs=2)
    assert_identical(watched.state_dict(), plain.state_dict())
    return watch.findings


def test_an_evaluation_without_eval_is_noticed_by_its_norm_statistics():
    (finding,) = found_with(after_each_epoch(evaluate))
    assert (finding.kind, finding.layers, finding.step) == ("wrong_mode", ("net.1",), 14)
    assert "took in 8 batches" in finding.message


@pytest.mark.parametrize(
    "function",
    [
        in_eval_mode,
        put_back,
        lambda net: evaluate(net, 1),
        lambda net: torch.optim.swa_utils.update_bn(X.split(99), net),
    ],
    ids=["eval", "put back", "one sample", "update_bn"],
)
def test_statistics_that_stay_or_are_made_anew_are_left_alone(function):
    assert found_with(after_each_epoch(function)) == []


@pytest.mark.parametrize("every", [1, 10])
def test_a_loop_that_evaluates_now_and_then_differs_from_one_that_runs_a_teacher_on_each_step(every):
    module = normed()
    optimizer = module.configure_optimizers()
    with watch_loop(module, optimizer) as watch:
        for step, batch in enumerate(batches(X, Y, size=50)):
            optimizer.zero_grad()
            watch.call(classify, module, *batch).backward()
            optimizer.step()
            if (step + 1) % every == 0:
                evaluate(module.net)
    assert kinds(watch.findings) == ["wrong_mode"] * (every > 1)
