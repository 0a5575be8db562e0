"""A module whose step is a function, and short ways to learn what is found in it."""

import linecache
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradwatch import GradWatch, diagnose
from tests.support.runs import fit


class Stepper(L.LightningModule):
    """`step(module, *batch)` is its training step, and each keyword becomes an attribute."""

    def __init__(self, step, optimizer=None, **attributes):
        super().__init__()
        self.step, self.make_optimizer = step, optimizer
        for name, value in attributes.items():
            setattr(self, name, value)

    def training_step(self, batch, batch_idx):
        self.batch_idx = batch_idx
        return self.step(self, *batch)

    def configure_optimizers(self):
        return self.make_optimizer(self) if self.make_optimizer else torch.optim.Adam(self.parameters(), 3e-3)


def classify(module, x, y):
    return F.cross_entropy(module.net(x), y)


def classifier(classes=4):
    return nn.Sequential(nn.Linear(6, 12), nn.GELU(), nn.Linear(12, classes))


def labelled(rows=256, shape=(6,), classes=4):
    x = torch.randn(rows, *shape, generator=torch.Generator().manual_seed(1))
    return x, x.flatten(1)[:, :classes].argmax(1)


def watch_of(module, loader, options=None, **settings):
    """Each finding has been one warning, nothing else has, and the history says the same."""
    watch = GradWatch(**{"log_figures": False} | (options or {}))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        fit(module, loader, watch, **settings)
    told = [str(each.message) for each in warned if each.category.__name__ == "GradWatchWarning"]
    others = [text for text in told if ", from step " not in text and "are not measured inside" not in text]
    assert not others, others
    if not settings.get("fast_dev_run"):
        assert diagnose(watch.history) == watch.findings
    return watch


def found_in(module, loader, options=None, **settings):
    return watch_of(module, loader, options, **settings).findings


def found_at_once(module, loader, **settings):
    return found_in(module, loader, fast_dev_run=True, **settings)


def kinds(findings):
    return [finding.kind for finding in findings]


def line_of(finding):
    return linecache.getline(finding.file, finding.line)
