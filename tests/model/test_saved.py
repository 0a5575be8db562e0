import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_gradwatch.model.saved import Unreadable, saved


def test_what_a_node_has_saved():
    x = torch.randn(2, 3, requires_grad=True)
    node = (result := x.softmax(-1)).grad_fn
    assert (saved(node, "dim"), saved(node, "scale", default=1)) == (-1, 1)
    assert saved(node, "result").equal(result)
    with pytest.raises(Unreadable):
        saved(checkpoint(torch.softmax, x, 0, use_reentrant=False).grad_fn, "result")
