"""The program of `test_strategies.py`: one strategy on two ranks, in each 16-bit precision."""

import os
import sys

import torch.distributed as dist

from lightning_gradwatch import GradWatch
from tests.integrations.distributed_run import LocalStates, Net, reporting, run
from tests.support.ranks import share_one_gpu
from tests.support.runs import data

PRECISIONS = ("bf16-mixed", "bf16-true", "16-mixed")
STEPS, BAD = 24, 22  # a scaler has found its scale by then


def has(name, precision):
    return (name, precision) != ("fsdp2", "16-mixed")  # Lightning refuses it


class Cast(Net):
    """DeepSpeed leaves the batch as it is."""

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]).float(), batch[1].float())

    def forward(self, x):
        return self.net(x.to(self.net[4].weight.dtype))


if __name__ == "__main__":
    share_one_gpu()
    name, rank = sys.argv[1], int(os.environ["RANK"])
    for precision in (each for each in PRECISIONS if has(name, each)):
        with reporting(precision, rank) as found:
            watch = GradWatch(every_n_steps=1, on_nonfinite="skip")
            run(name, rank, Cast(name), data(STEPS, bad=[BAD]), watch, states := LocalStates(), precision=precision)
            run(name, rank, Cast(name), data(BAD), plain := LocalStates(), precision=precision)
            found |= {"history": watch.history, "incidents": watch.incidents}
            found |= {"states": states.after, "unwatched": plain.after}
    dist.barrier()
    dist.destroy_process_group()
