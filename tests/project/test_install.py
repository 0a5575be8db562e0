"""The package, installed outside the checkout, runs the README's quick start."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.test_run_command import SCRIPT
from tests.project.test_docs import PAGES, snippets
from tests.support.runs import ROOT, python


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.heavy)])
def test_an_installed_copy_does_the_main_job(source, tmp_path):
    shutil.copytree(
        ROOT / "lightning_gradwatch", "clone/lightning_gradwatch", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "clone")
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "./clone", check=True)
        (what,) = Path().glob("*.whl")
    else:
        git = ["git", "-C", "clone", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Copy the package"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        what = f"git+{(tmp_path / 'clone').as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", "site", what, check=True)
    shutil.rmtree("clone")

    env = {"PYTHONPATH": str(tmp_path / "site")}
    result = python("-c", snippets(PAGES[0])[1] + "print(plot.__file__)", env=env)
    assert "['net.0', 'net.2'] [] []" in result.stdout, result.stderr
    assert str(tmp_path / "site") in result.stdout
    python("site/bin/gradwatch", "report", "lightning_logs", "-o", "report.html", env=env, check=True)
    assert all(Path(name).exists() for name in ("flow.png", "report.html", "site/lightning_gradwatch/py.typed"))
    Path("train.py").write_text(SCRIPT)
    result = python("site/bin/gradwatch", "run", "--", sys.executable, "train.py", "lightning.pytorch", 3, 1, env=env)
    assert (result.returncode, "# culprit" in result.stderr) == (1, True)
    assert result.stderr.splitlines()[-1].startswith("gradwatch: The history is ")
