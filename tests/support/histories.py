"""Histories made from arrays, for the code that only reads them."""

from pathlib import Path

import numpy as np

from lightning_gradwatch import History
from lightning_gradwatch.records.row import Column, Layer, Row
from lightning_gradwatch.records.store import Store


def row(step, names, **stats):
    layers = names if isinstance(names[0], Layer) else tuple(Layer(name, "Linear", "matrix") for name in names)
    columns = {
        stat: values if isinstance(values, Column) else Column(np.array(values, float), np.ones(len(names), bool))
        for stat, values in stats.items()
    }
    return Row(step=step, epoch=step // 10, layers=layers, stats=columns)


def history_of(rows, folder="run"):
    store = Store(Path(folder).absolute())
    for each in rows:
        store.append(each)
    store.close()
    return History.load(folder)
