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


WORKLOADS = {"transformer": transformer, "convnet": convnet, "deep": deep, "deep x10": lambda: deep(2500)}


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
