"""What is kept beside a batch is found without a call for each module, and must still be the state of that moment."""

import numpy as np
import pytest
import torch
from torch import nn

from lightning_gradwatch.origin.carried import CarriedState
from lightning_gradwatch.runtime.snapshots.randomness import RandomNumbers


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.mean = 0, torch.zeros(2)


def test_attributes_that_come_go_and_change_their_names():
    module = Counting()
    carried, kept, expected = CarriedState([module], copies=True), [], []
    for name in ("first", "second", None, "calls"):
        vars(module).pop("first", None)
        if name:
            setattr(module, name, len(kept))
        module.train(name is None)
        kept.append(carried.keep())
        expected.append(vars(module) | {"mean": module.mean.tolist()})
        module.mean += 1
    assert [own | {"mean": own["mean"].tolist()} for each in kept for _, own in each] == expected


@pytest.mark.parametrize("bit_generator", [np.random.MT19937, np.random.PCG64])
@pytest.mark.filterwarnings("ignore:get_state and legacy")
def test_numpys_state_after_any_draw(bit_generator):
    usual, states = np.random.get_bit_generator(), RandomNumbers(torch.device("cpu"))
    np.random.set_bit_generator(bit_generator(0))
    try:
        reseeded = [lambda count=count: (np.random.seed(1), np.random.randn(count)) for count in (0, 2, 1, 2)]
        for draw in (list, np.random.rand, list, np.random.randn, list, np.random.randn, *reseeded):
            draw()
            np.testing.assert_equal(states.get()["numpy"], np.random.get_state())
    finally:
        np.random.set_bit_generator(usual)
