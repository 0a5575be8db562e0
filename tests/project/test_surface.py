"""Programs are written against these names, arguments and defaults. They may grow, and never change."""

import dataclasses
import inspect

import pytest

import lightning_gradwatch as package
from lightning_gradwatch import plot
from lightning_gradwatch.history.stats import STATS

SHARED = (
    "sources=('grad', 'weight', 'act', 'act_grad'), log_stats=('grad_l2', 'grad_inf', 'act_l2', 'act_inf'), "
    "histograms=False, include=None, exclude=None, blocks=None, on_nonfinite='raise', max_skips=10, "
    "spike_threshold=None, explain=True, save_repro=True, diagnose=True, ignore=(), log_figures=True, dirpath=None, "
    "rollback=False, extra_pass=None, notify=None"
)
FILTER = "*, include=None, exclude=None"
SIGNATURES = {
    package.GradWatch: f"*, every_n_steps=None, {SHARED}",
    package.watch_loop: f"module, optimizer, logger=None, scaler=None, *, every_n_steps=50, {SHARED}",
    package.watch_trainer: f"trainer, *, every_n_steps=None, {SHARED}",
    package.assert_trains: f"module, data, *, frozen=(), every_n_steps=None, {SHARED}",
    package.TensorCapture: "steps, *, grad=True, include=None, exclude=None, stash_value=None",
    package.track: "module, grad=True, include=None, exclude=None, stash_value=None",
    package.Rollback: "every_n_steps=100, max_times=3, lr_factor=0.5",
    package.Stash: "name, type, grad, value",
    package.Norms: "l2, inf",
    package.GradNorms: "blocks=None, **kwargs",
    package.grad_norms: "module, blocks=None",
    package.find_nonfinite: "module",
    package.find_origin: "compute_loss, module",
    package.reproduce: "path, module, compute_loss=None",
    package.observe: "name, tensor",
    package.loss_terms: "**terms",
    package.Spike: "*, step, loss, usual_loss, grad_l2, usual_grad_l2, layers, samples",
    plot.terms: "history",
    package.compare: "a, b",
    package.Difference: "*, step, stat, layers, message",
    package.diagnose: "history",
    package.write_report: "history, path",
    package.History.load: "path",
    package.Incident: "*, step, epoch, batch_idx, rank, kind, action, layers, origin, repro, message, samples=()",
    package.Origin: "*, phase, op, layer, file, line, reason",
    package.Finding: "*, kind, layers, step, message, file=None, line=None, samples=()",
    plot.flow: f"history, stat='grad_l2', kind='heatmap', by='step', {FILTER}",
    plot.stats: f"history, source='act', smooth=0.0, {FILTER}",
    plot.distributions: f"history, source='act', {FILTER}",
    plot.near_zero: f"history, source='act', {FILTER}",
    plot.blocks: f"history, stat='grad_l2', {FILTER}",
    plot.compare: f"a, b, {FILTER}",
    plot.curves: "history",
    plot.updates: f"history, {FILTER}",
    plot.overview: f"history, {FILTER}",
}


def test_the_public_names():
    assert " ".join(package.__all__) == (
        "Difference Finding GradNorms GradWatch GradWatchWarning History HistoryError Incident NonFiniteError Norms "
        "Origin Rollback Spike Stash TensorCapture Tracker assert_trains compare diagnose find_nonfinite find_origin "
        "grad_norms loss_terms observe plot reproduce track watch_loop watch_trainer write_report"
    )
    assert all(getattr(package, name).__doc__ for name in package.__all__)
    assert issubclass(package.NonFiniteError, RuntimeError)
    assert all(
        dataclasses.is_dataclass(c) and c.__dataclass_params__.frozen for c in (package.Incident, package.Origin)
    )
    assert package.GradWatch().state_key == package.GradWatch(max_skips=1).state_key == "GradWatch"


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_the_signatures(function):
    signature = inspect.signature(function.__init__ if function is package.GradNorms else function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    assert str(inspect.Signature(parameters)) == f"({SIGNATURES[function]})"


def test_the_statistics():
    measures = ("l2", "inf", "rms", "mean", "std", "abs_mean", "near_zero")
    regular = {f"{source}_{measure}" for source in ("grad", "weight", "act", "act_grad") for measure in measures}
    assert set(STATS) == regular | {
        "grad_l2_peak",
        "weight_update_ratio",
        *("term_value", "term_grad_l2", "term_cosine"),
        "act_dead",
        "act_saturated",
        "attn_logit_max",
    }
