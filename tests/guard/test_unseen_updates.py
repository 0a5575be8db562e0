"""A module that steps an optimizer of its own and gives the Trainer a dummy, as scvi-tools does for Pyro."""

import warnings

import lightning as L
import pytest
import torch

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError
from tests.support.runs import Regressor, data, fit


class OwnOptimizer(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.own = torch.optim.SGD(self.net.parameters(), 0.1)
        self.dummy = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        (self.net(batch[0]) - batch[1]).square().mean().backward()
        self.own.step()
        self.own.zero_grad()
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.Adam([self.dummy])


def test_it_is_told_once_and_gets_no_false_update_ratio():
    watch = GradWatch(every_n_steps=2)
    with pytest.warns(UserWarning, match="updated by something other") as told:
        fit(OwnOptimizer(), data(8), watch)
    assert sum("updated by" in str(each.message) for each in told) == 1
    assert ("act_rms" in watch.history, "weight_update_ratio" in watch.history) == (True, False)


def test_its_spoiled_weights_halt_the_run():
    with pytest.warns(UserWarning, match="updated by"), pytest.raises(NonFiniteError, match="weights"):
        fit(OwnOptimizer(), data(8, bad=[4]), GradWatch(every_n_steps=2))


class Probe(L.Callback):
    """It trains a head of the model after each batch, and also keeps the Trainer's optimizer."""

    def on_fit_start(self, trainer, module):
        module.probe = torch.nn.Linear(6, 1)
        self.own = torch.optim.SGD(module.probe.parameters(), 0.1)

    def on_train_start(self, trainer, module):
        self.theirs, self.wrapped = trainer.optimizers[0], module.optimizers()

    def on_train_batch_end(self, trainer, module, output, batch, batch_idx):
        module.probe(batch[0]).square().mean().backward()
        self.own.step()
        self.own.zero_grad()


def test_a_callback_that_trains_a_layer_by_itself_is_named_unless_that_is_excluded():
    with pytest.warns(UserWarning, match=r"Probe has an optimizer of its own for 'probe'\. "):
        fit(Regressor(), data(8), Probe(), GradWatch())
    with warnings.catch_warnings():
        warnings.simplefilter("error", GradWatchWarning)
        fit(Regressor(), data(8), Probe(), GradWatch(exclude="probe"))


def test_a_callbacks_wrapper_without_groups_ends_no_run():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self):
            pass

    (callback := L.Callback()).optimizer = Wrapper()
    assert fit(Regressor(), data(8), callback, GradWatch()).global_step == 8
