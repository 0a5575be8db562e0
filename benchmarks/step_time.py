"""Step time with a tool over step time without it.

Each tool trains in a process of its own, on one thread, and the processes take turns step by step. So every ratio
compares steps that ran within moments of each other. On an accelerator a turn is several steps, in which the host may
run ahead of the device as it does in training. Waiting after each step would hide what a tool's own waits cost.
"""

import argparse
import gc
import logging
import math
import multiprocessing
import os
import resource
import tempfile
import time
import warnings

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import CSVLogger

from benchmarks.tools import CONTROL, LOOPS, OURS, PEERS, TOOLS
from benchmarks.workloads import LARGE, SMALL, THIN, WORKLOADS, module_of
from lightning_gradwatch.measure.kernels import choice
from lightning_gradwatch.report.figures import style

WARM_UP = 10
STEPS_IN_A_TURN = {"cpu": 1, "cuda": 5, "mps": 5}
# A process that trains GPT-2 takes about 15 GB, so an 80 GB card holds this many beside the unwatched one.
LARGE_AT_ONCE = 3
# Page faults are the largest noise, so the allocator is told to keep its memory.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "4000000000", "OMP_NUM_THREADS": "1"}


class Turns:
    """A loader that waits for its turn, and reports how long each of the turn's steps took on average."""

    def __init__(self, batch, steps, pipe, device):
        self.batch, self.steps, self.pipe, self.device = batch, steps, pipe, device
        self.peak_memory = 0

    def __len__(self):
        return self.steps + 1

    def __iter__(self):
        self.pipe.send("ready")
        for turn in range(self.steps // (length := STEPS_IN_A_TURN[self.device])):
            self.pipe.recv()
            if turn == WARM_UP // length - 1:
                gc.collect()  # imports leave a full collection owing, which takes as long as 150 steps of `mlp`
            start = time.perf_counter()
            yield from [self.batch] * length
            if self.device != "cpu":
                torch.get_device_module(self.device).synchronize()
            self.pipe.send((time.perf_counter() - start) / length)
        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self.peak_memory = torch.cuda.max_memory_allocated() if self.device == "cuda" else host_peak
        self.pipe.recv()  # the others may still be timing
        yield self.batch


def train(workload, name, steps, device, pipe):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "GradWatch could not")  # work that failed would pass for speed
    logging.disable(logging.WARNING)
    choice.kernel_for(torch.device("cpu"))  # in every process, so that numba's own memory is no part of a difference
    torch.manual_seed(0)
    (net, batch), tool = WORKLOADS[workload](), TOOLS[name]()
    loader = Turns([tensor.to(device) for tensor in batch], steps, pipe, device)
    with tempfile.TemporaryDirectory() as folder:
        if name in LOOPS:
            tool.run(module_of(workload, net).to(device), loader, folder)
        else:
            fit(workload, tool, module_of(workload, net), loader, folder)
    pipe.send(loader.peak_memory)


def fit(workload, tool, module, loader, folder):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator=loader.device,
        devices=1,
        precision="bf16-mixed" if workload in LARGE else "32-true",
        max_epochs=1,
        logger=CSVLogger(folder),
        default_root_dir=folder,
        **quiet,
        **tool.settings(),
    )
    trainer.fit(module, loader)
    tool.check(trainer, len(loader))


def race(workload, names, steps, device):
    """The seconds of a step in each timed turn, and the peak memory, of each tool."""
    context, pipes, length = multiprocessing.get_context("spawn"), {}, STEPS_IN_A_TURN[device]
    turns = math.ceil((WARM_UP + steps) / length)
    for name in names:
        pipes[name], theirs = context.Pipe()
        context.Process(target=train, args=(workload, name, turns * length, device, theirs), daemon=True).start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    seconds, shuffler = {name: [] for name in names}, np.random.default_rng(0)
    for _ in range(turns):
        for name in shuffler.permutation(names):
            pipes[name].send("go")
            seconds[name].append(pipes[name].recv())
    for pipe in pipes.values():
        pipe.send("finish")
    return {name: (np.array(seconds[name][WARM_UP // length :]), pipes[name].recv()) for name in names}


def report(workload, results):
    plain, plain_memory = results.pop(next(iter(results)))
    print(f"\n{workload}: {np.median(plain) * 1e3:.1f} ms a step and {plain_memory / 1e6:.0f} MB unwatched")
    print(f"{'':24}{'mean':>6}{'95% interval':>16}{'median':>8}{'quartiles':>16}{'extra MB':>10}")
    draws = np.random.default_rng(0).integers(len(plain), size=(1000, len(plain)))
    means = {}
    for name, (seconds, memory) in results.items():
        means[name] = seconds.sum() / plain.sum()
        low, high = np.percentile(seconds[draws].sum(1) / plain[draws].sum(1), [2.5, 97.5])
        first, median, third = np.percentile(seconds / plain, [25, 50, 75])
        spreads = f"{low:9.3f}-{high:6.3f}{median:8.3f}{first:9.3f}-{third:6.3f}"
        print(f"{name:24}{means[name]:6.3f}{spreads}{(memory - plain_memory) / 1e6:10.0f}", flush=True)
    return {name: mean for name, mean in means.items() if name in OURS | PEERS}


def chart(means, path):
    figure = style.new_figure(10, 3.4)
    panels = np.atleast_1d(figure.subplots(1, len(means), sharey=True))
    for axes, (workload, ratios) in zip(panels, means.items(), strict=True):
        colours = [style.LINE_COLOURS[0] if name in OURS else "#999999" for name in ratios]
        bars = axes.barh(list(ratios), [max(ratio - 1, 0) for ratio in ratios.values()], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3, fontsize=9)
        axes.set(
            title=workload, xlabel="step time / unwatched step time", xlim=(1, 1 + 1.25 * (max(ratios.values()) - 1))
        )
    panels[0].invert_yaxis()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--workloads", nargs="+", default=[*SMALL, *THIN], choices=list(WORKLOADS))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--without", nargs="+", default=[], choices=list(OURS | PEERS), help="tools to leave out")
    parser.add_argument("--only", nargs="+", choices=list(OURS | PEERS), help="the tools to time, and no plain loop")
    parser.add_argument("--chart", help="where to draw the means")
    arguments = parser.parse_args()
    os.environ |= ALLOCATOR
    means = {}
    for workload in arguments.workloads:
        is_long = workload == "deep x10"  # with the peers and all steps it would take most of an hour
        tools = [CONTROL, *OURS, *([] if arguments.no_peers or is_long else PEERS)]
        tools = [CONTROL, *arguments.only] if arguments.only else tools
        tools = [name for name in tools if name not in arguments.without]
        steps = arguments.steps // 2 if is_long else arguments.steps * (5 if workload == "mlp" else 1)
        at_once = LARGE_AT_ONCE if workload in LARGE else len(tools)
        for start in range(0, len(tools), at_once):
            results = race(workload, ["unwatched", *tools[start : start + at_once]], steps, arguments.device)
            means.setdefault(workload, {}).update(report(workload, results))
        if not (is_long or workload in LARGE or arguments.only):
            report(f"{workload}, in a plain loop", race(workload, list(LOOPS), steps, arguments.device))
    if arguments.chart:
        chart(
            {workload: ratios for workload, ratios in means.items() if workload in ("transformer", "convnet", "deep")},
            arguments.chart,
        )


if __name__ == "__main__":
    main()
