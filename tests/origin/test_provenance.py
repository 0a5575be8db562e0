"""Failures of many families. Each marks the line to be named, and has innocent non-finite values around it."""

import linecache
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gradwatch import find_origin
from tests.support.runs import assert_identical, assert_no_hooks, random_state, small_net

FAILURES = {}
FUTURE = torch.ones(4, 4, dtype=torch.bool).triu(1)
MASK = torch.zeros(4, 4).masked_fill(FUTURE, -math.inf)


def fails(phase, op):
    def register(function):
        FAILURES[function.__name__] = function, phase, op
        return function

    return register


@fails("forward", "sqrt")
def real_nan_beside_masked_nan_in_one_tensor(h):
    labels = torch.ones(4, 4)
    labels[0], labels[2, 1] = math.nan, -1
    roots = labels.sqrt()  # culprit
    return (h[1:] * roots[1:]).sum()


@fails("forward", "exp")
def real_infinity_beside_a_masks(h):
    scores = h.masked_fill(FUTURE, -math.inf)
    boost = (torch.eye(4) * 100).exp()  # culprit
    return (scores + boost + MASK).softmax(1).square().sum()


@fails("forward", "div")
def an_earlier_harmless_nan(h):
    harmless = torch.log(-torch.ones(4, 4))
    harmful = h / (h - h)  # culprit
    return torch.where(FUTURE, harmless, harmful)[~FUTURE].sum()


@fails("forward", "softmax")
def two_masks_that_close_a_row_together(h):
    padding = torch.tensor([-math.inf, 0, 0, 0])
    return (h + MASK + padding).softmax(1).sum()  # culprit


@fails("forward", "mul")
def entropy_of_masked_logits(h):
    log_p = (h + MASK).log_softmax(1)
    return -(log_p.exp() * log_p).sum()  # culprit


@fails("forward", "cross_entropy")
def a_label_that_the_mask_shuts_out(h):
    logits = h + MASK
    return F.cross_entropy(logits, torch.tensor([3, 0, 0, 0]))  # culprit


@fails("forward", "mul")
def times_infinity(h):
    blown = h.abs() * math.inf  # culprit
    return (blown @ h).sum()


@fails("forward", "mul")
def times_an_infinite_tensor(h):
    factor = torch.tensor(math.inf)
    blown = h.abs() * factor  # culprit
    return (blown @ h).sum()


@fails("forward", "setitem")
def a_planted_nan(h):
    h = h.clone()
    h[1, 2] = math.nan  # culprit
    return h.tanh().sum()


@fails("forward", "log")
def in_place_on_a_view(h):
    h = h.abs() * FUTURE
    h[1:].log_()  # culprit
    return h.t().reshape(-1).sum()


@fails("forward", "mean")
def mean_of_nothing(h):
    return h[h > 99].mean()  # culprit


@fails("forward", "std")
def spread_of_one_sample(h):
    spread = h[:1].std(0)  # culprit
    return (h / (spread + 1e-5)).sum()


@fails("forward", "to")
def a_cast_that_overflows(h):
    half = (h * 1e6).to(torch.float16)  # culprit
    return half.float().sin().sum()


@fails("forward", "pow")
def fractional_power_of_a_negative(h):
    scratch = torch.full((4, 4), math.nan)
    del scratch
    buffer = torch.empty(4, 4)
    buffer[:2] = (-h.abs()[:2]) ** 1.5  # culprit
    return buffer[:2].sum()


@fails("backward", "acos")
def arccos_at_one(h):
    cosine = h / h.detach()
    return cosine.acos().sum()  # culprit


@fails("backward", "pow")
def focal_power_at_zero(h):
    return (h.relu() * FUTURE).pow(0.5).sum()  # culprit


@fails("backward", "sqrt")
def the_branch_that_where_does_not_take(h):
    roots = (h - 99).sqrt()  # culprit
    return torch.where(h > 99, roots, h).sum()


@fails("backward", "sqrt")
def in_place_derivative_on_a_view(h):
    h = h * 0
    h[1:].sqrt_()  # culprit
    return h.sum()


