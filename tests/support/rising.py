"""Runs whose loss rises: healthy ones, whose task changes, and broken ones, whose model gets worse.

Each comes with torch's losses, which have a skill, and with the same losses written by hand, which have none. The
labels are model-labelled.
"""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, optim

from tests.support.cases import digits, mlp
from tests.support.dynamics import Recurrent, Setup, Task, convnet, gpt, jump, row_transformer, shuffled, text, warm_up

CHANGE = 150
"""The step at which a run's task or rate changes."""
STEPS = 320
MOMENTUM = partial(optim.SGD, momentum=0.9)


class TorchLosses:
    squared, huber, entropy = F.mse_loss, F.smooth_l1_loss, F.cross_entropy


class ByHand:
    @staticmethod
    def squared(output, target):
        return (output - target).square().mean()

    @staticmethod
    def huber(output, target):
        error = (output - target).abs()
        return torch.where(error < 1, error.square() / 2, error - 0.5).mean()

    @staticmethod
    def entropy(logits, labels):
        return (logits.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]).mean()


def staged(net, loss, rate, loader, optimizer=optim.Adam, steps=STEPS):
    """`loss(net, late, *batch)` is told how many steps ago the change came, or a negative number before it."""
    task = Task(net, lambda net, *batch: loss(net, task.global_step - CHANGE, *batch), rate, optimizer)
    return Setup(task, loader, steps)


def points():
    return shuffled(torch.randn(4096, 8))


def ramp(late, steps):
    return min(max(late / steps, 0), 1)


def second_head(losses, weight, rate=1e-2, optimizer=optim.Adam):
    def loss(net, late, x):
        hidden = net["trunk"](x)
        first = losses.squared(net["first"](hidden), x[:, :3])
        if late < 0:
            return first
        return first + weight * losses.squared(net["second"](hidden), x[:, 3:6] + 1.2 * torch.randn(len(x), 3))

    net = nn.ModuleDict({"trunk": mlp(8, 32, 32).append(nn.ReLU()), "first": mlp(32, 3), "second": mlp(32, 3)})
    return staged(net, loss, rate, points(), optimizer)


def second_task(losses, weight):
    """The classifier must also rebuild its input."""

    def loss(net, late, x, y):
        hidden = net["trunk"](x)
        rebuilding = losses.squared(net["decoder"](hidden), x + 0.3 * torch.randn_like(x))
        return losses.entropy(net["head"](hidden), y) + weight * (late >= 0) * rebuilding

    net = nn.ModuleDict({"trunk": mlp(64, 32, 32).append(nn.ReLU()), "head": mlp(32, 10), "decoder": mlp(32, 64)})
    return staged(net, loss, 1e-2, shuffled(*digits()))


def weight_penalty(losses):
    def loss(net, late, x, y):
        return losses.entropy(net(x), y) + 3e-3 * (late >= 0) * sum(p.abs().sum() for p in net.parameters())

    return staged(mlp(64, 32, 32, 10), loss, 1e-2, shuffled(*digits()))


