import copy
import gc
import os
import pickle
import re
import sqlite3
import sys
import weakref
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from lightning_gradwatch import GradWatch, GradWatchWarning, History, NonFiniteError, TensorCapture, reproduce
from tests.support.runs import QUIET, ROOT, Memory, Regressor, data, fit, scaler, small_net, trainer_for, watched

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")


@pytest.mark.parametrize(
    ("name", "value", "valid"),
    [
        ("every_n_steps", -1, "0 or more"),
        ("every_n_steps", 2.5, "whole number"),
        ("every_n_steps", True, "whole number"),
        ("sources", "grads", "'act_grad'"),
        ("sources", None, "'act_grad'"),
        ("log_stats", "grad_l3", "'weight_update_ratio'"),
        ("histograms", "yes", "True or False"),
        ("include", "(", "regular expression"),
        ("exclude", 3, "regular expression"),
        ("blocks", 3, "module class"),
        ("blocks", int, "module class"),
        ("on_nonfinite", "ignore", "'raise', 'stop', 'skip', 'warn'"),
        ("max_skips", None, "0 or more"),
        ("spike_threshold", True, "such as 10"),
        ("spike_threshold", 0, "positive"),
        ("spike_threshold", float("nan"), "positive"),
        ("explain", 1, "True or False"),
        ("save_repro", None, "True or False"),
        ("diagnose", "no", "True or False"),
        ("log_figures", 0, "True or False"),
        ("dirpath", 3, "local folder"),
        ("dirpath", "s3://bucket/run", "local folder"),
    ],
)
def test_a_wrong_argument_fails_in_the_constructor(name, value, valid):
    with pytest.raises(ValueError, match=f"`{name}` must be.*{re.escape(valid)}.*{re.escape(repr(value))}"):
        GradWatch(**{name: value})


def test_the_other_namespace():
    class Old(pl.LightningModule):
        training_step, configure_optimizers, forward = (
            Regressor.training_step,
            Regressor.configure_optimizers,
            Regressor.forward,
        )
        make_optimizer, loss = None, staticmethod(torch.nn.functional.mse_loss)

        def __init__(self):
            super().__init__()
            self.net = small_net()

    watch, capture = GradWatch(every_n_steps=1), TensorCapture(0)
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    with pytest.raises(NonFiniteError) as caught:
        pl.Trainer(**QUIET, max_epochs=1, callbacks=[watch, capture], plugins=[plugin]).fit(Old(), data(bad=[2]))
    expected = watched(Regressor(), data(1), {"plugins": scaler()}).history["weight_l2"].values[0]
    assert watch.history["weight_l2"].values[0] == pytest.approx(expected)
    assert reproduce(caught.value.incident.repro, Old()) == caught.value.incident.origin
    assert len(capture.trackers[0]) > 0


class CliModule(Regressor):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return data(bad=[2])


def test_from_a_yaml_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["train.py"])
    arguments = """
        {every_n_steps: 2, sources: grad, log_stats: [grad_l2, grad_std], histograms: true, include: net,
         exclude: ['\\.1$'], blocks: Linear, on_nonfinite: skip, max_skips: 3, spike_threshold: 10, explain: false,
         save_repro: false, diagnose: false, ignore: dead_units, log_figures: false, dirpath: ~/watched/}"""
    callback = {"class_path": "lightning_gradwatch.GradWatch", "init_args": yaml.safe_load(arguments)}
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    trainer = QUIET | {"max_epochs": 1, "logger": logger, "callbacks": [callback]}
    Path("config.yaml").write_text(yaml.dump({"trainer": trainer}))
    for config in ("config.yaml", "logs/lightning_logs/version_0/config.yaml"):  # the second is the one it saved
        watch = LightningCLI(CliModule, args=["fit", "--config", config]).trainer.callbacks[0]
        assert watch.dirpath == tmp_path / "watched"
        assert watch.history["grad_l2"].layers == ["net.0", "net.4"]
        assert [incident.action for incident in watch.incidents] == ["skipped"]


