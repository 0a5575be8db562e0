"""Missing calls, modes and schedules."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as schedulers

from lightning_gradwatch import GradWatch, NonFiniteError
from tests.support import hard_cases
from tests.support.cases import batches
from tests.support.mistakes import Stepper, classifier, classify, found_at_once, found_in, kinds, labelled, line_of
from tests.support.runs import fit

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")


def zero_data(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.grad.data.zero_()


def by_hand(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.data -= 0.1 * parameter.grad


# One letter for each call. A capital is for the second optimizer, and a number before it says on which batches.
CALLS = {
    "s": lambda optimizer: optimizer.step(),
    "z": lambda optimizer: optimizer.zero_grad(),
    "i": lambda optimizer: optimizer.zero_grad(set_to_none=False),
    "d": zero_data,
    "h": by_hand,
    "c": lambda optimizer: nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1),
}
LOOPS = {
    "b s": "gradients_not_cleared",
    "b c s": "gradients_not_cleared",
    "b 4s": "gradients_not_cleared",
    "b s 32z": "gradients_not_cleared",
    "z b s S": "gradients_not_cleared",
    "b i": "optimizer_never_steps",
    "b": "optimizer_never_steps",
    "b z s": "optimizer_never_steps",
    "z Z b s": "optimizer_never_steps",
    "d b s": None,
    "b s i": None,
    "b 32s 32z": None,
    "b h z": None,
    "z b s Z b S": None,
    "i b s I b 5S": None,
}


@pytest.mark.parametrize("calls", LOOPS)
def test_calls_under_manual_optimization(calls):
    def step(module, x, y):
        optimizers = module.optimizers() if has_two else [module.optimizers()]
        for call in calls.split():
            if call == "b":
                module.manual_backward(classify(module, x, y))
            elif (module.batch_idx + 1) % int(call[:-1] or 1) == 0:
                CALLS[call[-1].lower()](optimizers[call[-1].isupper()])

    def configure(module):
        parts = [module.net[0], module.net[2]] if has_two else [module]
        return [torch.optim.Adam(part.parameters(), 3e-3) for part in parts]

    has_two = calls != calls.lower()
    module = Stepper(step, configure, net=classifier(), automatic_optimization=False)
    assert kinds(found_in(module, batches(*labelled(1024)))) == [LOOPS[calls]] * bool(LOOPS[calls])


def test_hooks_of_automatic_optimization_that_leave_a_call_out():
    hoards = Stepper(classify, net=classifier(), optimizer_zero_grad=lambda *_: None)
    idles = Stepper(classify, net=classifier(), optimizer_step=lambda *arguments: arguments[-1]())
    assert kinds(found_in(hoards, batches(*labelled()))) == ["gradients_not_cleared"]
    assert kinds(found_in(idles, batches(*labelled()))) == ["optimizer_never_steps"]


def trained(norm):
    norm(torch.randn(9, 6))
    return norm.eval()


@pytest.mark.parametrize(
    ("norm", "is_wrong"),
    [
        (lambda: nn.BatchNorm1d(6).eval(), True),
        (lambda: nn.BatchNorm1d(6, affine=False).eval(), True),
        (lambda: trained(nn.BatchNorm1d(6)), False),
        (lambda: nn.BatchNorm1d(6).requires_grad_(False).eval(), False),
        (lambda: nn.BatchNorm1d(6, track_running_stats=False).eval(), False),
        (lambda: nn.LayerNorm(6).eval(), False),
    ],
)
def test_a_norm_layer_in_eval_mode(norm, is_wrong):
    findings = found_at_once(Stepper(classify, net=nn.Sequential(norm(), classifier())), batches(*labelled()))
    assert [(f.kind, f.layers) for f in findings] == [("wrong_mode", ("net.0",))] * is_wrong


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.dropout = noise, nn.Dropout(0.3)

    def forward(self, x):
        return self.noise(self, x)


ATTEND = F.scaled_dot_product_attention
NOISES = {
    "wrong: no training argument": lambda m, x: F.dropout(x, 0.3),
    "wrong: a new module": lambda m, x: nn.Dropout(0.3)(x),
    "wrong: attention": lambda m, x: ATTEND(*[x[:, None]] * 3, dropout_p=0.3)[:, 0],
    "wrong: train mode": lambda m, x: m.train().dropout(x),
    "a module": lambda m, x: m.dropout(x),
    "the training argument": lambda m, x: F.dropout(x, 0.3, m.training),
    "on purpose": lambda m, x: F.dropout(x, 0.3, training=True),
    "a rate of 0": lambda m, x: F.dropout(x, 0.0),
    "a latent's noise": lambda m, x: x + torch.randn_like(x),
    "Monte Carlo dropout": lambda m, x: F.dropout(x, 0.3),
}


@pytest.mark.parametrize("name", NOISES)
def test_dropout_in_validation(name):
    class Validating(Stepper):
        def validation_step(self, batch, batch_idx):
            return sum(classify(self, *batch) for _ in range(5 if name == "Monte Carlo dropout" else 1))

    module = Validating(classify, net=nn.Sequential(Noisy(NOISES[name]), classifier()))
    findings = found_at_once(module, batches(*labelled()), validate_on=batches(*labelled()))
    assert kinds(findings) == ["wrong_mode"] * name.startswith("wrong")
    assert all(name in line_of(finding) and "Dropout of 0.3" in finding.message for finding in findings)


@pytest.mark.parametrize("turns_it_off", [True, False])
def test_dropout_that_a_validation_step_turns_on_and_off_again_is_meant(turns_it_off):
    class Sampling(Stepper):
        def validation_step(self, batch, batch_idx):
            draws = self.net.train()(batch[0].repeat(5, 1))
            self.net.train(not turns_it_off)
            return draws.mean()

    module = Sampling(classify, net=nn.Sequential(nn.Dropout(0.3), classifier()))
    findings = found_at_once(module, batches(*labelled()), validate_on=batches(*labelled()))
    assert ["in eval mode while it validates" in finding.message for finding in findings] == [True] * (not turns_it_off)


def warm_up(steps):
    return lambda optimizer: schedulers.LambdaLR(optimizer, lambda at: min(at / steps, 1))


def then_cosine(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.01, total_iters=60), schedulers.CosineAnnealingLR(optimizer, 60)]
    return schedulers.SequentialLR(optimizer, parts, [60])


# The run has 6 epochs of 20 steps. Each has the scheduler, its interval, and words of the finding.
SCHEDULES = {
    "a decay by epochs": (lambda o: schedulers.ExponentialLR(o, 0.7), "step", "fell from"),
    "a polynomial by epochs": (lambda o: schedulers.PolynomialLR(o, 6), "step", "fell from"),
    "a cosine by epochs": (lambda o: schedulers.CosineAnnealingLR(o, 6), "step", "swings"),
    "a warm-up by steps": (warm_up(100), "epoch", "never ended"),
    "a long warm-up": (warm_up(4000), "step", "never ended"),
    "a cycle by steps": (lambda o: schedulers.OneCycleLR(o, 0.01, 120), "epoch", "never ends"),
    "a sequence by steps": (then_cosine, "epoch", "never ends"),
    "an overrun": (lambda o: schedulers.LambdaLR(o, lambda at: 1 - at / 80), "step", "negative"),
    "a decay": (lambda o: schedulers.ExponentialLR(o, 0.3), "epoch", None),
    "a cosine": (lambda o: schedulers.CosineAnnealingLR(o, 6), "epoch", None),
    "restarts": (lambda o: schedulers.CosineAnnealingWarmRestarts(o, 20), "step", None),
    "a cycle": (lambda o: schedulers.OneCycleLR(o, 0.01, 120), "step", None),
    "a sequence": (then_cosine, "step", None),
    "a warm-up by epochs": (warm_up(5), "epoch", None),
    "a factor that is the rate": (
        lambda o: schedulers.LambdaLR(o, lambda at: min(at / 30, 30 / (at + 1)) / 9),
        "step",
        None,
    ),
    "a warm-up that ends low": (lambda o: schedulers.LambdaLR(o, lambda at: min(at / 300, 0.1)), "step", None),
    "two steps over": (lambda o: schedulers.LambdaLR(o, lambda at: 1 - at / 117), "step", None),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_against_the_run(name):
    make, interval, words = SCHEDULES[name]

    def configure(module):
        optimizer = torch.optim.Adam(module.parameters(), 0.01)
        return [optimizer], [{"scheduler": make(optimizer), "interval": interval}]

    findings = found_in(Stepper(classify, configure, net=classifier()), batches(*labelled(320)), max_epochs=6)
    assert kinds(findings)[:1] == ["schedule_misfit"] * bool(words)
    assert not words or words in findings[0].message


def test_a_base_of_1_is_not_the_goal_of_a_warm_up():
    def configure(module):
        optimizer = torch.optim.Adam(module.parameters(), 1.0)
        schedule = schedulers.LambdaLR(optimizer, lambda at: 0.01 * (at + 1) / 150)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    assert found_in(Stepper(classify, configure, net=classifier()), batches(*labelled(320)), max_epochs=6) == []


def test_a_negative_rate_is_named_long_before_the_nan():
    case, watch = hard_cases.CASES["schedule_goes_negative"](), GradWatch()
    with pytest.raises(NonFiniteError):
        fit(case.module, case.loader, watch, max_epochs=None, **case.trainer_kwargs)
    assert (watch.findings[0].kind, watch.findings[0].step) == ("schedule_misfit", 21)


def without_gradients(layer, x):
    with torch.no_grad():
        return layer(x)


CUTS = {
    "detach": lambda m, x: m.first(x).detach(),
    "round": lambda m, x: m.first(x).round(),
    "sign": lambda m, x: m.first(x).sign(),
    "no_grad": lambda m, x: without_gradients(m.first, x),
    "healthy: a straight-through rounding": lambda m, x: (h := m.first(x)) + (h.round() - h).detach(),
    "healthy: a gate at zero": lambda m, x: x + 0 * m.first(x),
    "healthy: a layer that never runs": lambda m, x: x,
    "healthy: a feature extractor": lambda m, x: without_gradients(m.first.eval(), x),
    "healthy: a teacher": lambda m, x: m.first(x) + without_gradients(m.teacher, x).mean(),
    "healthy: reentrant checkpointing": lambda m, x: torch.utils.checkpoint.checkpoint(
        m.first, x.requires_grad_(), use_reentrant=True
    ),
}


@pytest.mark.parametrize("name", CUTS)
def test_one_step_shows_a_layer_that_is_cut_off(name):
    module = Stepper(
        lambda m, x, y: classify(m, CUTS[name](m, x), y), first=nn.Linear(6, 6), net=classifier(), teacher=classifier()
    )
    findings = found_at_once(module, batches(*labelled()))
    assert [(f.kind, f.layers) for f in findings] == [("no_gradient", ("first",))] * ("healthy" not in name)


def test_one_step_shows_a_layer_that_no_optimizer_holds():
    module = Stepper(classify, lambda m: torch.optim.Adam(m.net[2].parameters()), net=classifier())
    assert [(f.kind, f.layers) for f in found_at_once(module, batches(*labelled()))] == [
        ("not_in_optimizer", ("net.0",))
    ]
