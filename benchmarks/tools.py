"""The tools that are timed. Each can prove afterwards that it did its work."""

import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.utilities import grad_norm

from lightning_gradwatch import GradWatch, watch_loop
from lightning_gradwatch.history.stats import SOURCES
from lightning_gradwatch.measure.kernels import choice


class Tool(L.Callback):
    """On its own it is the unwatched run."""

    def settings(self):
        return {"callbacks": [self]}

    def check(self, trainer, steps):
        assert trainer.global_step == steps


class Loop:
    """A plain loop that clips. Without options it is unwatched."""

    def __init__(self, call=False, **options):
        self.call, self.options = call, options

    def run(self, module, loader, folder):
        optimizer = module.configure_optimizers()
        with watch_loop(module, optimizer, dirpath=folder, **self.options) if self.options else nullcontext() as watch:
            step = partial(watch.call, module.training_step) if self.call else module.training_step
            for batch_idx, batch in enumerate(loader):
                optimizer.zero_grad()
                step(batch, batch_idx).backward()
                torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
                optimizer.step()
        assert not self.options or len(watch.history.curves["loss" if self.call else "grad_l2"].steps) == len(loader)


class Ours(Tool):
    def __init__(self, **options):
        self.watch, self.every = GradWatch(**options), options.get("every_n_steps", 50)
        self.sources = options.get("sources", SOURCES)

    def settings(self):
        return {"callbacks": [self.watch]}

    def check(self, trainer, steps):
        assert len(self.watch.state_dict()["policy"]["recent_norms"][0]) == min(steps, 128)
        for source in self.sources if self.every else ():
            series = self.watch.history[f"{source}_l2"]
            assert series.present.all()
            assert len(series.steps) == len({0, *range(self.every - 1, steps, self.every)})


class OursInPlainTorch(Ours):
    def __init__(self):
        super().__init__()
        choice.FUSED.clear()
        choice._chosen.clear()


class IsnanLoop(Tool):
    checked = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert not any(torch.isnan(parameter.grad).any() for parameter in module.parameters())
        self.checked += 1

    def check(self, trainer, steps):
        assert self.checked == steps


class HandWritten(IsnanLoop):
    """What a user writes in our place."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert torch.nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None]).isfinite()
        self.checked += 1


class LightningRecipe(Tool):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log_dict(grad_norm(module, norm_type=2))

    def check(self, trainer, steps):
        assert "grad_2.0_norm_total" in trainer.callback_metrics


class WandbWatch(Tool):
    """Gradient histograms on every step, offline."""

    def on_train_start(self, trainer, module):
        os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
        import wandb

        self.run = wandb.init(mode="offline", dir=trainer.default_root_dir)
        self.run.watch(module.net, log="gradients", log_freq=1)

    def on_train_batch_end(self, trainer, *_):
        self.run.log({"step": trainer.global_step})

    def check(self, trainer, steps):
        import wandb

        wandb.teardown()
        assert b"gradients/" in next(Path(trainer.default_root_dir).rglob("*.wandb")).read_bytes()


class DetectAnomaly(Tool):
    def settings(self):
        return {"callbacks": [self], "detect_anomaly": True}

    def on_before_backward(self, *_):
        self.was_on = torch.is_anomaly_enabled()

    def check(self, trainer, steps):
        assert self.was_on


OURS = {
    "guard only": lambda: Ours(every_n_steps=0),
    "defaults": Ours,
    "defaults, plain torch": OursInPlainTorch,
    "defaults, rollback": lambda: Ours(on_nonfinite="skip", rollback=True),
    "grad, every step": lambda: Ours(every_n_steps=1, sources=["grad"]),
    "everything, every step": lambda: Ours(every_n_steps=1),
}
PEERS = {
    "check by hand": HandWritten,
    "isnan loop": IsnanLoop,
    "grad_norm + log_dict": LightningRecipe,
    "wandb.watch": WandbWatch,
    "detect_anomaly": DetectAnomaly,
}
# A second unwatched run shows what the method cannot resolve.
CONTROL = "unwatched, again"
LOOPS = {
    "unwatched loop": Loop,
    "loop, guard only": lambda: Loop(every_n_steps=0),
    "loop, call, defaults": lambda: Loop(call=True, every_n_steps=50),
}
TOOLS = {"unwatched": Tool, CONTROL: Tool} | OURS | PEERS | LOOPS
