"""The change that an optimizer really makes, from samples of the weights before and after its step."""

from collections.abc import Callable, Iterator

import torch

from lightning_gradwatch.measure.bundle import Block, Group, as_real
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.reduce import Partials, Reducer
from lightning_gradwatch.measure.samples import sample_blocks


class Update:
    """Holds the samples for the length of one optimizer step.

    Args:
        before: The weights as they are now.
        weights: Gives them afresh, since an optimizer may swap a parameter's storage.
    """

    def __init__(self, before: list[Group], weights: Callable[[], list[Group]]) -> None:
        self._before, self._weights = list(sample_blocks(before)), weights

    def samples(self) -> Iterator[Block]:
        return (block._replace(matrix=block.matrix.clone()) for block in self._before)

    def change(self, device: torch.device) -> Partials:
        reducer = Reducer(Depth.NORM, device)
        for before, after in zip(self._before, sample_blocks(self._weights()), strict=True):
            wide = after.matrix if after.matrix.is_complex() else as_real(after.matrix)
            reducer.add_block(after._replace(matrix=wide.sub_(before.matrix)))
        return reducer.result()
