"""What ``gradwatch run`` and the processes of its command tell each other, through the environment and a folder."""

import json
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_gradwatch.history.errors import tolerated
from lightning_gradwatch.history.files import for_the_owner

VARIABLE = "GRADWATCH_RUN"
"""Holds JSON with the ``options``, and the ``folder`` into which each run puts a letter."""


def callbacks() -> list[Any]:
    """Lightning's entry point, which every Trainer calls. Without the variable it adds nothing, and imports nothing."""
    if VARIABLE not in os.environ:
        return []
    added = import_module("lightning_gradwatch.integrations.added").AddedWatch
    return list(added.unless_there_is_one(json.loads(os.environ[VARIABLE])["options"]))


def post(name: str, letter: dict[str, Any]) -> None:
    """A later letter of the same name replaces the earlier one. On another machine, there is no such folder."""
    if VARIABLE in os.environ:
        file = Path(json.loads(os.environ[VARIABLE])["folder"], name)
        with tolerated(OSError):
            with open(draft := file.with_suffix(".draft"), "w", opener=for_the_owner) as stream:
                json.dump(letter, stream)
            os.replace(draft, file.with_suffix(".json"))


def letters_in(folder: str) -> list[dict[str, Any]]:
    """In the order of their names."""
    return [json.loads(file.read_text()) for file in sorted(Path(folder).glob("*.json"))]
