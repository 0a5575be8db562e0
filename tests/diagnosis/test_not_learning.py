"""Silent failures from public reports, and the remedy that each symptom's evidence supports."""

import itertools
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from lightning_gradwatch import GradWatch, diagnose
from tests.support import not_learning
from tests.support.cases import digits, mlp
from tests.support.dynamics import HEALTHY, Setup, Task, classify, fine_tuned, shuffled, train
from tests.support.mistakes import kinds, line_of

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
ANSWERS = {
    "relu_on_logits": ("wrong_loss_input", "remove the ReLU"),
    "vocabulary_changes_on_resume": ("resume_changed", "jumped at the resume.*the vocabulary"),
    "ctc_on_raw_scores": ("wrong_loss_input", "apply log_softmax"),
    "validation_folder_unsorted": ("validation_mismatch", "All of them have the label 0"),
    "checkpointing_blocks_lora": ("no_gradient", "lora_A.*use_reentrant=False"),
    "adapter_loaded_frozen": ("no_gradient", "No parameter is trainable.*is_trainable=True"),
    "bert_lr_too_high": ("vanishing_gradients", "Try: lower the learning rate"),
    "eos_masked_as_padding": ("labels_masked", "The end token, id 2, .* never a target"),
}
NAMES = [pytest.param(name, marks=[pytest.mark.heavy] * (at > 3)) for at, name in enumerate(ANSWERS)]


@pytest.mark.parametrize("name", NAMES)
def test_a_broken_run_gets_its_cause_first_and_its_twin_learns_without_a_finding(name):
    broken, twin = (not_learning.CASES[name](fixed) for fixed in (False, True))
    watch = not_learning.fit(broken, GradWatch)
    first, (kind, words) = watch.findings[0], ANSWERS[name]
    assert first.kind == kind
    assert re.search(words, first.message)
    assert diagnose(watch.history) == watch.findings
    if name in ("relu_on_logits", "checkpointing_blocks_lora"):
        assert "# culprit" in line_of(first)
    assert not_learning.fit(twin, GradWatch).findings == []
    assert twin.module.score() > broken.module.score()


def run(net=not_learning.convnet, rate=1e-3, optimizer=optim.Adam, data=digits, steps=300, loss=classify):
    return lambda: Setup(Task(net(), loss, rate, optimizer), shuffled(*data()), steps)


def labels_shuffled():
    x = digits()[0].repeat(6, 1)
    return x + 0.01 * torch.randn_like(x), torch.randint(10, (len(x),))


def one_image_for_many():
    x, y = digits()
    return x[torch.arange(10 * len(x)) % 7], y.repeat(10)


def deep(act=nn.ReLU, init=lambda weight: None, depth=14):
    net = mlp(64, *[32] * depth, 10, act=act)
    for layer in net[::2]:
        init(layer.weight)
    return net


def shifted(bias, act=nn.ReLU, norm=nn.Identity, scale=1):
    net = nn.Sequential(nn.Linear(64, 32), norm(32), act(), nn.Linear(32, 10))
    nn.init.constant_(net[0].bias, bias)
    net[0].weight.data *= scale
    return net


