"""Histories made from arrays, for the code that only reads them."""

from pathlib import Path

import numpy as np

from lightning_gradwatch import Finding, History, Incident
from lightning_gradwatch.history.reader import Diagnosis
from lightning_gradwatch.history.row import Column, Layer, Row
from lightning_gradwatch.history.store import Diagnosed, Store


def row(step, names, **stats):
    layers = names if isinstance(names[0], Layer) else tuple(Layer(name, "Linear", "matrix") for name in names)
    columns = {
        stat: values if isinstance(values, Column) else Column(np.array(values, float), np.ones(len(names), bool))
        for stat, values in stats.items()
    }
    return Row(step=step, epoch=step // 10, layers=layers, stats=columns)


def history_of(rows, folder="run"):
    store = Store(Path(folder).absolute())
    store.append(*rows)
    store.close()
    return History.load(folder)


def incident(step, **fields):
    usual = {"epoch": 0, "batch_idx": step, "rank": 0, "kind": "nonfinite", "action": "skipped", "layers": ()}
    return Incident(**usual | {"origin": None, "repro": None, "message": f"Bad step {step}."} | fields, step=step)


def diagnosed(step, findings=(), **unchecked):
    """`findings` are pairs of a kind and its layers."""
    found = [Finding(kind=kind, layers=layers, step=step, message=f"It has {kind}.") for kind, layers in findings]
    return Diagnosed(step, Diagnosis(found, unchecked))
