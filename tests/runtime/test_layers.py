import torch
import torchmetrics
from torch import nn

from tests.support.runs import Regressor, data, watched


class WithANetwork(torchmetrics.MeanSquaredError):
    """As a perceptual metric has."""

    def __init__(self, is_trained):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(3, 3).requires_grad_(is_trained), nn.ReLU())

    def update(self, output, target):
        super().update(self.features(output), target)


def test_a_metric_is_no_layer_and_nor_is_what_it_holds_unless_that_is_trained():
    class Scored(Regressor):
        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            self.frozen(output, batch[1])
            self.several(output, batch[1])
            return self.error(output, batch[1]) + self.trained(output, batch[1])

    module = Scored(nn.Linear(6, 3), torch.optim.SGD)
    module.error, module.frozen, module.trained = (
        torchmetrics.MeanSquaredError(),
        WithANetwork(False),
        WithANetwork(True),
    )
    module.several = torchmetrics.MetricCollection([torchmetrics.MeanAbsoluteError()])
    history = watched(module, data(2)).history
    assert history["act_l2"].layers == history["weight_l2"].layers == ["net", "trained.features.0"]