def copies_of(watch):
    return [pickle.loads(pickle.dumps(watch)), copy.deepcopy(watch), yaml.unsafe_load(yaml.dump(watch))]


def test_it_can_be_copied_at_any_time_and_a_copy_holds_no_model():
    class Copier(L.Callback):
        def on_before_backward(self, *_):
            assert b"Regressor" not in pickle.dumps(watch)
            copies_of(watch)

    watch, module = GradWatch(on_nonfinite="skip", every_n_steps=1, blocks=torch.nn.Linear), Regressor()
    copies_of(watch)
    fit(module, data(bad=[2]), watch, Copier())
    copies, alive = copies_of(watch), weakref.ref(module)
    for duplicate in copies:
        assert duplicate.incidents == watch.incidents != []
        assert duplicate.state_dict() == watch.state_dict()
        assert duplicate.history["grad_l2"].steps.tolist() == list(range(6))
    del module
    watch = None
    gc.collect()
    assert alive() is None
    fit(Regressor(), data(2), copies[0])
    assert copies[0].incidents == []
    assert len(copies[1].incidents) == 1


def test_the_summary_can_be_monitored():
    saver = ModelCheckpoint("saved", monitor="gradwatch/grad_l2")
    stopper = EarlyStopping(
        "gradwatch/skipped_steps", divergence_threshold=1.5, patience=9, check_on_train_epoch_end=True
    )
    trainer = fit(
        Regressor(),
        data(bad=[2]),
        GradWatch(on_nonfinite="skip", every_n_steps=1),
        saver,
        stopper,
        max_epochs=5,
        enable_checkpointing=True,
    )
    assert trainer.current_epoch == 2
    assert saver.best_model_score > 0


def first_run(**options):
    watch = GradWatch(every_n_steps=1, on_nonfinite="skip", **options)
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(Regressor(), data(4, bad=[1]), watch, saver, max_epochs=2, enable_checkpointing=True)
    return watch


@pytest.mark.parametrize("folder", ["first", "second", None])
@pytest.mark.parametrize("checkpoint", [3, 4])
def test_a_resumed_run_goes_on_from_its_checkpoint(folder, checkpoint):
    first = first_run(dirpath="first")
    before = first.history["weight_l2"].values
    watch, logger = GradWatch(every_n_steps=1, sources="weight", dirpath=folder), Memory()
    fit(
        Regressor(),
        data(4),
        watch,
        ckpt_path=f"saved/step={checkpoint}.ckpt",
        max_steps=6,
        max_epochs=None,
        logger=logger,
    )
    series = watch.history["weight_l2"]
    assert series.steps.tolist() == list(range(6))
    assert (series.values[:checkpoint] == before[:checkpoint]).all()
    assert watch.history["act_l2"].present.any(axis=1).tolist() == [True] * checkpoint + [False] * (6 - checkpoint)
    assert [incident.step for incident in watch.incidents] == [1]
    assert watch.history.incidents == watch.incidents
    assert logger.series("gradwatch/skipped_steps")[5] == 1
    assert len(first.history["act_l2"].steps) == 8


def test_a_later_checkpoint_keeps_its_own_past_after_a_resume_from_an_earlier_one():
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    first = GradWatch(every_n_steps=1, dirpath="run")
    fit(Regressor(), data(4), first, saver, enable_checkpointing=True, max_epochs=2)
    settings = {"ckpt_path": "saved/step=4.ckpt", "max_epochs": 2}
    assert watched(Regressor(), data(2, bad=[1]), settings, dirpath="run", on_nonfinite="skip").incidents
    resumed = watched(Regressor(), data(4), {"ckpt_path": "saved/step=8.ckpt", "max_epochs": 3}, dirpath="run")
    assert resumed.incidents == History.load("run").incidents == []
    assert resumed.history["grad_l2"].steps.tolist() == list(range(12))
    np.testing.assert_array_equal(resumed.history["grad_l2"].values[:8], first.history["grad_l2"].values)


