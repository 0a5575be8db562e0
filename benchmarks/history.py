"""How the history and what reads it grow: with 500 layers, and over 150,000 measured steps."""

import argparse
import logging
import shutil
import statistics
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch import nn

from benchmarks.norms import seconds
from lightning_gradwatch import GradWatch, History, plot, write_report
from lightning_gradwatch.history import schema
from lightning_gradwatch.history.files import reading
from lightning_gradwatch.history.reader import Moment, read_layers, read_timeline
from lightning_gradwatch.history.row import Column, Layer, Row
from lightning_gradwatch.history.stats import STATS
from lightning_gradwatch.history.store import Store

LAYERS = tuple(Layer(f"blocks.{index // 10}.part{index % 10}", "Linear", "matrix") for index in range(500))
SIZES = (1_000, 10_000)
LONG_RUN, TRAINED_STEPS = 150_000, 200
TURNS = 5
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def moment(step, random):
    values = random.lognormal(-3, 0.3, (len(STATS), len(LAYERS)))
    columns = {stat: Column(column, column > 0) for stat, column in zip(STATS, values, strict=True)}
    curves = {"loss": random.lognormal(), "grad_l2": random.lognormal(), "lr": 1e-3}
    return Moment(step, curves, row=Row(step=step, epoch=0, layers=LAYERS, stats=columns, loss=curves["loss"]))


def wide(folder):
    random, stores = np.random.default_rng(0), [Store(folder / str(size)) for size in SIZES]
    for store, size in zip(stores, SIZES, strict=True):
        for step in range(size - 100):
            store.append(moment(step, random))
    histories = [History.load(store.file) for store in stores]
    reports = [folder / f"{size}.html" for size in SIZES]

    def write(which, turn):
        record = moment(SIZES[which] - 100 + turn, random)
        return seconds(lambda: stores[which].append(record))

    tasks = {
        "write a step": (100, write),
        "load one statistic": (7, lambda which, _: seconds(lambda: histories[which]["grad_l2"])),
        "draw the heatmap": (
            7,
            lambda which, _: seconds(lambda: plot.flow(histories[which]).savefig(folder / "a.png")),
        ),
        "write the report": (1, lambda which, _: seconds(lambda: write_report(histories[which], reports[which]))),
    }
    if shutil.which("chromium"):
        tasks["open the report"] = (TURNS, lambda which, _: seconds_to_open(reports[which]))
    print(f"{f'{len(LAYERS)} layers, steps:':20}{SIZES[0]:>12,}{SIZES[1]:>12,}{'ratio':>8}")
    for name, (turns, task) in tasks.items():
        pairs = [(task(0, turn), task(1, turn)) for turn in range(turns)]
        small, large = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
        print(f"{name:20}{small:9.1f} ms{large:9.1f} ms{large / small:8.2f}")
    for store, history, report, size in zip(stores, histories, reports, SIZES, strict=True):
        store.close()
        assert history["grad_l2"].values.shape == (size, len(LAYERS))
        per_value = store.file.stat().st_size / (size * len(LAYERS) * len(STATS))
        print(f"{size:,} steps: {per_value:.2f} bytes a value, and a report of {report.stat().st_size / 1e6:.1f} MB")


def seconds_to_open(report):
    """From the address to the first frame with the heatmap, in a browser that is already running."""
    from playwright.sync_api import sync_playwright

    def open_report():
        page.goto(report.as_uri())
        page.wait_for_selector("#network canvas")
        page.evaluate("new Promise(requestAnimationFrame)")

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=shutil.which("chromium")) as it:
        page = it.new_page()
        return seconds(open_report)


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = [part for _ in range(8) for part in (nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU())]
        self.net = nn.Sequential(*hidden, nn.Linear(16, 16))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(callbacks, steps, checkpoint=None):
    trainer = L.Trainer(callbacks=callbacks, max_steps=steps, accelerator="cpu", **QUIET)
    loader = torch.utils.data.DataLoader(torch.randn(TRAINED_STEPS, 8, 16), batch_size=None)
    trainer.fit(Regressor(), loader, ckpt_path=checkpoint)
    return trainer


def make_long_run(folder):
    """Train for a while, repeat the last half of the records, and move the checkpoint to their end."""
    watch = GradWatch(every_n_steps=1, dirpath=folder / "long")
    train([watch], TRAINED_STEPS).save_checkpoint(file := folder / "long.ckpt")
    with reading(watch.history.path) as db:
        stored = schema.names_in(db, "stats")
    steady = [each for each in read_timeline(watch.history, stored) if each.row][TRAINED_STEPS // 2 :]
    store = Store(watch.dirpath, watch.history.path, TRAINED_STEPS)
    for first in range(TRAINED_STEPS, LONG_RUN, len(steady)):
        steps = enumerate(steady, first)
        store.append(*(Moment(step, each.curves, row=replace(each.row, step=step)) for step, each in steps))
    store.close()
    checkpoint = torch.load(file)
    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]["completed"] = LONG_RUN
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = LONG_RUN
    checkpoint["global_step"] = checkpoint["callbacks"]["GradWatch"]["next_step"] = LONG_RUN
    torch.save(checkpoint, file)
    return watch.history, file


def long(folder):
    history, checkpoint = make_long_run(folder)
    size = history.path.stat().st_size / 1e6
    print(f"{LONG_RUN:,} measured steps of {len(read_layers(history))} layers, {size:.0f} MB:")

    def resume(name):
        watch = GradWatch(every_n_steps=1, dirpath=folder / name)
        watched, bare = (seconds(lambda own=own: train(own, LONG_RUN + 1, checkpoint)) for own in ([watch], []))
        assert len(watch.history["grad_l2"].steps) == LONG_RUN + 1
        if watch.dirpath != history.path.parent:
            shutil.rmtree(watch.dirpath)
        return watched - bare

    show = [sys.executable, "-m", "lightning_gradwatch", "show", history.path]
    tasks = {
        "gradwatch show, with Python's start": lambda: seconds(
            lambda: subprocess.run(show, check=True, capture_output=True)
        ),
        "added to a resume in the same folder": lambda: resume("long"),
        "added to a resume in a new folder": lambda: resume("new"),
    }
    for name, task in tasks.items():
        print(f"{name:40}{statistics.median(task() for _ in range(TURNS)):6.2f} s")


if __name__ == "__main__":
    parts = {"wide": wide, "long": long}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
