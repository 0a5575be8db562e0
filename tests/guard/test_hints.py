"""Each remedy has a run that gets it, and a twin that does just what it says and then trains."""

import ast
import inspect
import math
import warnings
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradwatch import GradWatch, NonFiniteError
from lightning_gradwatch.guard import hints
from tests.support import hard_cases
from tests.support.runs import Regressor, data, fit, scaler

LABELS, FIRST = torch.arange(8) % 3, torch.arange(8)[:, None] == 0
SHUT = torch.tensor([0, 0, -math.inf])
PAIRS = {}


def linear(**settings):
    torch.manual_seed(0)
    return Regressor(nn.Linear(6, 3), **settings)


def rows(count=48, **changed):
    """A loader whose sample 20 has these values as its `x` or its `y`."""
    generator = torch.Generator().manual_seed(0)
    parts = {"x": torch.randn(count, 6, generator=generator), "y": torch.rand(count, 3, generator=generator) + 1}
    for name, value in changed.items():
        parts[name][20] = value
    return partial(DataLoader, TensorDataset(*parts.values()), 8)


def pair(words):
    """Registers a function of `fixed` that gives a module, a loader and the Trainer's settings."""

    def register(make):
        PAIRS[make.__name__] = words, make
        return make

    return register


def at_zero(h):
    return h * ~FIRST


def smooth_norm(x):
    return (x.square().sum(1) + 1e-8).sqrt()


def penalty(norm, h):
    return torch.autograd.grad(norm(at_zero(h)).sum(), h, create_graph=True)[0].square()


def ctc(h, **settings):
    return F.ctc_loss(h[None].log_softmax(2), torch.tensor([[1, 2]] * 8), [1] * 8, [2] + [1] * 7, **settings)


def masked_scores(h, is_open):
    return h.masked_fill(FIRST & ~is_open, -math.inf).softmax(1)


def from_numpy(h, values):
    return h * torch.from_numpy(np.log(np.array(values, "float32")))


NONE_OPEN, ONE_OPEN = torch.zeros(3, dtype=torch.bool), torch.arange(3) == 0
IGNORED = torch.full((8,), -100)
# Words of the hint, a term of the loss that gets it, and that term as the hint would have it.
TERMS = {
    "sqrt": (
        "inside the square root",
        lambda h: at_zero(h).square().sqrt(),
        lambda h: (at_zero(h).square() + 1e-8).sqrt(),
    ),
    "rsqrt": (
        "epsilon to its input",
        lambda h: at_zero(h).square().rsqrt(),
        lambda h: (at_zero(h).square() + 1e-6).rsqrt(),
    ),
    "log": ("small positive minimum", torch.log, lambda h: h.clamp(min=1e-6).log()),
    "log of softmax": ("use log_softmax", lambda h: (h * 999).softmax(1).log(), lambda h: (h * 999).log_softmax(1)),
    "log of sigmoid": ("use logsigmoid", lambda h: (h * 999).sigmoid().log(), lambda h: F.logsigmoid(h * 999)),
    "log1p": ("just above -1", lambda h: (h * 9).log1p(), lambda h: (h * 9).clamp(min=-0.999).log1p()),
    "exp": ("such as softplus", lambda h: (h * 999).exp().log1p(), lambda h: F.softplus(h * 999)),
    "div": ("epsilon to the divisor", lambda h: h / at_zero(h).abs(), lambda h: h / (at_zero(h).abs() + 1e-6)),
    "pow": ("clamp the base", lambda h: h**1.5, lambda h: h.clamp(min=1e-6) ** 1.5),
    "acos": ("just inside -1 and 1", lambda h: (h * 9).acos(), lambda h: (h * 9).clamp(-0.999, 0.999).acos()),
    "logit": ("pass `eps`", lambda h: (h * 999).sigmoid().logit(), lambda h: (h * 999).sigmoid().logit(eps=1e-6)),
    "ctc": ("zero_infinity=True", ctc, partial(ctc, zero_infinity=True)),
    "norm": ("under the root", partial(penalty, lambda x: x.norm(dim=1)), partial(penalty, smooth_norm)),
    "normalize": (
        "1e-4 for float16",
        lambda h: F.normalize(at_zero(h).half()),
        lambda h: F.normalize(at_zero(h).half(), eps=1e-4),
    ),
    "rounded off": (
        "its inputs in float32",
        lambda h: (h.square() * 1e-9 + 1e-9).half().log(),
        lambda h: (h.square() * 1e-9 + 1e-9).log(),
    ),
    "masked row": (
        "one position open",
        partial(masked_scores, is_open=NONE_OPEN),
        partial(masked_scores, is_open=ONE_OPEN),
    ),
    "no legal action": (
        "one position open",
        lambda h: Categorical(logits=h.masked_fill(FIRST, -math.inf), validate_args=False).log_prob(LABELS * 0),
        lambda h: Categorical(logits=h.masked_fill(FIRST & ~ONE_OPEN, -math.inf)).log_prob(LABELS * 0),
    ),
    "smoothed mask": (
        "set label_smoothing=0",
        lambda h: F.cross_entropy(h + SHUT, LABELS % 2, label_smoothing=0.1),
        lambda h: F.cross_entropy(h + SHUT, LABELS % 2),
    ),
    "a prior with a zero": (
        "a little probability",
        lambda h: kl_divergence(Categorical(logits=h), Categorical(ONE_OPEN.float())),
        lambda h: kl_divergence(Categorical(logits=h), Categorical(ONE_OPEN + 1e-3)),
    ),
    "logdet": (
        "slogdet",
        lambda h: (h[:3] / 99 - torch.eye(3)).logdet(),
        lambda h: torch.linalg.slogdet(h[:3] / 99 - torch.eye(3))[1],
    ),
    "masked label": (
        "no label points at a class",
        lambda h: F.cross_entropy(h + SHUT, LABELS),
        lambda h: F.cross_entropy(h + SHUT, LABELS % 2),
    ),
    "mask times zero": (
        "torch.finfo(torch.float32).min",
        lambda h: (h + (~ONE_OPEN).float() * -math.inf).softmax(1),
        lambda h: (h + (~ONE_OPEN).float() * torch.finfo(torch.float32).min).softmax(1),
    ),
    "mask in a product": (
        "infinities by 0",
        lambda h: h.masked_fill(FIRST, -math.inf) @ (torch.eye(3) - 0.5),
        lambda h: h.masked_fill(FIRST, -math.inf).masked_fill(FIRST, 0) @ (torch.eye(3) - 0.5),
    ),
    "empty": ("is not empty", lambda h: h[h > 99].mean(), lambda h: h[h > 99].mean() if (h > 99).any() else h * 0),
    "ignored": (
        "reduction='sum'",
        lambda h: F.cross_entropy(h, IGNORED),
        lambda h: F.cross_entropy(h, IGNORED, reduction="sum") / (IGNORED >= 0).sum().clamp(min=1),
    ),
    "single value": ("correction=0", lambda h: h[:1].var(0), lambda h: h[:1].var(0, correction=0)),
    "numpy": ("np.errstate", partial(from_numpy, values=[2, 0, 2]), partial(from_numpy, values=[2, 1e-8, 2])),
}


