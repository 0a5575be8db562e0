"""Trains a small network on digits until its class-balanced loss meets a batch that lacks one of the classes."""

import lightning as L
import torch
import torch.nn.functional as F
from digits import digit_loader
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_gradwatch import GradWatch, NonFiniteError, find_nonfinite


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        losses = F.cross_entropy(self.net(images), labels, reduction="none")
        per_class = [losses[labels == digit].mean() for digit in range(10)]
        return torch.stack(per_class).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    model, logger, watch = Classifier(), CSVLogger("."), GradWatch()
    trainer = L.Trainer(
        callbacks=[watch],
        logger=logger,
        log_every_n_steps=5,
        max_epochs=100,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    print(f"The per-layer norms go to {logger.log_dir}/metrics.csv")
    try:
        trainer.fit(model, digit_loader())
    except NonFiniteError as error:
        print(f"\n{error}\n")
    print(f"Non-finite tensors in the model: {find_nonfinite(model)}")
    print(f"To see the whole run: gradwatch show {logger.log_dir}")
