"""The change that an optimizer really makes, from samples of the weights before and after its step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_gradwatch.measure.bundle import Block, Bundle
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.reduce import Partials, reduce
from lightning_gradwatch.measure.samples import sample_of
from lightning_gradwatch.model.layout import Layout


class Update:
    def __init__(self, layout: Layout, parameters: Sequence[Tensor], owners: Sequence[int]) -> None:
        self._layout, self._parameters, self._owners = layout, parameters, owners
        # A sample just above the size that is stacked can come as a view.
        self._before = [b.matrix.clone() if len(b.matrix) == 1 else b.matrix for b in self._samples().blocks()]

    def change(self) -> Partials:
        pairs = zip(self._before, self._samples().blocks(), strict=True)
        changes = (Block(before.sub_(after.matrix), after.owners, after.weight) for before, after in pairs)
        return reduce(changes, Depth.NORM, self._layout.ranks.device)

    def _samples(self) -> Bundle:
        bundle = Bundle()
        for owner, shard in zip(self._owners, self._layout.weights(self._parameters), strict=True):
            if shard is not None and shard[0].layout is torch.strided:
                sample, weight = sample_of(*shard)
                bundle.add(owner, torch.view_as_real(sample) if sample.is_complex() else sample, weight)
        return bundle
