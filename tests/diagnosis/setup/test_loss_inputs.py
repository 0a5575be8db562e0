"""What each loss expects, against mistakes, their remedies, and losses that only look wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.diagnosis.setup.test_loss import BCE, CE, found_for, hot, picked
from tests.support.mistakes import line_of

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")


def ctc(scores, labels, frames=16, **settings):
    return F.ctc_loss(scores[:, None], labels[None], [frames], [len(labels)], **settings)


def kl(scores, targets, **settings):
    return F.kl_div(scores, targets, reduction="batchmean", **settings)


def standard(y):
    return (hot(y) - 0.25) / 0.43


# Each with words of its message.
WRONG = {
    "relu": (lambda z, y: CE(z.relu(), y), "remove the ReLU"),
    "relu module": (lambda z, y: BCE(nn.ReLU()(z).view(-1), hot(y).view(-1)), "remove the ReLU"),
    "relu by hand": (lambda z, y: -picked(z.relu().softmax(1), y).log().mean(), "ReLU goes into softmax"),
    "relu and log_softmax": (lambda z, y: F.nll_loss(z.relu().log_softmax(1), y), "remove the ReLU"),
    "raw nll": (lambda z, y: nn.NLLLoss()(z, y), "apply log_softmax"),
    "raw nll with weights": (lambda z, y: (F.nll_loss(z, y, reduction="none") * (y > 0)).mean(), "apply log_softmax"),
    "raw ctc": (lambda z, y: ctc(z, y[:3] % 3 + 1), "apply log_softmax"),
    "raw kl": (lambda z, y: kl(z / 2, hot(y)), "apply log_softmax"),
    "raw beside right": (lambda z, y: CE(2 * z, y) + ctc(3 * z, y[:3] % 3 + 1), "ctc_loss expects log-probabilities"),
    "over the batch": (lambda z, y: F.nll_loss(z.log_softmax(0), y), "along axis 0, but its classes are on axis 1"),
    "over time": (lambda z, y: ctc(z.log_softmax(0), y[:3] % 3 + 1), "along axis 0, but its classes are on axis 2"),
    "signs": (lambda z, y: BCE(z, 2 * hot(y) - 1), "from -1 to 1"),
    "a mask of bytes": (lambda z, y: BCE(z, 255 * hot(y)), "from 0 to 255"),
    "log_target": (lambda z, y: kl(z.log_softmax(1), hot(y), log_target=True), "make the targets with log_softmax"),
    "few frames": (lambda z, y: ctc(z.log_softmax(1), y % 3 + 1, frames=4, zero_infinity=True), "100%"),
    "blank": (lambda z, y: F.ctc_loss(z.log_softmax(1)[:, None], torch.tensor([[1, 0, 2]]), [16], [3]), "class 0"),
    "sigmoid": (lambda z, y: F.mse_loss(z.sigmoid(), standard(y)), "remove the sigmoid"),
    "tanh": (lambda z, y: F.l1_loss(z.tanh(), 10 * hot(y)), "from 0 to 10"),
    "negative targets": (lambda z, y: F.huber_loss(z.relu(), -hot(y)), "remove the relu"),
}
RIGHT = {
    "SqueezeNet's pooled ReLU": lambda z, y: CE(z.relu()[:, :, None].repeat(1, 1, 2).mean(2), y),
    "evidence": lambda z, y: F.nll_loss(((z.relu() + 1) / (z.relu() + 1).sum(1, keepdim=True)).log(), y),
    "a margin": lambda z, y: CE(z.relu() - 0.2 * hot(y), y),
    "a pick and a logsumexp": lambda z, y: F.nll_loss(z, y) + z.logsumexp(1).mean(),
    "a pick and a sum": lambda z, y: F.nll_loss(z, y) + z.exp().sum(1).log().mean(),
    "a pick that is regressed": lambda z, y: F.mse_loss(-F.nll_loss(z, y, reduction="none"), y / 4),
    "a pick that is regressed by hand": lambda z, y: (F.nll_loss(z, y, reduction="none") + y / 4).square().mean(),
    "distilled features": lambda z, y: CE((h := z.relu()) @ (torch.eye(4) - 0.3), y) + kl(h.log_softmax(1), hot(y)),
    "normalised by hand": lambda z, y: F.nll_loss(z - z.logsumexp(1, keepdim=True), y),
    "minus a distance": lambda z, y: F.nll_loss(-z.square(), y),
    "priors": lambda z, y: ctc(z.log_softmax(1) + 2.0, y[:3] % 3 + 1),
    "some of the classes": lambda z, y: F.nll_loss(z.log_softmax(1)[:, :3], y % 3),
    "classes moved into place": lambda z, y: F.nll_loss(z.view(2, 8, 4).log_softmax(2).transpose(1, 2), y.view(2, 8)),
    "bfloat16": lambda z, y: F.nll_loss(z.bfloat16().log_softmax(1), y),
    "missing labels": lambda z, y: BCE(z, hot(y) - (y == 0)[:, None].float(), reduction="none")[y > 0].sum(),
    "weighted out": lambda z, y: BCE(z, hot(y) - 2 * (y == 0)[:, None].float(), weight=(y > 0)[:, None].float()),
    "an interpolated mask": lambda z, y: BCE(z, F.interpolate(hot(y)[None, None], (16, 4), mode="bicubic")[0, 0] * 1.2),
    "log targets": lambda z, y: kl(z.log_softmax(1), hot(y).log_softmax(1), log_target=True),
    "padded with the blank": lambda z, y: F.ctc_loss(z.log_softmax(1)[:, None], torch.tensor([[1, 2, 0]]), [16], [2]),
    "another blank": lambda z, y: ctc(z.log_softmax(1), y[:3] % 3, blank=3),
    "noisy pixels": lambda z, y: F.mse_loss(z.sigmoid(), hot(y) + 0.3 * torch.randn(16, 4)),
    "a scaled tanh": lambda z, y: F.mse_loss(10 * z.tanh(), 10 * hot(y)),
    "counts": lambda z, y: F.mse_loss(z.relu(), 10 * hot(y)),
}


@pytest.mark.parametrize("name", WRONG)
def test_what_a_loss_does_not_expect_is_named_with_its_line(name):
    loss, words = WRONG[name]
    (finding,) = found_for(loss)
    assert finding.kind == "wrong_loss_input"
    assert words in finding.message
    assert finding.file == __file__
    assert "F." in line_of(finding) or f'"{name}"' in line_of(finding)


@pytest.mark.parametrize("name", RIGHT)
def test_what_only_looks_wrong_is_left_alone(name):
    assert found_for(RIGHT[name]) == []
