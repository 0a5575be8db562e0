"""The guard is never off in silence."""

import copy
import gc
import math
import pickle
from contextlib import suppress

import lightning as L
import pytest

from lightning_gradwatch import GradWatch, NonFiniteError, TensorCapture
from tests.support.runs import Regressor, assert_identical, data, fit, state_of

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")


class Tested(Regressor):
    __test__ = False

    def train_dataloader(self):
        return data(5)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (self.factor if self.global_step == 7 else 1)

    def test_step(self, batch, batch_idx):
        assert not self.fails

    validation_step, test_dataloader, val_dataloader = test_step, train_dataloader, train_dataloader


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("method", ["test", "validate"])
def test_it_survives_an_evaluation_in_mid_fit(method, fails):
    class Evaluating(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            state, hook, module.fails = copy.deepcopy(trainer.state), module._current_fx_name, fails
            with suppress(AssertionError):
                getattr(trainer, method)(module, verbose=False)
            trainer.state, module._current_fx_name, module.fails = state, hook, False
            trainer._logger_connector.epoch_end_reached()
            module.train()

    def run(factor, *callbacks):
        module = Tested()
        module.factor, module.fails = factor, False
        return state_of(fit(module, None, *callbacks, Evaluating(), max_epochs=3))

    assert_identical(run(1, watch := GradWatch(every_n_steps=1)), run(1))
    assert watch.history["grad_l2"].steps.tolist() == list(range(15))
    with pytest.raises(NonFiniteError, match="at step 7"):
        run(math.nan, GradWatch())


def test_the_users_own_callbacks_get_the_results_of_a_librarys_copies():
    watch, capture = GradWatch(on_nonfinite="skip"), TensorCapture(1)
    fit(Regressor(), data(bad=[2]), *copy.deepcopy(copy.deepcopy([watch, capture])))
    gc.collect()
    assert ([incident.step for incident in watch.incidents], list(capture.trackers)) == ([2], [1])
    assert watch.history.incidents == pickle.loads(pickle.dumps(watch)).incidents == watch.incidents


def test_each_copy_keeps_its_own_and_the_original_shows_the_latest():
    watch = GradWatch(on_nonfinite="skip")
    first, second, unused = (copy.deepcopy(watch) for _ in range(3))
    fit(Regressor(), data(bad=[2]), second)
    fit(Regressor(), data(bad=[3]), first)
    assert [[i.step for i in each.incidents] for each in (first, second, unused, watch)] == [[3], [2], [], [3]]
    fit(Regressor(), data(), watch)
    assert (watch.incidents, len(first.incidents)) == ([], 1)
