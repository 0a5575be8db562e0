"""Observed tensors, attention logits and the extra pass, on two processes over loopback."""

import pytest
import torch

from tests.measure.two_ranks import Model, sequences
from tests.support.ranks import run_on_loopback, torchrun
from tests.support.runs import Regressor, assert_identical, watched

pytestmark = [pytest.mark.heavy, pytest.mark.xdist_group("two ranks")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    run_on_loopback(folder, *torchrun(), "-m", "tests.measure.two_ranks")
    return lambda scenario: [torch.load(folder / f"{scenario}.{rank}.pt", weights_only=False) for rank in (0, 1)]


def first_values(history, stat):
    return dict(zip(history[stat].layers, history[stat].values[0], strict=True))


def test_the_numbers_are_those_of_the_global_batch(results):
    found, whole = results("ddp")[0], watched(Regressor(Model()), sequences()).history
    assert found["warnings"] == []
    for stat in ("act_std", "act_grad_l2", "attn_logit_max"):
        expected = first_values(whole, stat) | ({"alone": 0} if stat == "act_std" else {})
        assert first_values(found["history"], stat) == pytest.approx(expected, rel=1e-4)


def test_a_compiled_run_is_the_same_with_the_extra_pass(results):
    for found in results("compiled"):
        assert_identical(found["watched"], found["plain"])
        assert found["warnings"] == []
        assert found["history"]["act_grad_l2"].present.all()
        assert found["history"]["attn_logit_max"].layers == ["net.encoder.self_attn"]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs CUDA there")
def test_a_sharded_model_has_no_extra_pass_and_says_so(results):
    found = results("sharded")[0]
    (warning,) = found["warnings"]
    assert "a sharded model cannot have an extra pass" in warning
    assert "sharded" in found["history"].unchecked["dead_units"]
    assert found["history"]["attn_logit_max"].layers == ["net.0.encoder.self_attn"]
