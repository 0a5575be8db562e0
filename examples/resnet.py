"""Trains a ResNet-20 on digits, with histograms."""

import lightning as L
import torch
import torch.nn.functional as F
from digits import digit_loader
from torch import nn

from lightning_gradwatch import GradWatch, plot


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + self.shortcut(x))


class ResNet(L.LightningModule):
    def __init__(self, lr: float = 0.05) -> None:
        super().__init__()
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.lr = lr
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
        self.blocks = nn.Sequential(*map(BasicBlock, widths, widths[1:]))
        self.head = nn.Linear(64, 10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = F.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        return digit_loader()


if __name__ == "__main__":
    L.seed_everything(0)
    watch = GradWatch(histograms=True)
    L.Trainer(callbacks=[watch], max_epochs=10, log_every_n_steps=10, enable_checkpointing=False).fit(ResNet())
    plot.distributions(watch.history, include="conv2").savefig(watch.dirpath / "distributions.png")
    print(f"Findings: {watch.findings}. See {watch.dirpath / 'distributions.png'}")
