"""Runs that do not learn, or learn badly, each modelled on a public report. The labels are model-labelled.

`fixed=True` gives the repaired twin, whose `module.score()` is higher. Some need transformers and peft.
"""

import copy
import functools
import tempfile
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.support import cases
from tests.support.cases import Base, Case, mlp
from tests.support.runs import trainer_for

digits = functools.cache(cases.digits)
CASES = {}
TRAIN, VOCAB = 1504, 32


@dataclass
class Run(Case):
    before: Case | None = None  # fitted first; this run resumes from its checkpoint


def case(builder):
    @functools.wraps(builder)
    def seeded(fixed=False):
        torch.manual_seed(0)
        return builder(fixed)

    CASES[builder.__name__] = seeded
    return seeded


def pair(module, loader, steps=300, before=None, **kwargs):
    return Run(
        module, loader, {"max_steps": steps, **kwargs}, "healthy" if module.fixed else "unhealthy", before=before
    )


def fit(run, make_callback):
    """Fits a case, and returns the callback of its last fit."""
    path = None
    for part in filter(None, [run.before, run]):
        trainer = trainer_for(callback := make_callback(), max_epochs=-1, **part.trainer_kwargs)
        trainer.fit(part.module, part.loader, ckpt_path=path)
        trainer.save_checkpoint(path := "last.ckpt")
    return callback


def shuffled(*tensors, size=32):
    return DataLoader(TensorDataset(*tensors), size, shuffle=True, generator=torch.Generator().manual_seed(0))


def seen():
    return tuple(t[:TRAIN] for t in digits())


def unseen():
    return tuple(t[TRAIN:] for t in digits())


def share(hits):
    return hits.float().mean().item()


def strided(rows, stride=1, length=16, seed=0):
    """Tokens 3 and up that count by `stride` (80%) or by one more."""
    g = torch.Generator().manual_seed(seed)
    jumps = stride + (torch.rand(rows, length, generator=g) < 0.2).long()
    return (torch.randint(VOCAB, (rows, 1), generator=g) + jumps.cumsum(1)) % (VOCAB - 3) + 3


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, use_cache=False, **sizes))


def pretrain(model, loss, steps, lr):
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    for step in range(steps):
        loss(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@functools.cache
def _pretrained_llama():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = llama()
        return pretrain(model, lambda n: model(t := strided(16, seed=n), labels=t).loss, 120, 3e-3)


def pretrained_llama():
    return copy.deepcopy(_pretrained_llama())


class Twin(Base):
    """A digit classifier that knows whether its bug is repaired."""

    def __init__(self, fixed, net, lr=1e-2):
        super().__init__()
        self.fixed, self.net, self.lr = fixed, net, lr

    def forward(self, x):
        return self.net(x)

    def score(self):
        x, y = unseen()
        return share(self(x).argmax(1) == y)


class CausalLM(Twin):
    stride = 1

    def training_step(self, batch, batch_idx):
        return self.net(input_ids=batch[0], labels=batch[0]).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)

    def score(self):
        """Minus the held-out loss."""
        tokens = strided(256, self.stride, seed=999)
        return -self.net(input_ids=tokens, labels=tokens).loss.item()


class Validated(Twin):
    def val_dataloader(self):
        return DataLoader(TensorDataset(*unseen()), 32)

    def on_validation_epoch_start(self):
        self.hits = []

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.hits.append(logits.argmax(1) == y)
        self.log_dict({"val_loss": F.cross_entropy(logits, y), "val_acc": self.hits[-1].float().mean()})

    def score(self):
        """The validation accuracy that the run reported last."""
        return share(torch.cat(self.hits))


def convnet(outputs=10, norm=nn.Identity):
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 16, 3, padding=1), norm(16), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1), norm(32), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, outputs),
    )  # fmt: skip


def speech(rows, frames_per_token=1):
    sounds = torch.randn(VOCAB, 16, generator=torch.Generator().manual_seed(0))
    text = torch.randint(3, 13, (rows, 6))
    audio = sounds[text].repeat_interleave(frames_per_token, 1)
    return audio + 0.3 * torch.randn_like(audio), text