MOMENTUM, KAIMING = partial(optim.SGD, momentum=0.9), nn.init.kaiming_normal_
# The broken run, its first finding, that finding's remedy, and the run that follows it.
REMEDIES = {
    "died under Adam": (run(rate=0.1), "dead_units", "lower the learning rate tenfold", run(rate=0.01)),
    "died under SGD": (
        run(rate=1.5, optimizer=MOMENTUM),
        "dead_units",
        "lower the",
        run(rate=0.05, optimizer=MOMENTUM),
    ),
    "died on noise": (run(rate=0.01, data=labels_shuffled), "dead_units", "look at a few samples", run(rate=0.01)),
    "born dead": (
        run(partial(shifted, -5), 0.01),
        "dead_units",
        "use LeakyReLU",
        run(partial(shifted, -5, nn.LeakyReLU), 0.01),
    ),
    "noise": (run(data=labels_shuffled), "loss_stalled", "look at a few samples", run()),
    "equal inputs": (run(data=one_image_for_many), "loss_stalled", "look at how the data set", run()),
    "born saturated": (
        run(partial(shifted, 0, nn.Tanh, scale=100)),
        "saturated_units",
        "put a norm layer",
        run(partial(shifted, 0, nn.Tanh, nn.LayerNorm, 100), 0.01),
    ),
    "sigmoids": (run(partial(deep, nn.Sigmoid)), "vanishing_gradients", "use ReLU", run(partial(deep, init=KAIMING))),
    "small weights": (
        run(deep, 0.01, MOMENTUM),
        "vanishing_gradients",
        "initialise the matrices",
        run(partial(deep, init=KAIMING), 0.01, MOMENTUM),
    ),
    "large weights": (
        run(partial(deep, init=nn.init.normal_, depth=6), 1e-4),
        "exploding_gradients",
        "use a smaller initialisation",
        run(partial(deep, init=KAIMING, depth=6)),
    ),
    "too slow": (run(rate=1e-6, optimizer=optim.SGD), "update_too_small", "raise the learning rate", run(rate=1e-3)),
}


@pytest.mark.parametrize("name", REMEDIES)
def test_the_first_finding_has_one_remedy_and_a_run_that_follows_it_learns(name):
    broken, kind, remedy, twin = REMEDIES[name]
    first = train(broken, every_n_steps=None).findings[0]
    assert (first.kind, first.message.partition("Try: ")[2][: len(remedy)]) == (kind, remedy)
    watch = train(twin, every_n_steps=None)
    assert watch.findings == []
    assert watch.history.curves["loss"].values[-20:].mean() < 1


@pytest.mark.parametrize(("rate", "steps", "found"), [(0.06, 100, True), (0.06, 60, True), (0.003, 100, False)])
def test_a_fine_tune_that_has_lost_its_skill_is_found_in_a_short_run(rate, steps, found):
    findings = train(partial(fine_tuned, HEALTHY["encoder"], rate, steps), every_n_steps=None).findings
    assert kinds(findings[-1:]) == ["loss_diverged"] * found  # rounding decides which other symptoms come with it
    assert all("Try: start again with a tenth of the learning rate." in each.message for each in findings[-1:])


def pretrained(then):
    module = HEALTHY["MLP"]().module
    train(lambda: Setup(module, shuffled(*digits()), 200))
    return then(module.net)


def easy_batch_first(net):
    x, y = digits()
    order = F.cross_entropy(net(x), y, reduction="none").argsort()[:32]
    noisy = x + 0.5 * torch.randn_like(x)
    data = torch.utils.data.TensorDataset(torch.cat([x[order], noisy, noisy]), torch.cat([y[order], y, y]))
    return Setup(Task(net, classify, 1e-4), torch.utils.data.DataLoader(data, 32), 100)


LOOK_ALIKES = {
    "a jolt that passes": lambda net: Setup(Task(net, classify, 2e-2), shuffled(*digits()), 100),
    "a new task": lambda net: Setup(Task(net, classify, 1e-2), shuffled(digits()[0].flip(1), digits()[1]), 100),
    "an easy batch first": easy_batch_first,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
@pytest.mark.parametrize("seed", range(2))
def test_a_fine_tune_whose_loss_rises_for_a_healthy_reason_is_left_alone(name, seed):
    assert train(partial(pretrained, LOOK_ALIKES[name]), seed, every_n_steps=None).findings == []


def test_a_stall_is_withdrawn_once_the_run_has_left_its_plateau():
    steps = itertools.count()

    def loss(net, x, y):
        return classify(net, x, y if next(steps) >= 300 else y[torch.randperm(len(y))])

    with pytest.warns(UserWarning, match="A loss that stays at chance.*withdrawn"):
        watch = train(run(partial(mlp, 64, 32, 10), loss=loss, steps=700), every_n_steps=None)
    assert watch.findings == diagnose(watch.history) == []
