"""Runs that fail where the obvious remedy is the wrong one. `fixed=True` gives the repaired run.

Each is modelled on a public report, and is model-labelled. `# culprit` is the line to edit.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.support.cases import Base, Case, batches, counting_tokens, digits, fp16_mixed

CASES = {}


def case(builder):
    CASES[builder.__name__] = builder
    return builder


def half_or_bf16(fixed):
    return {"precision": "bf16-mixed"} if fixed else {"plugins": fp16_mixed()}


def records(size, **columns):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return DataLoader(rows, batch_size=size, generator=torch.Generator())


# --- case: box_corner_wraps
class Annotations(Dataset):
    def __init__(self, offset):
        low = torch.randint(1, 30, (64, 2))
        low[37, 0] = 0
        corners = torch.cat([low, low + torch.randint(8, 30, (64, 2))], dim=1).numpy()
        self.boxes = (corners - offset).astype(np.uint16)  # culprit
        self.images = torch.rand(64, 3, 8, 8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return {"image": self.images[index], "boxes": torch.from_numpy(self.boxes[index].astype(np.float32))}


class ProposalHead(Base):
    lr = 1e-3

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
        self.register_buffer("anchor", torch.tensor([24.0, 24.0, 20.0, 20.0]))

    def encode(self, boxes):
        size = boxes[:, 2:] - boxes[:, :2] + 1
        shift = (boxes[:, :2] + size / 2 - self.anchor[:2]) / self.anchor[2:]
        return torch.cat([shift, torch.log(size / self.anchor[2:])], dim=1)  # source

    def training_step(self, batch, batch_idx):
        return F.smooth_l1_loss(self.net(batch["image"]), self.encode(batch["boxes"]))


@case
def box_corner_wraps(fixed=False):
    """One box touches the edge, 0 - 1 wraps to 65535 in uint16, and the log of its negative width is NaN.
    A right answer names the log and sample 37, and sends the user to that sample's boxes before any clamp."""
    torch.manual_seed(0)
    return Case(
        ProposalHead(),
        DataLoader(Annotations(0 if fixed else 1), batch_size=4),
        {"max_steps": 16},
        "nonfinite",
        step=9,
        phase="forward",
        ops={"log"},
        layer="",
    )


# --- case: no_item_masked
class MaskedItems(Dataset):
    def __init__(self, at_least_one):
        self.histories, self.at_least_one = counting_tokens(120, 4, 30), at_least_one

    def __len__(self):
        return len(self.histories)

    def __getitem__(self, index):
        items = self.histories[index]
        hidden = torch.rand(4) < 0.1
        hidden[-1] |= self.at_least_one
        return F.pad(items.masked_fill(hidden, 30), (4, 0)), F.pad(items * hidden, (4, 0))


class SequenceRecommender(Base):
    lr = 1e-3

    def __init__(self):
        super().__init__()
        self.items, self.places = nn.Embedding(31, 16, padding_idx=0), nn.Embedding(8, 16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
        self.out, self.criterion = nn.Linear(16, 30), nn.CrossEntropyLoss(ignore_index=0)

    def training_step(self, batch, batch_idx):
        tokens, labels = batch
        hidden = self.encoder(self.items(tokens) + self.places.weight, src_key_padding_mask=tokens == 0)
        return self.criterion(self.out(hidden).flatten(0, 1), labels.flatten())  # culprit


@case
def no_item_masked(fixed=False):
    """With short histories and a low masking rate, one batch has no masked item, so every label is ignore_index.
    A right answer names the loss and says that all targets were ignored."""
    torch.manual_seed(0)
    return Case(
        SequenceRecommender(),
        DataLoader(MaskedItems(fixed), batch_size=4),
        {"max_steps": 30},
        "nonfinite",
        phase="forward",
        ops={"cross_entropy", "nll_loss", "nll_loss_forward"},
        layer="criterion",
    )


# --- case: mask_minimum_in_bf16
class SentencePairs(Base):
    lr = 2e-5

    def __init__(self, lowest):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 2)
        self.register_buffer("lowest", torch.tensor(lowest))

    def training_step(self, batch, batch_idx):
        visible, hidden = batch["attention_mask"][:, None, :].to(self.dtype), self.embed(batch["input_ids"])
        additive = (1 - visible) * self.lowest  # culprit
        pooled = ((hidden @ hidden.mT + additive).softmax(-1) @ hidden)[:, 0]
        return F.cross_entropy(self.head(pooled), batch["labels"])


@case
def mask_minimum_in_bf16(fixed=False):
    """float32's lowest number, kept for the mask, becomes -inf when all is cast to bfloat16, and 0 * -inf is NaN.
    A right answer names the product of 0 and the infinite constant, and says to use a finite value of that dtype."""
    torch.manual_seed(0)
    visible = (torch.arange(10) < torch.randint(4, 11, (64, 1))).long()
    lowest = torch.finfo(torch.bfloat16 if fixed else torch.float32).min
    loader = records(
        8, input_ids=torch.randint(1, 40, (64, 10)) * visible, attention_mask=visible, labels=torch.randint(2, (64,))
    )
    return Case(
        SentencePairs(lowest),
        loader,
        {"max_steps": 8, "precision": "bf16-true"},
        "nonfinite",
        step=0,
        phase="forward",
        ops={"mul"},
        layer="",
    )


# --- case: activations_outgrow_fp16
class PlainAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        scores = (q @ k.transpose(1, 2)) * q.shape[-1] ** -0.5  # culprit
        return x + self.out(scores.softmax(-1) @ v)


class MaskedGenerator(Base):
    lr = 1e-3

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 32), nn.Linear(32, 8)
        self.blocks = nn.Sequential(PlainAttention(32), PlainAttention(32))
        with torch.no_grad():  # a checkpoint whose logits are already near the edge of float16
            self.blocks[1].qkv.weight[:64].mul_(70)

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        self.blocks[1].qkv.weight[:64].mul_(1.004)  # they creep up, however this machine rounds

    def training_step(self, batch, batch_idx):
        rows = batch[0].view(-1, 8, 8)
        hidden = torch.rand(len(rows), 8, 1) < 0.5
        return F.mse_loss(self.head(self.blocks(self.embed(rows * ~hidden))).float(), rows)


@case
def activations_outgrow_fp16(fixed=False):
    """Fine-tuning is healthy for a while, until attention logits that were near float16's edge pass it.
    A right answer names the product and float16, offers bfloat16 or float32, and does not call it bad data."""
    torch.manual_seed(0)
    return Case(
        MaskedGenerator(),
        batches(*digits()),
        {"max_steps": 300, **half_or_bf16(fixed)},
        "nonfinite",
        phase="forward",
        ops={"matmul", "bmm"},
        layer="blocks.1",
    )


# --- case: line_fit_diverges
class LineFit(Base):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.line = rate, nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.line(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate)  # culprit


@case
def line_fit_diverges(fixed=False):
    """Inputs of scale 10 make a rate of 0.01 just too high, and the loss grows by a fifth on each step, staying finite.
    A right answer says that the run diverges, and offers a lower rate or scaled inputs."""
    torch.manual_seed(0)
    x = torch.randn(100, 1)
    x = x / x.square().mean().sqrt() * 10.27
    return Case(
        LineFit(1e-3 if fixed else 0.01),
        batches(x, x + 3 * torch.randn(100, 1), size=100),
        {"max_epochs": 100},
        "divergence",
    )