class OneLayer(Twin):
    def forward(self, x):
        image = F.interpolate(x.view(-1, 1, 8, 8), size=28, mode="bilinear")
        scores = self.net(image.flatten(1))
        return scores if self.fixed else torch.relu(scores)  # culprit


@case
def relu_on_logits(fixed):
    """A ReLU sits on the class scores, so several classes die and the loss stalls."""
    return pair(OneLayer(fixed, nn.Linear(784, 10), lr=0.02), shuffled(*seen()))


class Tagger(Twin):
    def __init__(self, fixed):
        super().__init__(fixed, nn.LSTM(32, 64, batch_first=True), lr=3e-3)
        self.embed, self.head, self.losses = nn.Embedding(VOCAB, 32), nn.Linear(64, VOCAB), []

    def training_step(self, batch, batch_idx):
        (tokens,) = batch
        logits = self.head(self.net(self.embed(tokens[:, :-1]))[0])
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        self.losses.append(loss.item())
        return loss

    def score(self):
        """Minus the loss of the first 20 steps after the resume."""
        return -sum(self.losses[:20]) / 20


@case
def vocabulary_changes_on_resume(fixed):
    """The vocabulary is built from a set, so the ids differ in the resumed process and the loss jumps."""

    def loader(process):
        ids = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0 if fixed else process))  # culprit
        return shuffled(ids[strided(1600)])

    return pair(Tagger(fixed), loader(1), 400, before=pair(Tagger(fixed), loader(0), 200))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.out, self.reentrant = nn.Linear(64, 48), nn.Linear(48, 10), None
        self.down = nn.ModuleList(mlp(48, 48, 48, act=nn.GELU) for _ in range(3))
        self.mid = mlp(48, 48, 48, act=nn.GELU)

    def forward(self, x):
        x = self.stem(x)
        for block in self.down:
            if self.reentrant is None or not self.training:
                x = x + block(x)
            else:
                x = x + checkpoint(block, x, use_reentrant=self.reentrant)  # culprit
        return self.out(x + self.mid(x))


class Mirrored(Twin):
    def score(self):
        x, y = unseen()
        return share(self(x.flip(1)).argmax(1) == y)


@case
def checkpointing_blocks_lora(fixed):
    """Reentrant checkpointing on a frozen model leaves the LoRA weights inside it without gradients."""
    from peft import LoraConfig, get_peft_model

    (x, y), net = seen(), Blocks()
    pretrain(net, lambda n: F.cross_entropy(net(x[n % 8 :: 8]), y[n % 8 :: 8]), 60, 3e-3)
    net.reentrant = not fixed
    net = get_peft_model(net, LoraConfig(r=2, lora_alpha=4, target_modules=r"(down\.\d|mid)\.[02]"))
    return pair(Mirrored(fixed, net, lr=3e-3), shuffled(x.flip(1), y))


@case
def adapter_loaded_frozen(fixed):
    """Without is_trainable, PEFT loads the adapter frozen. The inputs need gradients, so nothing raises."""
    from peft import LoraConfig, PeftModel, get_peft_model

    folder = tempfile.mkdtemp(dir=".")
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    get_peft_model(pretrained_llama(), config).save_pretrained(folder)
    base = pretrained_llama()
    base.enable_input_require_grads()
    module = CausalLM(fixed, PeftModel.from_pretrained(base, folder, is_trainable=fixed).train(), lr=3e-3)  # culprit
    module.stride = 5
    return pair(module, shuffled(strided(1600, 5), size=16), 200)


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(vocab_size=200, max_position_embeddings=16, **sizes))


def reviews(rows, seed):
    """Two words of each text come from its class's list of 40; the others are filler."""
    g = torch.Generator().manual_seed(seed)
    y, x = torch.randint(2, (rows,), generator=g), torch.randint(100, 200, (rows, 12), generator=g)
    words = 10 + 40 * y[:, None] + torch.randint(40, (rows, 2), generator=g)
    x.scatter_(1, torch.randint(1, 12, (rows, 2), generator=g), words)
    x[:, 0] = 1
    return x, y


