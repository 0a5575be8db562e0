"""``attn_logit_max``, against logits that the model itself computes in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from lightning_gradwatch import GradWatch, watch_loop
from tests.support.runs import Memory, Regressor, assert_identical, assert_no_hooks, data, fit, state_of, watched

LENGTH = 6
HIDDEN = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
BY_HEAD = torch.tensor([0.5, 3.0]).view(2, 1, 1)


def sequences(count=3, length=LENGTH):
    return data(count, shape=(4, length, 8), out=(4, length, 8))


def product(q, k):
    return q @ k.mT / 2


def with_an_empty_row():
    return HIDDEN | (torch.arange(LENGTH) == 2)[:, None]


# How the model attends, and the logits that it does so with.
WAYS = {
    "fused": (scaled_dot_product_attention, product),
    "fused, causal": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=3),
        lambda q, k: 6 * product(q, k)[..., ~HIDDEN],
    ),
    "fused, masked": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, HIDDEN.T | torch.eye(LENGTH).bool()),
        lambda q, k: product(q, k)[..., ~HIDDEN],
    ),
    "fused, with shared keys": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True),
        lambda q, k: product(q, k[:, :1]),
    ),
    "with dropout": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.5, is_causal=True),
        lambda q, k: product(q, k)[..., ~HIDDEN],
    ),
    "by hand": (
        lambda q, k, v: product(q, k).masked_fill_(HIDDEN, -math.inf).softmax(-1) @ v,
        lambda q, k: product(q, k)[..., ~HIDDEN],
    ),
    "einsum": (lambda q, k, v: torch.softmax(0.5 * torch.einsum("bhid,bhjd->bhij", q, k), 3) @ v, product),
    "a query with no key": (
        lambda q, k, v: F.softmax(product(q, k) + with_an_empty_row() * torch.finfo().min, -1) @ v,
        lambda q, k: product(q, k)[..., ~with_an_empty_row()],
    ),
    "capped": (
        lambda q, k, v: (product(q, k).tanh() * 5).softmax(-1) @ v,
        lambda q, k: product(q, k).tanh() * 5,
    ),
    "scaled by head": (
        lambda q, k, v: (BY_HEAD * product(q, k)).softmax(-1) @ v,
        lambda q, k: product(q, k) * BY_HEAD,
    ),
}


class Attending(nn.Module):
    def __init__(self, way="fused"):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)
        self.attend, self.logits = WAYS[way]
        self.largest = []

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        self.largest.append(self.logits(q.detach().double(), k.detach().double()).max().item())
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attention, call=lambda function, x: function(x)):
        super().__init__()
        self.stem, self.attention, self.head, self.call = nn.Linear(8, 8), attention, nn.Linear(8, 8), call

    def forward(self, x):
        return self.call(lambda x: self.head(self.attention(x)), self.stem(x))


@pytest.mark.parametrize("way", WAYS)
def test_the_largest_unmasked_logit_belongs_to_the_module_that_attends(way):
    module = Regressor(Block(attention := Attending(way)))
    grid = watched(module, sequences()).history["attn_logit_max"]
    assert grid.layers == ["net.attention"]
    assert grid.values[:, 0] == pytest.approx(attention.largest, rel=1e-5)
    assert_no_hooks(module)


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_attention(need_weights, batch_first):
    largest = []

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=batch_first)

        def forward(self, x):
            projected = F.linear(x, self.attention.in_proj_weight, self.attention.in_proj_bias)
            q, k, _ = projected.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
            largest.append(product(q, k)[..., ~HIDDEN].max().item())
            x = x if batch_first else x.transpose(0, 1)
            return self.attention(x, x, x, attn_mask=HIDDEN, need_weights=need_weights)[0].reshape(4, LENGTH, 8)

    history = watched(Regressor(Model()), sequences()).history
    assert history["attn_logit_max"].layers == history["act_l2"].layers == ["net.attention"]
    assert history["attn_logit_max"].values[:, 0] == pytest.approx(largest, rel=1e-5)


@pytest.mark.parametrize("way", ["fused", "by hand"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_attention_is_measured_and_runs_no_extra_time(way, reentrant):
    attention = Attending(way)
    module = Regressor(Block(attention, lambda function, x: checkpoint(function, x, use_reentrant=reentrant)))
    grid = watched(module, sequences()).history["attn_logit_max"]
    assert grid.layers == ["net.attention"]
    assert grid.values.repeat(2) == pytest.approx(attention.largest, rel=1e-5)


def test_the_users_hooks_on_saved_tensors_are_not_called():
    def calls(*callbacks):
        def call(function, x):
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: unpacked.append(0) or t):
                return function(x)

        unpacked = []
        fit(Regressor(Block(Attending(), call)), sequences(), *callbacks)
        return len(unpacked)

    assert calls(GradWatch(every_n_steps=1)) == calls()


@pytest.mark.parametrize("way", ["fused", "einsum"])
def test_long_sequences_are_estimated(way):
    attention = Attending(way)
    (value,) = watched(Regressor(attention), sequences(1, 1024)).history["attn_logit_max"].values[0]
    assert 0.5 * attention.largest[0] < value <= 1.0001 * attention.largest[0]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_same_kernels_run_also_on_the_fast_path_of_a_frozen_encoder(precision):
    def run(*callbacks):
        torch.manual_seed(0)
        frozen, trained = (nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True) for _ in range(2))
        module = Regressor(nn.Sequential(frozen.requires_grad_(False).eval(), trained))
        with torch.profiler.profile() as profile:
            state = state_of(fit(module, sequences(), *callbacks, precision=precision))
        return state, sorted(e.name for e in profile.events() if "attention" in e.name or "encoder_layer" in e.name)

    (state, kernels), (plain_state, plain_kernels) = run(watch := GradWatch(every_n_steps=1)), run()
    assert_identical(state, plain_state)
    assert kernels == plain_kernels != []
    assert watch.history["attn_logit_max"].layers == ["net.1.self_attn"]


def test_a_softmax_over_classes_or_experts_is_no_attention():
    class Router(nn.Linear):
        def forward(self, x):
            return x * super().forward(x).softmax(-1)

    assert "attn_logit_max" not in watched(Regressor(Router(8, 8)), sequences()).history.stats


def test_it_is_logged_on_request_and_follows_blocks_and_exclude():
    def model():
        return Regressor(nn.Sequential(Block(Attending()), Block(Attending()), Block(Attending())))

    logger = Memory()
    options = {"blocks": r"net\.0$", "exclude": r"net\.2", "log_stats": "attn_logit_max"}
    history = watched(model(), sequences(), {"logger": logger}, **options).history
    assert history["attn_logit_max"].layers == ["net.0", "net.1.attention"]
    assert list(logger.series("attn_logit_max/net.1.attention")) == [0, 1, 2]
    assert "attn_logit_max" not in watched(model(), sequences(), sources="grad").history.stats


def test_inside_compiled_code_it_comes_from_the_extra_pass():
    def model():
        torch.manual_seed(0)
        return nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

    compiled = Regressor(torch.compile(model(), backend="eager", fullgraph=True))
    grid = watched(compiled, sequences(), extra_pass=True).history["attn_logit_max"]
    assert grid.layers == ["net.self_attn"]
    assert grid.values == pytest.approx(watched(Regressor(model()), sequences()).history["attn_logit_max"].values)


def test_an_error_in_a_measured_step_stays_the_users_and_leaves_no_hook():
    module = Regressor(Block(Attending()), loss=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        watched(module, sequences())
    assert_no_hooks(module)


def test_in_a_plain_loop():
    model = Block(attention := Attending())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch_loop(model, optimizer, every_n_steps=1) as watch:
        for x, _ in sequences():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert watch.history["attn_logit_max"].values[:, 0] == pytest.approx(attention.largest, rel=1e-5)
