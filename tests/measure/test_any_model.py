"""Every logged norm of a lopsided model that is drawn at random, against float64."""

from collections import defaultdict
from typing import NamedTuple

import lightning as L
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_gradwatch import GradWatch
from tests.support.reference import statistics
from tests.support.runs import Memory, fit

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
KINDS = ["plain", "plain", "frozen", "half frozen", "unused", "tied", "sparse", "strided"]
BATCHES = 7


class Part(NamedTuple):
    kind: str
    dtype: torch.dtype
    sizes: list[int]
    gain: float
    optimizer: int
    group: int


parts = st.builds(
    Part,
    st.sampled_from(KINDS),
    st.sampled_from(DTYPES),
    st.lists(st.sampled_from([1, 2, 5, 33, 300, 9000]), min_size=1, max_size=4),
    st.sampled_from([1e-3, 1.0, 30.0]),
    st.integers(0, 2),
    st.integers(0, 1),
)


class Layer(nn.Module):
    """Any number of parameters of any sizes, each with a gradient of its own size."""

    def __init__(self, part, earlier):
        super().__init__()
        self.part = part
        dtype = torch.float32 if part.kind == "sparse" else part.dtype
        for at, size in enumerate(part.sizes):
            values = torch.randn(size, 6, dtype=dtype)
            trainable = part.kind != "frozen" and not (part.kind == "half frozen" and at == 0)
            self.register_parameter(f"p{at}", nn.Parameter(values.T if part.kind == "strided" else values, trainable))
        if part.kind == "tied" and earlier is not None and earlier.part.kind != "sparse":
            self.shared = earlier.p0

    def forward(self, x):
        if self.part.kind == "sparse":
            rows = [
                nn.functional.embedding(torch.tensor([0, 0, len(p) - 1]), p, sparse=True) for p in self.parameters()
            ]
        else:
            rows = [p.abs().float() for p in self.parameters()]
        return torch.stack([(x * row.sin().mean()) for row in rows]) * self.part.gain


class Lopsided(L.LightningModule):
    def __init__(self, parts, periods, manual):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.periods, self.automatic_optimization = nn.ModuleList(), periods, not manual
        for part in [Part("plain", torch.float32, [3], 1.0, 0, 0), *parts]:
            self.layers.append(Layer(part, self.layers[-1] if self.layers else None))

    def training_step(self, x, batch_idx):
        loss = sum(layer(x).square().mean() for layer in self.layers if layer.part.kind != "unused")
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        optimizers = self.optimizers() if isinstance(self.optimizers(), list) else [self.optimizers()]
        for optimizer, period in zip(optimizers, self.periods, strict=False):
            if (batch_idx + 1) % period == 0:
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        held = defaultdict(lambda: defaultdict(list))
        for name, parameter in self.named_parameters():
            part = self.layers[int(name.split(".")[1])].part
            held[part.optimizer % len(self.periods)][part.group].append(parameter)
        return [torch.optim.SGD([{"params": ps} for ps in groups.values()], 1e-4) for groups in held.values()]


class Truth(L.Callback):
    """By step and logged key, the tensors that it is the norm of."""

    def __init__(self):
        self.tensors = defaultdict(lambda: defaultdict(list))

    def on_train_start(self, trainer, module):
        for name, layer in module.layers.named_children():
            layer.register_forward_hook(lambda _, args, output, name=name: self.take(f"layers.{name}", output))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.now = now = self.tensors[batch_idx // trainer.accumulate_grad_batches]
        if batch_idx % trainer.accumulate_grad_batches == 0:
            for name, parameter in module.named_parameters():
                now[f"weight_l2/{name.rpartition('.')[0]}"].append(parameter.detach().clone())

    def take(self, name, output):
        now = self.now
        now[f"act_l2/{name}"].append(output.detach().clone())
        if output.requires_grad:
            output.register_hook(now[f"act_grad_l2/{name}"].append)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        suffix = f"/opt{trainer.optimizers.index(optimizer)}" if len(trainer.optimizers) > 1 else ""
        for name, parameter in module.named_parameters():
            if id(parameter) in held and parameter.grad is not None:
                for key in (f"grad_l2/{name.rpartition('.')[0]}", f"gradwatch/grad_l2{suffix}"):
                    self.now[key].append(parameter.grad.clone())


def test_every_logged_norm_is_true():
    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(
        parts=st.lists(parts, min_size=1, max_size=6),
        periods=st.lists(st.integers(1, 3), min_size=1, max_size=3),
        manual=st.booleans(),
        every=st.integers(1, 3),
    )
    def check(parts, periods, manual, every):
        manual = manual or len(periods) > 1
        watch = GradWatch(every_n_steps=every, log_stats=stats, diagnose=False)
        batches = torch.randn(BATCHES, 4, generator=torch.Generator().manual_seed(0))
        accumulation = 1 if manual else periods[0]
        module, logger, truth = Lopsided(parts, periods, manual), Memory(), Truth()
        fit(module, iter(batches), watch, truth, logger=logger, accumulate_grad_batches=accumulation)
        logged = {(step, key): value for step, metrics in logger.calls for key, value in metrics.items()}
        norms = {cell: value for cell, value in logged.items() if cell[1].partition("/opt")[0].startswith(prefixes)}
        norms = {cell: value for cell, value in norms.items() if "_peak" not in cell[1] and "_clipped" not in cell[1]}
        due = [step for step in truth.tensors if step == 0 or (step + 1) % every == 0]
        assert {(step, key) for step in due for key, seen in truth.tensors[step].items() if seen} <= norms.keys()
        for (step, key), value in norms.items():
            assert value == pytest.approx(statistics(truth.tensors[step][key])["l2"], rel=1e-5), (step, key)

    stats = ["grad_l2", "weight_l2", "act_l2", "act_grad_l2"]
    prefixes = (*stats, "gradwatch/grad_l2")
    check()
