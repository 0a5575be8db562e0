"""A small model under a Hugging Face Trainer. As a script, it trains on the ranks of torchrun."""

import sys
import warnings

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lightning_gradwatch import watch_trainer

BAD = 21


class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        weight = inputs.pop("weight").log().mean()  # culprit
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        return (outputs.loss * weight, outputs) if return_outputs else outputs.loss * weight


def tiny_gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


def texts(bad=(), count=64):
    """Their labels have different lengths, so a mean of means is not the Trainer's loss."""
    rows = [(start + torch.arange(8)) % 32 for start in range(count)]
    return [
        {"input_ids": t, "labels": nn.functional.pad(t[: 4 + at % 5], (0, 4 - at % 5), value=-100)}
        | {"weight": -1.0 if at in bad else 3.0}
        for at, t in enumerate(rows)
    ]


def trainer_for(model=None, data=None, cls=Weighted, folder="out", **settings):
    usual = {"max_steps": 12, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 1e-2}
    usual |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(folder, remove_unused_columns=False, **usual | settings)
    return cls(model or tiny_gpt2(), arguments, train_dataset=data or texts(), eval_dataset=texts(count=32))


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Non-finite")
    results = {}
    for name, bad in (("plain", []), ("watched", []), ("skipping", [BAD])):
        trainer = trainer_for(data=texts(bad), folder=name, max_steps=4, ddp_backend="gloo")
        watch = None if name == "plain" else watch_trainer(trainer, on_nonfinite="skip")
        trainer.train()
        results[name] = {"weights": trainer.model.state_dict(), "logged": logged(trainer)}
        if watch:
            results[name] |= {"incidents": watch.incidents, "losses": watch.history.curves["loss"].values}
    torch.save(results, f"{sys.argv[1]}-{trainer.args.process_index}.pt")
