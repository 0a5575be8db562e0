"""Every sentence of a message must be true of its run, beyond naming the right place."""

import math
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradwatch import GradWatch, NonFiniteError
from lightning_gradwatch.diagnosis.diagnoser import Diagnoser
from lightning_gradwatch.diagnosis.kinds import RULES
from tests.guard.test_hints import linear, rows
from tests.support.misleading_cases import CASES
from tests.support.runs import Regressor, data, fit, scaler

# What the message says, what it must not say, and the guilty samples.
ANSWERS = {
    "box_corner_wraps": (["comes from batch['boxes']", "Try: look at batch['boxes']"], ["softmax"], (37,)),
    "no_item_masked": (["every target was ignore_index (0)"], ["ran from"], ()),
    "mask_minimum_in_bf16": (["torch.finfo(torch.bfloat16).min"], [], ()),
    "activations_outgrow_fp16": (
        ["passes in float32", "come close to that limit", "Try: use bfloat16"],
        ["one bad batch", "guilty", "learning rate"],
        (),
    ),
}


def watch_of(module, loader, **settings):
    watch = GradWatch()
    with suppress(NonFiniteError), warnings.catch_warnings(record=True) as watch.warned:
        warnings.simplefilter("always")
        fit(module, loader, watch, **settings)
    assert not [str(each.message) for each in watch.warned if "GradWatch could not" in str(each.message)]
    return watch


def run(name, fixed=False):
    case = CASES[name](fixed)
    return case, watch_of(case.module, case.loader, **{"max_epochs": None} | case.trainer_kwargs)


def check(incident, said, unsaid=()):
    prose = "\n".join(line for line in incident.message.splitlines() if not line.startswith(" "))  # not quoted code
    assert [words for words in said if words not in prose] == [], prose
    assert [words for words in unsaid if words in prose] == [], prose


@pytest.mark.parametrize("name", ANSWERS)
def test_the_answer_to_a_misleading_failure(name):
    (case, watch), (said, unsaid, samples) = run(name), ANSWERS[name]
    (incident,) = watch.incidents
    assert (incident.origin.op in case.ops, incident.origin.layer, incident.samples) == (True, case.layer, samples)
    check(incident, said, unsaid)
    assert run(name, fixed=True)[1].incidents == []


def test_a_run_that_diverged_from_the_start_is_offered_nothing_to_go_back_to():
    diagnoser = Diagnoser([RULES["loss_diverged"]])  # alone, since the advice of a cause would replace its own
    diagnoser.catch_up(run("line_fit_diverges")[1].history)
    diagnoser.finish()
    assert [finding.message.partition("Try: ")[2] for finding in diagnoser.findings] == [
        "start again with a tenth of the learning rate."
    ]
    assert run("line_fit_diverges", fixed=True)[1].findings == []


def after_a_while(term):
    """A loss that gets this term at step 40, once the gradient norm is known to be steady."""

    class Late(Regressor):
        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            return F.mse_loss(output, batch[1]) + (term(output, batch[1]).mean() if batch_idx == 40 else 0)

    torch.manual_seed(0)
    return Late(nn.Linear(6, 3))


TERMS = {
    "a function's own arguments": (
        lambda h, y: F.kl_div(h.log_softmax(1), -y, reduction="none"),
        ["kl_div gave NaN", "its input ran from", "its target ran from -1."],
        [],
    ),
    "a divisor from the batch": (
        lambda h, y: h / (y - y),
        ["its divisor was 0", "That divisor comes from batch[1], through no weight"],
        [],
    ),
    "a base from the model": (
        lambda h, y: h**0.5,
        ["its exponent was 0.5", "That base depends on the model's"],
        ["mend"],
    ),
    "a random draw": (
        lambda h, y: h + torch.rand_like(h).round().log(),
        ["That input comes from a random draw."],
        ["one bad batch", "guilty"],
    ),
    "a function that divides": (
        lambda h, y: F.normalize(h * 0, eps=0),
        ["normalize gave NaN", "That input depends on the model's weights"],
        ["divisor"],
    ),
    "a number that the batch has no part in": (lambda h, y: h / False, ["its divisor was 0"], ["one bad batch"]),
    "a constant NaN": (lambda h, y: h * math.nan, ["it was given the constant NaN"], ["mask"]),
    "a function of any number of tensors": (
        lambda h, y: torch.einsum("bi,bj->ij", h * 1e30, y * 1e30),
        ["its argument 2 ran from", "its argument 3 ran from"],
        [],
    ),
    "an array": (
        lambda h, y: h * torch.as_tensor(np.array([1, math.nan, 1], "float32")),
        ["NaN entered torch through as_tensor", "np.errstate"],
        ["constant"],
    ),
}


