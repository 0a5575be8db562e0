"""The commands. Only ``inspect`` imports torch."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import TextIO

from lightning_gradwatch import run_command
from lightning_gradwatch.history.errors import HistoryError
from lightning_gradwatch.history.reader import HistoryReader
from lightning_gradwatch.history.wording import printable
from lightning_gradwatch.report.comparison import compare
from lightning_gradwatch.report.digest import Digest
from lightning_gradwatch.report.page import write_comparison, write_report
from lightning_gradwatch.report.terminal import as_json, as_text, comparison_as_json, comparison_as_text

UNREADABLE, FAILED = 1, 3
"""Exit codes. argparse has 2."""
_RUN = "history.db, its folder, or a folder above it (the newest run)"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.act(arguments) or 0)
    except (HistoryError, ImportError, OSError, ValueError) as error:
        _say(f"gradwatch: {printable(str(error))}", sys.stderr)
        return UNREADABLE


def _say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _fails(fail_on: str | None, run: Digest | run_command.Outcome) -> bool:
    return bool((fail_on and run.incidents) or (fail_on == "finding" and run.findings))


def _show(arguments: argparse.Namespace) -> int:
    history = HistoryReader.load(arguments.run)
    digest = Digest.of(history)
    _say((as_json if arguments.json else as_text)(digest, history.path))
    return FAILED * _fails(arguments.fail_on, digest)


def _report(arguments: argparse.Namespace) -> None:
    history = HistoryReader.load(arguments.run)
    _say(printable(f"Wrote the report of {history.path} to {write_report(history, arguments.output)}."))


def _compare(arguments: argparse.Namespace) -> None:
    a, b = HistoryReader.load(arguments.a), HistoryReader.load(arguments.b)
    difference = compare(a, b)
    _say((comparison_as_json if arguments.json else comparison_as_text)(a, b, difference))
    if arguments.output is not None:
        page = write_comparison(a, b, difference, arguments.output)
        _say(printable(f"Wrote the comparison to {page}."), sys.stderr if arguments.json else sys.stdout)


def _run(arguments: argparse.Namespace) -> int:
    """The command's own failure comes first. A gate that has seen no run must not pass."""
    if not (command := arguments.words[arguments.words[:1] == ["--"] :]):
        raise ValueError("`run` needs a command, as in: gradwatch run -- python train.py")
    code, outcomes = run_command.run(command, run_command.options_from(arguments.set))
    for line in [line for outcome in outcomes for line in outcome.lines] or [run_command.NO_TRAINER]:
        _say(f"gradwatch: {printable(line)}", sys.stderr)
    if code or not outcomes:
        return code or UNREADABLE * bool(arguments.fail_on)
    return FAILED * any(_fails(arguments.fail_on, outcome) for outcome in outcomes)


def _inspect(arguments: argparse.Namespace) -> None:
    inspection = import_module("lightning_gradwatch.measure.checkpoints.inspection")
    _say(inspection.report(arguments.checkpoint, arguments.against, arguments.json))


def _version() -> str:
    try:
        return version("lightning-gradwatch")
    except PackageNotFoundError:
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradwatch", description="Watch a training run, and read what it left.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="watch every Lightning Trainer in a script that is not edited")
    run.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="an argument of GradWatch")
    show = commands.add_parser("show", help="print the findings, the incidents and a table of the layers")
    show.add_argument("run", metavar="RUN", help=_RUN)
    report = commands.add_parser("report", help="write one HTML file that works offline")
    report.add_argument("run", metavar="RUN", help=_RUN)
    report.add_argument("-o", "--output", metavar="FILE", default="gradwatch-report.html", help="default: %(default)s")
    both = commands.add_parser("compare", help="say where two runs first part by more than their noise")
    both.add_argument("a", metavar="A", help=_RUN)
    both.add_argument("b", metavar="B", help=_RUN)
    both.add_argument("-o", "--output", metavar="FILE", help="also write one HTML file that shows both runs")
    inspect = commands.add_parser("inspect", help="name the tensors of a checkpoint that are non-finite, zero or huge")
    inspect.add_argument("checkpoint", metavar="CHECKPOINT", help="a file of torch.save, safetensors, or their folder")
    inspect.add_argument("--against", metavar="EARLIER", help="also say what has moved since this checkpoint")

    for command in (show, both, inspect):
        command.add_argument("--json", action="store_true", help="print JSON")
    for command in (run, show):
        words = f"exit with {FAILED} if there was one; `finding` includes incidents"
        command.add_argument("--fail-on", choices=("incident", "finding"), help=words)
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="as in: -- python train.py")
    for command, act in ((run, _run), (show, _show), (report, _report), (both, _compare), (inspect, _inspect)):
        command.set_defaults(act=act)
    return parser
