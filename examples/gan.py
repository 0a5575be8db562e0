"""Trains a GAN on digits under manual optimization. Each optimizer gets its own totals."""

import lightning as L
import torch
import torch.nn.functional as F
from digits import digit_loader
from torch import nn

from lightning_gradwatch import GradWatch


def network(*widths: int) -> nn.Sequential:
    layers = [part for linear in map(nn.Linear, widths, widths[1:]) for part in (linear, nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])


class GAN(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator = network(16, 96, 128, 160, 64).append(nn.Tanh())
        self.critic = network(64, 128, 48, 1)

    def training_step(self, batch: list[torch.Tensor]) -> None:
        real = 2 * batch[0].flatten(1) - 1
        for name, optimizer in zip(("generator", "critic"), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            score = self.critic(self.generator(torch.randn(len(real), 16, device=self.device)))
            loss = F.softplus(-score) if name == "generator" else F.softplus(score) + F.softplus(-self.critic(real))
            optimizer.zero_grad()
            self.manual_backward(loss.mean())
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.log(f"{name}_loss", loss.mean(), prog_bar=True)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [
            torch.optim.Adam(part.parameters(), lr=1e-3, betas=(0.5, 0.999)) for part in (self.generator, self.critic)
        ]


if __name__ == "__main__":
    L.seed_everything(0)
    watch = GradWatch(on_nonfinite="skip")
    trainer = L.Trainer(callbacks=[watch], max_epochs=60, log_every_n_steps=20, enable_checkpointing=False)
    trainer.fit(GAN(), digit_loader())
    print({key: round(value.item(), 3) for key, value in trainer.callback_metrics.items() if "grad_l2/" in key})
    print(f"Findings: {watch.findings}")
