"""The models that are timed. Each gives a network, one batch, and its loss."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def transformer():
    """It has no dropout, whose random numbers are so slow on a CPU that they would hide any tool's cost."""
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True, norm_first=True) for _ in range(6)]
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


def mlp(depth=1):
    hidden = (module for _ in range(depth - 1) for module in (nn.Linear(64, 64), nn.ReLU()))
    net = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), *hidden, nn.Linear(64, 10))
    return net, (torch.randn(32, 784), torch.randint(10, (32,)))


def thin_gpt2(blocks=12):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": blocks, "n_embd": 16, "n_head": 2, "vocab_size": 64, "n_positions": 8}
    tokens = torch.randint(64, (2, 8))
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)), (tokens, tokens)


def thin_resnet50(times=1):
    from transformers import ResNetConfig, ResNetForImageClassification

    depths = [times * depth for depth in (3, 4, 6, 3)]
    net = ResNetForImageClassification(
        ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=depths, num_labels=10)
    )
    return net, (torch.randn(2, 3, 32, 32), torch.randint(10, (2,)))


# Real architectures with tiny tensors. Their step is all Python and dispatch, as a step is on a fast GPU.
THIN = {"mlp": mlp, "thin GPT-2": thin_gpt2, "thin ResNet-50": thin_resnet50}
SMALL = {"transformer": transformer, "convnet": convnet, "deep": deep, "deep x10": lambda: deep(2500)}
# These train in bf16-mixed, from random weights, so nothing is downloaded.
LARGE = {"gpt2": gpt2, "resnet50": resnet50}
WORKLOADS = SMALL | THIN | LARGE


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


class Thin(Classifier):
    """It logs nothing, and a model of `transformers` computes its own loss and has a fused optimizer."""

    def training_step(self, batch, batch_idx):
        if isinstance(self.net, nn.Sequential):
            return F.cross_entropy(self.net(batch[0]), batch[1])
        return self.net(batch[0], labels=batch[1]).loss

    def configure_optimizers(self):
        if type(self.net).__name__.startswith("ResNet"):
            return torch.optim.SGD(self.parameters(), 1e-4, momentum=0.9, fused=True)
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=not isinstance(self.net, nn.Sequential) or None)


def module_of(workload, net):
    return (Thin if workload in THIN else Classifier)(net)
