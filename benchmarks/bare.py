"""A floor for our step times: the same passes over the same tensors in plain torch, with nothing around them.

It has no guard, history, diagnosis or dead units, no care for overflow or cancelling sums, and it knows that the model
is float32 and never changes.
"""

from collections import defaultdict

import lightning as L
import torch
from torch.linalg import vector_norm

from lightning_gradwatch.measure.bundle import CPU_STACK, SMALL
from lightning_gradwatch.measure.samples import SAMPLE_SIZE


def batches(tensors):
    """Small tensors of one shape together, and each large one alone."""
    by_shape = defaultdict(list)
    for tensor in tensors:
        by_shape[tensor.shape].append(tensor)
    for shape, alike in by_shape.items():
        rows = CPU_STACK // shape.numel() if shape.numel() <= SMALL else 1
        yield from (alike[at : at + rows] for at in range(0, len(alike), rows))


def as_rows(batch):
    return (batch[0] if len(batch) == 1 else torch.stack(batch)).reshape(len(batch), -1)


def sample(rows):
    return rows if rows.shape[1] <= SMALL else rows[:, :: rows.shape[1] // SAMPLE_SIZE - 1]


def statistics(rows):
    size = rows.shape[1]
    strips = rows.view(len(rows), -1, 256 if size % 256 == 0 else size)
    norms = vector_norm(vector_norm(strips, dim=2), dim=1)
    extremes = torch.aminmax(rows) if len(rows) == 1 else (rows.amin(1), rows.amax(1))
    magnitudes = sample(rows).abs()
    return norms, extremes, rows.sum(1), magnitudes.sum(1), magnitudes.le_(norms[:, None] * (0.01 / size**0.5)).sum(1)


class BareHooks(L.Callback):
    def __init__(self, everything):
        self.everything, self.small, self.found = everything, [], []
        self.logged = 0

    def on_train_start(self, trainer, module):
        self.parameters = list(module.parameters())
        self.batches = list(batches(self.parameters))
        owners = [layer for layer in module.modules() if layer._parameters]
        layers = [layer for layer in module.modules() if layer._parameters or not layer._modules] * self.everything
        self.keys = [f"key/{at}" for at in range(2 * (len(owners) + len(layers)))]
        for layer in layers:
            layer.register_forward_hook(self.take_output)

    def take_output(self, module, args, output):
        output = output[0] if isinstance(output, tuple) else output
        self.take(output)
        output.register_hook(self.take)

    def take(self, tensor):
        if tensor.numel() > SMALL:
            self.found.append(statistics(tensor.detach().reshape(1, -1)))
        else:
            self.small.append(tensor.detach().clone())

    @torch.no_grad()
    def on_before_optimizer_step(self, *_):
        self.found += [statistics(as_rows([parameter.grad for parameter in batch])) for batch in self.batches]
        self.found += [statistics(as_rows(batch)) for batch in batches(self.small)]
        self.before = []
        for batch in self.batches if self.everything else ():
            self.found.append(statistics(rows := as_rows(batch)))
            self.before.append(sample(rows).clone() if len(batch) == 1 else rows)

    @torch.no_grad()
    def on_train_batch_end(self, trainer, *_):
        for before, batch in zip(self.before, self.batches, strict=False):
            self.found.append(vector_norm(before.sub_(sample(as_rows(batch))), dim=1))
        if trainer.global_step == 1:
            states = trainer.optimizers[0].state.values()
            self.state = list(batches(self.parameters + [value for state in states for value in state.values()]))
        assert sum(as_rows(batch).sum() for batch in self.state).isfinite()
        trainer.logger.log_metrics(dict.fromkeys(self.keys, self.found[0][0][0].item()), trainer.global_step)
        self.small, self.found, self.before, self.logged = [], [], [], self.logged + 1