def physics_term(losses):
    """A term on the outputs' derivative joins, whose gradient is steep for its value."""

    def loss(net, late, x):
        output = net(x.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        wanted = F.one_hot(torch.zeros(len(x)).long(), 8) + 0.3 * torch.randn_like(x)
        return losses.squared(output, x[:, :1].detach()) + 100 * (late >= 0) * losses.squared(slope, wanted)

    return staged(mlp(8, 32, 32, 1, act=nn.Tanh), loss, 3e-3, points())


def annealing(losses, steps):
    def loss(net, late, x, _):
        mean, log_variance = net["encoder"](x).chunk(2, dim=1)
        rebuilt = net["decoder"](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return 640 * losses.squared(rebuilt, x) + 2 * ramp(late, steps) * divergence

    net = nn.ModuleDict({"encoder": mlp(64, 32, 16, act=nn.GELU), "decoder": mlp(8, 32, 64, act=nn.GELU)})
    return staged(net, loss, 1e-2, shuffled(*digits()))


def dqn(losses, reward, discount=0.9, error="squared", steps=500):
    """A chain of ten states. The reward at its right end is first met at the change."""

    def loss(net, late, x):
        state, action = torch.randint(8 if late < 0 else 10, (64,)), torch.randint(2, (64,))
        after = torch.where(torch.rand(64) < 0.2, state, (state + 2 * action - 1).clamp(0, 9))
        if late % 10 == 0:
            net["target"].load_state_dict(net["q"].state_dict())
        values = net["q"](torch.eye(10)[state]).gather(1, action[:, None])[:, 0]
        goal = reward * (after == 9) + discount * net["target"](torch.eye(10)[after]).max(1).values
        return getattr(losses, error)(values, goal)

    q = mlp(10, 32, 32, 2)
    net = nn.ModuleDict({"q": q, "target": copy.deepcopy(q).requires_grad_(False)})
    return staged(net, loss, 1e-2, points(), steps=steps)


def regression(losses, inputs=lambda x, late: x, targets=lambda y, late: y, rate=1e-2, optimizer=optim.Adam):
    def loss(net, late, x):
        return losses.squared(net(inputs(x, late)), targets(x[:, :3] + x[:, 3:6].sin(), late))

    return staged(mlp(8, 32, 32, 3), loss, rate, points(), optimizer)


def classification(losses, inputs=lambda x, late: x, labels=lambda y, late: y, rate=1e-2, net=None, **settings):
    def loss(net, late, x, y):
        return losses.entropy(net(inputs(x, late)), labels(y, late))

    return staged(net() if net else mlp(64, 32, 32, 10), loss, rate, shuffled(*digits()), **settings)


def language(losses, rate, net=gpt):
    def loss(net, late, tokens):
        return losses.entropy(net(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return staged(net(), loss, rate, text(16))


def noise(deviation):
    return lambda values, late: values + deviation * (late >= 0) * torch.randn_like(values)


def wrong_labels(share):
    return lambda y, late: torch.where(torch.rand(len(y)) < share * (late >= 0), torch.randint_like(y, 10), y)


def more_classes(losses):
    def loss(net, late, x, y):
        known = (y < (2 if late < 0 else 10)).nonzero()[:, 0]
        return losses.entropy(net(x[known]), y[known])

    return staged(mlp(64, 32, 10), loss, 2e-3, shuffled(*digits(), size=128))


def noise_for_text(losses):
    """It comes at step 60, when the young model's weights have just grown severalfold."""

    def loss(net, late, tokens):
        tokens = tokens if late + CHANGE < 60 else torch.randint_like(tokens, 256)
        return losses.entropy(net(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return staged(gpt(), loss, warm_up(1e-2, 50), text(16))


def wider_range(losses):
    def loss(net, late, x):
        x = x * (1 + 9 * ramp(late, 100))
        return losses.squared(net(x), x[:, :3] * x[:, 3:6])

    return staged(mlp(8, 32, 32, 3), loss, 1e-2, points())


def in_both_styles(runs):
    styles = {"": TorchLosses, ", by hand": ByHand}
    return {name + style: partial(make, losses) for name, make in runs.items() for style, losses in styles.items()}


def to(before, after):
    return jump(before, after, CHANGE)


HEALTHY_RISES = in_both_styles(
    {
        "a light term joins": partial(second_head, weight=0.3),
        "a heavy term joins": partial(second_head, weight=1000),
        "a term joins under SGD": partial(second_head, weight=3, optimizer=MOMENTUM),
        "a term joins in a warm-up": partial(second_head, weight=10, rate=warm_up(2e-2, 300)),
        "a term joins at a decayed rate": partial(second_head, weight=10, rate=lambda step: 2e-2 * 0.985**step),
        "a second task joins": partial(second_task, weight=30),
        "a second task takes over": partial(second_task, weight=3000),
        "a weight penalty joins": weight_penalty,
        "a term on derivatives joins": physics_term,
        "a KL term is switched on": partial(annealing, steps=1),
        "a KL term is annealed in": partial(annealing, steps=100),
        "a small reward is found": partial(dqn, reward=1),
        "a large reward is found": partial(dqn, reward=100, discount=0.99),
        "a large reward under Huber": partial(dqn, reward=20, discount=0.98, error="huber"),
        "targets grow": partial(regression, targets=lambda y, late: y * 100 ** ramp(late, 150)),
        "targets jump": partial(regression, targets=lambda y, late: y * (1000 if late >= 0 else 1)),
        "targets drift away": partial(regression, targets=lambda y, late: y + 300 * (late >= 0), rate=1e-3),
        "noisier targets": partial(regression, targets=noise(1.5)),
        "far noisier targets": partial(regression, targets=noise(10)),
        "noisier inputs": partial(regression, inputs=noise(1.5)),
        "far noisier inputs": partial(regression, inputs=noise(5)),
        "noisier images": partial(classification, inputs=noise(1)),
        "noisier images for an encoder": partial(classification, inputs=noise(0.7), rate=3e-3, net=row_transformer),
        "noisier labels": partial(classification, labels=wrong_labels(0.5)),
        "far noisier labels": partial(classification, labels=wrong_labels(0.8), rate=0.03, optimizer=MOMENTUM),
        "other classes, learnt slowly": partial(
            classification, labels=lambda y, late: (y + (late >= 0)) % 10, rate=to(1e-2, 5e-4)
        ),
        "pixels that are no longer scaled": partial(
            classification, inputs=lambda x, late: x * (255 if late >= 0 else 1), rate=1e-3
        ),
        "text that turns to noise early": noise_for_text,
        "a curriculum of classes": more_classes,
        "a curriculum of ranges": wider_range,
    }
)

DIVERGING = in_both_styles(
    {
        "a regression at a rate of 3": partial(regression, rate=to(1e-2, 3.0)),
        "a regression that climbs its loss": partial(regression, rate=to(1e-2, -1e-2)),
        "a classifier at a rate of 1": partial(classification, rate=to(1e-2, 1.0)),
        "a classifier under hot SGD": partial(classification, rate=to(0.03, 2.0), optimizer=MOMENTUM),
        "a classifier that climbs its loss": partial(classification, rate=to(1e-2, -1e-2)),
        "a classifier that climbs slowly": partial(classification, rate=to(1e-2, -1e-3)),
        "a convnet at a rate of 5": partial(classification, rate=to(3e-3, 5.0), net=convnet),
        "an encoder at a rate of 0.1": partial(classification, rate=to(3e-3, 0.1), net=row_transformer),
        "an encoder whose rate creeps up": partial(
            classification, rate=lambda step: 3e-3 * 50 ** ramp(step - 100, 120), net=row_transformer
        ),
        "a GPT at a rate of 1": partial(language, rate=to(1e-2, 1.0)),
        "an LSTM at a rate of 3": partial(language, rate=to(1e-2, 3.0), net=Recurrent),
    }
)
