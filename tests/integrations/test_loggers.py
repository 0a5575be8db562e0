"""Values are read back from the files of real loggers."""

import json
import math
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path
from unittest.mock import MagicMock

import lightning as L
import pandas as pd
import pytest
import torch
from lightning.pytorch import loggers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError
from tests.support.reference import Reference, statistics
from tests.support.runs import Memory, Regressor, TwoOptimizers, data, fit, watched


def failing_run(logger, module=None, **options):
    """Measures steps 0, 1 and 3, and ends in an error at step 4. Returns what `grad_l2/net.0` must be."""
    reference = Reference()
    with pytest.raises(NonFiniteError):
        fit(module or Regressor(), data(bad=[4]), reference, GradWatch(**options), logger=logger, log_every_n_steps=2)
    return pytest.approx(
        {step: statistics(reference.seen["grad"][step]["net.0"])["l2"] for step in (0, 1, 3)}, rel=1e-5
    )


def test_csv():
    expected = failing_run(logger := loggers.CSVLogger("logs"))
    table = pd.read_csv(Path(logger.log_dir, "metrics.csv"), index_col="step")
    assert table["grad_l2/net.0"].dropna().to_dict() == expected
    assert table["gradwatch/nonfinite_steps"].to_dict() == {0: 0, 1: 0, 3: 0, 4: 1}
    summary = {
        f"gradwatch/{name}" for name in ("grad_l2", "grad_inf", "grad_l2_peak", "nonfinite_steps", "skipped_steps")
    }
    layers = {f"{stat}/net.{n}" for stat in ("grad_l2", "grad_inf") for n in (0, 1, 4)}
    layers |= {f"{stat}/net.{n}" for stat in ("act_l2", "act_inf") for n in range(5)}
    assert set(table.columns) == {"epoch"} | summary | layers
    assert Path(logger.log_dir, "gradwatch/history.db").exists()


def test_tensorboard():
    expected = failing_run(logger := loggers.TensorBoardLogger("logs"), histograms=True)
    events = EventAccumulator(logger.log_dir, {"histograms": 0}).Reload()
    assert {event.step: event.value for event in events.Scalars("grad_l2/net.0")} == expected
    assert [event.step for event in events.Images("gradwatch/flow")] == [3]
    (text,) = events.Tensors("gradwatch/incidents/text_summary")
    assert (text.step, text.tensor_proto.string_val[0][:14]) == (4, b"    Non-finite")
    for source, count in (("grad", 56), ("weight", 56), ("act", 64), ("act_grad", 64)):
        histogram = events.Histograms(f"{source}_hist/net.0")[0].histogram_value
        assert histogram.num == sum(histogram.bucket) == count


def test_mlflow():
    module = Regressor()
    module.net.extend([nn.Identity()])
    for name in ("größe", "grüße", "x" * 300):
        module.net.add_module(name, nn.Identity())
    logger = loggers.MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri())
    expected = failing_run(logger, module)
    client = logger.experiment
    assert {m.step: m.value for m in client.get_metric_history(logger.run_id, "grad_l2/net.0")} == expected
    assert sum(key.startswith("act_l2/") for key in client.get_run(logger.run_id).data.metrics) == 9
    files = [file.path for file in client.list_artifacts(logger.run_id, "gradwatch")]
    assert files == ["gradwatch/flow_3.png", "gradwatch/incidents_4.txt"]


