"""Pre-trains a tiny Llama under a schedule that runs away, and saves the run with a rollback. Needs `transformers`."""

from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_gradwatch import GradWatch, plot


def rate_factor(step: int) -> float:
    """A warm-up, and then a mistake: for a while the rate climbs to 200 times its peak."""
    return min(1.08 ** (step - 250), 200) if 250 <= step < 330 else min((step + 1) / 50, 1)


class Llama(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4}
        self.lm = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, use_cache=False, **sizes))

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.lm(tokens, labels=tokens).loss

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), lr=5e-3)
        schedule = {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


if __name__ == "__main__":
    L.seed_everything(0)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    watch = GradWatch(every_n_steps=5, on_nonfinite="skip", rollback=True)
    trainer = L.Trainer(callbacks=[watch], max_steps=500, enable_checkpointing=False)
    trainer.fit(Llama(), DataLoader(text.unfold(0, 32, 32), batch_size=8, shuffle=True))
    plot.overview(watch.history).savefig(watch.dirpath / "overview.png")
    print(f"{watch.findings}, {watch.incidents}. See {watch.dirpath / 'overview.png'}")
