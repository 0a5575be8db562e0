"""The line that ends a check before a long run."""

from collections.abc import Mapping, Sequence

from lightning_gradwatch.diagnosis.rules import RULES
from lightning_gradwatch.records.events import Finding


def dev_run_verdict(judged: Mapping[str, bool], findings: Sequence[Finding]) -> str:
    """``judged`` says for each topic of a check whether it could be judged."""
    found = [finding.kind for finding in findings]
    checked = [kind for kind in RULES if judged.get(kind) or kind in found]
    others = [*(kind for kind in RULES if kind in judged and kind not in checked), "anything that takes many steps"]
    return (
        f"GradWatch checked {', '.join(checked) or 'nothing'} and found {', '.join(found) or 'nothing'}. "
        f"It could not judge {' or '.join(filter(None, [', '.join(others[:-1]), others[-1]]))}."
    )
