"""The program that `test_two_ranks.py` launches. Each rank leaves its results in `<scenario>.<rank>.pt`."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_gradwatch import GradWatch, observe
from tests.integrations.distributed_run import reporting, run
from tests.support.runs import Regressor, data, state_of


class Model(nn.Module):
    def __init__(self, is_random=False):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1 * is_random, batch_first=True)
        self.norm = nn.BatchNorm1d(5) if is_random else nn.Identity()

    def forward(self, x):
        return self.norm(observe("code", self.encoder(x) * 2))


class Uneven(Regressor):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1:
            observe("alone", torch.ones(4))
        return super().training_step(batch, batch_idx)


class Sharded(Regressor):
    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def sequences():
    return data(3, shape=(8, 5, 8), out=(8, 5, 8))


def compiled(rank, precision, *callbacks):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    module = Regressor(torch.compile(Model(is_random=True), backend=counter, fullgraph=True))
    trainer = run("ddp", rank, module, sequences(), *callbacks, precision=precision)
    return state_of(trainer), torch.get_rng_state(), counter.frame_count


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    with reporting("ddp", rank) as found:
        run("ddp", rank, Uneven(Model()), sequences(), watch := GradWatch(every_n_steps=1, histograms=True))
        found["history"] = watch.history
    with reporting("compiled", rank) as found:
        found["watched"] = compiled(rank, "bf16-mixed", watch := GradWatch(every_n_steps=1, extra_pass=True))
        found |= {"plain": compiled(rank, "bf16-mixed"), "history": watch.history}
    if torch.__version__ >= "2.7":  # before that, FSDP2 needs CUDA
        with reporting("sharded", rank) as found:
            model = nn.Sequential(Model(), torch.compile(nn.Sequential(nn.Linear(8, 8)), backend="eager"))
            run("fsdp2", rank, Sharded(model), sequences(), watch := GradWatch(every_n_steps=1, extra_pass=True))
            found["history"] = watch.history
    dist.barrier()
    dist.destroy_process_group()
