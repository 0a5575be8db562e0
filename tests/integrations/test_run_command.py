"""`gradwatch run`, on a script that never imports us."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_gradwatch import GradWatch, History
from lightning_gradwatch.cli import main
from lightning_gradwatch.history.launch import VARIABLE
from lightning_gradwatch.run_command import options_from
from tests.support.runs import ROOT, Regressor, data, fit, python, trainer_for

SCRIPT = """
import importlib, sys, torch
L = importlib.import_module(sys.argv[1])

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)
    def training_step(self, batch, batch_idx):
        return (self.net(batch).square() + 1 - 99 * (batch_idx == int(sys.argv[2]))).sqrt().mean()  # culprit
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

L.seed_everything(0)
model, devices = Model(), int(sys.argv[3])
quiet = {"enable_progress_bar": False, "enable_model_summary": False}
trainer = L.Trainer(max_epochs=1, accelerator="cpu", devices=devices, **quiet)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 2), 4))
print(model.net.weight.tolist())
"""


def run(*arguments, script=("lightning.pytorch", -1, 1)):
    Path("train.py").write_text(SCRIPT)
    return python("-m", "lightning_gradwatch", "run", *arguments, "--", sys.executable, "train.py", *script)


def test_a_nan_gets_its_line_and_the_script_its_exit_code():
    result = run(script=("lightning.pytorch", 3, 1))
    line = next(at for at, text in enumerate(SCRIPT.splitlines(), 1) if "culprit" in text)
    assert result.returncode == 1
    assert f"train.py:{line}" in result.stderr
    verdict, path = result.stderr.splitlines()[-2:]
    assert "step 3" in verdict
    assert History.load(path.removeprefix("gradwatch: The history is ")).incidents[0].origin.op == "sqrt"


def test_a_healthy_script_is_left_as_it_was_in_the_other_namespace_too():
    result = run("--fail-on", "finding", script=("pytorch_lightning", -1, 1))
    assert (result.returncode, result.stdout) == (0, python("train.py", "pytorch_lightning", -1, 1).stdout)
    assert len(list(Path().rglob("history.db"))) == 1  # merely being installed adds nothing


@pytest.mark.heavy
def test_options_reach_all_ranks_and_an_incident_fails_the_gate():
    options = ["--set", "on_nonfinite=skip", "--set", "dirpath=watched", "--fail-on", "incident"]
    result = run(*options, script=("lightning.pytorch", 3, 2))
    assert result.returncode == 3, result.stderr
    assert result.stderr.count("gradwatch: The history is") == 1
    assert [incident.action for incident in History.load("watched").incidents] == ["skipped"]


@pytest.fixture
def launched(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, f'{{"folder": "{tmp_path}", "options": {{"every_n_steps": 2}}}}')


@pytest.mark.parametrize("how", ["none", "argument", "appended", "configured"])
def test_a_script_with_its_own_watch_gets_no_second(launched, how, tmp_path):
    module, own = Regressor(), GradWatch(every_n_steps=3)
    trainer = trainer_for(*[own] * (how == "argument"))
    trainer.callbacks += [own] * (how == "appended")
    module.configure_callbacks = lambda: [own] * (how == "configured")
    trainer.fit(module, data())
    (watch,) = (callback for callback in trainer.callbacks if isinstance(callback, GradWatch))
    assert watch.history["grad_l2"].steps.tolist() == ([0, 1, 3, 5] if how == "none" else [0, 2, 5])
    assert len(list(tmp_path.glob("*.json"))) == 1


def test_without_the_command_a_trainer_gets_nothing():
    assert not any(isinstance(callback, GradWatch) for callback in fit(Regressor(), data(1)).callbacks)


@pytest.mark.parametrize(("gate", "code", "expected"), [([], 0, 0), ([], 7, 7), (["--fail-on", "finding"], 0, 1)])
def test_a_command_without_a_trainer_is_told_so(gate, code, expected, capfd):
    assert main(["run", *gate, "--", sys.executable, "-c", f"print('out'); raise SystemExit({code})"]) == expected
    out, err = capfd.readouterr()
    assert (out, err[:26]) == ("out\n", "gradwatch: No Trainer ran,")


@pytest.mark.skipif(os.name == "nt", reason="It sends POSIX signals.")
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 42)])
def test_signals_are_passed_on(number, code):
    child = "from time import *; import signal; signal.signal(2, lambda *_: exit(42)); print(sleep(1)); sleep(60)"
    command = [sys.executable, "-m", "lightning_gradwatch", "run", sys.executable, "-uc", child]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == code


def test_settings_as_people_type_them(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    typed = ["sources=grad,act", "histograms=true", "explain=False", "spike-threshold=1e1", r"exclude=\.[01]$"]
    typed += ["include=[a, b]", "blocks=0", "ignore=dead_units", "dirpath=~/runs/", "every_n_steps=None"]
    assert options_from([*typed, "on_nonfinite=skip", "rollback={max_times: 2}"]) == {
        **{"sources": ["grad", "act"], "histograms": True, "explain": False, "spike_threshold": 10.0},
        **{"exclude": r"\.[01]$", "include": ["a", "b"], "blocks": "0", "ignore": ["dead_units"]},
        **{"dirpath": str(tmp_path / "runs"), "every_n_steps": None, "on_nonfinite": "skip"},
        "rollback": {"max_times": 2},
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "on_nonfinit=skip", "--", "x"], "Did you mean `on_nonfinite`?"),
        (["--set", "max_skips=many", "--", "x"], "`max_skips` must be a whole number"),
        (["--set", "histograms", "--", "x"], "--set takes NAME=VALUE"),
        (["--"], "needs a command"),
        (["--", "./absent"], "'./absent' cannot be started: No such file"),
    ],
)
def test_a_mistake_is_told_before_anything_runs(arguments, words, capsys):
    assert main(["run", *arguments]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("gate", "code"), [([], 0), (["--fail-on", "incident"], 3), (["--fail-on", "finding"], 3)])
def test_show_can_fail(gate, code):
    assert main(["show", str(ROOT / "tests/samples/history-3.db"), *gate]) == code
    fit(Regressor(), data(), GradWatch(dirpath="clean"))
    assert main(["show", "clean", *gate]) == 0
