"""The models that are timed. Each gives a network, one batch, and its loss."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def transformer():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, norm_first=True) for _ in range(6)]
    net = nn.Sequential(nn.Embedding(1000, 256), *layers, nn.LayerNorm(256), nn.Linear(256, 1000), nn.Flatten(0, 1))
    return net, (torch.randint(1000, (4, 64)), torch.randint(1000, (256,)))


def convnet():
    def half():
        return nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()

    blocks = [Residual(*half(), *half()) for _ in range(6)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    net = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *blocks, *head)
    return net, (torch.randn(8, 3, 16, 16), torch.randint(10, (8,)))


def deep(blocks=250):
    body = [Residual(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(blocks)]
    return nn.Sequential(*body, nn.LayerNorm(64), nn.Linear(64, 10)), (torch.randn(32, 64), torch.randint(10, (32,)))


class Logits(nn.Module):
    """A model of `transformers`, with one row of logits for each label."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits.flatten(0, -2)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = torch.randint(50257, (8, 1024))
    return Logits(GPT2LMHeadModel(GPT2Config(use_cache=False))), (tokens, tokens.roll(-1, 1).flatten())


def resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    net = Logits(ResNetForImageClassification(ResNetConfig(num_labels=1000))).to(memory_format=torch.channels_last)
    images = torch.randn(64, 3, 224, 224).to(memory_format=torch.channels_last)
    return net, (images, torch.randint(1000, (64,)))


SMALL = {"transformer": transformer, "convnet": convnet, "deep": deep, "deep x10": lambda: deep(2500)}
# These train in bf16-mixed, from random weights, so nothing is downloaded.
LARGE = {"gpt2": gpt2, "resnet50": resnet50}
WORKLOADS = SMALL | LARGE


class Classifier(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)
