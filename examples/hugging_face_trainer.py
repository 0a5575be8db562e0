"""Watch a Hugging Face Trainer. Needs transformers and accelerate, and downloads nothing."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lightning_gradwatch import watch_trainer

torch.manual_seed(0)
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
counting = [(start + torch.arange(16)) % 64 for start in range(640)]
arguments = TrainingArguments(
    "hf_output",
    max_steps=20,
    gradient_accumulation_steps=2,
    learning_rate=3e-3,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    dataloader_pin_memory=False,
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=[{"input_ids": t, "labels": t} for t in counting])

watch = watch_trainer(trainer)
trainer.train()

theirs = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
ours = watch.history.curves["grad_l2"].values
print(f"The last step's gradient norm, before clipping: {ours[-1]:.5f}. The Trainer reports {theirs[-1]:.5f}.")
print(f"For the rest, run: gradwatch show {watch.dirpath}")
