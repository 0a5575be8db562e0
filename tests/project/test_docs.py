"""The snippets of the README and the docs, the notebooks and the demo, as a reader would run them."""

import inspect
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import lightning_gradwatch
from lightning_gradwatch.diagnosis.kinds import RULES
from lightning_gradwatch.history.stats import SOURCES, STATS
from tests.support.runs import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore:(Non-finite|.* failed .* times)")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_the_snippets_run(page):
    """The docs use the model and the loader of the README's quick start."""
    torch.manual_seed(0)
    names = {"__name__": "snippets"}
    exec(snippets(PAGES[0])[1].partition("watch = ")[0], names)
    for snippet in snippets(page):
        exec(snippet, names)
    assert os.listdir(), "Each page trains, and so leaves logs."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"


def test_every_name_argument_statistic_and_finding_is_documented():
    text = (ROOT / "docs/reference.md").read_text("utf-8") + (ROOT / "docs/diagnosis.md").read_text("utf-8")
    measures = [min((stat.removeprefix(f"{source}_") for source in SOURCES), key=len) for stat in STATS]
    names = [*lightning_gradwatch.__all__, *inspect.signature(lightning_gradwatch.GradWatch).parameters, *RULES]
    assert [name for name in names if f"`{name}`" not in text] == []
    assert [measure for measure in measures if f"{measure}`" not in text] == []


@pytest.mark.heavy
@pytest.mark.parametrize("file", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_runs_and_is_stored_with_its_outputs(file, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

    def kinds(notebook):
        return [
            {kind for output in cell.get("outputs", ()) for kind in output.get("data", ())} for cell in notebook.cells
        ]

    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    shutil.copy(ROOT / "notebooks/common.py", ".")
    stored = nbformat.read(file, 4)
    assert not re.search(r"site-packages|ipykernel_\d|/notebooks/", json.dumps(stored))
    assert any(kinds(stored))
    assert kinds(fresh := nbclient.execute(nbformat.read(file, 4))) == kinds(stored)
    assert "GradWatch could not" not in json.dumps(fresh)  # the kernel's threads must not pass for the user's


def test_the_demo_ends_as_the_readme_says():
    result = python(ROOT / "examples/demo.py")
    shown = re.search(r"```text\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)[1].splitlines()
    assert [line for line in shown if "steady" not in line and line.strip(" .") not in result.stdout] == []
    assert "Non-finite tensors in the model: []" in result.stdout
    assert Path("lightning_logs/version_0/metrics.csv").exists()


def test_the_silent_mistake_is_named_as_the_readme_says():
    result = python(ROOT / "examples/silent_mistake.py")
    shown = re.findall(r"```text\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)[1].splitlines()
    assert [line for line in shown if line not in result.stderr] == []
