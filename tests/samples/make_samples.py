"""Writes a sample of each current stored format. A sample that exists is never written again.

python -m tests.samples.make_samples
"""

import json
import os
import pickle
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import torch

from lightning_gradwatch import (
    Difference,
    GradNorms,
    GradWatch,
    GradWatchWarning,
    History,
    HistoryError,
    NonFiniteError,
    Rollback,
    TensorCapture,
    grad_norms,
    loss_terms,
    track,
    watch_loop,
)
from lightning_gradwatch.history import schema
from lightning_gradwatch.integrations.builder import STATE_FORMAT
from lightning_gradwatch.origin import repro
from tests.support.runs import ROOT, Regressor, data, fit, watched

SAMPLES = Path(__file__).parent.absolute()
PICKLES = "0.3.0"  # the release that first writes them as they are now


def in_terms(output, target):
    return loss_terms(fit=torch.nn.functional.mse_loss(output, target), decay=0.1 * output.square().mean())


def history(file):
    """Its optimizer lacks the first layer, sample 26 holds a NaN, and sample 321 has a wild target."""
    x, y = (torch.cat(part) for part in zip(*data(60, bad=[3]), strict=True))
    y[321] = 100
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8)
    module = Regressor(optimizer=lambda parameters: torch.optim.Adam(list(parameters)[2:]), loss=in_terms)
    watch = watched(
        module,
        loader,
        {"gradient_clip_val": 1.2},
        every_n_steps=10,
        on_nonfinite="skip",
        histograms=True,
        dirpath="run",
    )
    shutil.copy(watch.history.path, file)
    with closing(sqlite3.connect(file)) as db:
        for table in ("incidents", "notes", "diagnoses"):
            for folder in (Path.cwd(), ROOT):
                db.execute(f"UPDATE {table} SET data = replace(data, ?, '')", (json.dumps(f"{folder}{os.sep}")[1:-1],))
        db.commit()
        db.execute("VACUUM")


def callback_state(file):
    watch = watched(Regressor(), data(bad=[5]), on_nonfinite="skip", max_skips=0, rollback=Rollback(2))
    torch.save(watch.state_dict() | {"history": "run/history.db"}, file)


def trainer_repro(folder):
    shutil.copytree(watched(Regressor(), data(bad=[3]), on_nonfinite="skip").incidents[0].repro, folder)


def loop_repro(folder):
    module = Regressor()
    optimizer = module.configure_optimizers()
    with suppress(NonFiniteError), watch_loop(module, optimizer) as watch:
        for index, batch in enumerate(data(bad=[3])):
            optimizer.zero_grad()
            watch.call(module.training_step, batch, index).backward()
            optimizer.step()
    shutil.copytree(watch.incidents[0].repro, folder)


def objects(file):
    """One of each public class, and the callbacks after a run. Its paths are made relative."""
    watch = GradWatch(every_n_steps=1, on_nonfinite="skip", rollback=Rollback(7), max_skips=0, save_repro=False)
    module = Regressor(optimizer=lambda parameters: torch.optim.Adam(list(parameters)[2:]))
    fit(module, data(40, bad=[38]), watch, capture := TensorCapture(3, include="net.4"))
    watch._run.results.folder, watch._run.results.file = "run", "run/history.db"
    watch._run.state["history"] = "run/history.db"
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 2)
    with track(layer) as tracker:
        layer(torch.tensor([3.0])).sum().backward()
    (metric := GradNorms()).update(layer)
    found = {"watch": watch, "capture": capture, "tracker": tracker, "metric": metric, "norms": grad_norms(layer)}
    found |= {"error": NonFiniteError(watch.incidents[0]), "history": watch.history}
    found["series"] = History.load(SAMPLES / "history-2.db")["grad_l2"]
    found["curve"] = History.load(SAMPLES / "history-2.db").curves["loss"]
    found["others"] = Difference(step=1, stat="loss", layers=(), message="x"), HistoryError("x"), GradWatchWarning("x")
    file.write_bytes(pickle.dumps(found))


MAKERS = {
    f"objects-{PICKLES}.pickle": objects,
    f"history-{schema.FORMAT}.db": history,
    f"callback-state-{STATE_FORMAT}.pt": callback_state,
    f"repro-{repro.FORMAT}": trainer_repro,
    f"repro-{repro.FORMAT}-loop": loop_repro,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, make in MAKERS.items():
            if not (SAMPLES / name).exists():
                make(SAMPLES / name)