def wandb_rows(file):
    """A run's file is a header and then blocks of length-prefixed fragments, as in a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending, block = file.read_bytes(), 7, b"", 32768
    while at + 7 <= len(content):
        if block - at % block < 7:
            at += block - at % block
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            items, pending = Record.FromString(pending).history.item, b""
            if items:
                yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb(monkeypatch):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path("home").absolute()))
    try:
        expected = failing_run(loggers.WandbLogger(offline=True), histograms=True)
    finally:
        wandb.teardown()
    rows = list(wandb_rows(next(Path("wandb").glob("offline-run-*/*.wandb"))))
    assert {row["trainer/global_step"]: row["grad_l2/net.0"] for row in rows if "grad_l2/net.0" in row} == expected
    assert len(rows) == 6  # one for each step, the incident and the figure
    assert rows[0]["act_hist/net.0._type"] == "histogram"
    assert sum(rows[0]["act_hist/net.0.values"]) == 64
    assert list(Path("wandb").glob("offline-run-*/files/media/images/gradwatch/flow*.png"))
    assert "Non-finite" in next(Path("wandb").glob("offline-run-*/files/media/table/gradwatch/incidents*")).read_text()
    assert Path("gradwatch/version_0/history.db").exists()


@pytest.mark.skipif(L.__version__ < "2.5.1", reason="its CometLogger has no `online`")
def test_comet():
    comet_ml = pytest.importorskip("comet_ml")
    quiet = dict.fromkeys(("log_env_details", "log_git_metadata", "log_git_patch", "log_code", "log_graph"), False)
    logger = loggers.CometLogger(online=False, **quiet)
    # Lightning switches an offline experiment off altogether.
    logger._experiment = comet_ml.OfflineExperiment(offline_directory="comet", auto_output_logging=False, **quiet)
    try:
        expected = failing_run(logger)
    finally:
        logger.experiment.end()
    with zipfile.ZipFile(next(Path("comet").glob("*.zip"))) as archive:
        text = archive.read("messages.json").decode()
    metrics = [json.loads(line)["payload"].get("metric") or {} for line in text.splitlines()]
    assert {m["step"]: m["metricValue"] for m in metrics if m.get("metricName") == "grad_l2/net.0"} == expected
    assert "gradwatch/flow" in text
    assert "gradwatch/incidents" in text


def test_a_finding_reaches_tensorboard_as_plain_text():
    module = Regressor(optimizer=lambda parameters: torch.optim.SGD(list(parameters)[1:], 0.1))
    module.net = nn.Sequential(OrderedDict({"<b>*x*": nn.Linear(6, 6, bias=False), "out": nn.Linear(6, 3)}))
    with pytest.warns(GradWatchWarning):
        watch = watched(module, data(120), {"logger": (logger := loggers.TensorBoardLogger("logs"))}, every_n_steps=10)
    events = EventAccumulator(logger.log_dir).Reload()
    (text,) = events.Tensors(f"gradwatch/findings/{watch.findings[0].kind}/text_summary")
    assert "&lt;b&gt;*x*" in markdown_to_safe_html(text.tensor_proto.string_val[0])


def test_litlogger_gets_no_value_that_it_would_warn_about(monkeypatch):
    """Its client needs an account, so only Lightning's side of it is real."""
    sent = {}

    class Series:
        def __init__(self, key):
            self.append = lambda value, step: sent.setdefault(key, {}).update({step: value})

    if not hasattr(loggers, "LitLogger"):
        pytest.skip("needs Lightning 2.6.1")
    monkeypatch.setitem(sys.modules, "litlogger", MagicMock())
    logger = loggers.LitLogger("logs", name="run")
    logger._experiment = MagicMock(__getitem__=lambda _, key: Series(key))
    expected = failing_run(logger)
    assert sent["grad_l2/net.0"] == expected
    assert sent["gradwatch/nonfinite_steps"][4] == 1
    assert all(math.isfinite(value) for series in sent.values() for value in series.values())


def test_figures_are_sent_on_a_timer_or_not_at_all(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.integrations.recorder.FIGURE_INTERVAL_S", 0)
    for log_figures in (True, False):
        watched(
            Regressor(), data(2), {"logger": (logger := loggers.TensorBoardLogger("logs"))}, log_figures=log_figures
        )
        events = EventAccumulator(logger.log_dir).Reload()
        assert [e.step for tag in events.Tags()["images"] for e in events.Images(tag)] == [0, 1] * log_figures


def test_a_logger_that_raises_costs_one_warning_and_the_others_nothing():
    class Broken(Memory):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError("no route")

    with pytest.warns(GradWatchWarning) as warned:
        watched(Regressor(), data(4), {"logger": [Broken(), working := Memory()]})
    assert [str(w.message) for w in warned if w.category is GradWatchWarning] == [
        "GradWatch could not log to Broken (ConnectionError: no route). Training goes on."
    ]
    assert [step for step, _ in working.calls] == [0, 1, 2, 3]


@pytest.mark.parametrize(("make", "settings"), [(Regressor, {"accumulate_grad_batches": 2}), (TwoOptimizers, {})])
def test_the_x_axis_is_that_of_the_users_own_values(make, settings):
    class Logging(make):
        def training_step(self, batch, batch_idx):
            self.log("own", 1.0)
            return super().training_step(batch, batch_idx)

    fit(Logging(), data(9), GradWatch(), logger=(logger := Memory()), log_every_n_steps=3, max_epochs=2, **settings)
    assert list(logger.series("gradwatch/skipped_steps")) == [0, *logger.series("own")]


@pytest.mark.parametrize(
    ("options", "stats"),
    [
        ({"log_stats": ()}, set()),
        ({"log_stats": "weight_update_ratio"}, {"weight_update_ratio"}),
        ({"sources": "act"}, {"act_l2", "act_inf"}),
    ],
)
def test_log_stats_chooses_what_is_sent_and_the_history_gets_all(options, stats):
    watch = watched(Regressor(), data(1), {"logger": (logger := Memory())}, **options)
    ((_, metrics),) = logger.calls
    assert {key.partition("/")[0] for key in metrics} == stats | {"gradwatch", "epoch"}
    assert metrics["gradwatch/grad_inf"] > 0
    assert "act_std" in watch.history


@pytest.mark.parametrize(("options", "settings"), [({"every_n_steps": 0}, {}), ({}, {"log_every_n_steps": 0})])
def test_at_zero_the_loggers_get_only_incidents(options, settings):
    watch, logger = GradWatch(**options), Memory()
    with pytest.raises(NonFiniteError):
        fit(Regressor(), data(bad=[3]), watch, logger=logger, **settings)
    assert [step for step, _ in logger.calls] == [3]
    assert bool(watch.history.stats) == (not options)
