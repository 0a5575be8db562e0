"""What only a GPU can show."""

import gc
from contextlib import nullcontext
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, reproduce, watch_loop
from lightning_gradwatch.runtime import devices
from lightning_gradwatch.runtime.distributed import Ranks
from lightning_gradwatch.runtime.layout import compute_device
from tests.support.devices import WHERE_A_NAN_IS_BORN, ZeroCopies, check_branches_on, fail_in_a_deep_network
from tests.support.reference import Reference, statistics
from tests.support.runs import Memory, Regressor, assert_identical, data, fit, python, state_of


@pytest.mark.parametrize("fused", [False, True])
def test_true_numbers_and_an_unchanged_run_under_a_scaler(fused):
    def run(*callbacks):
        plugin = MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", init_scale=256))
        module = Regressor(optimizer=partial(torch.optim.AdamW, fused=fused))
        return state_of(fit(module, data(), *callbacks, plugins=[plugin])), torch.cuda.get_rng_state()

    run(reference := Reference(scale=256, gradients_scaled=fused))
    assert_identical(run(watch := GradWatch(every_n_steps=1, histograms=True)), run())
    reference.check(watch.history)


@pytest.mark.parametrize("size", [1e22, 1e-26])
def test_the_guards_fused_norm_has_the_range_of_float64(size):
    module, watch = (
        Regressor(optimizer=partial(torch.optim.SGD, lr=0), loss=lambda a, b: (a - b).mean() * size),
        GradWatch(),
    )
    fit(module, data(2), reference := Reference(), watch)
    expected = statistics([tensor for tensors in reference.seen["grad"][1].values() for tensor in tensors])["l2"]
    assert watch.state_dict()["policy"]["recent_norms"][0][1] == pytest.approx(expected, rel=1e-5, abs=0)


def test_hooks_never_wait_for_the_device():
    class Strict(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx else "default")

        def on_after_backward(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    fit(Regressor(), data(3), watch := GradWatch(every_n_steps=1), Strict())
    assert watch.history["act_grad_l2"].present.all()


def test_a_derivative_is_traced_across_autograds_threads():
    def make():
        return Regressor(loss=lambda a, b: (a - a.detach()).square().sum(1).sqrt().mean())

    with pytest.raises(NonFiniteError) as caught:
        fit(make(), data(), GradWatch())
    origin = caught.value.incident.origin
    assert (origin.phase, origin.op, origin.file) == ("backward", "sqrt", __file__)
    assert reproduce(caught.value.incident.repro, make().cuda()) == origin


def test_a_recurrent_network_keeps_its_dropout():
    """cuDNN reseeds it whenever the device's random state is set."""

    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    def run(*callbacks):
        torch.manual_seed(0)
        return state_of(fit(Regressor(Recurrent(6, 3, 2, dropout=0.5)), data(), *callbacks, logger=Memory()))

    assert_identical(run(GradWatch(every_n_steps=1)), run())


def test_after_a_device_side_assert_the_others_get_their_turn():
    program = """if True:
        import lightning as L, torch
        from lightning_gradwatch import GradWatch
        from tests.support.runs import Regressor, data, fit

        class Later(L.Callback):
            def on_exception(self, *_):
                print("had its turn", flush=True)

        def out_of_range(output, y):
            return output[torch.tensor([99], device="cuda")].sum().item()

        fit(Regressor(loss=out_of_range), data(), GradWatch(), Later())
    """
    result = python("-c", program)
    assert "had its turn" in result.stdout
    assert "device-side assert" in result.stderr


@pytest.mark.parametrize("every", [0, 1])
def test_a_nan_that_trips_a_kernels_check_gets_a_note_and_no_false_warning(every):
    program = f"""if True:
        import torch.nn.functional as F
        from lightning_gradwatch import GradWatch
        from tests.support.runs import Regressor, data, fit

        module = Regressor(loss=lambda output, y: F.binary_cross_entropy(output.sigmoid(), y.sigmoid()))
        fit(module, data(bad=[3]), GradWatch(every_n_steps={every}))
    """
    printed = python("-c", program).stderr
    assert "A check inside a CUDA kernel failed, and was noticed at step 3" in printed
    assert "GradWatch could not" not in printed


@pytest.mark.filterwarnings("ignore:Non-finite")
@pytest.mark.parametrize("where", WHERE_A_NAN_IS_BORN)
def test_a_replay_takes_little_more_memory_than_the_step(where):
    def peak(explain):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fail_in_a_deep_network(where, explain)
        return torch.cuda.max_memory_allocated() - before

    peak(explain=False)  # the libraries take their workspaces
    assert peak(explain=True) <= 1.5 * peak(explain=False)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_branches_on_two_devices_lose_no_gradient():
    check_branches_on(torch.device("cuda", 0), torch.device("cuda", 1))


def test_nccl_is_never_handed_a_tensor_on_the_host(tmp_path):
    from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel

    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = FullyShardedDataParallel(
            nn.Linear(6, 3), cpu_offload=CPUOffload(offload_params=True), device_id=0, use_orig_params=True
        )
        ranks = Ranks(compute_device(model))
        dist.all_reduce(torch.ones((), device=ranks.device))  # with one rank we would send nothing
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with watch_loop(model, optimizer) as watch:
            model(torch.ones(2, 6, device="cuda")).sum().backward()
            optimizer.step()
        assert watch.history.curves["grad_l2"].values == pytest.approx([(21 * 4) ** 0.5])
    finally:
        dist.destroy_process_group()


def test_zero_3s_gradients_are_read_where_they_lie():
    pytest.importorskip("deepspeed")
    try:
        fit(Regressor(), data(1), copies := ZeroCopies(), strategy="deepspeed_stage_3", precision="bf16-true")
    finally:
        dist.destroy_process_group()
    assert copies.count == 0


def test_a_step_can_be_captured_and_replayed():
    def train(watches):
        torch.manual_seed(0)
        net, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)).cuda(), torch.randn(8, 6).cuda()
        optimizer, graph, stream = torch.optim.SGD(net.parameters(), 0.1), torch.cuda.CUDAGraph(), torch.cuda.Stream()

        def step():
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        with watch_loop(net, optimizer, every_n_steps=1) if watches else nullcontext():
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(3):
                    step()
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph):
                step()
            graph.replay()
        return net.state_dict()

    devices._tell_once.cache_clear()
    with pytest.warns(GradWatchWarning, match="CUDA graph"):
        assert_identical(train(True), train(False))