@functools.cache
def _pretrained_encoder():
    with torch.random.fork_rng():
        torch.manual_seed(7)  # so that the fine-tuned model's head is a new one
        model = bert()

        def loss(n):
            x, y = reviews(32, n)
            return model(x, labels=y).loss

        return pretrain(model, loss, 100, 1e-3).bert.state_dict()


class TextClassifier(CausalLM):
    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.net(input_ids=x, attention_mask=torch.ones_like(x), labels=y).loss

    def score(self):
        x, y = reviews(512, 999)
        return share(self.net(x).logits.argmax(1) == y)


@case
def bert_lr_too_high(fixed):
    """BERT is fine-tuned at a learning rate of 0.01, and collapses to one output for every text."""
    net = bert()
    net.bert.load_state_dict(_pretrained_encoder())
    lr = 5e-5 if fixed else 1e-2  # culprit
    return pair(TextClassifier(fixed, net, lr), shuffled(*reviews(2000, 500), size=8), 250)


EOS = 2


def finished(rows, pad, seed=0):
    """Texts that end after their first token of 28 or more."""
    tokens = strided(rows, length=28, seed=seed)
    past = F.pad((tokens >= 28).cumsum(1).clamp(max=1), (1, 0))[:, :-1].cumsum(1)
    return tokens.masked_fill(past == 1, EOS).masked_fill(past > 1, pad), (past <= 1).long()


class Chat(CausalLM):
    def training_step(self, batch, batch_idx):
        ids, mask, labels = batch
        return self.net(input_ids=ids, attention_mask=mask, labels=labels).loss

    def score(self):
        """How often the model stops where the text ends."""
        ids, _ = finished(256, 0, seed=999)
        return share(self.net(ids).logits[:, :-1].argmax(-1)[ids[:, 1:] == EOS] == EOS)


@case
def eos_masked_as_padding(fixed):
    """The pad token is the end token, so the collator masks every end token and the model never learns to stop."""
    pad = 0 if fixed else EOS  # culprit
    ids, mask = finished(1600, pad)
    return pair(
        Chat(fixed, pretrained_llama(), 2e-3), shuffled(ids, mask, ids.masked_fill(ids == pad, -100), size=16), 200
    )


class Acoustic(Twin):
    def __init__(self, fixed):
        super().__init__(fixed, nn.GRU(16, 32, batch_first=True, bidirectional=True), lr=5e-3)
        self.head, self.criterion = nn.Linear(64, 13), nn.CTCLoss()

    def loss(self, scores, text):
        lengths = torch.ones(len(text), dtype=torch.long)
        return self.criterion(scores.transpose(0, 1), text, lengths * scores.shape[1], lengths * text.shape[1])

    def training_step(self, batch, batch_idx):
        scores = self.head(self.net(batch[0])[0])
        return self.loss(scores.log_softmax(-1) if self.fixed else scores, batch[1])  # culprit

    def score(self):
        """Minus the true held-out CTC loss."""
        audio, text = speech(256, 3)
        return -self.loss(self.head(self.net(audio)[0]).log_softmax(-1), text).item()


@case
def ctc_on_raw_scores(fixed):
    """CTCLoss gets raw scores, not log-probabilities, so the loss is negative and the model learns badly."""
    return pair(Acoustic(fixed), shuffled(*speech(1600, 3), size=16), 250)


class OneFolder(Validated):
    def val_dataloader(self):
        x, y = unseen()
        return DataLoader(TensorDataset(x, y if self.fixed else torch.zeros_like(y)), 32)  # culprit


@case
def validation_folder_unsorted(fixed):
    """The validation images were never sorted into class folders, so all of them have one label."""
    return pair(OneFolder(fixed, convnet(10, nn.BatchNorm2d), lr=1e-3), shuffled(*seen()))
