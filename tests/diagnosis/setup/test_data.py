"""The order of the batches, and what they hold."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.support.cases import batches, digits, mlp
from tests.support.mistakes import Stepper, classifier, classify, found_at_once, found_in, kinds, labelled, watch_of
from tests.support.runs import Regressor, data, watched

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
CE = F.cross_entropy


def in_order(rows=512, classes=4):
    x, y = labelled(rows, classes=classes)
    return x[y.argsort()], y.sort().values


def given(items):
    return DataLoader(items, batch_size=None)


def contrast(module, x, y):
    return CE(module.net(x) @ module.net(x + 0.1).T, torch.arange(len(x)))


def rare():
    x, _ = labelled(2048)
    return x, (x[:, 0] > 2.7).long()


def taking_turns():
    x, y = in_order()
    return given([(x[y == at % 4][at // 4 :][:8], torch.full((8,), at % 4)) for at in range(64)])


# The step, the loader, whether it is sorted to any harm, and settings.
ORDERS = {
    "one-hot labels": lambda: (classify, batches(in_order()[0], F.one_hot(in_order()[1]).float()), True),
    "labels that are cast": lambda: (
        lambda m, x, y: F.binary_cross_entropy_with_logits(m.net(x)[:, :1], y.float()[:, None]),
        *(batches(*in_order(classes=2)), True),
    ),
    "a loss by hand": lambda: (
        lambda m, x, y: -m.net(x).log_softmax(1).gather(1, y[:, None]).mean(),
        *(batches(*in_order()), True),
    ),
    "a first class that lasts long": lambda: (classify, batches(*in_order(1600, 2), size=8), True),
    "one sample at a time": lambda: (classify, batches(*in_order(64), size=1), True),
    "a rare class": lambda: (classify, batches(*rare()), False),
    "one class": lambda: (classify, batches(labelled(512)[0], torch.zeros(512).long()), False),
    "labels that are not used": lambda: (contrast, batches(*in_order()), False),
    "a sorted id": lambda: (
        lambda m, x, _, y: classify(m, x, y),
        batches(labelled(512)[0], in_order()[1], labelled(512)[1]),
        False,
    ),
    "classes that are accumulated": lambda: (classify, taking_turns(), False, ("accumulate_grad_batches", 4)),
}


@pytest.mark.parametrize("name", ORDERS)
def test_batches_of_one_class(name):
    step, loader, is_sorted, *settings = ORDERS[name]()
    findings = found_in(Stepper(step, net=classifier()), loader, **dict(settings))
    assert kinds(findings)[:1] == ["batches_sorted"] * is_sorted


def copies(order):
    x, y = labelled(512)
    return [(x[16 * at :][:16].clone(), y[16 * at :][:16].clone()) for at in order]


REPEATS = {
    "each twice": lambda: (copies(at // 2 for at in range(30)), True),
    "made anew, and always the same": lambda: (copies([0] * 30), True),
    "one batch that is overfitted": lambda: (copies([0]) * 30, False),
    "a cycle": lambda: (copies(at % 5 for at in range(30)), False),
}


@pytest.mark.parametrize("name", REPEATS)
def test_batches_that_repeat(name):
    items, repeats = REPEATS[name]()
    assert kinds(found_in(Stepper(classify, net=classifier()), given(items))) == ["batches_repeat"] * repeats


def test_one_sample_over_and_over_gets_no_advice_about_workers():
    x, y = labelled(16)
    (finding,) = found_in(Stepper(classify, net=classifier()), given([(x.clone(), y.clone()) for _ in range(30)]))
    assert "Try: unless one sample is fitted on purpose" in finding.message


def test_a_closure_that_runs_often_repeats_no_batch():
    module = Stepper(classify, lambda m: torch.optim.LBFGS(m.parameters(), 0.1, 3), net=classifier())
    assert found_in(module, batches(*labelled())) == []


def test_a_loader_that_only_counts_steps_is_no_finding():
    module = Stepper(lambda m, _: classify(m, torch.randn(16, 6), torch.arange(16) % 4), net=classifier())
    assert found_in(module, batches(torch.zeros(480))) == []


@pytest.mark.parametrize("where", ["loader", "step"])
def test_inputs_that_are_wiped_out(where):
    x, y = labelled(512)
    pixels = (x.sigmoid() * 250).byte()
    step = classify if where == "loader" else lambda m, x, y: classify(m, (x // 255).float(), y)
    loader = batches((pixels // 255).float() if where == "loader" else pixels, y)
    for find in (found_in, found_at_once):
        assert [(f.kind, f.layers) for f in find(Stepper(step, net=classifier()), loader)] == [
            ("inputs_constant", ("net.0",))
        ]


def test_positions_are_the_same_for_every_sample_and_no_finding():
    def step(module, x, y):
        return classify(module, x * module.places(torch.arange(6).expand(len(x), 6))[..., 0], y)

    assert found_at_once(Stepper(step, places=nn.Embedding(6, 1), net=classifier()), batches(*labelled())) == []


SIDE_INPUTS = {
    "concatenated": lambda m, side, x: m.net(torch.cat([x[:, :4], m.category(side)[:, :2]], 1)),
    "added behind a dropout": lambda m, side, x: m.net(m.drop(m.category(side)) + x),
    "a gate": lambda m, side, x: m.net(m.static(torch.ones(len(x), 2)).sigmoid() * x),
    "added to the output": lambda m, side, x: m.net(m.category(side)) + x[:, :4],
}


@pytest.mark.parametrize("name", SIDE_INPUTS)
def test_a_constant_side_input_is_not_the_input(name):
    parts = {"category": nn.Embedding(1, 6), "static": nn.Linear(2, 6), "drop": nn.Dropout(), "net": classifier()}
    module = Stepper(lambda m, side, _, x, y: CE(SIDE_INPUTS[name](m, side, x), y), **parts)
    watch = watch_of(module, batches(torch.zeros(64).long(), torch.ones(64, 2), *labelled(64)))
    assert (watch.findings, watch.history.unchecked.get("inputs_constant")) == ([], None)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


@pytest.mark.parametrize(("middle", "is_found"), [(nn.Dropout, True), (nn.Identity, True), (Noise, False)])
def test_constant_inputs_in_a_model_that_makes_its_samples_differ(middle, is_found):
    net = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Linear(12, 12), middle(), nn.Linear(12, 4))
    watch = watch_of(Stepper(classify, net=net), batches(torch.ones(64, 6), labelled(64)[1]))
    assert kinds(watch.findings) == ["inputs_constant"] * is_found
    assert ("inputs_constant" in watch.history.unchecked) != is_found


class Scaling(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 255)


def dead(net):
    net[-3].bias.data.fill_(-99)
    return net


@pytest.mark.parametrize(
    ("net", "expected"),
    [
        (lambda: mlp(64, 32, 10, act=nn.Tanh), ["inputs_not_scaled", "saturated_units"]),
        (lambda: dead(Scaling(*mlp(64, 32, 10))), ["dead_units"]),
        (lambda: dead(nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), *mlp(32, 32, 10))), ["dead_units"]),
        (lambda: nn.Sequential(nn.Linear(64, 10)), []),
    ],
)
def test_large_inputs_are_blamed_only_for_harm_that_they_can_have_done(net, expected):
    x, y = digits()
    findings = found_in(Stepper(classify, net=net()), batches(255 * x, y), {"every_n_steps": 5}, max_steps=45)
    assert kinds(findings) == expected


def test_a_first_layer_that_two_threads_enter_at_once():
    class Slow(nn.Linear):
        def parameters(self, recurse=True):
            if threading.current_thread().name == "forward_0":
                time.sleep(0.2)  # the other thread overtakes it inside the check's hook
            return super().parameters(recurse)

    class Threaded(Regressor):
        def forward(self, x):
            with ThreadPoolExecutor(2, "forward") as pool:
                return torch.cat(list(pool.map(self.net, x.chunk(2))))

    assert not {"inputs_constant", "inputs_not_scaled"} & set(watched(Threaded(Slow(6, 3)), data(1)).history.unchecked)