def with_term(broken, mended, fixed):
    return linear(loss=lambda h, y: F.mse_loss(h, y) + (mended if fixed else broken)(h).float().mean()), data(), {}


PAIRS |= {name: (words, partial(with_term, *terms)) for name, (words, *terms) in TERMS.items()}


@pair("drop_last=True")
def a_last_batch_of_one(fixed):
    return linear(loss=lambda h, y: F.mse_loss(h, y) + h.std(0).mean()), rows(49)(drop_last=fixed), {}


@pair("clean or drop that sample")
def nan_in_a_sample(fixed):
    return linear(), rows(x=0 if fixed else math.nan)(), {}


@pair("look at batch[1] of such samples, and mend or drop them in the data set. If they are legitimate, clamp")
def a_bad_target(fixed):
    return linear(loss=lambda h, y: F.mse_loss(h, y.log())), rows(y=1 if fixed else -1)(), {}


@pair("mend or drop that sample in the data set. If it is legitimate, use bfloat16")
def a_sample_that_overflows(fixed):
    return linear(), rows(x=1e6)(), {"precision": "bf16-mixed"} if fixed else {"plugins": scaler()}


@pair("Try: mend or drop that sample in the data set.")
def a_sample_that_overflows_float32(fixed):
    return linear(), rows(y=1 if fixed else 1e30)(), {}


@pair("Try: lower the learning rate.")
def divergence(fixed):
    return linear(optimizer=partial(torch.optim.SGD, lr=0.01 if fixed else 9)), data(60), {}


@pair("keep the learning rate above 0")
def a_negative_rate(fixed):
    def configure():
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (200 if fixed else 5))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    (module := linear()).configure_optimizers = configure
    return module, data(200), {}


@pair("set the learning rate to NaN")
def a_rate_of_nan(fixed):
    def configure():
        optimizer, total = torch.optim.Adam(module.parameters()), 200 if fixed else 5
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(np.power(1 - step / total, 0.9)))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    (module := linear()).configure_optimizers = configure
    return module, data(200), {}


