"""Fine-tunes distilgpt2 on Python's own reference manual, with one layer for each block. Needs `transformers`."""

from pydoc_data.topics import topics

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_gradwatch import GradWatch, plot

MODEL = "distilbert/distilgpt2"


class LanguageModel(L.LightningModule):
    def __init__(self, model: nn.Module, lr: float = 5e-5) -> None:
        super().__init__()
        self.model, self.lr = model, lr

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self.model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW((p for p in self.parameters() if p.requires_grad), lr=self.lr, fused=True)


def text_loader(length: int = 32, batch_size: int = 2) -> DataLoader:
    text = " ".join(" ".join(topics.values()).split())[:100_000]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    return DataLoader(tokens.unfold(0, length, length), batch_size, shuffle=True)


if __name__ == "__main__":
    L.seed_everything(0)
    watch = GradWatch(every_n_steps=5, blocks="GPT2Block")
    trainer = L.Trainer(callbacks=[watch], max_steps=60, enable_checkpointing=False)
    trainer.fit(LanguageModel(AutoModelForCausalLM.from_pretrained(MODEL).train()), text_loader())
    plot.overview(watch.history).savefig(watch.dirpath / "overview.png")
    print(f"Findings: {watch.findings}. See {watch.dirpath / 'overview.png'}")
