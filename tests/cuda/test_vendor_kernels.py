"""Operators that exist only on CUDA: fused attention, cuDNN, and a user's own Triton kernel."""

import linecache
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_gradwatch import GradWatch, NonFiniteError, reproduce
from tests.support.reference import Reference
from tests.support.runs import Regressor, assert_identical, data, fit, state_of

LENGTH, WIDTH = 13, 32  # the length is no multiple of what the kernels pad to
HIDDEN = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
KERNELS = {
    "flash": (SDPBackend.FLASH_ATTENTION, False),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, False),
    "efficient, masked": (SDPBackend.EFFICIENT_ATTENTION, True),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, False),
    "cudnn, masked": (SDPBackend.CUDNN_ATTENTION, True),
}
MIXED = {"precision": "bf16-mixed"}


def sequences(count=3, **bad):
    return data(count, shape=(4, LENGTH, WIDTH), out=(4, LENGTH, WIDTH), **bad)


def culprit_of(make, **settings):
    """The origin of the failure, which must be on a marked line and must reproduce."""
    with pytest.raises(NonFiniteError) as caught:
        fit(make(), sequences(), GradWatch(), **settings)
    incident = caught.value.incident
    assert incident.origin, incident.message
    assert linecache.getline(incident.origin.file, incident.origin.line).endswith("# culprit\n"), incident.message
    assert reproduce(incident.repro, make().cuda()) == incident.origin
    return incident.origin


class Attending(nn.Module):
    def __init__(self, kernel, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        (self.backend, self.is_masked), self.dropout, self.largest = KERNELS[kernel], dropout, []

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        self.largest.append((q.detach().double() @ k.detach().double().mT / 4).cpu()[..., ~HIDDEN].max().item())
        mask = {"attn_mask": ~HIDDEN.to(x.device)} if self.is_masked else {"is_causal": True}
        with sdpa_kernel(self.backend):
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, **mask)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Root(nn.Module):
    def forward(self, x):
        return x + (x - x.detach()).square().sum(-1, keepdim=True).sqrt()  # culprit


class Log(nn.Module):
    def forward(self, x):
        return x.log()  # culprit


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def convolutions():
    return nn.Sequential(nn.Conv1d(LENGTH, LENGTH, 3, padding=1), nn.BatchNorm1d(LENGTH), nn.ReLU(), nn.Dropout(0.1))


MIDDLES = {name: partial(Attending, name, dropout=0.125) for name in KERNELS} | {
    "lstm": partial(Recurrent, WIDTH, WIDTH, 2, batch_first=True),
    "lstm with dropout": partial(Recurrent, WIDTH, WIDTH, 2, batch_first=True, dropout=0.5),
    "convolution and batch norm": convolutions,
}


def around(middle, before=nn.Identity, after=nn.Identity):
    torch.manual_seed(0)
    return Regressor(nn.Sequential(nn.Linear(WIDTH, WIDTH), before(), MIDDLES[middle](), after()))


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_largest_logit_of_a_fused_attention(kernel):
    fit(Regressor(attention := Attending(kernel)), sequences(), watch := GradWatch(every_n_steps=1), **MIXED)
    assert watch.history["attn_logit_max"].values[:, 0] == pytest.approx(attention.largest, rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*cuDNN keeps the random state")
@pytest.mark.parametrize("extra_pass", [False, True])
@pytest.mark.parametrize("middle", MIDDLES)
def test_a_healthy_run_is_unchanged(middle, extra_pass):
    def run(*callbacks):
        return state_of(fit(around(middle), sequences(), *callbacks, **MIXED)), torch.cuda.get_rng_state()

    assert_identical(run(watch := GradWatch(every_n_steps=1, histograms=True, extra_pass=extra_pass)), run())
    assert watch.findings == []


@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(("fault", "phase", "op"), [(Log, "forward", "log"), (Root, "backward", "sqrt")])
def test_a_nan_is_followed_through_the_kernel(middle, side, fault, phase, op):
    origin = culprit_of(partial(around, middle, **{side: fault}), **MIXED)
    assert (origin.phase, origin.op) == (phase, op)


@pytest.mark.filterwarnings("ignore:Non-finite")
@pytest.mark.parametrize("middle", [name for name in MIDDLES if name != "lstm with dropout"])  # it cannot be rewound
def test_a_skipping_run_is_the_same_with_and_without_the_replay(middle):
    def run(explain):
        watch = GradWatch(on_nonfinite="skip", explain=explain)
        state = state_of(fit(around(middle), sequences(5, bad=[2]), watch, **MIXED))
        assert [incident.step for incident in watch.incidents] == [2]
        return state, torch.cuda.get_rng_state()

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("middle", ["lstm", "convolution and batch norm"])
def test_true_numbers_with_deterministic_algorithms(middle):
    for callback in (reference := Reference(), watch := GradWatch(every_n_steps=1, histograms=True)):
        fit(around(middle), sequences(), callback, deterministic=True)
    reference.check(watch.history)


def test_an_origin_with_deterministic_algorithms():
    assert culprit_of(partial(around, "convolution and batch norm", after=Root), deterministic=True).op == "sqrt"


@pytest.mark.filterwarnings("ignore:.*inside (a )?compiled")
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_derivative_is_traced_through_compiled_flex_attention(side):
    from torch.nn.attention.flex_attention import flex_attention

    class Flex(nn.Module):
        def forward(self, x):
            return compiled(x[:, None], x[:, None], x[:, None])[:, 0]

    def make():
        torch.manual_seed(0)
        return Regressor(nn.Sequential(nn.Linear(WIDTH, WIDTH), *[Root(), Flex()][:: 1 if side == "before" else -1]))

    compiled = torch.compile(flex_attention)
    assert culprit_of(make).op == "sqrt"


def test_a_nan_from_a_triton_kernel_is_put_down_to_its_line():
    import triton
    import triton.language as tl

    @triton.jit
    def logarithm(source, target, SIZE: tl.constexpr):
        at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
        tl.store(target + at, tl.log(tl.load(source + at)))

    class Fused(nn.Module):
        def forward(self, x):
            out = torch.empty_like(x)  # culprit
            logarithm[(math.prod(x.shape[:-1]),)](x, out, WIDTH)
            return x + out

    assert culprit_of(partial(around, "lstm", before=Fused)).op == "kernel"
