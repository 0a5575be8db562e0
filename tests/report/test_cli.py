import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from lightning_gradwatch.cli import main
from tests.support.histories import history_of, row
from tests.support.runs import ROOT, python

SAMPLE = str(ROOT / "tests/samples/history-1.db")


def test_show_starts_without_torch_or_lightning():
    result = python("-X", "importtime", "-m", "lightning_gradwatch", "show", SAMPLE)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "lightning", "matplotlib", "pandas", "plotly"}
    for words in (
        "6 measured steps (0 to 5), 5 layers",
        "Needs attention: 1 incident.",
        "batch[0] held NaN",
        "BatchNorm1d",
        "!",
    ):
        assert words in result.stdout


def test_json_is_strict(capsys):
    history_of([row(0, ["a", "b"], grad_l2=[float("nan"), 2])])
    assert main(["show", "run", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [layer["latest"] for layer in shown["layers"]] == [{"grad_l2": "nan"}, {"grad_l2": 2}]
    main(["show", SAMPLE, "--json"])
    assert json.loads(capsys.readouterr().out)["incidents"][0]["origin"]["phase"] == "input"


def test_a_log_folder_gives_its_newest_run_and_names_it(capsys):
    for version, age in (("version_1", 9), ("version_0", 1), ("version_2", 5)):
        file = history_of([row(0, ["a"], grad_l2=[1])], f"logs/{version}/gradwatch").path
        os.utime(file, (1e9 - age, 1e9 - age))
    assert main(["show", "logs/"]) == main(["report", "logs", "-o", "out/report.html"]) == 0
    assert capsys.readouterr().out.count("version_0") == 2
    assert Path("out/report.html").exists()


def test_control_characters_stay_text_and_any_terminal_works():
    history_of([row(0, ["\x1b[2Jé"], grad_l2=[1])])
    result = python("-m", "lightning_gradwatch", "show", "run", env={"PYTHONIOENCODING": "ascii"})
    assert r"\x1b[2J" in result.stdout
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "nowhere"], "no history at nowhere"),
        (["show", "empty"], "no history.db in empty"),
        (["report", "damaged.db"], "is damaged"),
        (["report", "good.db", "-o", "empty"], "is a folder"),
        (["report", "good.db", "-o", "good.db"], "would overwrite it"),
        (["report", "good.db", "-o", "damaged.db/report.html"], "damaged.db"),
    ],
)
def test_a_mistake_gives_one_line(arguments, message, capsys):
    Path("empty").mkdir(), Path("damaged.db").write_text("x" * 999), shutil.copy(SAMPLE, "good.db")
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("package", ["plotly", "jinja2"])
def test_a_missing_extra_gives_the_install_command(package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["report", SAMPLE]) == 1
    assert 'pip install "lightning-gradwatch[report]"' in capsys.readouterr().err