@fails("backward", "logsumexp")
def a_closed_row_that_the_loss_leaves_out(h):
    totals = (h + MASK.roll(1, 1).masked_fill(torch.eye(4).roll(1, 1).bool(), -math.inf)).logsumexp(1)  # culprit
    return totals[1:].sum()


@fails("backward", "sqrt")
def inside_a_gradient_penalty(h):
    distance = (h - h.detach()).square().sum().sqrt()  # culprit
    (gradient,) = torch.autograd.grad(distance, h, create_graph=True)
    return gradient.sum()


def _root_of_zero(h):
    return (h * 0).sqrt()  # culprit


@fails("backward", "sqrt")
def under_reentrant_checkpointing(h):
    return checkpoint(_root_of_zero, h, use_reentrant=True).sum()


@fails("backward", "sqrt")
def under_plain_checkpointing(h):
    return checkpoint(_root_of_zero, h, use_reentrant=False).sum()


def _hidden_overflow(h):
    huge = (h + 200).exp()  # culprit
    return torch.where(h > 99, huge, h)


@fails("backward", "exp")
def a_forward_value_that_checkpointing_recomputes(h):
    return checkpoint(_hidden_overflow, h, use_reentrant=False).sum()


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


@fails("backward", "sign")
def a_custom_function(h):
    return Sign.apply(h).sum()  # culprit


@fails("forward", "log")
def through_complex_values_and_dropout(h):
    logs = (h * FUTURE).abs().log()  # culprit
    return F.dropout(torch.view_as_real(torch.fft.rfft(logs)), 0.5).sum()


def origin_of(function):
    torch.manual_seed(0)
    layer, x = nn.Linear(4, 4), torch.randn(4, 4)
    return find_origin(lambda: function(layer(x)), layer)


@pytest.mark.parametrize("name", FAILURES)
def test_the_source_is_named(name):
    function, phase, op = FAILURES[name]
    origin = origin_of(function)
    assert (origin.phase, origin.op) == (phase, op)
    assert linecache.getline(origin.file, origin.line).endswith("# culprit\n")


@pytest.mark.parametrize(
    "function",
    [
        lambda h: (h + MASK).softmax(1).square().sum(),
        lambda h: F.scaled_dot_product_attention(h[None], h[None], h[None], MASK).sum(),
        lambda h: h.masked_fill(FUTURE, math.inf).amin(1).sum(),
        lambda h: h.sum() + torch.log(torch.zeros(3)).nan_to_num(neginf=0).sum(),
        lambda h: torch.empty(4, 4).copy_(h).sum(),
        lambda h: h.detach().sum(),
    ],
)
def test_harmless_values_have_no_origin(function):
    assert origin_of(function) is None


def test_labels_that_are_masked_too_late_are_the_input():
    labels = torch.ones(4, 4)
    labels[2, 3] = math.nan
    origin = origin_of(lambda h: torch.where(labels.isnan(), 0, (h - labels) ** 2).sum())
    assert (origin.phase, origin.op, origin.file) == ("input", "", None)
    assert "row 2" in origin.reason


def test_a_spoiled_weight_is_named():
    model = small_net()
    model[4].weight.data[1, 1] = math.nan
    origin = find_origin(lambda: model(torch.ones(4, 6)).sum(), model)
    assert origin.layer == "4"
    assert "'4.weight' held NaN" in origin.reason


def test_a_sparse_gradient():
    table = nn.Embedding(5, 2, sparse=True)
    assert find_origin(lambda: (table(torch.tensor([1])) * 0).sqrt().sum(), table).op == "sqrt"


def test_find_origin_leaves_no_trace():
    model, x = small_net(), torch.randn(8, 6, requires_grad=True)
    model.seen, model.total = [], torch.zeros(())
    model(x).sum().backward()
    doubled = x.exp()

    def compute_loss():
        model.seen.append(1)
        model.total += 1
        model[0].bias.data.add_(1)
        return (model(doubled) * 0).sqrt().sum()

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), x.grad, model.total]
        return [tensor.clone() for tensor in tensors], random_state()

    before = state()
    assert find_origin(compute_loss, model).op == "sqrt"
    assert_identical(state(), before)
    assert model.seen == []
    assert_no_hooks(model)
    doubled.sum().backward()  # the caller's part of the graph is still whole


