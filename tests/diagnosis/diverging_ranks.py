"""The program that `test_divergence.py` launches on two ranks. Each leaves its incidents in `incidents.<rank>.pt`."""

import os

import torch

from lightning_gradwatch import GradWatch, Rollback
from tests.integrations.distributed_run import Net, run
from tests.support.runs import data


class Climbing(Net):
    """From step 40 on it climbs its loss, which is written by hand."""

    def training_step(self, batch, batch_idx):
        if batch_idx == 40:
            self.optimizers().param_groups[0].update(maximize=True, lr=0.1)
        return (self(batch[0]) - batch[0][:, :3]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


if __name__ == "__main__":
    rank, incidents = int(os.environ["RANK"]), {}
    # Before torch 2.7, FSDP2 needs CUDA.
    for name in ("ddp", "fsdp", *(("fsdp2", "tensor-parallel") if torch.__version__ >= "2.7" else ())):
        watch = GradWatch(every_n_steps=0, on_nonfinite="skip", rollback=Rollback(10))
        run(name, rank, Climbing(name), data(90), watch)
        incidents[name] = watch.incidents
    torch.save(incidents, f"incidents.{rank}.pt")
