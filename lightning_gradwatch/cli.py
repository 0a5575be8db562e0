"""``gradwatch show``, ``gradwatch report`` and ``gradwatch compare``."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from lightning_gradwatch.history.errors import HistoryError
from lightning_gradwatch.history.reader import HistoryReader
from lightning_gradwatch.history.wording import printable
from lightning_gradwatch.report.comparison import compare
from lightning_gradwatch.report.digest import Digest
from lightning_gradwatch.report.page import write_report
from lightning_gradwatch.report.terminal import as_json, as_text, comparison_as_json, comparison_as_text


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        output = arguments.act(arguments)
        encoding = sys.stdout.encoding or "utf-8"
        print(output.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (HistoryError, ImportError, OSError, ValueError) as error:
        print(f"gradwatch: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


def _show(arguments: argparse.Namespace) -> str:
    history = HistoryReader.load(arguments.run)
    return (as_json if arguments.json else as_text)(Digest.of(history), history.path)


def _report(arguments: argparse.Namespace) -> str:
    history = HistoryReader.load(arguments.run)
    return printable(f"Wrote the report of {history.path} to {write_report(history, arguments.output)}.")


def _compare(arguments: argparse.Namespace) -> str:
    a, b = HistoryReader.load(arguments.a), HistoryReader.load(arguments.b)
    return (comparison_as_json if arguments.json else comparison_as_text)(a, b, compare(a, b))


def _version() -> str:
    try:
        return version("lightning-gradwatch")
    except PackageNotFoundError:
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradwatch", description="Read what GradWatch recorded of a run.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="print the findings, the incidents and a table of the layers")
    report = commands.add_parser("report", help="write one HTML file that works offline")
    both = commands.add_parser("compare", help="say where two runs first part by more than their noise")
    for command, act, runs in ((show, _show, ["run"]), (report, _report, ["run"]), (both, _compare, ["a", "b"])):
        command.set_defaults(act=act)
        for run in runs:
            command.add_argument(
                run, metavar=run.upper(), help="history.db, its folder, or a folder above it (the newest run)"
            )
    for command in (show, both):
        command.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument("-o", "--output", metavar="FILE", default="gradwatch-report.html", help="default: %(default)s")
    return parser