def test_a_resume_from_the_last_checkpoint_goes_on_in_the_same_file():
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    fit(Regressor(), data(6), GradWatch(every_n_steps=1, dirpath="run"), saver, enable_checkpointing=True)
    watched(Regressor(), data(6), {"ckpt_path": "saved/step=4.ckpt", "max_epochs": 2}, dirpath="run")
    assert list(Path("run").glob("history.*.db")) == []


def test_a_resume_in_the_same_folder_keeps_the_record_of_the_failure_that_it_goes_back_from():
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    with pytest.raises(NonFiniteError):
        fit(Regressor(), data(bad=[4]), GradWatch(every_n_steps=1, dirpath="run"), saver, enable_checkpointing=True)
    for _ in range(2):
        resumed = watched(Regressor(), data(), {"ckpt_path": "saved/step=2.ckpt"}, dirpath="run")
        assert resumed.history["grad_l2"].steps.tolist()[:4] == [0, 1, 2, 3]
        assert resumed.history.incidents == History.load("run").incidents == []
        failed = [history for history in map(History.load, Path("run").glob("history.*.db")) if history.incidents]
        assert [(len(each["grad_l2"].steps), each.incidents[0].step) for each in failed] == [(5, 4)]


def test_resuming_after_the_folder_was_moved_or_lost():
    first_run(dirpath="first")
    os.rename("first", "moved")
    assert (
        len(
            watched(Regressor(), data(4), {"ckpt_path": "saved/step=4.ckpt", "max_epochs": 2}, dirpath="moved")
            .history["grad_l2"]
            .steps
        )
        == 8
    )
    with pytest.warns(GradWatchWarning, match="a new one starts"):
        watch = watched(Regressor(), data(4), {"ckpt_path": "saved/step=4.ckpt", "max_epochs": 2})
    assert watch.history["grad_l2"].steps.tolist() == [4, 5, 6, 7]


def test_the_sample_of_state_format_1_resumes():
    state = torch.load(ROOT / "tests/samples/callback-state-1.pt", weights_only=True)
    state["history"] = str(ROOT / "tests/samples/history-1.db")
    trainer = fit(Regressor(), data(state["next_step"]))
    trainer.save_checkpoint("plain.ckpt")
    torch.save(torch.load("plain.ckpt") | {"callbacks": {"GradWatch": state}}, "sample.ckpt")
    watch = watched(Regressor(), data(6), {"ckpt_path": "sample.ckpt", "max_epochs": 2, "logger": (logger := Memory())})
    assert watch.history["grad_l2"].steps.tolist() == list(range(12))
    assert logger.series("gradwatch/nonfinite_steps")[6] == 1
    with pytest.raises(ValueError, match="newer format 4"):
        watch.load_state_dict(state | {"format": 4})


def test_a_second_fit_appends_and_a_fresh_one_starts_anew():
    watch, module = GradWatch(every_n_steps=5, on_nonfinite="skip"), Regressor()
    trainer = fit(module, data(3, bad=[1]), watch)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, data(3))
    earlier = watch.history
    assert earlier["grad_l2"].steps.tolist() == [0, 3, 4]
    assert watch.dirpath == Path("gradwatch/version_0").absolute()
    assert watch.incidents[0].step == 1
    fit(Regressor(), data(3), watch)
    assert (watch.dirpath.name, watch.incidents, watch.history["grad_l2"].steps.tolist()) == ("version_1", [], [0])
    assert len(earlier["grad_l2"].steps) == 3


def test_a_fresh_run_moves_an_existing_history_aside():
    first, second = watched(Regressor(), data(3), dirpath="out"), watched(Regressor(), data(2), dirpath=Path("out"))
    assert len(first.history["grad_l2"].steps) == len(History.load(first.history.path)["grad_l2"].steps) == 3
    assert len(second.history["grad_l2"].steps) == len(History.load("out")["grad_l2"].steps) == 2


