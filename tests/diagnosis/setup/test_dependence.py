"""Samples that are mixed, and labels that can be read."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.cases import batches
from tests.support.mistakes import Stepper, classify, found_at_once, kinds, labelled, line_of, watch_of

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
CE = F.cross_entropy


class Middle(nn.Module):
    def __init__(self, function, part=None):
        super().__init__()
        self.function, self.part = function, part

    def forward(self, x):
        return self.function(self.part, x)


class Net(nn.Module):
    """Its width is the batch's size, so that an axis can be mistaken for the samples'."""

    def __init__(self, *middle):
        super().__init__()
        self.first, self.middle, self.after, self.head = nn.Linear(6, 16), Middle(*middle), nn.GELU(), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.after(self.middle(self.first(x))).mean(1))


def packed(lstm, x):
    lengths = torch.arange(len(x)) % 5 + 1
    sequences = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(lstm(sequences)[0], batch_first=True)[0]


MIXING = {
    "a recurrence": (lambda lstm, x: lstm(x)[0], lambda: nn.LSTM(16, 16)),
    "attention": (lambda attend, x: attend(x, x, x)[0], lambda: nn.MultiheadAttention(16, 2)),
    "a softmax": (lambda _, x: x * x.softmax(0), None),
    "a mean": (lambda _, x: x - x.mean(0), None),
    "a reshape": (lambda gru, x: gru(x.reshape(5, len(x), 16))[0].transpose(0, 1), lambda: nn.GRU(16, 16)),
    "one beside BatchNorm": (lambda norm, x: norm(x).cumsum(0), lambda: nn.BatchNorm1d(5)),
}
APART = {
    "time first": (lambda gru, x: gru(x.transpose(0, 1))[0].transpose(0, 1), lambda: nn.GRU(16, 16)),
    "packed sequences": (packed, lambda: nn.LSTM(16, 16)),
    "merged axes": (lambda linear, x: linear(x.flatten(0, 1)).view_as(x), lambda: nn.Linear(16, 16)),
    "BatchNorm without statistics": (lambda norm, x: norm(x), lambda: nn.BatchNorm1d(5, track_running_stats=False)),
    "BatchNorm by hand": (lambda _, x: (x - x.mean(0)) / x.std(0), None),
    "a common scale": (lambda _, x: x / x.abs().max(), None),
    "mixup": (lambda _, x: 0.7 * x + 0.3 * x[torch.randperm(len(x))], None),
    "checkpointing": (lambda linear, x: checkpoint(linear, x, use_reentrant=True), lambda: nn.Linear(16, 16)),
}


def found_with(function, part):
    torch.manual_seed(0)
    return found_at_once(Stepper(classify, net=Net(function, part and part())), batches(*labelled(16, (5, 6))))


@pytest.mark.parametrize("name", MIXING)
def test_samples_that_are_mixed(name):
    (finding,) = found_with(*MIXING[name])
    assert (finding.kind, finding.layers[0].removesuffix(".part")) == ("samples_mixed", "net.middle")
    assert f'"{name}"' in line_of(finding)


@pytest.mark.parametrize("name", APART)
def test_samples_that_are_kept_apart_or_mixed_on_purpose(name):
    assert found_with(*APART[name]) == []


def test_a_softmax_over_the_samples_after_the_last_layer():
    net = nn.Sequential(nn.Linear(6, 4), nn.LogSoftmax(0))
    (finding,) = found_at_once(Stepper(classify, net=net), batches(*labelled()))
    assert (finding.kind, finding.layers) == ("samples_mixed", ("net.1",))


def test_similarities_that_a_model_returns_are_a_loss():
    class Pairs(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower, self.temperature = nn.Linear(6, 16), nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.tower(x) @ self.tower(x + 1).T * self.temperature

    assert (
        found_at_once(Stepper(lambda m, x, _: CE(m.net(x), torch.arange(16)), net=Pairs()), batches(*labelled())) == []
    )


@pytest.mark.parametrize("edges", [torch.arange(80).view(2, 40) % 16, torch.rand(16, 16)], ids=["list", "table"])
def test_the_nodes_of_a_graph_are_no_samples(edges):
    def step(module, x, edges, y):
        h = module.first(x)
        return CE(module.net(edges @ h if len(edges) > 2 else h.index_add(0, edges[0], h[edges[1]])), y)

    x, y = labelled(16)
    module = Stepper(step, first=nn.Linear(6, 6), net=nn.Linear(6, 4))
    assert found_at_once(module, DataLoader([(x, edges, y)], batch_size=None)) == []


@pytest.mark.parametrize("batch_first", [False, True])
def test_series_may_mix_where_the_steps_samples_are_the_windows_that_it_cuts(batch_first):
    def step(module, series):
        windows = series.unfold(1, 9, 1).transpose(0, int(batch_first))
        return F.mse_loss(module.head(module.across(windows[..., :8])[0])[..., 0], windows[..., 8])

    module = Stepper(step, across=nn.GRU(8, 8, batch_first=batch_first), head=nn.Linear(8, 1))
    watch = watch_of(module, DataLoader([(each,) for each in torch.randn(3, 24)], 3), {"extra_pass": True})
    assert watch.findings == []
    assert "the step makes an axis of its own" in watch.history.unchecked["samples_mixed"]


@pytest.mark.parametrize("cut", [1, 12])
def test_the_time_of_the_batch_is_no_axis_of_samples_although_it_is_sliced_and_kept_apart(cut):
    def step(module, series):
        return F.mse_loss(module.head(module.along(series[:, :-cut])[0]), series[:, cut:])

    module = Stepper(step, along=nn.GRU(2, 8), head=nn.Linear(8, 2))
    assert kinds(found_at_once(module, batches(torch.randn(6, 30, 2)))) == ["samples_mixed"]


def test_a_model_that_cannot_be_followed_is_said_to_be_unchecked():
    net = Middle(lambda linear, x: linear(torch.from_numpy(x.numpy())), nn.Linear(6, 4))
    watch = watch_of(Stepper(classify, net=net), batches(*labelled(32)), {"extra_pass": True})
    assert "want gradients" in watch.history.unchecked["samples_mixed"]


class Language(nn.Module):
    def __init__(self, mixer, part):
        super().__init__()
        self.embed, self.mixer, self.head = nn.Embedding(20, 8), Middle(mixer, part), nn.Linear(8, 20)

    def forward(self, tokens):
        return self.head(self.mixer(self.embed(tokens)))


def attention(mask):
    return Language(
        lambda attend, x: x + attend(x, x, x, attn_mask=mask(x.shape[1]))[0],
        nn.MultiheadAttention(8, 2, batch_first=True),
    )


def later(length):
    return torch.ones(length, length).triu(1)


def recurrent():
    return Language(lambda gru, x: gru(x)[0], nn.GRU(8, 8, batch_first=True))


def by_fft(_, x):
    kernel = torch.fft.rfft(0.8 ** torch.arange(x.shape[1]), 32)[:, None]
    return torch.fft.irfft(torch.fft.rfft(x, 32, dim=1) * kernel, dim=1)[:, : x.shape[1]]


def shifted(by):
    return lambda m, t: CE(m.net(t)[:, : t.shape[1] - by].transpose(1, 2), t[:, by:])


def gathered(module, tokens):
    return -module.net(tokens[:, :-1]).log_softmax(2).gather(2, tokens[:, 1:, None]).mean()


def time_first(module, tokens):
    return CE(module.net(tokens.T[:-1]).flatten(0, 1), tokens.T[1:].flatten())


def frozen(model):
    model.embed.requires_grad_(False)
    return model


def encoded(module, tokens):
    summary = module.net.embed(tokens).mean(1, keepdim=True)
    return CE((module.net(tokens[:, :-1]) + module.net.head(summary)).transpose(1, 2), tokens[:, 1:])


# The model, the step, and words of the finding.
SEQUENCES = {
    "a mask of ones that is added": lambda: (attention(later), shifted(1), "can read"),
    "a mask that is one short": lambda: (attention(lambda n: later(n).triu(2).bool()), shifted(1), "can read"),
    "frozen embeddings": lambda: (frozen(attention(lambda _: None)), shifted(1), "can read"),
    "a loss by hand": lambda: (attention(lambda _: None), gathered, "can read"),
    "both directions": lambda: (
        Language(lambda gru, x: gru(x)[0], nn.GRU(8, 4, bidirectional=True)),
        time_first,
        "can read",
    ),
    "a centred convolution": lambda: (
        Language(lambda conv, x: conv(x.mT).mT, nn.Conv1d(8, 8, 3, padding=1)),
        shifted(1),
        "can read",
    ),
    "no shift": lambda: (recurrent(), shifted(0), "learns to copy"),
    "two shifts": lambda: (attention(lambda n: later(n).bool()), shifted(2), "shifted by 2"),
    "a recurrence": lambda: (recurrent(), gathered, None),
    "a causal FFT": lambda: (Language(by_fft, None), shifted(1), None),
    "two heads": lambda: (recurrent(), lambda m, t: shifted(2)(m, t) + shifted(1)(m, t), None),
    "an autoencoder": lambda: (attention(lambda _: None), shifted(0), None),
    "a convolutional autoencoder": lambda: (
        Language(lambda conv, x: conv(x.mT).mT, nn.Conv1d(8, 8, 3, padding=1)),
        shifted(0),
        None,
    ),
    "an encoder of the same text": lambda: (recurrent(), encoded, None),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_labels_against_the_input(name):
    torch.manual_seed(0)
    net, step, words = SEQUENCES[name]()
    findings = found_at_once(Stepper(step, net=net), batches(torch.randint(20, (6, 12))))
    assert kinds(findings) == ["target_leak"] * bool(words)
    assert not words or words in findings[0].message
    assert words != "can read" or findings[0].layers[0].startswith("net.mixer")


@pytest.mark.parametrize("both_ways", [False, True])
def test_a_forecast_that_sees_the_next_value(both_ways):
    def step(module, series):
        return F.mse_loss(module.head(module.gru(series[:, :-1])[0]), series[:, 1:])

    gru = nn.GRU(2, 4, batch_first=True, bidirectional=both_ways)
    module = Stepper(step, gru=gru, head=nn.Linear(8 if both_ways else 4, 2))
    assert kinds(found_at_once(module, batches(torch.randn(6, 12, 2)))) == ["target_leak"] * both_ways
