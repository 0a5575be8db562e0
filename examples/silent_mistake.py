"""Checks a classifier in one step before a long run. Its softmax would train without an error, only badly."""

import lightning as L
import torch
import torch.nn.functional as F
from digits import digit_loader
from torch import nn

from lightning_gradwatch import GradWatch


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10), nn.Softmax(dim=1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(callbacks=[GradWatch()], fast_dev_run=True, **quiet)
    trainer.fit(Classifier(), digit_loader())
