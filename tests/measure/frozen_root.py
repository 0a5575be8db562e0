"""FSDP2 on one rank. It frees the root's gathered weights, so a fault here ends the process."""

import os
import warnings

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_gradwatch import GradWatch, GradWatchWarning
from tests.support.runs import Regressor, data, fit


class FrozenRoot(Regressor):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(6, 400).requires_grad_(False), nn.Linear(400, 3)))
        self.norm = torch.cat([p.flatten() for p in self.net[0].parameters()]).norm().item()

    def configure_model(self):
        fully_shard(self.net[1], mesh=self.device_mesh["data_parallel"])
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[1].parameters())


def train(**settings):
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1)
    module, watch = FrozenRoot(), GradWatch(every_n_steps=1)
    fit(module, data(4), watch, validate_on=data(1), strategy=strategy, devices=1, **settings)
    return module, watch


if __name__ == "__main__":
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    warnings.simplefilter("error", GradWatchWarning)
    module, watch = train(val_check_interval=2)
    assert watch.history["weight_l2"].values[:, 0].tolist() == pytest.approx([module.norm] * 4)
    assert not train(fast_dev_run=True)[1].incidents
