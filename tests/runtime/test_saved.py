import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_gradwatch.runtime.graph import Unreadable, saved, saved_tensors_readable


@pytest.fixture(autouse=True, params=["this torch", "nodes hide their hooks"])
def _readable(request, monkeypatch):
    if request.param != "this torch":
        monkeypatch.setattr("lightning_gradwatch.runtime.graph._NODES_SHOW_HOOKS", False)
    with saved_tensors_readable():
        yield


def test_what_a_node_has_saved():
    node = (result := torch.randn(2, 3, requires_grad=True).softmax(-1)).grad_fn
    assert (saved(node, "dim"), saved(node, "scale", default=1)) == (-1, 1)
    assert saved(node, "result").equal(result)


def test_a_checkpointed_forward_is_not_run_again_and_its_backward_still_works():
    def exp(x):
        calls.append(x)
        return x.exp()

    calls, x = [], torch.randn(3, requires_grad=True)
    result = checkpoint(exp, x, use_reentrant=False)
    with pytest.raises(Unreadable):
        saved(result.grad_fn, "result")
    assert len(calls) == 1
    result.sum().backward()
    assert x.grad.equal(x.exp())
