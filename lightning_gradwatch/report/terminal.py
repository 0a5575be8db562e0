"""A run as text for a terminal, and as JSON for scripts."""

import json
import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from lightning_gradwatch.records.events import incident_to_json
from lightning_gradwatch.records.grid import without_common_prefix
from lightning_gradwatch.records.wording import printable
from lightning_gradwatch.report.digest import Digest, cell

_MOST_INCIDENTS = 5
_WIDTH = 100
_HEADINGS = {"weight_update_ratio": "update", "act_dead": "dead", "act_saturated": "saturated"}


def as_text(digest: Digest, file: Path | None) -> str:
    lines = [f"{file}: {digest.extent}", "", digest.verdict]
    for finding in digest.findings:
        lines += [
            "",
            f"[{finding.kind}]",
            *textwrap.wrap(finding.message, _WIDTH, initial_indent="  ", subsequent_indent="  "),
        ]
    left_out = len(digest.incidents) - _MOST_INCIDENTS
    for at, incident in enumerate(digest.incidents):
        if at < _MOST_INCIDENTS - 1 or at == len(digest.incidents) - 1:
            lines += [
                "",
                f"[{incident.kind}, {incident.action}]",
                *(f"  {line}" for line in incident.message.split("\n")),
            ]
        elif at == _MOST_INCIDENTS - 1:
            lines += ["", f"({left_out:,} more between these; --json has all)"]
    if digest.columns:
        lines += ["", *_table(digest)]
    return "\n".join(printable(line).rstrip() for line in lines)


def as_json(digest: Digest, file: Path | None) -> str:
    """Strict JSON, which has no NaN: non-finite values are the strings ``"nan"``, ``"inf"`` and ``"-inf"``."""
    layers = [
        {
            "name": line.name,
            "type": line.type,
            "latest": {stat: value if math.isfinite(value) else str(value) for stat, value in line.latest.items()},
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
        "layers": layers,
    }
    return json.dumps(content, indent=2, allow_nan=False)


def _table(digest: Digest) -> Iterator[str]:
    shown = [line for line in digest.layers if line.latest]
    prefix, names = without_common_prefix([line.name for line in shown])
    table = [
        [f"layer {prefix}*" if prefix else "layer", "type", *(_HEADINGS.get(c, c) for c in digest.columns), "trend", ""]
    ]
    for name, line in zip(names, shown, strict=True):
        values = (cell(line.latest.get(stat)) for stat in digest.columns)
        table.append([printable(name), line.type, *values, digest.trend_of(line), " ".join(line.findings)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    numeric = range(2, 2 + len(digest.columns))
    for row in table:
        yield "  ".join(
            text.rjust(widths[at]) if at in numeric else text.ljust(widths[at]) for at, text in enumerate(row)
        )
    yield ""
    yield "Values are the last measured. The trend is that of a row's first value, on a log scale; ! is non-finite."
