"""Where a missing gradient dies or is cut, beside healthy runs whose gradients are zero for a while."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint

from lightning_gradwatch import watch_loop
from tests.support.cases import batches
from tests.support.mistakes import Stepper, found_in, kinds, labelled, line_of
from tests.support.runs import assert_identical, assert_no_hooks, fit, random_state

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
CE = F.cross_entropy


def under_no_grad(m, x, y):
    with torch.no_grad():  # "no_grad"
        features = m.body(x)
    return CE(m.head(features), y)


def logged(m, x, y):
    features = m.body(x)
    m.log("size", features.detach().norm())
    m.seen = features.mean().item(), features.detach().cpu()
    noisy = features.detach() + 0.1 * torch.randn_like(features)  # "beside logging"
    return CE(m.head(noisy), y)


def ctc(scores, y):
    logs, labels = scores.log_softmax(1)[:, None], y[None] % 3 + 1
    return F.ctc_loss(logs, labels, [2], [16], zero_infinity=True)  # "too few frames"


# Each with words of its message.
LOST = {
    "detach": (lambda m, x, y: CE(m.head(m.body(x).detach()), y), "cut by detach"),
    "data": (lambda m, x, y: CE(m.head(m.body(x).data), y), "cut by data"),
    "a new tensor": (lambda m, x, y: CE(m.head(torch.tensor(m.body(x), requires_grad=True)), y), "cut by tensor"),
    "numpy": (lambda m, x, y: CE(m.head(torch.from_numpy(2 * m.body(x).detach().numpy())), y), "cut by detach"),
    "a list": (lambda m, x, y: CE(m.head(torch.tensor(m.body(x).tolist())), y), "cut by tolist"),
    "argmax": (lambda m, x, y: CE(m.head(F.one_hot(m.body(x).argmax(1), 8).float()), y), "cut by argmax"),
    "a threshold": (lambda m, x, y: CE(m.head((m.body(x) > 0).float()), y), "cut by gt"),
    "an error rate": (lambda m, x, y: (m.head(m.body(x)).argmax(1) != y).float().mean().requires_grad_(), "argmax"),
    "no_grad": (under_no_grad, "under no_grad"),
    "beside logging": (logged, "cut by detach"),
    "checkpoint": (lambda m, x, y: CE(m.head(checkpoint(m.body, x, use_reentrant=True)), y), "use_reentrant=False"),
    "unused": (lambda m, x, y: (m.body(x), CE(m.head(F.pad(x, (0, 2))), y))[1], "No path leads"),
    "Variable": (lambda m, x, y: Variable(CE(m.head(m.body(x)), y), requires_grad=True), "Variable(...)"),
    "round": (lambda m, x, y: CE(m.head(m.body(x).round()), y), "dies in round"),
    "relu": (lambda m, x, y: F.mse_loss(F.relu(m.head(m.body(x)) - 9)[:, 0], y.float()), "dies in relu"),
    "clamp": (lambda m, x, y: CE(m.head(m.body(x).clamp(50, 60)) / 50, y), "dies in clamp"),
    "softmax": (lambda m, x, y: (1e9 * m.head(m.body(x))).softmax(1)[:, 0].sub(y).square().mean(), "is saturated"),
    "one logit": (lambda m, x, y: CE(m.head(m.body(x))[:, :1], 0 * y), "only one class"),
    "one softmax": (lambda m, x, y: F.mse_loss(m.head(m.body(x))[:, :1].softmax(1)[:, 0], y / 3), "only one class"),
    "ignored": (lambda m, x, y: CE(m.head(m.body(x)), 0 * y - 100, reduction="sum"), "every label is ignored"),
    "an empty mask": (lambda m, x, y: (CE(m.head(m.body(x)), y, reduction="none") * (y > 9)).sum(), "by zero"),
    "too few frames": (lambda m, x, y: ctc(m.head(m.body(x)), y), "zero_infinity"),
}


def model(step, **settings):
    torch.manual_seed(0)
    return Stepper(step, **{"body": nn.Linear(6, 8), "head": nn.Linear(8, 4)} | settings)


def found(module, steps=45, **options):
    return found_in(module, batches(*labelled()), {"every_n_steps": 5} | options, max_epochs=None, max_steps=steps)


@pytest.mark.parametrize("name", LOST)
def test_a_missing_gradient_is_followed_to_its_line(name):
    step, words = LOST[name]
    *causes, finding = found(model(step))
    assert kinds([*causes, finding]) == ["wrong_loss_input"] * (name == "too few frames") + ["no_gradient"]
    assert "body" in finding.layers
    assert words in finding.message
    assert f'"{name}"' in line_of(finding)


@pytest.mark.parametrize("name", ["detach", "no_grad", "checkpoint", "round", "one logit"])
def test_one_step_is_enough_where_no_other_batch_could_differ(name):
    (finding,) = found_in(model(LOST[name][0]), batches(*labelled()), fast_dev_run=True)
    assert f'"{name}"' in line_of(finding)


def test_the_defaults_name_the_line_and_a_run_without_any_gradient_need_not_wait():
    (finding,) = found(model(LOST["detach"][0]), 100, every_n_steps=None)
    assert '"detach"' in line_of(finding)
    (finding,) = found(model(LOST["ignored"][0]), 10, every_n_steps=None)
    assert "in any of the first 10 steps" in finding.message


@pytest.mark.parametrize("name", ["detach", "no_grad"])
def test_where_others_learn_the_advice_first_allows_for_a_teacher(name):
    (finding,) = found(model(LOST[name][0]))
    assert "Try: if they are to stay fixed, as a teacher or a target is, set requires_grad=False." in finding.message


@pytest.mark.parametrize(
    ("hook", "kind"), [("on_after_backward", "no_gradient"), ("on_before_optimizer_step", "update_too_small")]
)
def test_a_gradient_that_the_user_clears_is_put_down_neither_to_a_cut_nor_to_the_rate(hook, kind):
    def step(m, x, y):
        with torch.no_grad():
            target = m.head(m.body(x + 1))
        return CE(m.head(m.body(x)), y) + 0.01 * F.mse_loss(m.head(m.body(x)), target)

    clearing = type("Clearing", (Stepper,), {hook: lambda self, *_: self.head.zero_grad()})
    (finding,) = found(clearing(step, body=nn.Linear(6, 8), head=nn.Linear(8, 4)), 80)
    assert (finding.kind, finding.layers, finding.line) == (kind, ("head",), None)
    assert "clear" in finding.message


def test_one_step_shows_that_a_codebook_follows_by_other_means():
    def step(m, x, y):
        features = m.body(x)
        nearest = torch.cdist(features, m.codes.weight).argmin(1)
        codes = m.codes(nearest)
        m.codes.weight.data.index_copy_(0, nearest, codes.lerp(features, 0.1).detach())
        return CE(m.head(features + (codes - features).detach()), y)

    assert found_in(model(step, codes=nn.Embedding(5, 8)), batches(*labelled()), fast_dev_run=True) == []


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_weights_that_are_all_zero_are_the_cause_and_their_units_are_not_dead(activation):
    module = model(lambda m, x, y: CE(m.head(m.body(x)), y), body=nn.Sequential(nn.Linear(6, 8), activation()))
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    (finding,) = found(module)
    assert "dies in linear in 'head', whose weights are all zero" in finding.message


def test_a_gradient_that_dies_later_is_followed_too():
    def step(m, x, y):
        shift = 0 if m.global_step < 60 else 99
        return F.mse_loss(F.relu(m.head(m.body(x)) + 1 - shift)[:, 0], y.float())

    (finding,) = found(model(step), 150, every_n_steps=None)
    assert (finding.kind, finding.step) == ("no_gradient", 100)
    assert "F.relu" in line_of(finding)


def test_nothing_trainable_is_said_at_once():
    module = model(lambda m, x, y: CE(m.head(m.body(x.requires_grad_())), y)).requires_grad_(False)
    (finding,) = found(module, 1)
    assert "No parameter is trainable: the 4 tensors" in finding.message


def zero_start():
    body = nn.Sequential(*(nn.Linear(width, 8) for width in (6, 8, 8, 8, 8)))
    for layer in body[1:]:
        nn.init.zeros_(layer.weight)
    return model(lambda m, x, y: CE(m.head(m.body(x)), y), body=body)


def with_a_teacher():
    def step(m, x, y):
        with torch.no_grad():
            m.teacher.weight.lerp_(m.body.weight, 0.1)
            target = m.teacher(x)
        return CE(m.head(features := m.body(x)), y) + 0.1 * F.mse_loss(features, target)

    return model(step, teacher=nn.Linear(6, 8))


HEALTHY = {
    "layers that start at zero": zero_start,
    "a teacher": with_a_teacher,
    "a late reward": lambda: model(lambda m, x, y: CE(m.head(m.body(x)), y) * (m.global_step > 26)),
    "a margin that is met": lambda: model(lambda m, x, y: F.relu(0.5 - m.head(m.body(x))).mean() + 0 * m.body.bias[0]),
    "a late term": lambda: model(
        lambda m, x, y: CE(m.head(m.body(x).detach() if m.global_step < 12 else m.body(x)), y)
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_healthy_run_that_is_traced_gets_no_finding_and_is_the_same_to_the_bit(name, precision):
    settings, ends = {"max_epochs": None, "max_steps": 200, "precision": precision}, []
    for is_watched in (False, True):
        torch.manual_seed(0)  # a part may be built before `model` seeds
        module = HEALTHY[name]()
        if is_watched:
            assert found_in(module, batches(*labelled()), {"every_n_steps": 5}, **settings) == []
        else:
            fit(module, batches(*labelled()), **settings)
        ends.append((module.state_dict(), random_state()))
        assert_no_hooks(module)
    assert_identical(*ends)
    assert torch._C._len_torch_function_stack() == 0


def test_a_plain_loop_gets_the_line_and_its_own_code_runs_outside_our_mode():
    module = model(LOST["detach"][0])
    optimizer = module.configure_optimizers()
    with watch_loop(module, optimizer, every_n_steps=5) as watch:
        for batch in list(batches(*labelled())) * 3:
            optimizer.zero_grad()
            loss = watch.call(module.step, module, *batch)
            assert torch._C._len_torch_function_stack() == 0
            loss.backward()
            optimizer.step()
    assert '"detach"' in line_of(*watch.findings)
