"""Writes a sample of each current stored format. Samples of released formats are never written again.

python -m tests.samples.make_samples
"""

import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import torch

from lightning_gradwatch import Rollback
from lightning_gradwatch.integrations.lightning.fit import STATE_FORMAT
from lightning_gradwatch.origin import repro
from lightning_gradwatch.records import schema
from tests.support.runs import Regressor, data, watched

SAMPLES = Path(__file__).parent.absolute()


def main():
    history, state = SAMPLES / f"history-{schema.FORMAT}.db", SAMPLES / f"callback-state-{STATE_FORMAT}.pt"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        watch = watched(Regressor(), data(bad=[3]), on_nonfinite="skip", histograms=True, dirpath="run")
        if not history.exists():
            shutil.copy(watch.history.path, history)
            with closing(sqlite3.connect(history)) as db:
                db.execute(
                    "UPDATE incidents SET data = replace(data, ?, '')", (json.dumps(os.getcwd() + os.sep)[1:-1],)
                )
                db.commit()
                db.execute("VACUUM")
        if not state.exists():
            rolled = watched(Regressor(), data(bad=[5]), on_nonfinite="skip", max_skips=0, rollback=Rollback(2))
            torch.save(rolled.state_dict() | {"history": "run/history.db"}, state)
        if not (folder := SAMPLES / f"repro-{repro.FORMAT}").exists():
            shutil.copytree(watch.incidents[0].repro, folder)


if __name__ == "__main__":
    main()
