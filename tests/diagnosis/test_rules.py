"""The labelled runs, and others of both sorts that the rules were not written against."""

import pickle
import warnings
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from lightning_gradwatch import GradWatch, GradWatchWarning, diagnose, watch_loop
from lightning_gradwatch.diagnosis.diagnoser import Diagnoser
from lightning_gradwatch.history.reader import Moment
from tests.support.cases import CASES, batches, digits, mlp
from tests.support.histories import row
from tests.support.runs import Regressor, TwoOptimizers, data, fit

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
LABELLED = [name for name, build in CASES.items() if build().kind != "nonfinite"]


def findings_of(module, loader, options=None, **settings):
    watch = GradWatch(**{"every_n_steps": 5} | (options or {}))
    fit(module, loader, watch, **{"max_epochs": None, "max_steps": 120} | settings)
    assert watch.incidents == []
    assert diagnose(watch.history) == watch.findings
    return watch.findings


@pytest.mark.parametrize("name", LABELLED)
@pytest.mark.parametrize("every", [5, 50])
def test_the_labelled_runs(name, every):
    case = CASES[name]()
    findings = findings_of(
        case.module, case.loader, {"every_n_steps": every}, **case.trainer_kwargs | {"max_steps": 200}
    )
    if name in ("relus_die", "tanh_saturated"):
        assert findings.pop(0).kind == "inputs_not_scaled"
        assert findings[0].message.endswith("(inputs_not_scaled). Try: fix that first.")
    assert [finding.kind for finding in findings] == ([case.finding] if case.finding else [])
    assert all(case.layers & set(finding.layers) for finding in findings)


class Chain(nn.Module):
    """Linear layers with a function between them."""

    def __init__(self, *widths, between):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.between = between

    def forward(self, x):
        for index, layer in enumerate(self.layers[:-1]):
            x = self.between[index % len(self.between)](layer(x))
        return self.layers[-1](x)


def altered(net, change):
    with torch.no_grad():
        change(net)
    return net


def scheduled(factor, interval="step", lr=1e-3):
    def configure(parameters):
        optimizer = optim.Adam(parameters, lr)
        schedule = optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": interval}}

    return configure


def with_first_layer_at(rate):
    def configure(parameters):
        parameters = list(parameters)
        return optim.Adam([{"params": parameters[:2], "lr": rate}, {"params": parameters[2:]}], 1e-3)

    return configure


class Experts(nn.Module):
    def __init__(self, dense):
        super().__init__()
        self.stem, self.router, self.dense = nn.Linear(64, 32), nn.Linear(32, 32), dense
        self.experts = nn.ModuleList(mlp(32, 16, 10) for _ in range(32))

    def forward(self, x):
        hidden = self.stem(x)
        weight, choice = self.router(hidden).softmax(1).max(1)
        output = x.new_zeros(len(x), 10)
        for index, expert in enumerate(self.experts):
            chosen = choice == index
            if self.dense:
                output = output + expert(hidden) * (weight * chosen)[:, None]
            elif chosen.any():
                output[chosen] = expert(hidden[chosen]) * weight[chosen, None]
        return output


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher, self.unused_head = mlp(64, 32, 10), mlp(64, 32, 10), nn.Linear(3, 3)

    def forward(self, x):
        with torch.no_grad():
            for ours, theirs in zip(self.student.parameters(), self.teacher.parameters(), strict=True):
                theirs.lerp_(ours, 0.01)
            target = self.teacher(x)
        return self.student(x) + 0.1 * target


class FeatureExtractor(nn.Sequential):
    def forward(self, x):
        with torch.no_grad():
            x = self[0].eval()(x)
        return self[1](x)


def convnet():
    def stage(width):
        return nn.Conv2d(width, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()

    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *stage(1), *stage(8), *stage(8), nn.Flatten(), nn.Linear(512, 10))


def row_transformer():
    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(3)]
    return nn.Sequential(nn.Unflatten(1, (8, 8)), nn.Linear(8, 32), *layers, nn.Flatten(), nn.Linear(256, 10))


SGD, ADAM = partial(optim.SGD, lr=0.05), partial(optim.Adam, lr=3e-3)
CE = F.cross_entropy


def one_hot_bce(output, y):
    return F.binary_cross_entropy(output, F.one_hot(y, 10).float())


