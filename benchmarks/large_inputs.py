"""Step time at the defaults over the unwatched step, for a small model beside something large that no step changes."""

import logging
import tempfile
import time
import warnings

import lightning as L
import torch
from torch import nn

from benchmarks.workloads import Classifier
from lightning_gradwatch import GradWatch

STEPS, WARM_UP, ROUNDS = 110, 10, 3
INPUTS = {
    "nothing": dict,
    "32,000 Python pairs in the batch": lambda: {"extra": [(at, "word") for at in range(32_000)]},
    "a constant buffer of 500 MB": lambda: {"buffer": torch.ones(125_000_000)},
    "a mask of 1 MB, expanded to 400 MB": lambda: {
        name: torch.zeros(1, 500, 500).expand(400, 500, 500) for name in ("buffer", "extra")
    },
}


class Timed(Classifier):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch  # Lightning's own walk of the pairs would hide ours

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.times.append(time.perf_counter())


def seconds(callbacks, buffer=None, extra=None):
    module = Timed(nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)))
    module.register_buffer("large", buffer)
    module.times, batch = [], (torch.randn(64, 512), torch.randint(10, (64,)), extra)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, default_root_dir=folder, **quiet)
        trainer.fit(module, (batch for _ in range(STEPS + 1)))
    return (module.times[STEPS - 1] - module.times[WARM_UP - 1]) / (STEPS - WARM_UP)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "GradWatch could not")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for name, make in INPUTS.items():
        large = make()
        pairs = [(seconds([], **large), seconds([GradWatch()], **large)) for _ in range(ROUNDS)]
        plain, watched = map(min, zip(*pairs, strict=True))
        print(f"{name:36}{plain * 1e3:6.1f} ms{watched / plain:7.2f}")