def test_find_origin_says_what_is_wrong_with_its_arguments():
    model = small_net()
    with pytest.raises(TypeError, match="must be a function that returns the loss, but got a Tensor"):
        find_origin(torch.ones(()), model)
    with pytest.raises(TypeError, match=r"returned a tensor of shape \[8, 3\]"):
        find_origin(lambda: model(torch.ones(8, 6)), model)
    with pytest.raises(ZeroDivisionError):
        find_origin(lambda: 1 / 0, model)
    assert_no_hooks(model)


@pytest.mark.parametrize("length", [32, 24, 21])
def test_a_kernel_that_pads_with_infinities_and_needs_aligned_rows_is_not_blamed(length):
    """CUDA's memory-efficient attention has both habits. This is torch's own operator, with kernels for the CPU."""

    def logits(q, k, mask):
        if mask.stride(2) % 4:
            raise RuntimeError("attn_bias is not correctly aligned")
        return q @ k.mT + mask

    def forward(q, k, v, mask, *_, **__):
        padded = F.pad(logits(q, k, mask).logsumexp(-1), (0, -length % 32), value=math.inf)
        return logits(q, k, mask).softmax(-1) @ v, padded, torch.tensor(0), torch.tensor(0)

    def backward(gradient, q, k, v, mask, out, logsumexp, *_, **__):
        shares = (logits(q, k, mask) - logsumexp[..., :length, None]).exp()
        slopes = shares * (gradient @ v.mT - (gradient * out).sum(-1, keepdim=True))
        return slopes @ k, slopes.mT @ q, shares.mT @ gradient, None

    def loss():
        q, k, v = net(torch.ones(3, length, 4).cumsum(1) / 9).view(3, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mask = torch.full((3, 1, 1, 32), -math.inf).triu(length - 3)[..., :length].expand(3, 2, length, length)
        y = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, mask, True)[0]
        return (y - y.detach()).square().sum(-1).sqrt().mean()

    net = nn.Linear(4, 48)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        assert find_origin(loss, net).op == "sqrt"


@pytest.mark.parametrize(
    "copy", [lambda t: t.T.contiguous().T, lambda t: t.T.reshape(4, 4), lambda t: t.to(torch.float64)]
)
def test_a_teacher_under_inference_mode_is_traced(copy):
    """There these three reach a dispatch mode whole. They count as views, and they may copy."""

    def loss():
        with torch.inference_mode():
            target = copy(x.log())
        return (net(x) - target.clone()).square().mean()

    net, x = nn.Linear(4, 4), torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    assert find_origin(loss, net).op == "log"


def root_of_zero(h):
    return h + (h - h.detach()).square().sum().sqrt()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="a dispatch mode cannot take a higher-order operator")
@pytest.mark.parametrize(
    ("before", "after", "score", "op"),
    [
        (torch.log, torch.clone, torch.clone, "log"),
        (torch.clone, torch.log, torch.clone, "log"),
        (root_of_zero, torch.clone, torch.clone, "sqrt"),
        (torch.clone, root_of_zero, torch.clone, "sqrt"),
        (torch.clone, torch.clone, torch.log, "flex_attention"),
    ],
)
def test_flex_attention_passes_as_one_call(before, after, score, op, monkeypatch):
    def loss():
        h = before(net(x))
        return after(flex.flex_attention(h, h, h, lambda scores, batch, head, query, key: score(scores), causal)).mean()

    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # which refuses a backward on the CPU
    torch.manual_seed(0)
    net, x = nn.Linear(16, 16), torch.randn(1, 2, 8, 16)
    causal = flex.create_block_mask(lambda batch, head, query, key: query >= key, None, None, 8, 8, device="cpu")
    assert find_origin(loss, net).op == op