# The network, its optimizer, its loss, and for a broken run its finding and one layer of that.
OTHERS = {
    "functional sigmoids": lambda: (
        Chain(64, *[32] * 6, 10, between=[torch.sigmoid]),
        SGD,
        CE,
        "vanishing_gradients",
        "layers.0",
    ),
    "tiny weights": lambda: (
        altered(mlp(64, *[32] * 6, 10, act=nn.Tanh), lambda net: [p.mul_(0.15) for p in net.parameters()]),
        *(SGD, CE, "vanishing_gradients", "0"),
    ),
    "huge weights": lambda: (
        altered(mlp(64, *[64] * 6, 10), lambda net: [nn.init.normal_(p) for p in net.parameters()]),
        *(partial(optim.Adam, lr=1e-4), CE, "exploding_gradients", "0"),
    ),
    "one dead functional layer": lambda: (
        altered(Chain(64, 32, 32, 10, between=[F.relu]), lambda net: net.layers[1].bias.fill_(-9)),
        *(ADAM, CE, "dead_units", "layers.1"),
    ),
    "a dead subclass of ReLU": lambda: (
        altered(mlp(64, 32, 10, act=type("Rectifier", (nn.ReLU,), {})), lambda net: net[0].bias.fill_(-20)),
        *(ADAM, CE, "dead_units", "1"),
    ),
    "one dead convolution": lambda: (
        altered(convnet(), lambda net: net[5].bias.fill_(-50)),
        SGD,
        CE,
        "dead_units",
        "6",
    ),
    "one saturated functional layer": lambda: (
        altered(Chain(64, 32, 32, 10, between=[torch.tanh]), lambda net: net.layers[0].weight.mul_(200)),
        *(ADAM, CE, "saturated_units", "layers.0"),
    ),
    "rounding": lambda: (
        Chain(64, 32, 32, 10, between=[lambda x: (4 * x).round(), F.relu]),
        ADAM,
        CE,
        "no_gradient",
        "layers.0",
    ),
    "times zero": lambda: (
        Chain(64, 32, 32, 10, between=[F.relu, lambda x: 0 * x]),
        ADAM,
        CE,
        "no_gradient",
        "layers.1",
    ),
    "one layer forgotten": lambda: (mlp(64, 32, 32, 10), lambda p: ADAM(list(p)[2:]), CE, "not_in_optimizer", "0"),
    "one layer too fast": lambda: (mlp(64, 32, 10, act=nn.GELU), with_first_layer_at(3.0), CE, "update_too_large", "0"),
    "one layer too slow": lambda: (mlp(64, 32, 32, 10), with_first_layer_at(1e-9), CE, "update_too_small", "0"),
    "a tiny rate": lambda: (mlp(64, 32, 10), partial(optim.Adam, lr=1e-6), CE, "update_too_small", "0"),
    "a rate of zero": lambda: (mlp(64, 32, 10), partial(optim.SGD, lr=0), CE, "update_too_small", "0"),
    "convnet": lambda: (convnet(), partial(optim.SGD, lr=0.02, momentum=0.9), CE),
    "transformer with warm-up": lambda: (row_transformer(), scheduled(lambda step: step / 4000), CE),
    "warm-up by epochs from zero": lambda: (mlp(64, 32, 10), scheduled(lambda epoch: epoch / 5, "epoch"), CE),
    "a decay to nothing": lambda: (mlp(64, 32, 10), scheduled(lambda step: 0.7**step), CE),
    "a layer frozen by its rate": lambda: (mlp(64, 32, 10), with_first_layer_at(0), CE),
    "sparse experts": lambda: (Experts(dense=False), ADAM, CE),
    "dense experts": lambda: (Experts(dense=True), ADAM, CE),
    "a teacher and an unused head": lambda: (WithTeacher(), ADAM, CE),
    "a feature extractor": lambda: (FeatureExtractor(mlp(64, 32, 32), nn.Linear(32, 10)), ADAM, CE),
    "a summed loss": lambda: (mlp(64, 32, 10), ADAM, lambda a, b: CE(a, b, reduction="sum") * 1000),
    "targets in the thousands": lambda: (mlp(64, 32, 1), ADAM, lambda a, b: F.mse_loss(a[:, 0], 1e4 * b)),
    "confident sigmoid outputs": lambda: (
        mlp(64, 64, 10).append(nn.Sigmoid()),
        partial(optim.Adam, lr=0.05),
        one_hot_bce,
    ),
    "a bold linear model": lambda: (nn.Sequential(nn.Linear(64, 10)), partial(optim.Adam, lr=0.1), CE),
    "a head that starts at zero": lambda: (
        altered(mlp(64, 32, 32, 10), lambda net: net[4].weight.zero_()),
        *(scheduled(lambda step: step / 1000), CE),
    ),
    "a few tanh layers": lambda: (mlp(64, *[32] * 3, 10, act=nn.Tanh), SGD, CE),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_runs(name):
    torch.manual_seed(0)
    net, optimizer, loss, *expected = OTHERS[name]()
    findings = findings_of(Regressor(net, optimizer, loss), batches(*digits(), size=32))
    if name in ("transformer with warm-up", "a decay to nothing", "a head that starts at zero"):
        assert findings.pop(0).kind == "schedule_misfit"  # and its small updates are no finding of their own
    assert [finding.kind for finding in findings] == expected[:1], [finding.message for finding in findings]
    assert all(f"net.{expected[1]}" in finding.layers for finding in findings)


def test_two_optimizers_are_no_finding_in_a_trainer_or_in_a_loop_that_sees_one():
    assert findings_of(TwoOptimizers(second_every=3, toggle=True), data(100)) == []
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))
    optimizers = [optim.Adam(layer.parameters()) for layer in model]
    with watch_loop(model, optimizers[0], every_n_steps=5) as watch:
        for x, y in data(80):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert watch.findings == []


@pytest.mark.parametrize("diagnosing", [True, False])
def test_each_finding_is_one_warning_with_its_evidence_and_a_remedy(diagnosing):
    case, watch = CASES["sigmoid_stack"](), GradWatch(every_n_steps=1, diagnose=diagnosing)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        fit(case.module, case.loader, watch, max_epochs=2)
    (finding,) = diagnose(watch.history)
    assert [str(w.message) for w in warned if w.category is GradWatchWarning] == [
        f'{finding} (If this is meant, pass ignore="vanishing_gradients".)'
    ] * diagnosing
    assert watch.findings == [finding] * diagnosing
    assert finding.step == 0
    for words in ("'net.0'", " in the first layers and 0.0", "Try: use ReLU"):
        assert words in finding.message


def test_its_state_does_not_grow_with_the_run():
    diagnoser, sizes = Diagnoser(), []
    for step in range(300, 3300):
        measured = row(step, ["a", "b"], grad_l2=[1, 2], grad_rms=[1, 2], weight_update_ratio=[1e-3] * 2)
        diagnoser.update(Moment(step, {"loss": 1 + 1 / step, "lr": 1e-3, "grad_l2": 2.0}, row=measured))
        if step % 1000 == 0:
            sizes.append(len(pickle.dumps(diagnoser)))
    assert max(sizes) < 1.01 * sizes[0]