@pair("clip the gradients, and look for an outlier")
def a_gradient_too_large_to_square(fixed):
    return (
        linear(loss=lambda h, y: (h * y).mean()),
        rows(y=1e25)(),
        {"gradient_clip_val": fixed or None, "gradient_clip_algorithm": "value"},
    )


@pair("an epsilon above 0")
def an_epsilon_of_zero(fixed):
    return (
        linear(optimizer=partial(torch.optim.Adam, eps=1e-8 * fixed), loss=lambda h, y: h[:, 0].square().mean()),
        data(),
        {},
    )


@pair("use precision='16-mixed'")
def adam_in_pure_float16(fixed):
    return (
        linear(loss=lambda h, y: h[:, 0].square().mean()),
        data(),
        {"plugins": scaler()} if fixed else {"precision": "16-true"},
    )


@pair("the update was too large")
def a_huge_rate(fixed):
    return (
        linear(optimizer=partial(torch.optim.SGD, lr=1e-6 if fixed else 1e38), loss=lambda h, y: h.mean() * 99),
        data(),
        {},
    )


class Biased(Regressor):
    def __init__(self, bias, term):
        super().__init__(nn.Linear(6, 3))
        self.bias, self.term = nn.Parameter(torch.tensor(bias)), term

    def forward(self, x):
        return self.term(self.net(x), self.bias)


@pair("initialise it")
def a_weight_from_torch_empty(fixed):
    return Biased([0.0, 0 if fixed else math.nan, 0], torch.add), data(), {}


@pair("such as -1e4")
def a_forbidden_entry(fixed):
    module = Biased([0.0, -1e4 if fixed else -math.inf, 0], lambda h, bias: (h + bias).log_softmax(1))
    module.loss = lambda scores, y: -(scores.exp() * scores).mean()
    return module, data(), {}


@pair("look at the code that updates it")
def a_running_variance_of_one_value(fixed):
    class Scaled(Regressor):
        variance = None

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx) / (1 if self.variance is None else self.variance + 1)
            self.variance = batch[1][:1, 0].var(correction=not fixed)
            return loss

    return Scaled(), data(), {}


@pair("update that state only from finite values")
def state_out_of_reach(fixed):
    class Summing(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            total[0] += loss.item() if loss.isfinite() or not fixed else 0
            return loss

        def get_extra_state(self):
            return total[0]

    total = [0.0]
    return Summing(), data(bad=[2]), {"skipped": 1}


@pair("load only the weights of this one")
def a_resume_from_spoiled_state(fixed):
    fit(linear(), data(), saver := ModelCheckpoint("saved"), enable_checkpointing=True)
    checkpoint, module = torch.load(saver.best_model_path), linear()
    checkpoint["optimizer_states"][0]["state"][0]["exp_avg_sq"][0, 0] = math.inf
    torch.save(checkpoint, "spoiled.ckpt")
    module.load_state_dict(checkpoint["state_dict"])
    return module, data(), {"max_epochs": 2, "ckpt_path": None if fixed else "spoiled.ckpt"}


@pair("set_fastpath_enabled(False)")
def the_fast_path_of_attention(fixed):
    torch.backends.mha.set_fastpath_enabled(not fixed)
    case = hard_cases.fast_path_in_eval()
    return case.module, case.loader, {}


@cache
def outcome(name, fixed):
    """What the user was told of non-finite values, and how many steps the run took."""
    module, loader, settings = PAIRS[name][1](fixed)
    skipped = settings.pop("skipped", 0)
    watch = GradWatch(on_nonfinite="skip" if skipped else "raise")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "GradWatch could not")
            steps = fit(module, loader, watch, **settings).global_step
    except NonFiniteError:
        steps = None
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    findings = [finding for finding in watch.findings if finding.kind == "nonfinite_in_validation"]
    return [each.message for each in (*watch.incidents[skipped:], *findings)], steps


@pytest.mark.xdist_group("hints")
@pytest.mark.parametrize("name", PAIRS)
def test_a_run_that_follows_its_hint_trains(name):
    (message,), _ = outcome(name, False)
    (advice,) = (line for line in message.splitlines() if line.startswith("Try: "))
    assert PAIRS[name][0] in advice, message
    messages, steps = outcome(name, True)
    assert messages == []
    assert steps >= 6


@pytest.mark.xdist_group("hints")
def test_every_hint_has_its_pair():
    tree = ast.parse(inspect.getsource(hints))
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings]
    told = "\n".join(outcome(name, False)[0][0] for name in PAIRS)
    assert [text for text in texts if isinstance(text, str) and " " in text.strip() and text not in told] == []
