"""What the loss's graph shows, in many spellings, beside losses that only look wrong."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint

from tests.support.cases import batches
from tests.support.mistakes import Stepper, classifier, classify, found_in, kinds, labelled, line_of, watch_of

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
CE, BCE = F.cross_entropy, F.binary_cross_entropy_with_logits


def hot(y):
    return F.one_hot(y, 4).float()


def picked(values, y):
    return values.gather(1, y[:, None])


def found_for(loss, width=4, target=lambda y: y):
    torch.manual_seed(0)
    x, y = labelled(16)
    module = Stepper(lambda m, x, y: loss(m.net(x), y), net=classifier(width))
    return found_in(module, batches(x, target(y)))


SQUASHED = {
    "a module": lambda z, y: nn.CrossEntropyLoss()(nn.Softmax(1)(z), y),
    "soft labels": lambda z, y: CE(z.softmax(1), hot(y)),
    "label smoothing": lambda z, y: CE(F.softmax(z, -1), y, label_smoothing=0.1),
    "through views": lambda z, y: CE(z.view(2, 8, 4).softmax(2).transpose(1, 2).double(), y.view(2, 8)),
    "nll_loss": lambda z, y: F.nll_loss(z.softmax(1), y),
    "kl_div": lambda z, y: F.kl_div(z.softmax(1), hot(y), reduction="batchmean"),
    "ctc_loss": lambda z, y: F.ctc_loss(z.softmax(1)[:, None], y[None, :2] % 3 + 1, [16], [2]),
    "sigmoid": lambda z, y: BCE(z.sigmoid(), hot(y)),
    "one sigmoid column": lambda z, y: BCE(torch.sigmoid(z)[:, 0], (y == 0).float()),
    "sigmoid into classes": lambda z, y: CE(z.sigmoid(), y),
    "two sigmoids": lambda z, y: F.binary_cross_entropy(z.sigmoid().sigmoid(), hot(y)),
    "softmax by hand": lambda z, y: CE(z.exp() / z.exp().sum(1, keepdim=True), y),
    "loss by hand": lambda z, y: -picked(z.softmax(1).log_softmax(1), y).mean(),
    "both by hand": lambda z, y: -(hot(y) * (z.softmax(1).softmax(1) + 1e-8).log()).sum(),
    "an ensemble's mean": lambda z, y: CE((z.softmax(1) + (2 * z).softmax(1)) / 2, y),
    "a distribution": lambda z, y: -Categorical(logits=z.softmax(1)).log_prob(y).mean(),
}
NOT_SQUASHED = {
    "log_softmax twice": lambda z, y: CE(z.log_softmax(1), y),
    "a logarithm": lambda z, y: F.nll_loss(z.softmax(1).clamp_min(1e-9).log(), y),
    "a mixture": lambda z, y: CE((0.5 * z.softmax(1) + 0.5 * (2 * z).softmax(1)).log(), y),
    "distillation": lambda z, y: F.kl_div(z.log_softmax(1), (z / 2).softmax(1), reduction="batchmean"),
    "a picked probability": lambda z, y: -(-F.nll_loss(z.softmax(1), y, reduction="none")).log().mean(),
    "focal": lambda z, y: F.nll_loss((1 - z.softmax(1)) ** 2 * z.log_softmax(1), y),
    "dice": lambda z, y: 1 - (z.softmax(1) * hot(y)).sum() / len(y) + CE(z, y),
    "capped logits": lambda z, y: CE(30 * z.sigmoid(), y),
    "a gate": lambda z, y: CE(z * z.sigmoid(), y),
    "sigmoid and its loss": lambda z, y: F.binary_cross_entropy(z.sigmoid(), hot(y)),
    "constant logits": lambda z, y: CE(z - z.detach() + 0.25, y),
    "a loss that is only logged": lambda z, y: (CE(z.softmax(1), y), CE(z, y))[1],
}
BROADCAST = {
    "mse_loss": lambda z, y: F.mse_loss(z, y),
    "l1_loss": lambda z, y: nn.L1Loss()(z, y),
    "huber_loss": lambda z, y: F.huber_loss(z.squeeze(1), y[:, None]),
    "target first": lambda z, y: (y - z).abs().sum(),
    "a column of targets": lambda z, y: ((z[:, 0] - y.view(-1, 1)) ** 2).mean().sqrt(),
    "weights": lambda z, y: (F.mse_loss(z[:, 0], y, reduction="none") * (1 + y[:, None])).mean(),
    "by multiplication": lambda z, y: -((y > 1) * F.logsigmoid(z) + (y <= 1) * F.logsigmoid(-z)).mean(),
    "a distribution": lambda z, y: -Normal(z, 1.0).log_prob(y).mean(),
    "maps": lambda z, y: (z.view(-1, 1, 1, 1).repeat(1, 1, 4, 4) - y.view(-1, 1, 1).repeat(1, 4, 4)).pow(2).mean(),
}
GRID = torch.linspace(0, 3, 16)
NOT_BROADCAST = {
    "a ranking": lambda z, y: F.softplus(-(z - z.T) * (y[:, None] - y).sign()).mean(),
    "a ranking against itself": lambda z, y: (F.relu(1 - (z - z.detach().T)) * (y[:, None] > y)).mean(),
    "bins": lambda z, y: CE(-((z - GRID) ** 2), (5 * y).long()),
    "weighted bins": lambda z, y: ((z - GRID) ** 2 * F.one_hot((5 * y).long(), 16)).sum(1).mean(),
    "thresholds": lambda z, y: BCE(z - GRID, (y[:, None] > GRID).float()),
    "an energy distance": lambda z, y: 2 * (z - y).abs().mean() - (z - z.T).abs().mean(),
    "pairs that are asked for": lambda z, y: (z[:, 0][:, None] - y[None]).abs().mean(),
    "quantiles": lambda z, y: ((z * GRID)[:, :, None] - (y[:, None] * GRID)[:, None]).abs().mean(),
    "a column of both": lambda z, y: F.mse_loss(z, y[:, None]),
}


@pytest.mark.parametrize("name", SQUASHED)
def test_probabilities_where_they_do_not_belong(name):
    (finding,) = found_for(SQUASHED[name])
    assert finding.kind == "squashed_twice"
    assert f'"{name}"' in line_of(finding)


@pytest.mark.parametrize("name", NOT_SQUASHED)
def test_probabilities_where_they_belong(name):
    assert found_for(NOT_SQUASHED[name]) == []


@pytest.mark.parametrize("name", BROADCAST)
def test_a_column_that_meets_a_row(name):
    (finding,) = found_for(BROADCAST[name], width=1, target=torch.Tensor.float)
    assert finding.kind == "loss_broadcasts"
    assert f'"{name}"' in line_of(finding)


@pytest.mark.parametrize("name", NOT_BROADCAST)
def test_a_table_that_is_meant(name):
    assert found_for(NOT_BROADCAST[name], width=1, target=torch.Tensor.float) == []


def test_a_vector_of_parameters_is_no_output():
    module = Stepper(lambda m, x, y: (x - m.centre).square().mean(), centre=nn.Parameter(torch.zeros(16)))
    assert found_in(module, batches(*labelled(16, (16,)))) == []


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.Sigmoid()], ids=["softmax", "sigmoid"])
@pytest.mark.parametrize("extra_pass", [False, True])
def test_what_compiled_code_hides_is_found_or_said_to_be_unchecked(last, extra_pass):
    torch.compiler.reset()
    module = Stepper(classify, net=torch.compile(classifier().append(last), backend="aot_eager"))
    watch = watch_of(module, batches(*labelled(32)), {"extra_pass": extra_pass})
    if extra_pass or isinstance(last, nn.Softmax):
        assert kinds(watch.findings) == ["squashed_twice"]
    else:
        assert "compiled" in watch.history.unchecked["squashed_twice"]


def test_a_checkpointed_loss_is_not_run_an_extra_time():
    calls = []

    def loss(z, y):
        calls.append(1)
        return CE(z.softmax(1), y)

    assert kinds(found_for(lambda z, y: checkpoint(loss, z, y, use_reentrant=False))) == ["squashed_twice"]
    assert len(calls) == 2


@pytest.mark.parametrize("by", ["the trainer", "the step", "nobody"])
def test_anomaly_mode_is_left_as_the_user_has_it(by):
    def step(module, x, y):
        if by == "the step" and module.batch_idx == 0:
            torch.autograd.set_detect_anomaly(True)
        loss = CE(module.net(x).softmax(1), y)
        seen.append((torch.is_anomaly_enabled(), len(loss.grad_fn.metadata.get("traceback_", ())) > 1))
        return loss

    seen = []
    (finding,) = found_in(Stepper(step, net=classifier()), batches(*labelled(32)), detect_anomaly=by == "the trainer")
    assert "softmax" in line_of(finding)
    assert seen[1] == (seen[0][1],) * 2 == (by != "nobody",) * 2


def through(find):
    return lambda module, x, y: CE(module.net(find(module)(x)), y)


def moved_by_hand(module, x, y):
    for parameter in module.extra[0].parameters():
        if parameter.grad is not None:
            parameter.data -= 0.1 * parameter.grad
    return through(lambda m: m.extra[0])(module, x, y)


def physics(module, x, y):
    (slope,) = torch.autograd.grad(module.net(module.extra).sum(), module.extra, create_graph=True)
    return slope.square().mean() + classify(module, x, y)


def with_extra(module):
    return torch.optim.Adam([*module.parameters(), *module.extra[0].parameters()])


def layer():
    return nn.Linear(6, 6)


UNREGISTERED = {
    "'extra[0].weight'": lambda: (through(lambda m: m.extra[0]), (layer(),)),
    "extra['a'].bias": lambda: (through(lambda m: m.extra["a"]), {"a": layer()}),
    "'extra.inner.weight'": lambda: (through(lambda m: m.extra.inner), SimpleNamespace(inner=layer())),
    "'extra[0]'": lambda: (through(lambda m: m.extra[0].mul), [nn.Parameter(torch.ones(6))]),
    "'extra'": lambda: (through(lambda m: m.extra.mul), torch.ones(6, requires_grad=True)),
    "2 parameters that the step makes": lambda: (through(lambda m: layer()), None),
}
ELSEWHERE = layer()
REGISTERED_ENOUGH = {
    "a hidden teacher": lambda: (through(lambda m: m.extra[0]), [layer().eval()], None),
    "a frozen layer": lambda: (through(lambda m: m.extra[0]), [layer().requires_grad_(False)], None),
    "one that the optimizer holds": lambda: (through(lambda m: m.extra[0]), [layer()], with_extra),
    "one that is moved by hand": lambda: (moved_by_hand, [layer()], None),
    "another model's": lambda: (through(lambda m: ELSEWHERE), None, None),
    "an input that wants gradients": lambda: (through(lambda m: torch.Tensor.requires_grad_), None, None),
    "collocation points": lambda: (physics, torch.rand(9, 6, requires_grad=True), None),
}


@pytest.mark.parametrize("words", UNREGISTERED)
def test_parameters_that_the_module_does_not_hold(words):
    step, extra = UNREGISTERED[words]()
    (finding,) = found_in(Stepper(step, net=classifier(), extra=extra), batches(*labelled(64)))
    assert finding.kind == "unregistered_parameters"
    assert words in finding.message


@pytest.mark.parametrize("name", REGISTERED_ENOUGH)
def test_tensors_that_need_no_registering(name):
    step, extra, optimizer = REGISTERED_ENOUGH[name]()
    assert found_in(Stepper(step, optimizer, net=classifier(), extra=extra), batches(*labelled(64))) == []