@pytest.mark.parametrize("name", TERMS)
def test_the_operand_is_named_with_where_it_came_from(name):
    term, said, unsaid = TERMS[name]
    check(watch_of(after_a_while(term), rows(400)()).incidents[0], said, unsaid)


def test_a_last_batch_of_one_is_not_its_samples_fault():
    (incident,) = watch_of(linear(loss=lambda h, y: F.mse_loss(h, y) + h.std(0).mean()), rows(401)()).incidents
    check(incident, ["over a single value", "drop_last=True"], ["one bad batch"])
    assert incident.samples == ()


def test_a_lone_sample_whose_own_values_are_at_fault_is_named():
    loader = rows(401)()
    loader.dataset.tensors[1][400] = -1
    assert watch_of(linear(loss=lambda h, y: F.mse_loss(h, y.log())), loader).incidents[0].samples == (400,)


@pytest.mark.parametrize("settings", [lambda: {"plugins": scaler()}, lambda: {"precision": "16-true"}])
@pytest.mark.parametrize("fails_anyway", [False, True])
def test_16_bits_are_blamed_only_if_the_step_passes_in_float32(settings, fails_anyway):
    def loss(h, y):
        large = (h * 300 + 400).square()
        return (large.float() * 1e-6 - 9 * fails_anyway).sqrt().mean()

    (incident,) = watch_of(linear(loss=loss), data(), **settings()).incidents
    assert "does not fit float16" in incident.message
    assert ("passes in float32" in incident.message, "use bfloat16" in incident.message) == (not fails_anyway,) * 2


def test_an_output_that_fails_for_most_samples_is_the_models_fault():
    (incident,) = watch_of(linear(loss=lambda h, y: h[:, 0].log().mean()), rows()()).incidents
    check(incident, ["depends on the model's weights", "The batch held samples 0 to 7"], ["guilty"])


@pytest.mark.parametrize("is_wild", [False, True])
def test_a_sample_is_blamed_for_the_models_output_only_if_that_stands_out(is_wild):
    """A predicted width that is seldom negative goes under a root, as in the first YOLO."""
    module, loader = (
        linear(loss=lambda h, y: F.mse_loss((h + 1.9).sqrt(), y)),
        rows(4000, **{"x": 99} if is_wild else {})(),
    )
    (incident,) = watch_of(module, loader).incidents
    assert (incident.step > 1, incident.origin.op) == (True, "sqrt")
    assert (incident.samples, "one bad batch" in incident.message) == (((20,), True) if is_wild else ((), False))


def test_the_graph_with_an_isolated_node_is_named():
    class Convolving(Regressor):
        def training_step(self, batch, batch_idx):
            sources, targets = batch["edges"]
            degrees = torch.zeros(len(batch["x"])).index_add(0, targets, torch.ones(len(targets)))
            sums = torch.zeros(len(batch["x"]), 3).index_add(0, targets, self(batch["x"])[sources])
            return (sums / degrees[:, None]).square().mean()

    def joined(graphs):
        return {
            "x": torch.randn(3 * len(graphs), 6),
            "edges": torch.cat([e + 3 * at for at, e in enumerate(graphs)], 1),
        }

    graphs = [torch.tensor([[0, 1, 2], [1, 0 if at == 21 else 2, 0]]) for at in range(32)]
    (incident,) = watch_of(Convolving(nn.Linear(6, 3)), DataLoader(graphs, 8, collate_fn=joined)).incidents
    check(incident, ["That divisor comes from batch['edges']"])
    assert incident.samples == (21,)


def test_a_lone_infinity_is_not_called_a_mask():
    module = Regressor(loss=lambda output, target: (output - target).square().mean() + torch.tensor(float("inf")))
    with pytest.raises(NonFiniteError, match="add gave inf") as caught:
        fit(module, data(), GradWatch())
    assert "mask" not in caught.value.incident.message.partition("\n  ")[0]
    assert "masked_fill" not in caught.value.incident.message
