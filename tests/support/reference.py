"""Statistics in float64, by the plainest means, and without any of the package's code."""

import math
from collections import defaultdict

import lightning as L
import numpy as np
import pytest

MEASURES = ("l2", "inf", "rms", "mean", "std", "abs_mean", "near_zero")


def statistics(tensors):
    dense = [t.detach().cpu().to_dense().flatten() for t in tensors]
    values = np.concatenate([(t.cdouble().abs() if t.is_complex() else t.double()).numpy() for t in dense])
    peak = np.abs(values).max()
    unit = peak or 1.0
    scaled = values / unit
    rms = math.sqrt(np.mean(scaled**2))
    return {
        "l2": rms * math.sqrt(len(values)) * unit,
        "inf": peak,
        "rms": rms * unit,
        "mean": scaled.mean() * unit,
        "std": scaled.std() * unit,
        "abs_mean": np.abs(scaled).mean() * unit,
        "near_zero": np.mean(np.abs(scaled) <= 0.01 * rms),
    }


def assert_true_row(row, tensors):
    """`row` is a table's: the count, RMS and peak, and then maybe the mean, the deviation and the mean magnitude."""
    expected, (count, rms, peak, *rest) = statistics(tensors), row.tolist()
    assert count == pytest.approx(sum(tensor.numel() for tensor in tensors))
    assert rms == pytest.approx(expected["rms"], rel=2e-6, abs=0)
    assert peak == pytest.approx(expected["inf"], rel=1e-7, abs=0)
    if rest:
        assert rest[0] == pytest.approx(expected["mean"], rel=1e-5, abs=1e-6 * expected["rms"])
        assert rest[1] == pytest.approx(expected["std"], rel=1e-5, abs=1e-14 * expected["rms"])
        assert rest[2] == pytest.approx(expected["abs_mean"], rel=2e-6, abs=0)


def assert_matches(history, source, expected, measures=MEASURES, rel=1e-5):
    """`expected` has the tensors of each layer by step. Every other cell must be absent."""
    wanted = {(step, layer): statistics(t) for step, layers in expected.items() for layer, t in layers.items() if t}
    assert wanted
    for measure in measures:
        series = history[f"{source}_{measure}"]
        found = {
            (int(series.steps[at]), series.layers[place]): series.values[at, place]
            for at, place in zip(*np.nonzero(series.present), strict=True)
        }
        assert found.keys() == wanted.keys()
        for cell, value in found.items():
            # A mean can cancel to nothing, so it is held to the size of the values.
            slack = rel * wanted[cell]["rms"] * {"mean": 0.1, "std": 1e-9}.get(measure, 0)
            slack = 0.01 if measure == "near_zero" else slack  # it comes from bins
            assert value == pytest.approx(wanted[cell][measure], rel=rel, abs=slack), (source, measure, cell)


class Reference(L.Callback):
    """Keeps every tensor of a run of its own. Each output is replaced by a copy, so in-place operators fool no hook."""

    def __init__(self, layers=None, scale=1.0, gradients_scaled=False):
        self.seen = {source: defaultdict(lambda: defaultdict(list)) for source in ("grad", "weight", "act", "act_grad")}
        self.layers, self.scale, self.gradients_scaled = layers, scale, gradients_scaled
        self.step = 0

    def on_train_start(self, trainer, module):
        for name, part in module.named_modules():
            is_layer = not list(part.children()) or list(part.parameters(recurse=False))
            if name in self.layers if self.layers is not None else is_layer:
                part.register_forward_hook(lambda _, args, output, name=name: self.take(name, output))

    def on_train_batch_start(self, trainer, *_):
        self.step = trainer.global_step

    def take(self, name, output):
        if isinstance(output, tuple):
            return tuple(self.take(name, item) for item in output)
        if output is None or not output.is_floating_point():
            return output
        self.seen["act"][self.step][name].append(output.detach().clone())
        output = output.clone()
        if output.requires_grad:
            gradients = self.seen["act_grad"][self.step][name]
            output.register_hook(lambda g: None if g is None else gradients.append(g.cpu().double() / self.scale))
        return output

    def on_before_optimizer_step(self, trainer, module, optimizer):
        for name, parameter in module.named_parameters():
            layer = name.rpartition(".")[0]
            if parameter.numel():
                self.seen["weight"][self.step][layer].append(parameter.detach().clone())
                if parameter.grad is not None:
                    scale = self.scale if self.gradients_scaled else 1
                    self.seen["grad"][self.step][layer].append(parameter.grad / scale)

    def check(self, history, sources=("grad", "weight", "act", "act_grad"), **settings):
        for source in sources:
            assert_matches(history, source, self.seen[source], **settings)


def total_norm(layers):
    return statistics([tensor for tensors in layers.values() for tensor in tensors])["l2"]