def test_two_runs_at_once_never_share_a_history():
    class Nested(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 1:
                with pytest.warns(GradWatchWarning, match="Another run is writing"):
                    self.inner = watched(Regressor(), data(2), dirpath="out")

    fit(Regressor(), data(5), outer := GradWatch(every_n_steps=1, dirpath="out"), nested := Nested())
    assert [len(watch.history["grad_l2"].steps) for watch in (outer, nested.inner)] == [5, 2]


def test_the_folder_is_known_once_fit_has_begun():
    class Early(L.Callback):
        def on_train_start(self, trainer, module):
            assert watch.dirpath == Path("logs/lightning_logs/version_0/gradwatch").absolute()

    watch = GradWatch()
    assert (watch.dirpath, watch.history.stats, watch.incidents, watch.findings) == (None, [], [], [])
    fit(Regressor(), data(1), Early(), watch, logger=[Memory(), CSVLogger("logs")])


def test_remote_folders_fall_back_to_the_working_directory():
    watch = watched(Regressor(), data(1), {"logger": CSVLogger("memory://logs"), "default_root_dir": "memory://root"})
    assert watch.dirpath == Path("gradwatch/version_0").absolute()


def test_fast_dev_run_writes_nothing_and_still_guards():
    with pytest.raises(NonFiniteError, match="held NaN"):
        fit(Regressor(), data(bad=[1]), GradWatch(), fast_dev_run=3)
    assert os.listdir() == []


def test_an_unwritable_folder_costs_one_warning():
    Path("file").touch()
    with pytest.warns(GradWatchWarning, match="could not write the history") as warned:
        watch = watched(Regressor(), data(3), dirpath="file/below")
    assert sum(w.category is GradWatchWarning for w in warned) == 1
    assert len(watch.history["grad_l2"].steps) == 3


def test_a_full_disk_costs_one_warning(monkeypatch):
    connect = sqlite3.connect

    def small_disk(*args, **kwargs):
        connection = connect(*args, **kwargs)
        if kwargs.get("timeout") == 0:
            connection.execute("PRAGMA max_page_count = 40")
        return connection

    monkeypatch.setattr(sqlite3, "connect", small_disk)
    with pytest.warns(GradWatchWarning, match="disk is full") as warned:
        watch = watched(Regressor(), data(25), {"logger": (logger := Memory())})
    assert sum(w.category is GradWatchWarning for w in warned) == 1
    assert 0 < len(watch.history["grad_l2"].steps) < len(logger.calls) == 25


class Tunable(Regressor):
    lr, batch_size = 1e-3, 2

    def train_dataloader(self):
        rows = torch.utils.data.TensorDataset(torch.randn(64, 6), torch.randn(64, 3))
        return torch.utils.data.DataLoader(rows, self.batch_size, drop_last=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def test_the_tuner_may_diverge_in_peace():
    watch, module = GradWatch(every_n_steps=1), Tunable()
    tuner = Tuner(trainer := trainer_for(watch))
    tuner.lr_find(module, max_lr=1e30, num_training=20, early_stop_threshold=None, update_attr=False)
    tuner.scale_batch_size(module, max_trials=2)
    assert os.listdir() == []
    trainer.fit(module)
    assert watch.incidents == []
    assert watch.history["grad_l2"].steps.tolist() == list(range(trainer.global_step))


def test_the_learning_rate_finder_as_a_callback():
    finder = LearningRateFinder(max_lr=1e30, num_training_steps=20, early_stop_threshold=None, update_attr=False)
    fit(Tunable(), None, watch := GradWatch(every_n_steps=1), finder, max_steps=5)
    assert watch.incidents == []
    assert len(watch.history["grad_l2"].steps) == 5


def test_validating_and_testing_are_left_alone():
    class Evaluated(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.training_step(batch, batch_idx))

    watch = GradWatch()
    assert trainer_for(watch).validate(Evaluated(), data(bad=[0]), verbose=False)[0]["loss"] != 0
    assert (os.listdir(), watch.incidents) == ([], [])


def test_a_misspelt_argument_gets_a_suggestion():
    with pytest.raises(TypeError, match=r"'every_n_step'\. Did you mean `every_n_steps`"):
        GradWatch(every_n_step=5)
