"""The change that an optimizer really makes, from samples of the weights before and after its step."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lightning_gradwatch.measure.bundle import Block, Group, Scratch, as_real
from lightning_gradwatch.measure.moments import Depth, Partials
from lightning_gradwatch.measure.reduce import Reducer
from lightning_gradwatch.measure.samples import sample_blocks


class Update(NamedTuple):
    """Holds the samples for the length of one optimizer step."""

    before: list[Block]
    weights: Callable[[], list[Group]]
    """Gives them afresh, since an optimizer may swap a parameter's storage."""

    def change(self, device: torch.device) -> Partials:
        reducer = Reducer(Depth.NORM, device)
        for before, after in zip(self.before, sample_blocks(self.weights(), Scratch()), strict=True):
            wide = after.matrix if after.matrix.is_complex() else as_real(after.matrix)
            reducer.add_block(after._replace(matrix=wide.sub_(before.matrix)))
        return reducer.result()
