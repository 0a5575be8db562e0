"""How far each threshold of the warning signs lies from a false alarm, and from a miss.

    python -m benchmarks.margins [--folder build/margins] [--seeds 3] [--no-downloads]

Each run is trained once, and its history is kept in the folder. The rules then read the histories again and again,
with their thresholds moved. It needs transformers.
"""

import argparse
import logging
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import optim

from lightning_gradwatch import History, diagnose
from lightning_gradwatch.diagnosis import divergence
from lightning_gradwatch.diagnosis.context import RuleContext
from lightning_gradwatch.diagnosis.diagnoser import Diagnoser
from lightning_gradwatch.diagnosis.kinds import RULES
from lightning_gradwatch.history.reader import Moment, read_timeline
from tests.support import dynamics, rising
from tests.support.dynamics import Setup, Task, own_loss, shuffled, train, warm_up

# A threshold is moved by these factors, each way.
FACTORS = [2 ** (half / 2) for half in range(1, 21)]
# For each kind, the constants of its file. +1: raising it makes the rule more eager. -1: lowering it does.
THRESHOLDS = {
    "activations_growing": {"LARGE": -1, "GROWN": -1, "OVER_TARGETS": -1},
    "attention_collapsed": {"LARGE_LOGIT": -1, "GROWN_LOGIT": -1, "FROZEN": -1},
    "overflow_ahead": {"NEAR": -1, "CLIMBED": -1, "HORIZON": +1, "FAINT": +1},
    "update_too_small": {"ROUNDED": +1},
    "loss_stalled": {"CHANCE": +1},
    "loss_diverged": {
        **{"HIGH": -1, "LOST_SKILL": +1, "MOVED_WEIGHTS": -1, "LARGER_UPDATES": -1, "BLOWN_WEIGHTS": -1},
        **{"BLOWN_ACTIVATIONS": -1, "BLOWN_PART": -1, "BLOWN_OUTPUTS": -1, "BLOWN_GRADIENTS": -1},
    },
    "outputs_collapsed": {"ALIKE": +1, "MORE_ALIKE": -1, "SHRUNK": -1, "VANISHED": -1, "PINNED": +1},
}

Runs = dict[str, list[Moment]]


def tokens_of(name: str, length: int = 16) -> torch.Tensor:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(Path(argparse.__file__).read_text("utf-8"))["input_ids"]
    return torch.tensor(ids).unfold(0, length, length)


def downloaded_language_model(name: str, loader: str) -> Setup:
    import transformers

    net = getattr(transformers, loader).from_pretrained(name).train()
    net.get_input_embeddings().requires_grad_(False)
    task = Task(net, own_loss, warm_up(1e-4, 10), partial(optim.AdamW, fused=True))
    return Setup(task, shuffled(tokens_of(name), size=2), 40)


def downloaded_encoder(name: str) -> Setup:
    """A new head learns to tell lines with a full stop from those without."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    net = AutoModelForSequenceClassification.from_pretrained(name).train()
    net.get_input_embeddings().requires_grad_(False)
    tokens = tokens_of(name, 8)
    labels = (tokens == AutoTokenizer.from_pretrained(name).convert_tokens_to_ids(".")).any(1).long()
    task = Task(net, lambda net, x, y: net(x, labels=y).loss, warm_up(5e-5, 30), partial(optim.AdamW, fused=True))
    return Setup(task, shuffled(tokens, labels, size=4), 300)


DOWNLOADED = {
    "distilgpt2": partial(downloaded_language_model, "distilbert/distilgpt2", "AutoModelForCausalLM"),
    "t5-small": partial(downloaded_language_model, "google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "MiniLM": partial(downloaded_encoder, "sentence-transformers/all-MiniLM-L6-v2"),
}


def history_of(name: str, make: Callable[[], Setup], seed: int, folder: Path) -> History:
    folder = folder / f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{seed}"
    if not (done := folder / "done").exists():
        train(make, seed, dirpath=folder, on_nonfinite="stop")
        done.touch()
    return History.load(folder)


def moments_of(history: History) -> list[Moment]:
    return list(read_timeline(history, RuleContext(stat for rule in RULES.values() for stat in rule.needs.stats).stats))


def file_of(kind: str) -> ModuleType:
    return divergence if kind == "loss_diverged" else sys.modules[RULES[kind].__module__]


def is_found(kind: str, moments: list[Moment], factors: dict[str, float]) -> bool:
    """Whether the kind's rule, on its own, reports the run once those thresholds are multiplied by those factors."""
    file = file_of(kind)
    with patch.multiple(file, **{name: getattr(file, name) * factor for name, factor in factors.items()}):
        diagnoser = Diagnoser([RULES[kind]])
        return any(map(diagnoser.update, moments)) or bool(diagnoser.finish())


class Margin(NamedTuple):
    factor: float
    run: str

    def __str__(self) -> str:
        return f"{self.factor:.3g} ({self.run})" if self.run else f"over {FACTORS[-1]:.0f}"


def margin(kind: str, directions: dict[str, int], runs: Runs, are_healthy: bool) -> Margin:
    """The smallest factor at which one of the runs is judged wrongly."""
    nearest, factors = Margin(FACTORS[-1], ""), [1.0, *FACTORS]
    for run, moments in runs.items():
        while factors:
            moved = {name: factors[-1] ** (way if are_healthy else -way) for name, way in directions.items()}
            if is_found(kind, moments, moved) != are_healthy:
                break
            nearest = Margin(factors.pop(), run)
    return nearest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("build/margins"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-downloads", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    makers = dynamics.HEALTHY | dynamics.HEALTHY_LLAMAS | ({} if arguments.no_downloads else DOWNLOADED)
    labelled = {name: (make, None) for name, make in makers.items()} | dynamics.UNHEALTHY | dynamics.UNHEALTHY_LLAMAS
    labelled |= {name: (make, None) for name, make in rising.HEALTHY_RISES.items()}
    labelled |= {name: (make, "loss_diverged") for name, make in rising.DIVERGING.items()}
    runs: dict[str | None, Runs] = {kind: {} for kind in (None, *THRESHOLDS)}
    for name, (make, kind) in labelled.items():
        for seed in range(arguments.seeds if name in makers else 1):
            history = history_of(name, make, seed, arguments.folder)
            runs[kind][f"{name}, seed {seed}"] = moments_of(history)
            print(f"{name}, seed {seed}: {[finding.kind for finding in diagnose(history)]}", flush=True)

    print(f"\n{len(runs[None])} healthy runs and {sum(len(runs[kind]) for kind in THRESHOLDS)} unhealthy ones\n")
    print("| Kind | Threshold | Factor to a false alarm | Factor to a miss |\n|---|---|---|---|")
    for kind, directions in THRESHOLDS.items():
        file = file_of(kind)
        rows = {f"{name} = {getattr(file, name):g}": {name: way} for name, way in directions.items()}
        for title, moved in (rows | ({"all together": directions} if len(rows) > 1 else {})).items():
            alarm, miss = margin(kind, moved, runs[None], True), margin(kind, moved, runs[kind], False)
            print(f"| {kind} | {title} | {alarm} | {miss} |", flush=True)


if __name__ == "__main__":
    main()
