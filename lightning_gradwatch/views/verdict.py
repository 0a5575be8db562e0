"""A run in one line."""

from collections.abc import Collection, Sequence

from lightning_gradwatch.records.events import Finding, Incident
from lightning_gradwatch.records.wording import counted


def verdict_of(findings: Sequence[Finding], incidents: Sequence[Incident], unchecked: Collection[str]) -> str:
    parts = list(map(kind_in_words, findings))
    if incidents:
        ended = f", and the run ended at step {incidents[-1].step}" if has_ended_badly(incidents) else ""
        parts.append(counted(len(incidents), "incident") + ended)
    verdict = f"Needs attention: {'; '.join(parts)}." if parts else "No findings and no incidents."
    if unchecked:
        verdict += f" {counted(len(unchecked), 'kind')} of finding could not be checked."
    return verdict


def has_ended_badly(incidents: Sequence[Incident]) -> bool:
    return any(incident.action in ("raised", "stopped") for incident in incidents[-1:])


def kind_in_words(finding: Finding) -> str:
    return finding.kind.replace("_", " ")
