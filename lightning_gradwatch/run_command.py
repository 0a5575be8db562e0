"""``gradwatch run``: starts a command in which every Lightning Trainer is watched, and sums up its runs."""

import ast
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lightning_gradwatch.diagnosis.kinds import RULES
from lightning_gradwatch.history import launch
from lightning_gradwatch.history.errors import HistoryError
from lightning_gradwatch.history.events import Finding, Incident, incident_from_json
from lightning_gradwatch.history.options import check_options
from lightning_gradwatch.history.reader import HistoryReader, finding_from_json
from lightning_gradwatch.report.digest import Digest
from lightning_gradwatch.report.verdict import verdict_of

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_LISTS, _TEXTS = ("sources", "log_stats", "ignore"), ("include", "exclude", "blocks", "dirpath")
NO_TRAINER = (
    "No Trainer ran, so nothing was watched. The command must call fit() on a Lightning Trainer, in a Python that has "
    "lightning-gradwatch installed."
)


class Outcome(NamedTuple):
    """How one run of the command went, and the lines that say so."""

    findings: list[Finding]
    incidents: list[Incident]
    lines: list[str]


def options_from(settings: Sequence[str]) -> dict[str, Any]:
    """Of texts such as ``on_nonfinite=skip``. Raises ``ValueError`` for one that ``GradWatch`` would refuse."""
    options = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, as in on_nonfinite=skip, but got {setting!r}.")
        options[name := name.strip().replace("-", "_")] = _value(name, text.strip())
    try:
        dirpath = check_options(options, (), list(RULES)).dirpath
    except TypeError as error:
        raise ValueError(str(error)) from None
    return options | ({"dirpath": os.path.abspath(dirpath)} if dirpath else {})  # the script may change its folder


def _value(name: str, text: str) -> Any:
    """As Python or YAML would spell it. A pattern or a path is taken as it stands, unless it is a list."""
    if name in _TEXTS and not (text.startswith("[") and text.endswith("]") and ("," in text or text[1] in "'\"")):
        return text
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    return value.replace(",", " ").split() if name in _LISTS and isinstance(value, str) else value


def run(command: Sequence[str], options: dict[str, Any]) -> tuple[int, list[Outcome]]:
    """The command's exit code, which is 128 plus the number of a signal that ended it, and each of its runs."""
    with tempfile.TemporaryDirectory(prefix="gradwatch-run-") as folder:
        variable = json.dumps({"folder": folder, "options": options})
        try:
            process = subprocess.Popen(command, env=os.environ | {launch.VARIABLE: variable}, close_fds=False)
        except OSError as error:
            raise ValueError(f"{command[0]!r} cannot be started: {error.strerror}.") from None
        with ExitStack() as undo:
            for number in filter(None, (getattr(signal, name, None) for name in _PASSED_ON)):
                undo.callback(signal.signal, number, signal.signal(number, lambda got, _: _pass_on(process, got)))
            code = process.wait()
        return 128 - code if code < 0 else code, list(_outcomes(launch.letters_in(folder)))


def _pass_on(process: subprocess.Popen[bytes], number: int) -> None:
    """A terminal sends its keys' signals to the command too, and a second Ctrl-C would cut its shutdown short."""
    if not (signal.Signals(number).name in ("SIGINT", "SIGQUIT") and _is_in_the_foreground()):
        process.send_signal(number)


def _is_in_the_foreground() -> bool:
    if os.name == "nt":
        return True
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _outcomes(letters: list[dict[str, Any]]) -> Iterator[Outcome]:
    leading = {letter["run"] or at: letter for at, letter in enumerate(letters) if letter["leads"]}
    if letters and not leading:
        yield Outcome([], [], ["The run was watched. Its verdict and its history are with rank zero."])
    for letter in leading.values():
        if letter["file"] is not None:
            with suppress(HistoryError):  # the script may have removed its logs
                history = HistoryReader(Path(letter["file"]), letter["run"])
                digest = Digest.of(history)
                yield Outcome(digest.findings, digest.incidents, [*digest.story, f"The history is {history.path}"])
                continue
        findings, incidents = map(finding_from_json, letter["findings"]), map(incident_from_json, letter["incidents"])
        outcome = Outcome(list(findings), list(incidents), [])
        yield outcome._replace(lines=[*verdict_of(outcome.findings, outcome.incidents), "The run left no history."])
