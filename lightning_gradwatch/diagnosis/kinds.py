"""The list of all findings.

A false alarm is worse than a miss, so each bound lies far from the healthy runs whose figures the docs give.
"""

from collections.abc import Iterator, Mapping
from importlib import import_module

from lightning_gradwatch.diagnosis.rule import Rule

# Each kind with its file. Findings are listed in this order, so a kind stands below all in its `caused_by` and
# `follows_from`.
_FILES = {
    "overflows_hide_nan": "symptoms.nonfinite",
    "nonfinite_in_validation": "symptoms.nonfinite",
    "resume_changed": "setup.resume_changed",
    "optimizer_never_steps": "setup.optimizer_never_steps",
    "gradients_not_cleared": "setup.gradients_not_cleared",
    "replicas_differ": "setup.replicas_differ",
    "schedule_misfit": "setup.schedule_misfit",
    "unregistered_parameters": "setup.unregistered_parameters",
    "squashed_twice": "setup.squashed_twice",
    "wrong_loss_input": "setup.wrong_loss_input",
    "loss_broadcasts": "setup.loss_broadcasts",
    "samples_mixed": "setup.samples_mixed",
    "target_leak": "setup.target_leak",
    "labels_masked": "setup.labels_masked",
    "wrong_mode": "setup.wrong_mode",
    "batches_repeat": "setup.batches_repeat",
    "batches_sorted": "setup.batches_sorted",
    "inputs_constant": "setup.inputs",
    "inputs_not_scaled": "setup.inputs",
    "validation_mismatch": "setup.validation_mismatch",
    "not_in_optimizer": "symptoms.not_in_optimizer",
    "spiking_samples": "symptoms.spiking_samples",
    "exploding_gradients": "symptoms.gradients",
    "update_too_large": "symptoms.updates",
    "activations_growing": "symptoms.growth",
    "attention_collapsed": "symptoms.growth",
    "overflow_ahead": "symptoms.float16",
    "dead_units": "symptoms.units",
    "saturated_units": "symptoms.units",
    "no_gradient": "symptoms.no_gradient",
    "vanishing_gradients": "symptoms.gradients",
    "update_too_small": "symptoms.updates",
    "loss_diverged": "symptoms.progress",
    "outputs_collapsed": "symptoms.collapse",
    "loss_stalled": "symptoms.progress",
}
SETUP_KINDS = [kind for kind, file in _FILES.items() if file.startswith("setup.")]


class _Rules(Mapping[str, type[Rule]]):
    """The rule of each kind. Its file is imported on first use, since those of the set-up import torch."""

    def __getitem__(self, kind: str) -> type[Rule]:
        members = vars(import_module(f"{__package__}.{_FILES[kind]}")).values()
        return next(each for each in members if isinstance(each, type) and getattr(each, "kind", None) == kind)

    def __contains__(self, kind: object) -> bool:
        return kind in _FILES

    def __iter__(self) -> Iterator[str]:
        return iter(_FILES)

    def __len__(self) -> int:
        return len(_FILES)


RULES = _Rules()


def symptom_rule(kind: str) -> type[Rule] | None:
    """``None`` for a kind that this version does not know, and for one of the set-up, whose rule would import torch."""
    return RULES[kind] if kind in RULES and kind not in SETUP_KINDS else None
