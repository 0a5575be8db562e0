"""Places that are measured although they are no layer: a module that attends, and a tensor given to ``observe``."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.history.bins import BIN_COUNT
from lightning_gradwatch.history.row import Column, Layer, Row


class PseudoLayer(NamedTuple):
    """One such place in one step. If a layer has its name, the numbers go to that layer.

    Attributes:
        behind: The layer that ran before it. By default, it follows the last layer inside it.
    """

    layer: Layer
    stats: dict[str, float]
    histograms: dict[str, np.ndarray]
    behind: str | None = None


class PseudoLayers:
    """Places each among the layers of a row. None has a slot in the tables, since ranks meet it at different times."""

    def __init__(self) -> None:
        self._known: dict[str, PseudoLayer] = {}
        self._own: tuple[Layer, ...] | None = None
        self._all: tuple[Layer, ...] = ()
        self._places: dict[str, int] = {}
        self._own_places = np.zeros(0, int)

    def add_to(self, row: Row, pseudo_layers: Sequence[PseudoLayer]) -> Row:
        news = {
            pseudo_layer.layer.name: pseudo_layer
            for pseudo_layer in pseudo_layers
            if pseudo_layer.layer.name not in self._known
        }
        self._known |= news
        if not self._known:
            return row
        if news or row.layers is not self._own:
            self._own, self._all = row.layers, self._among(row.layers)
            self._places = {layer.name: place for place, layer in enumerate(self._all)}
            self._own_places = np.array([self._places[layer.name] for layer in row.layers], int)
        places, own = self._places, self._own_places
        names = dict.fromkeys(chain(row.stats, *(pseudo_layer.stats for pseudo_layer in pseudo_layers)))
        values, present = np.full((len(names), len(places)), np.nan), np.zeros((len(names), len(places)), bool)
        measured = slice(len(row.stats)), own
        values[measured], present[measured] = Column.stacked(row.stats.values(), np.arange(len(own)))
        stats = dict(zip(names, map(Column, values, present), strict=True))
        sources = chain(row.histograms, *(pseudo_layer.histograms for pseudo_layer in pseudo_layers))
        histograms = {source: np.zeros((len(places), BIN_COUNT), np.float32) for source in dict.fromkeys(sources)}
        for source, counts in row.histograms.items():
            histograms[source][own] = counts
        for pseudo_layer in pseudo_layers:
            place = places[pseudo_layer.layer.name]
            for stat, value in pseudo_layer.stats.items():
                stats[stat].values[place], stats[stat].present[place] = value, True
            for source, counts in pseudo_layer.histograms.items():
                histograms[source][place] = counts
        return replace(row, layers=self._all, stats=stats, histograms=histograms)

    def _among(self, layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
        places = {layer.name: place for place, layer in enumerate(layers)}
        ranked = [(place, layer) for place, layer in enumerate(layers)]
        for name, pseudo_layer in self._known.items():
            if name not in places:
                inside = (place for other, place in places.items() if other.startswith(f"{name}.") or not name)
                ranked.append(
                    (
                        max(inside, default=-1) if pseudo_layer.behind is None else places.get(pseudo_layer.behind, -1),
                        pseudo_layer.layer,
                    )
                )
        return tuple(layer for _, layer in sorted(ranked, key=lambda pair: pair[0]))
