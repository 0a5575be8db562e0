"""Small runs of many kinds, as functions of a seed: healthy ones, and ones that drift, stall or diverge.

The labels are model-labelled, from each run's loss and statistics.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradwatch import GradWatch
from tests.support.cases import digits, mlp
from tests.support.runs import scaler, trainer_for


class Task(L.LightningModule):
    """Minimises `loss(net, *batch)` at a constant rate, or at `rate(step)`."""

    def __init__(self, net, loss, rate, optimizer=optim.Adam):
        super().__init__()
        self.net, self.loss, self.rate, self.optimizer = net, loss, rate, optimizer

    def training_step(self, batch):
        return self.loss(self.net, *batch)

    def configure_optimizers(self):
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not callable(self.rate):
            return self.optimizer(parameters, lr=self.rate)
        optimizer = self.optimizer(parameters, lr=1.0)
        return [optimizer], [{"scheduler": optim.lr_scheduler.LambdaLR(optimizer, self.rate), "interval": "step"}]


class Setup(NamedTuple):
    module: L.LightningModule
    loader: DataLoader
    steps: int = 400
    settings: dict | None = None


def train(make: Callable[[], Setup], seed=0, steps=None, **options):
    torch.manual_seed(seed)
    module, loader, usual_steps, settings = make()
    watch = GradWatch(**{"every_n_steps": 10} | options)
    trainer_for(watch, max_epochs=None, max_steps=steps or usual_steps, **settings or {}).fit(module, loader)
    return watch


def shuffled(*tensors, size=32):
    return DataLoader(TensorDataset(*tensors), size, shuffle=True, drop_last=True)


def text(length=32, size=8):
    """Bytes of Python source."""
    source = torch.frombuffer(bytearray(Path(argparse.__file__).read_bytes()), dtype=torch.uint8).long()
    return shuffled(source.unfold(0, length + 1, 7), size=size)


def warm_up(rate, steps):
    return lambda step: rate * min((step + 1) / steps, 1)


def classify(net, x, y):
    return F.cross_entropy(net(x), y)


def regress(net, x, y):
    return F.mse_loss(net(x), y)


def regress_by_hand(net, x, y):
    return (net(x) - y).square().mean()


def next_token(net, tokens):
    return F.cross_entropy(net(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def in_float16(loss):
    def lowered(net, *batch):
        with torch.autocast("cpu", torch.float16):
            return loss(net, *batch)

    return lowered


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Positions(nn.Embedding):
    def forward(self, x):
        return x + self.weight[: x.shape[1]]


def gpt(blocks=2, width=32, vocabulary=256):
    parts = (part for _ in range(blocks) for part in (Attention(width), mlp(width, 2 * width, width, act=nn.GELU)))
    body = (Residual(nn.LayerNorm(width), part) for part in parts)
    net = nn.Sequential(
        nn.Embedding(vocabulary, width), Positions(32, width), *body, nn.LayerNorm(width), nn.Linear(width, vocabulary)
    )
    for matrix in (parameter for parameter in net.parameters() if parameter.ndim == 2):
        nn.init.normal_(matrix, std=0.02)
    return net


def row_transformer():
    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Unflatten(1, (8, 8)), nn.Linear(8, 32), *layers, nn.Flatten(), nn.Linear(256, 10))


def convnet():
    stages = (m for width in (1, 8) for m in (nn.Conv2d(width, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()))
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *stages, nn.Flatten(), nn.Linear(512, 10))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(256, 32), nn.LSTM(32, 32, batch_first=True), nn.Linear(32, 256)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def copying():
    """The second half repeats the first, which attention learns to look up exactly."""
    return Setup(Task(gpt(vocabulary=16), next_token, 1e-2), shuffled(torch.randint(16, (9000, 8)).repeat(1, 2)))


def vae(weight_of_error, weight_of_divergence=lambda: 1):
    def loss(net, x):
        mean, log_variance = net["encoder"](x).chunk(2, dim=1)
        rebuilt = net["decoder"](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return weight_of_error * F.mse_loss(rebuilt, x) + weight_of_divergence() * divergence

    net = nn.ModuleDict({"encoder": mlp(64, 32, 16, act=nn.GELU), "decoder": mlp(8, 32, 64, act=nn.GELU)})
    return Setup(Task(net, loss, 1e-2), shuffled(digits()[0]))


def diffusion():
    def loss(net, x):
        time, noise = torch.rand(len(x), 1), torch.randn_like(x)
        return F.mse_loss(net(torch.cat([(1 - time).sqrt() * x + time.sqrt() * noise, time], 1)), noise)

    return Setup(Task(mlp(65, 64, 64, 64, act=nn.SiLU), loss, 3e-3), shuffled(digits()[0]), 600)


def two_views(loss):
    def of_views(net, x):
        return loss(*(F.normalize(net(x + 0.2 * torch.randn_like(x))) for _ in range(2)))

    return Setup(Task(mlp(64, 64, 16), of_views, 3e-3), shuffled(digits()[0]))


def siamese(has_predictor):
    """With a predictor and a stop-gradient it is SimSiam. Without them a constant minimises its loss."""

    def loss(net, x):
        a, b = (net["encoder"](x + 0.2 * torch.randn_like(x)) for _ in range(2))
        return -F.cosine_similarity(*((net["predictor"](a), b.detach()) if has_predictor else (a, b))).mean()

    def normed(*sizes):
        stages = (m for a, b in pairwise(sizes[:-1]) for m in (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()))
        return nn.Sequential(*stages, nn.Linear(*sizes[-2:]))

    net = nn.ModuleDict({"encoder": normed(64, 128, 128, 32)})
    if has_predictor:
        net.update({"encoder": net["encoder"].append(nn.BatchNorm1d(32)), "predictor": normed(32, 16, 32)})
    return Setup(Task(net, loss, 3e-3), shuffled(digits()[0], size=64))


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(8, 64, 64).append(nn.Sigmoid()), mlp(64, 32, 1, act=nn.LeakyReLU)

    def training_step(self, batch):
        real, fake = batch[0], self.generator(torch.randn(32, 8))
        turns = (fake, torch.ones(32, 1)), (torch.cat([fake.detach(), real]), (torch.arange(64) >= 32)[:, None].float())
        for optimizer, (images, labels) in zip(self.optimizers(), turns, strict=True):
            optimizer.zero_grad()
            self.manual_backward(F.binary_cross_entropy_with_logits(self.critic(images), labels))
            optimizer.step()

    def configure_optimizers(self):
        return [optim.Adam(net.parameters(), 1e-3, (0.5, 0.999)) for net in (self.generator, self.critic)]


def values_by_bootstrapping(discount=0.97):
    """As in Q-learning, the targets grow with the outputs, and so does the loss."""

    def loss(net, x):
        return (net(x) - 10 * x[:, :1].abs() - discount * net(x.roll(1, 0)).detach()).square().mean()

    return Setup(Task(mlp(8, 32, 32, 1), loss, 3e-3), shuffled(torch.randn(4096, 8)), 600)


def linear_targets(scale=1.0, noise=0.0, offset=0.0, outputs=1):
    x = torch.randn(12800, 8)
    return shuffled(x, offset + scale * (x[:, :outputs] + noise * torch.randn(len(x), outputs)))


def rare_and_faint():
    """One label in ten is positive, and the inputs say little about which."""
    x = torch.randn(25600, 8)
    labels = torch.bernoulli((0.7 * x[:, :1] - 2.3).sigmoid())
    task = Task(mlp(8, 32, 1), lambda net, x, y: F.binary_cross_entropy_with_logits(net(x), y), 3e-3)
    return Setup(task, shuffled(x, labels, size=64))


def a_new_task():
    """At step 200 the classes change their meaning."""
    task = Task(mlp(64, 32, 10), lambda net, x, y: classify(net, x, (y + (task.global_step >= 200)) % 10), 3e-3)
    return Setup(task, shuffled(*digits()))


def labels_out_of_step(shares=(1.0,) * 10):
    x = digits()[0].repeat(8, 1)
    labels = torch.multinomial(torch.tensor(shares), len(x), replacement=True)
    return Setup(Task(mlp(64, 32, len(shares)), classify, 1e-3), shuffled(x, labels))


def jump(before, after, at=100):
    return lambda step: before if step < at else after


def in_float16_with_a_scaler():
    return Setup(Task(gpt(1), in_float16(next_token), warm_up(5e-3, 50)), text(16, 4), 300, {"plugins": scaler()})


def annealed_vae():
    """The weight of the KL term climbs for 300 steps, so the loss falls and then rises."""
    setup = vae(640, lambda: min(setup.module.global_step / 300, 1) ** 2)
    return setup


def q_learning():
    """Rewards are rare, so the loss first falls to nearly nothing, and then grows with the values."""

    def loss(net, x):
        reward = (x[:, :1] > 0) * max(task.global_step - 100, 0) / 50
        return F.smooth_l1_loss(net(x), reward + 0.9 * net(x + torch.randn_like(x) / 3).detach())

    task = Task(mlp(8, 32, 32, 1), loss, 3e-3)
    return Setup(task, shuffled(torch.randn(4096, 8)), 500)


def policy_gradient(net, x, y):
    policy = torch.distributions.Categorical(logits=net(x))
    action = policy.sample()
    reward = (action == y).float()
    return -(policy.log_prob(action) * (reward - reward.mean())).mean()


def gaussian_likelihood(net, x, y):
    mean, log_variance = net(x).chunk(2, dim=1)
    return ((y - mean).square() * (-log_variance).exp() + log_variance).mean() / 2


def fine_tuned(make, rate, steps=300):
    """A model that has been trained on the same task goes on with a new optimizer."""
    module, loader, before, settings = make()
    trainer_for(max_epochs=None, max_steps=before, **settings or {}).fit(module, loader)
    return Setup(Task(module.net, module.loss, rate), loader, steps)


def llama(layers, rate, steps=300, half=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4}
    net = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes))
    return Setup(Task(net, in_float16(own_loss) if half else own_loss, rate), text(15, 4) if half else text(31), steps)


def own_loss(net, tokens):
    return net(tokens, labels=tokens).loss


HEALTHY = {
    "MLP": lambda: Setup(Task(mlp(64, 64, 64, 10), classify, 1e-2), shuffled(*digits()), 600),
    "convnet": lambda: Setup(Task(convnet(), classify, 0.05, partial(optim.SGD, momentum=0.9)), shuffled(*digits())),
    "LSTM": lambda: Setup(Task(Recurrent(), next_token, 1e-2), text()),
    "GPT": lambda: Setup(Task(gpt(), next_token, warm_up(1e-2, 50)), text()),
    "GPT, copying": copying,
    "GPT in float16": in_float16_with_a_scaler,
    "MLP in float16, no scaler": lambda: Setup(Task(mlp(64, 32, 10), in_float16(classify), 1e-2), shuffled(*digits())),
    "MLP with bfloat16 weights": lambda: Setup(
        Task(mlp(64, 32, 10), classify, 1e-3), shuffled(*digits()), settings={"precision": "bf16-true"}
    ),
    "encoder": lambda: Setup(Task(row_transformer(), classify, warm_up(3e-3, 50)), shuffled(*digits())),
    "VAE": partial(vae, 640),
    "GAN": lambda: Setup(Gan(), shuffled(digits()[0]), 1200),
    "diffusion": diffusion,
    "contrastive": partial(two_views, lambda a, b: F.cross_entropy(a @ b.T / 0.2, torch.arange(len(a)))),
    "SimSiam": partial(siamese, True),
    "bootstrapped values": values_by_bootstrapping,
    "at the noise floor": lambda: Setup(Task(mlp(8, 32, 1), regress, 1e-2), linear_targets(noise=2)),
    "rare and faint labels": rare_and_faint,
    "huge targets": lambda: Setup(Task(mlp(8, 32, 32, 1), regress, 3e-2), linear_targets(1e5)),
    "tiny targets": lambda: Setup(Task(mlp(8, 32, 32, 4), regress_by_hand, 3e-3), linear_targets(1e-2, outputs=4)),
    "a new task": a_new_task,
    "restarts": lambda: Setup(
        Task(mlp(64, 32, 10), classify, lambda step: 0.05 * 0.95 ** (step % 100)), shuffled(*digits())
    ),
    "annealed VAE": annealed_vae,
    "Q-learning": q_learning,
    "policy gradient": lambda: Setup(Task(mlp(64, 32, 10), policy_gradient, 1e-2), shuffled(*digits())),
    "a negative loss": lambda: Setup(Task(mlp(8, 32, 2), gaussian_likelihood, 1e-2), linear_targets(noise=0.1)),
    "a long warm-up": lambda: Setup(Task(gpt(1), next_token, warm_up(1e-3, 20_000)), text(16, 4)),
    "strong weight decay": lambda: Setup(
        Task(row_transformer(), classify, 3e-3, partial(optim.Adam, weight_decay=0.01)), shuffled(*digits())
    ),
    "targets with an offset": lambda: Setup(
        Task(mlp(8, 32, 32, 4), regress_by_hand, 3e-2), linear_targets(offset=5e3, outputs=4)
    ),
}
HEALTHY |= {f"{name}, fine-tuned": partial(fine_tuned, HEALTHY[name], 2e-4) for name in ("convnet", "LSTM", "GPT")}

# Each with the kind that it must get.
UNHEALTHY = {
    "a hot GPT": (lambda: Setup(Task(gpt(), next_token, warm_up(1.0, 300)), text(), 300), "activations_growing"),
    "a warm GPT": (lambda: Setup(Task(gpt(), next_token, warm_up(0.3, 200)), text(), 300), "attention_collapsed"),
    "float16 runs out": (
        lambda: Setup(Task(gpt(1), in_float16(next_token), warm_up(3.0, 400)), text(16, 4), 300),
        "overflow_ahead",
    ),
    "float16 gradients vanish": (
        lambda: Setup(
            Task(mlp(64, 32, 10), in_float16(lambda *a: 1e-5 * classify(*a)), 1e-3), shuffled(*digits()), 100
        ),
        "overflow_ahead",
    ),
    "bfloat16 gains stand still": (
        lambda: Setup(Task(gpt(1), next_token, 5e-4), text(16, 4), 100, {"precision": "bf16-true"}),
        "update_too_small",
    ),
    "labels out of step": (labels_out_of_step, "loss_stalled"),
    "unbalanced labels out of step": (partial(labels_out_of_step, (8.0, 1.0, 1.0)), "loss_stalled"),
    "targets out of step": (
        lambda: Setup(Task(mlp(8, 32, 1), regress, 3e-3), shuffled(torch.randn(12800, 8), torch.randn(12800, 1))),
        "loss_stalled",
    ),
    "an encoder whose rate jumps": (
        lambda: Setup(Task(row_transformer(), classify, jump(3e-3, 0.05)), shuffled(*digits()), 300),
        "loss_diverged",
    ),
    "a loss that is maximised": (
        lambda: Setup(Task(mlp(8, 32, 1), regress_by_hand, jump(1e-2, -1e-2)), linear_targets(), 300),
        "loss_diverged",
    ),
    "fine-tuning that wrecks the model": (partial(fine_tuned, HEALTHY["encoder"], 0.1, 200), "loss_diverged"),
    "an LSTM whose rate jumps": (
        lambda: Setup(Task(Recurrent(), next_token, jump(1e-2, 10.0)), text(), 250),
        "loss_diverged",
    ),
    "a convnet whose rate climbs": (
        lambda: Setup(Task(convnet(), classify, lambda step: 1e-3 * 1.04**step), shuffled(*digits()), 300),
        "loss_diverged",
    ),
    "values that feed on themselves": (partial(values_by_bootstrapping, 1.5), "activations_growing"),
    "a code that is ignored": (partial(vae, 10), "outputs_collapsed"),
    "twins without a stop-gradient": (partial(siamese, False), "outputs_collapsed"),
    "views without negatives": (partial(two_views, lambda a, b: -(a * b).sum(1).mean()), "outputs_collapsed"),
}

# These need transformers.
HEALTHY_LLAMAS = {"Llama": partial(llama, 3, warm_up(5e-3, 50))}
UNHEALTHY_LLAMAS = {
    "a hot Llama": (partial(llama, 3, warm_up(0.3, 300)), "activations_growing"),
    "a Llama runs out of float16": (partial(llama, 1, warm_up(1.0, 300), 200, half=True), "overflow_ahead"),
}
