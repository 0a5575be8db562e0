"""The manual against the rules."""

import re

import pytest

from lightning_gradwatch import GradWatchWarning
from lightning_gradwatch.diagnosis.kinds import RULES
from lightning_gradwatch.history.stats import SOURCES
from tests.support.runs import ROOT

MANUAL = (ROOT / "docs/diagnosis.md").read_text("utf-8")
ROW = re.compile(r"^\| `(\w+)` \| (.+) \| .+ \| (.+) \| .+ \|$", re.MULTILINE)


def test_each_rule_has_one_row_with_its_title_and_the_sources_that_it_needs():
    rows = ROW.findall(MANUAL)
    documented = [(kind, title, {name for name in SOURCES if f"`{name}`" in needs}) for kind, title, needs in rows]
    assert sorted(documented) == sorted((kind, rule.title, set(rule.needs.sources)) for kind, rule in RULES.items())


def test_the_check_before_a_long_run_says_what_the_manual_shows(capsys):
    """That snippet warns, which the other snippets must not."""
    quick_start = re.findall(r"```python\n(.*?)watch = ", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    setting = next(text for text in quick_start if "class " in text).rpartition("```python\n")[2]
    snippet, shown = re.search(r"```py\n(.*?)```\s+```text\nGradWatchWarning: (.*?)```", MANUAL, re.DOTALL).groups()
    with pytest.warns(GradWatchWarning) as warned:
        exec(setting + snippet, {"__name__": "snippets"})
    (warning,) = (str(each.message) for each in warned if each.category is GradWatchWarning)
    said = " ".join([warning, *capsys.readouterr().out.split()])
    parts = re.split(r" The line is train.py:\d+.| GradWatch |\[\.\.\.\]", " ".join(shown.split()))
    assert [part for part in parts if part not in said] == [], said
