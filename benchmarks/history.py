"""How the history and what reads it grow, for 500 layers at 1,000 and at 10,000 measured steps."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.norms import seconds
from lightning_gradwatch import History, plot, write_report
from lightning_gradwatch.records.row import Column, Layer, Row
from lightning_gradwatch.records.stats import STATS
from lightning_gradwatch.records.store import Store

LAYERS = tuple(Layer(f"blocks.{index}.linear", "Linear", "matrix") for index in range(500))
SIZES = (1_000, 10_000)


def row(step, random):
    values = random.lognormal(-3, 0.3, (len(STATS), len(LAYERS)))
    columns = {stat: Column(column, column > 0) for stat, column in zip(STATS, values, strict=True)}
    return Row(step=step, epoch=0, layers=LAYERS, stats=columns, loss=1.0)


def main(folder):
    random, stores = np.random.default_rng(0), [Store(folder / str(size)) for size in SIZES]
    for store, size in zip(stores, SIZES, strict=True):
        for step in range(size - 100):
            store.append(row(step, random))
    histories = [History.load(store.file) for store in stores]

    def write(which, turn):
        next_row = row(SIZES[which] - 100 + turn, random)
        return seconds(lambda: stores[which].append(next_row))

    tasks = {
        "write a step": (100, write),
        "load one statistic": (7, lambda which, _: seconds(lambda: histories[which]["grad_l2"])),
        "draw the heatmap": (
            7,
            lambda which, _: seconds(lambda: plot.flow(histories[which]).savefig(folder / "a.png")),
        ),
    }
    print(f"{'':20}{SIZES[0]:>10,}{SIZES[1]:>10,}{'ratio':>8}")
    for name, (turns, task) in tasks.items():
        pairs = [(task(0, turn), task(1, turn)) for turn in range(turns)]
        small, large = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
        print(f"{name:20}{small:7.1f} ms{large:7.1f} ms{large / small:8.2f}")
    for store, history, size in zip(stores, histories, SIZES, strict=True):
        store.close()
        assert history["grad_l2"].values.shape == (size, len(LAYERS))
        per_value = store.file.stat().st_size / (size * len(LAYERS) * len(STATS))
        report = write_report(history, folder / "report.html").stat().st_size
        print(f"{size:,} steps: {per_value:.2f} bytes a value, and a report of {report / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
