import math
import pickle

import pytest
import torch
from torch import nn
from torchmetrics import MetricCollection

from lightning_gradwatch import GradNorms, GradWatchWarning, Norms, find_nonfinite, grad_norms
from tests.support.runs import Memory, Regressor, data, fit, small_net


def with_gradients(scale=1.0):
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, bias=False)), nn.Linear(1, 1))
    model[0][0].weight.grad, model[0][0].bias.grad = torch.tensor([[3.0]]) * scale, torch.tensor([-4.0]) * scale
    model[0][1].weight.grad = torch.tensor([[12.0]]) * scale
    return model


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("scale", [1, 1e25, 1e-30])
def test_grad_norms(scale):
    norms = grad_norms(with_gradients(scale))
    assert list(norms) == ["0.0", "0.1"]
    assert isinstance(norms["0.0"], Norms)
    assert norms["0.0"] == pytest.approx((5 * scale, 4 * scale), rel=1e-6, abs=0)
    assert grad_norms(with_gradients(scale), blocks="^0$") == {
        "0": pytest.approx((13 * scale, 12 * scale), rel=1e-6, abs=0)
    }


def test_grad_norms_before_a_backward_and_with_bad_input():
    assert grad_norms(small_net()) == grad_norms(nn.ReLU()) == {}
    with pytest.warns(GradWatchWarning, match="matches no module"):
        grad_norms(small_net(), blocks="Nope")
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, but got a generator"):
        grad_norms(small_net().parameters())


def test_find_nonfinite():
    model = small_net()
    model.register_buffer("mask", torch.tensor([-math.inf]))
    model(torch.randn(4, 6)).sum().backward()
    assert find_nonfinite(model) == find_nonfinite(nn.LazyLinear(2)) == find_nonfinite(nn.ReLU()) == []
    model[0].bias.data[0] = model[1].running_var[0] = math.inf
    model[4].weight.grad[0, 0] = math.nan
    assert find_nonfinite(model) == ["0.bias", "1.running_var", "4.weight.grad"]


def test_the_metric_keeps_the_highest_until_reset():
    metric = GradNorms()
    for scale in (1, 3, 2):
        metric.update(with_gradients(scale))
    expected = {"grad_l2/0.0": 15, "grad_l2/0.1": 36, "grad_inf/0.0": 12, "grad_inf/0.1": 36}
    assert metric.compute() == pytest.approx(expected)
    assert pickle.loads(pickle.dumps(metric)).compute() == metric.clone().compute() == metric.compute()
    metric.reset()
    metric.update(with_gradients())
    assert metric.compute()["grad_l2/0.0"] == pytest.approx(5)
    metric.update(with_gradients(math.nan))
    metric.update(with_gradients(9))
    assert metric.compute()["grad_l2/0.0"].isnan()


def test_calling_the_metric_gives_this_step_and_accumulates():
    metric = GradNorms(blocks="^0$")
    assert metric(with_gradients(2))["grad_l2/0"] == pytest.approx(26)
    assert metric(with_gradients(1))["grad_l2/0"] == pytest.approx(13)
    assert metric.compute()["grad_l2/0"] == pytest.approx(26)


def test_the_metric_in_a_collection_and_a_plot():
    collection = MetricCollection({"layers": GradNorms(), "blocks": GradNorms(blocks="^0$")}, prefix="train/")
    collection.update(with_gradients())
    collection.update(with_gradients(2))
    assert collection.compute()["train/grad_l2/0"] == pytest.approx(26)
    assert collection.compute()["train/grad_l2/0.0"] == pytest.approx(10)
    _, axes = collection["layers"].plot()
    assert len(axes.lines) == 4


def test_the_metric_as_part_of_a_lightning_module():
    class Logged(Regressor):
        def __init__(self):
            super().__init__()
            self.norms = GradNorms()

        def on_before_optimizer_step(self, optimizer):
            self.log_dict(self.norms(self))
            self.expected = grad_norms(self)["net.0"].l2

    module, logger = Logged(), Memory()
    fit(module, data(3), logger=logger, log_every_n_steps=1)
    assert logger.series("grad_l2/net.0")[2] == pytest.approx(module.expected)
