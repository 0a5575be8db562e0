import linecache

import pytest
import torch

from lightning_gradwatch import GradWatch, NonFiniteError, reproduce
from tests.support.cases import CASES
from tests.support.runs import assert_identical, fit, random_state, state_of

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")
FAILING = [name for name, build in CASES.items() if build().kind == "nonfinite"]


def run(name, watch):
    case = CASES[name]()
    return fit(case.module, case.loader, watch, max_epochs=None, **case.trainer_kwargs)


@pytest.mark.parametrize("name", FAILING)
def test_the_origin_is_the_labelled_one_and_reproduces(name):
    case = CASES[name]()
    with pytest.raises(NonFiniteError) as caught:
        run(name, GradWatch())
    incident, origin = caught.value.incident, caught.value.incident.origin
    assert origin.phase == case.phase
    assert origin.layer == case.layer
    assert origin.op in (case.ops or {""})
    if case.phase != "optimizer":
        # Its step depends on dropout's random numbers, which differ between versions of torch.
        assert incident.step == case.step or (name == "attention_fully_masked" and torch.__version__ < "2.13")
        assert reproduce(incident.repro, case.module) == origin
    if case.phase in ("forward", "backward"):
        source = linecache.getline(origin.file, origin.line).strip()
        assert source.endswith("# culprit")
        assert source in incident.message


@pytest.mark.parametrize("name", [n for n in FAILING if not n.startswith(("adam", "sgd"))])
def test_a_skipping_run_is_the_same_with_and_without_the_replay(name):
    def outcome(explain):
        trainer = run(name, watch := GradWatch(on_nonfinite="skip", explain=explain, save_repro=explain))
        assert (watch.incidents[0].origin is not None) == explain
        return state_of(trainer), random_state(), trainer.precision_plugin.state_dict()

    assert_identical(outcome(True), outcome(False))


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        (
            "sqrt_zero_distance",
            [
                "the backward of sqrt gave inf, because its input was 0 (1 of 16 values, first at row 3).",
                "in layer 'distance' (PairDistance)",
                "steady",
                "Try: keep its input above 0",
                "(your training data)",
            ],
        ),
        ("sgd_diverges", ["had been climbing", "does not fit float32"]),
        ("blank_image_in_batch", ["batch['image'] held NaN", "row 13"]),
        ("ctc_input_too_short", ["It happened in batch 10", "row 6"]),
        ("adam_state_overflow", ["exp_avg_sq", "clip the gradients"]),
    ],
)
def test_the_message(name, phrases):
    with pytest.raises(NonFiniteError) as caught:
        run(name, GradWatch())
    assert [phrase for phrase in phrases if phrase not in str(caught.value)] == []


def test_most_messages_take_eight_lines_or_fewer():
    def lines(name):
        with pytest.raises(NonFiniteError) as caught:
            run(name, GradWatch())
        return len(str(caught.value).splitlines())

    lengths = sorted(map(lines, FAILING))
    assert lengths[len(lengths) * 3 // 4] <= 8
    assert lengths[-1] <= 10
