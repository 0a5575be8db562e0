"""Two processes on gloo over loopback, against one process in float64 on the global batch."""

import linecache
import math

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_gradwatch.history.reader import read_rows
from tests.integrations.distributed_run import Net, WithGain
from tests.support.ranks import run_on_loopback, torchrun
from tests.support.reference import Reference, statistics, total_norm
from tests.support.runs import assert_identical, data, fit

TORCH = ["ddp", "fsdp", "fsdp-no-shard", "fsdp2", "tensor-parallel", "sequence-parallel"]
if torch.__version__ < "2.7":  # FSDP2 needs CUDA there, and sequence-parallel weights drift from the reference
    TORCH = [name for name in TORCH if name not in ("fsdp2", "sequence-parallel")]
ZERO = ["zero-0", "zero-1", "zero-2", "zero-3", "zero-2-offload", "zero-3-offload"]
ALL = [*TORCH, *(pytest.param(name, marks=pytest.mark.heavy) for name in ZERO)]
pytestmark = pytest.mark.xdist_group("distributed")


def launch(folder, *arguments):
    launcher = [] if arguments == ("spawn",) else torchrun()
    run_on_loopback(folder, *launcher, "-m", "tests.integrations.distributed_run", *arguments)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Starting processes is the slow part, so one launch runs many scenarios."""
    folder = tmp_path_factory.mktemp("distributed")

    def of(scenario):
        if not (folder / f"{scenario}.0.pt").exists():
            if (
                folder / (failed := scenario.partition("-")[0] if scenario[:4] in ("zero", "spaw") else "torch")
            ).exists():
                pytest.fail("its launch has already failed")
            (folder / failed).touch()
            launch(folder, *{"zero": ZERO, "spawn": ["spawn"], "torch": TORCH}[failed])
        return [torch.load(file, "cpu", weights_only=False) for file in sorted(folder.glob(f"{scenario}.?.pt"))]

    of.folder = folder
    return of


def reference_run(steps=3, **settings):
    fit(Net(), data(steps), reference := Reference(), precision="64-true", **settings)
    return reference


class FirstSteps:
    """A history without the steps from the bad one on."""

    def __init__(self, history, count):
        self.history, self.count = history, count

    def __getitem__(self, stat):
        series = self.history[stat]
        series.present[self.count :] = False
        return series


@pytest.mark.parametrize("name", ALL)
def test_the_numbers_are_those_of_the_whole_model_on_the_global_batch(results, name):
    first, second = results(name)
    reference = reference_run()
    reference.check(FirstSteps(first["history"], 3))
    ratios = first["history"]["weight_update_ratio"].values[0]
    sizes = [[statistics(tensors)["l2"] for tensors in reference.seen[s][0].values()] for s in ("grad", "weight")]
    assert ratios == pytest.approx([0.1 * gradient / weight for gradient, weight in zip(*sizes, strict=True)], rel=1e-4)
    dead = (reference.seen["act"][0]["net.1"][0] == 0).all(0).double().mean().item()
    assert first["history"]["act_dead"].values[0] == pytest.approx([dead])
    assert first["metrics"] == second["metrics"]
    table = pd.read_csv(results.folder / f"{name}-logs/lightning_logs/version_0/metrics.csv")
    assert table.step.tolist() == list(range(5))
    assert table["gradwatch/grad_l2"][0] == pytest.approx(total_norm(reference.seen["grad"][0]), rel=1e-5)
    if not name.startswith("zero"):
        assert [norms.l2 for norms in first["grad_norms"].values()] == pytest.approx(
            first["history"]["grad_l2"].values[-1]
        )


def test_the_loss_is_that_of_the_global_batch(results):
    loss = Net().training_step(data(1).dataset[0], 0).item()
    assert results("ddp")[0]["history"].curves["loss"].values[0] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("name", ALL)
def test_one_ranks_bad_batch_is_skipped_by_both(results, name):
    first, second = results(name)
    (incident,) = first["incidents"]
    assert second["incidents"] == [incident]
    assert (incident.step, incident.action, incident.rank) == (3, "skipped", 0 if name.endswith("-parallel") else 1)
    for rank in (first, second):
        assert_identical(rank["states"][3], rank["states"][2])
        assert all(tensor.isfinite().all() for tensor in rank["states"][4])
        assert not all(map(torch.equal, rank["states"][4], rank["states"][3]))
    assert (first["warnings"][:1], second["warnings"]) == ([incident.message], [])
    if not name.startswith("zero"):
        assert (incident.origin.phase, incident.repro.name) == ("input", "step_3")
    else:
        assert incident.origin is None
        assert "cannot be replayed" in incident.message


@pytest.mark.parametrize("name", ALL)
def test_with_accumulation(results, name):
    for rank in results(f"{name}-accumulating"):
        assert [(incident.step, incident.batch_idx) for incident in rank["incidents"]] == [(1, 3)]
        assert_identical(rank["states"][3], rank["states"][1])
        assert math.isfinite(rank["history"]["grad_l2"].values[2].sum())
    # Lightning and DeepSpeed each divide the loss by the number of batches.
    factor = 0.5 if name.startswith("zero") else 1
    expected = [
        statistics(t)["l2"] * factor for t in reference_run(2, accumulate_grad_batches=2).seen["grad"][0].values()
    ]
    assert rank["history"]["grad_l2"].values[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", [name for name in ("ddp", "fsdp", "fsdp2", "tensor-parallel") if name in TORCH])
def test_all_ranks_go_back_together_and_leave_a_dropped_step_out_of_their_means(results, name):
    first, second = results(f"{name}-rollback")
    assert first["incidents"] == second["incidents"]
    assert [(incident.step, incident.action) for incident in first["incidents"]] == [(6, "skipped"), (9, "rolled_back")]
    mean = np.mean(first["losses"] + second["losses"])
    for rank in (first, second):
        assert_identical(rank["states"][9], rank["states"][3])
        assert all(tensor.isfinite().all() for tensor in rank["states"][11])
        assert [rank["metrics"][key] for key in ("loss", "error", "gradwatch/lr_factor")] == pytest.approx(
            [mean, mean, 0.5]
        )


def test_the_rank_whose_derivative_failed_is_found_by_replay(results):
    first, second = results("derivative")
    incident = first["error"]
    assert second["error"] == incident
    assert (incident.step, incident.rank, incident.origin.op, incident.origin.phase) == (2, 1, "sqrt", "backward")
    assert linecache.getline(incident.origin.file, incident.origin.line).endswith("# culprit\n")
    assert "rank 1" in incident.message


def test_the_roots_activation_is_its_output_and_not_the_loss(results):
    fit(WithGain(), data(2), reference := Reference(), precision="64-true")
    reference.check(results("root")[0]["history"])


def test_a_step_with_a_collective_is_replayed_by_all_ranks(results):
    assert [rank["error"].origin.phase for rank in results("gathering")] == ["input", "input"]


def test_a_nan_that_a_collective_spread_is_traced_to_its_rank(results):
    first, second = (rank["error"] for rank in results("centred"))
    assert first == second
    assert (first.step, first.rank, first.origin.op) == (3, 1, "div")


@pytest.mark.parametrize("name", [name for name in ("fsdp", "fsdp2") if name in TORCH])
def test_a_sharded_model_is_replayed_by_all_ranks_without_a_trace(results, name):
    for explained, plain in zip(results(f"{name}-True"), results(f"{name}-False"), strict=True):
        (incident,) = explained["incidents"]
        assert (incident.step, incident.rank, incident.origin.op) == (2, 1, "sqrt")
        assert linecache.getline(incident.origin.file, incident.origin.line).endswith("# culprit\n")
        assert_identical(explained["states"], plain["states"])


@pytest.mark.parametrize("name", [name for name in ("fsdp", "fsdp2") if name in TORCH])
def test_a_rank_that_fails_in_the_replay_hangs_nobody_and_corrupts_nothing(results, name):
    for failing, plain in zip(results(f"{name}-failing"), results(f"{name}-False"), strict=True):
        (incident,) = failing.get("incidents") or [failing["error"]]
        assert "the replay itself raised MemoryError: no room" in incident.message
        assert ("FSDP cannot go on" in incident.message) == (incident.action == "raised")
        assert_identical(failing["states"], plain["states"][: 2 if incident.action == "raised" else None])


def test_the_samples_of_all_ranks_are_named(results):
    first, second = (rank["incidents"] for rank in results("shuffled"))
    assert first == second
    assert sorted(index for incident in first for index in incident.samples) == [7, 7, 33, 33, 34, 34]


def test_a_rank_whose_step_raises_explains_it_alone(results):
    first, second = results("sampling")
    (incident,) = second["incidents"]
    assert (incident.rank, incident.action, incident.origin.phase) == (1, "raised", "input")
    assert (first["notes"], second["notes"]) == ([], [incident.message])


def test_all_ranks_stop_together(results):
    assert [rank["steps"] for rank in results("stop")] == [3, 3]


def test_ranks_that_run_different_layers(results):
    assert {"branches.0", "branches.1"} <= set(results("branching")[0]["layers"])


def test_a_failure_of_ours_on_one_rank_neither_hangs_nor_blinds_the_guard(results):
    first, second = results("one-rank-fails")
    assert first["error"].step == second["error"].step == 3
    assert "GradWatch could not measure a step (ZeroDivisionError" in second["warnings"][0]


@pytest.mark.parametrize("depth", [0, 12])
def test_one_collective_and_read_on_a_plain_step_and_two_on_a_measured_one(results, depth):
    for rank in results("budget"):
        assert rank[depth]["collectives"] == [3, 1, 2, 1, 1]  # the first settles the size
        assert rank[depth]["reads"][1:] == [1, 2, 1, 1]


def test_ranks_with_different_units(results):
    history = results("widths")[0]["history"]
    dead = history["act_dead"]
    assert dead.values[0, dead.layers.index("relu")] == pytest.approx((1 + 2 + 3) / (3 + 4 + 5))
    (row,) = read_rows(history, histograms=["act"])
    counts = row.histograms["act"][[layer.name for layer in row.layers].index("relu")]
    assert counts.sum() == 4 * (3 + 4 + 5)


def test_bins_that_are_added_up_on_the_way_give_what_gathered_ones_do(results):
    gathered, added = (results(name)[0]["history"] for name in ("widths", "added-up"))
    pd.testing.assert_frame_equal(added.to_frame(), gathered.to_frame())
    (first,), (second,) = (read_rows(history, histograms=["act", "grad"]) for history in (gathered, added))
    torch.testing.assert_close(first.histograms, second.histograms)


def test_state_that_one_rank_spoiled_ends_the_run_on_both_without_a_checkpoint(results):
    first, second = results("spoiled-state")
    assert first["error"] == second["error"]
    assert (first["error"].step, first["error"].layers) == (2, ("net.0",))
    assert "The checkpoint was not written" in first["warnings"][-1]
    assert not list(results.folder.glob("rescued/*"))


def test_an_update_that_one_rank_gathered_bad_gradients_for_is_dropped_on_both(results):
    first, second = (rank["states"] for rank in results("gathers"))
    assert_identical(first, second)
    assert_identical(first[3], first[1])
    assert not torch.equal(first[5]["model"]["net.0.weight"], first[3]["model"]["net.0.weight"])


def test_buffers_that_one_rank_put_back_before_validation_are_known_to_both(results):
    first, second = results("validated")
    assert first["incidents"] == second["incidents"]
    assert ["running_mean" in incident.message for incident in first["incidents"]] == [True]


def test_the_metric_syncs_over_ranks_that_saw_different_layers(results):
    for rank in results("metric"):
        norms = [rank["both"][f"grad_l2/{layer}"].item() for layer in range(3)]
        assert norms == pytest.approx([1, 2, math.nan], nan_ok=True)
        assert rank["one"]["grad_inf/2"] == 5


@pytest.mark.parametrize("name", ["loop", *["loop-fsdp2"] * ("fsdp2" in TORCH)])
def test_a_plain_loop(results, name):
    first, second = results(name)
    assert first["incidents"] == second["incidents"]
    assert [(each.step, each.rank, each.origin.phase) for each in first["incidents"]] == [(3, 1, "input")]
    assert first["history"].path == second["history"].path
    reference_run().check(FirstSteps(first["history"], 3))


@pytest.mark.parametrize("name", ["loop-watched", "loop-lead"])
def test_a_loop_is_bit_identical_whether_all_ranks_or_only_the_first_watch_it(results, name):
    first, second = results(name)
    assert_identical([first["weights"], second["weights"]], [each["weights"] for each in results("loop-unwatched")])
    expected = list(map(total_norm, reference_run(6, accumulate_grad_batches=2).seen["grad"].values()))
    assert first["history"].curves["grad_l2"].values == pytest.approx(expected, rel=1e-5)
    assert ["only 1 of the 2 ranks" in text for text in first["warnings"]] == [True] * (name == "loop-lead")


@pytest.mark.parametrize("name", ["loop-joined", "loop-idle"])
def test_a_loop_with_uneven_inputs_is_watched_on_each_rank_alone(results, name):
    first, second = results(name)
    assert "`join`" in first["warnings"][0]
    assert first["history"].curves["loss"].steps.tolist() == [0, 1]
    assert_identical(first["weights"], second["weights"])


def test_a_watch_that_cannot_work_on_some_ranks_says_why(results):
    assert "would make the replicas differ" in results("loop-lead-skipping")[0]["text"]
    assert "but not on rank 0" in results("loop-follower")[1]["text"]


@pytest.mark.heavy
def test_zero_3s_gradients_are_read_where_they_lie(results):
    assert [found["count"] for found in results("zero-3-copies")] == [0, 0]


def test_flat_parameters_are_measured_by_unit_and_fit_says_so(results):
    first, _ = results("flat")
    assert "use_orig_params=False" in first["warnings"][0]
    total = math.hypot(*first["history"]["grad_l2"].values[0])
    assert total == pytest.approx(total_norm(reference_run().seen["grad"][0]), rel=1e-5)


def test_unused_parameters_are_named_in_ddps_error(results):
    assert "got no gradient on rank 0: 'forgotten.weight' and 'forgotten.bias'." in results("unused")[0]["text"]


@pytest.mark.parametrize("policy", ["skip", "raise"])
@pytest.mark.heavy
def test_the_parent_of_spawned_processes_gets_the_results(results, policy):
    (parent,) = results(f"spawn-{policy}")
    assert [incident.step for incident in parent["incidents"]] == [3]
    assert parent["history"]["grad_l2"].steps.tolist() == list(range(5 if policy == "skip" else 4))
    assert parent["history"].path.parent == parent["folder"]
    assert ("batch[0] held NaN" in parent.get("text", "")) == (policy == "raise")
