"""A run as text for a terminal, and as JSON for scripts."""

import json
import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from lightning_gradwatch.history.events import failing_samples, incident_to_json
from lightning_gradwatch.history.reader import HistoryReader
from lightning_gradwatch.history.stats import TERM_STATS, shown_name
from lightning_gradwatch.history.wording import printable, shortened
from lightning_gradwatch.report.comparison import ALIKE, Difference, left_out
from lightning_gradwatch.report.digest import Digest, cell, extent_of
from lightning_gradwatch.report.trouble import Trouble

_MOST_INCIDENTS = 5
_WIDTH = 100
_LONGEST_NAME, _LONGEST_TYPE = 48, 20
_HEADINGS = {
    "weight_update_ratio": "update",
    "act_dead": "dead",
    "act_saturated": "saturated",
    "attn_logit_max": "logit",
}


def as_text(digest: Digest, file: Path | None) -> str:
    lines = [f"{file}: {digest.extent}", ""]
    lines += [line for sentence in digest.story for line in textwrap.wrap(sentence, _WIDTH, subsequent_indent="  ")]
    lines += textwrap.wrap(digest.samples or "", _WIDTH)
    for finding in digest.findings:
        lines += ["", f"[{finding.kind}]", *_indented(finding.message)]
    unlisted = len(digest.incidents) - _MOST_INCIDENTS
    for at, incident in enumerate(digest.incidents):
        if at < _MOST_INCIDENTS - 1 or at == len(digest.incidents) - 1:
            lines += [
                "",
                f"[{incident.kind}, {incident.action}]",
                *(f"  {line}" for line in incident.message.split("\n")),
            ]
        elif at == _MOST_INCIDENTS - 1:
            lines += ["", f"({unlisted:,} more between these; --json has all)"]
    lines += _trouble(digest.trouble)
    if digest.columns:
        lines += ["", *_table(digest)]
    if digest.unchecked:
        lines += ["", "[not checked]", *(line for text in digest.unchecked_by_reason for line in _indented(text))]
    return "\n".join(printable(line).rstrip() for line in lines)


def as_json(digest: Digest, file: Path | None) -> str:
    """Strict JSON, which has no NaN: non-finite values are the strings ``"nan"``, ``"inf"`` and ``"-inf"``."""
    layers = [
        {
            "name": line.name,
            "type": line.type,
            "latest": {stat: _strict(value) for stat, value in line.latest.items()},
        }
        for line in digest.layers
    ]
    content = {
        "path": file and str(file),
        "verdict": digest.verdict,
        "measured_steps": len(digest.steps),
        "last_step": max(digest.steps, default=None),
        "findings": [asdict(finding) for finding in digest.findings],
        "incidents": [incident_to_json(incident) for incident in digest.incidents],
        "unchecked": digest.unchecked,
        "samples": [{"sample": sample, "times": n} for sample, n in failing_samples(digest.incidents).most_common()],
        "spikes": [asdict(spike) for spike in digest.trouble.spikes],
        "terms": {
            term.name: dict(zip(TERM_STATS, map(_strict, term.values), strict=True)) for term in digest.trouble.terms
        },
        "clipped_share": {name: overall for name, (overall, _) in digest.trouble.clipped.items()},
        "layers": layers,
    }
    return json.dumps(content, indent=2, allow_nan=False)


def comparison_as_text(a: HistoryReader, b: HistoryReader, difference: Difference | None) -> str:
    lines = [f"{which:6} {run.path}: {extent_of(run)}" for which, run in (("first", a), ("second", b))]
    lines += [
        "",
        *(line for text in (difference or ALIKE, *left_out(a, b)) for line in textwrap.wrap(str(text), _WIDTH)),
    ]
    return "\n".join(map(printable, lines))


def comparison_as_json(a: HistoryReader, b: HistoryReader, difference: Difference | None) -> str:
    return json.dumps({"paths": [str(a.path), str(b.path)], "difference": difference and asdict(difference)}, indent=2)


def _strict(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else str(value)


def _trouble(trouble: Trouble) -> Iterator[str]:
    if trouble.spikes:
        yield from ("", "[spikes]")
        yield from (line for text in (trouble.spike_count, *trouble.spike_lines) for line in _indented(text))
    if trouble.terms:
        yield from ("", "[loss terms, lately]")
        rows = [("term", "value", "gradient norm", "cosine with the sum's")]
        rows += [(shortened(printable(term.name), _LONGEST_NAME), *map(cell, term.values)) for term in trouble.terms]  # type: ignore[misc]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for name, *numbers in rows:
            yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])])
    if trouble.clipped:
        yield from ("", "[clipping]", *(line for text in trouble.clipping for line in _indented(text)))


def _indented(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="  ")


def _table(digest: Digest) -> Iterator[str]:
    shown = [line for line in digest.layers if line.latest]
    columns = [
        (str.ljust, "layer", [shortened(printable(shown_name(line.name)), _LONGEST_NAME) for line in shown]),
        (str.ljust, "type", [shortened(printable(line.type), _LONGEST_TYPE) for line in shown]),
    ]
    for stat in digest.columns:
        columns.append((str.rjust, _HEADINGS.get(stat, stat), [cell(line.latest.get(stat)) for line in shown]))
        if stat in digest.trended:
            columns.append((str.ljust, "its trend", [line.trends.get(stat, "") for line in shown]))
    columns.append((str.ljust, "", [" ".join(line.findings) for line in shown]))
    padded = []
    for pad, heading, texts in columns:
        width = max(map(len, [heading, *texts]))
        padded.append([pad(text, width) for text in (heading, *texts)])
    yield from map("  ".join, zip(*padded, strict=True))
    yield ""
    yield "Values are the last measured. A trend shows medians over the run, on a log scale; ! is non-finite."
