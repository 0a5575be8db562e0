"""The networks of a model and their output layers, as a row tells them. Older histories have one network."""

from collections.abc import Mapping

import numpy as np

from lightning_gradwatch.records import stats


def groups_of(values: Mapping[str, np.ndarray], stat: str, count: int) -> list[np.ndarray]:
    """A mask over the layers for each network or family. A layer that no graph has shown goes with the one before."""
    numbers = values.get(stat, np.full(count, np.nan))
    known = np.flatnonzero(~np.isnan(numbers))
    if not known.size:
        return [np.ones(count, bool)]
    before = np.searchsorted(known, np.arange(count), side="right") - 1
    numbers = numbers[known[np.maximum(before, 0)]]
    return [numbers == number for number in dict.fromkeys(numbers.tolist())]


def outputs_of(values: Mapping[str, np.ndarray], matrices: np.ndarray) -> np.ndarray:
    """A mask of the matrices whose outputs a loss reads. If no graph has shown any, each network's last stands in."""
    outputs = matrices & (values.get(stats.IS_OUTPUT, np.nan) == 1)
    if not outputs.any():
        ran = matrices & ~np.isnan(values["act_l2"]) if "act_l2" in values else matrices
        for network in groups_of(values, stats.NETWORK, len(matrices)):
            outputs[np.flatnonzero(network & ran)[-1:]] = True
    return outputs
