import json
import os
import re
import shutil
import sys
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from unittest.mock import Mock

import pytest

from lightning_gradwatch.cli import main
from tests.support.histories import diagnosed, history_of, incident, row
from tests.support.runs import ROOT, python

SAMPLE = str(ROOT / "tests/samples/history-1.db")


def test_show_starts_without_torch_or_lightning():
    result = python("-X", "importtime", "-m", "lightning_gradwatch", "show", SAMPLE)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "lightning", "matplotlib", "pandas"}
    for words in (
        "6 measured steps (0 to 5), 5 layers",
        "Step 3 was skipped for non-finite loss and gradients, from the batch of the data.",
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


def shown(capsys, *arguments):
    assert main(arguments) == 0
    return capsys.readouterr().out


def test_what_was_not_checked_comes_last(capsys):
    reasons = {"dead_units": "too few steps", "loss_stalled": "too few steps", "target_leak": "`extra_pass` is off"}
    history_of([row(0, ["a"], grad_l2=[1]), diagnosed(0, **reasons)])
    text = shown(capsys, "show", "run")
    assert "\n\nNo findings and no incidents.\n\n" in text
    assert text.endswith("  dead_units, loss_stalled: too few steps.\n  target_leak: `extra_pass` is off.\n")
    assert json.loads(shown(capsys, "show", "run", "--json"))["unchecked"] == reasons
    assert "vanishing_gradients" in json.loads(shown(capsys, "show", SAMPLE, "--json"))["unchecked"]


def test_incidents_are_summed_up_by_sample(capsys):
    history_of([*(incident(step, samples=((70,), (7,), (33,))[step % 3]) for step in range(12)), incident(12)])
    assert "samples 7, 33 and 70 failed 12 times. In 1 other incident, no sample" in shown(capsys, "show", "run")
    assert {"sample": 7, "times": 4} in json.loads(shown(capsys, "show", "run", "--json"))["samples"]


def test_the_table_of_a_long_run_with_a_long_name(capsys):
    names = ["net.0", "net." + "x" * 500 + ".end"]
    history_of(
        row(
            step,
            names,
            grad_l2=[float("nan") if step % 700 == 0 else 1 + step % 2 * 1e-7] * 2,
            act_rms=[(step + 1) / 1000] * 2,
        )
        for step in range(2999)
    )
    heading, first, second = shown(capsys, "show", "run").partition("\n[not checked]")[0].split("\n\n")[-2].splitlines()
    assert heading.split() == ["layer", "type", "grad_l2", "its", "trend", "act_rms", "its", "trend"]
    name, _, _, steady, latest, rising = first.split()
    assert (name, len(set(steady)), latest, rising[0] + rising[-1]) == ("net.0", 1, "3", "▁█")
    assert "x.end" in second
    assert len(first) == len(second) < 110


def test_compare(capsys):
    history_of((row(step, ["a", "b"], grad_l2=[1, 1]) for step in range(20)), "first")
    history_of((row(step, ["a", "b", "c"], grad_l2=[1, 1 + 9 * (step > 9), 1]) for step in range(20)), "second")
    text = shown(capsys, "compare", "first", "second")
    assert "The runs part at step 10" in text
    assert "only the second run has them: 'c'" in text
    assert json.loads(shown(capsys, "compare", "first", "second", "--json"))["difference"]["layers"] == ["b"]
    assert "do not part" in shown(capsys, "compare", "first", "first")


def test_a_checkout_that_is_not_installed(monkeypatch, capsys):
    monkeypatch.setattr("lightning_gradwatch.cli.version", Mock(side_effect=PackageNotFoundError))
    assert "Step 3 was skipped" in shown(capsys, "show", SAMPLE)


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
        (["compare", "good.db", "nowhere"], "no history at nowhere"),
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


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert main(["report", SAMPLE]) == 1
    assert 'pip install "lightning-gradwatch[report]"' in capsys.readouterr().err


def test_show_has_the_spikes_the_terms_and_the_clipping(capsys):
    sample = str(ROOT / "tests/samples/history-3.db")
    main(["show", sample])
    text = " ".join(capsys.readouterr().out.split())
    assert re.search(r"spikes. .*Step 40: loss 1.25e.03 .usually 1.31., gradient .* Samples: 320, 321,", text)
    assert re.search(r"cosine with the sum's fit [\d. ]+ decay [\d. -]+ \[clipping\] Clipping acted on \d+% of", text)
    main(["show", sample, "--json"])
    content = json.loads(capsys.readouterr().out)
    assert 40 in [spike["step"] for spike in content["spikes"]]
    assert list(content["terms"]["fit"]) == ["term_value", "term_grad_l2", "term_cosine"]
    assert 0 < content["clipped_share"]["clipped_share"] <= 1
