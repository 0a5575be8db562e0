"""These fail first, and plainly, when a private name of torch or Lightning moves or changes its meaning."""

import inspect
import traceback

import lightning as L
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gradwatch.integrations import internals
from lightning_gradwatch.runtime import private
from tests.support.runs import Regressor, TwoOptimizers, data, fit


def test_the_tables_of_a_module():
    norm = nn.BatchNorm1d(2)
    assert list(private.own_parameters(norm)) == ["weight", "bias"]
    assert "running_mean" in private.own_buffers(norm)
    assert private.own_children(nn.Sequential(norm)) == {"0": norm}
    for pre, register in ((False, norm.register_forward_hook), (True, norm.register_forward_pre_hook)):
        key = register(print, with_kwargs=True).id
        assert private.hook_tables(norm, pre) == ({key: print}, {key: True})
    assert isinstance(norm, private.NORM_WITH_STATISTICS)
    assert issubclass(nn.ConvTranspose3d, private.CONVOLUTION)


def test_operations_on_tensors():
    a, b = torch.tensor([3.0, 4.0]), torch.zeros(2)
    private.foreach_copy([([b], [a])])
    assert private.tensor_versions([a, b]) == [0, 1]
    assert [norm.dtype for norm in private.foreach_norm([b], 2, torch.float64)] == [torch.float64]
    assert private.view_base(a[:1]) is a
    assert private.stored_sparse_values(torch.sparse_coo_tensor([[0, 0]], a)).tolist() == [3, 4]
    assert private.operator_arguments(torch.ops.aten.add_.Tensor)[0].alias_info.is_write


def test_a_gradient_hook_without_a_handle_keeps_its_place_among_others():
    seen, output = [], torch.ones((), requires_grad=True) * 2
    private.hook_gradient(output, lambda gradient: seen.append(gradient.item()))
    output.register_hook(lambda gradient: gradient * 10)
    private.hook_gradient(output, lambda gradient: seen.append(gradient.item()))
    (output * 3).backward()
    assert seen == [3, 30]


def test_the_state_of_autograd():
    seen = []

    def look(x):
        seen.append((private.gradients_wanted(), private.in_backward(), private.current_node() is not None))
        return x * 2

    checkpoint(look, torch.ones((), requires_grad=True), use_reentrant=True).backward()
    for off in (torch.no_grad, torch.inference_mode):
        with off():
            look(1)
    assert seen == [(True, False, False), (True, True, True), (False, False, False), (False, False, False)]
    assert torch.func.vmap(lambda x: x * private.in_function_transform())(torch.ones(1)) == 1
    with torch.autocast("cpu"):
        with private.no_grad_no_autocast():
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype is torch.float32
            assert not torch.is_grad_enabled()
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype is torch.bfloat16


def test_the_scalers_stage():
    scaler, weight = torch.amp.GradScaler("cpu"), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight).backward()
    assert not private.is_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert private.is_unscaled(scaler, optimizer)
    assert not private.found_overflow(scaler, optimizer)


def test_the_marks_of_torch_compile():
    compiled, events = torch.compile(lambda x: x + 1, backend="eager"), []
    assert private.is_compiled_function(compiled)
    assert not private.is_compiled_function(torch.compiler.disable(lambda: None))
    assert private.is_compiled_module(torch.compile(nn.ReLU(), backend="eager"))
    with private.around_compiles(lambda *_: events.append("before"), lambda *_: events.append("after")):
        compiled(torch.ones(1))
    assert events == ["before", "after"]


def test_lightnings_loops():
    class Look(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append((internals.logging_step(trainer), internals.is_accumulating(trainer)))
            assert callable(internals.logger_connector(trainer).update_train_step_metrics)

    seen = []
    fit(Regressor(), data(3), Look(), accumulate_grad_batches=2)
    trainer = fit(TwoOptimizers(), data(2), Look())
    assert seen == [(0, True), (0, False), (1, False), (0, False), (1, False)]
    assert [wrapper.optimizer for wrapper in internals.optimizer_wrappers(trainer)] == trainer.optimizers
    internals.set_progress(trainer, 7, 3, 50)
    assert (trainer.global_step, trainer.current_epoch, trainer.estimated_stepping_batches) == (7, 3, 50)


def test_what_a_replay_reads_from_autograd_and_the_stack():
    class Look(nn.Module):
        def forward(self, x):
            seen.append(any(private.is_module_call(frame) for frame, _ in traceback.walk_stack(inspect.currentframe())))
            x.register_hook(
                lambda _: seen.append(
                    any(private.is_backward_call(f) for f, _ in traceback.walk_stack(inspect.currentframe()))
                )
            )
            return x * 2

    seen, number = [], private.next_node_number()
    output = Look()(torch.ones((), requires_grad=True))
    output.backward()
    assert (seen, private.node_number(output.grad_fn)) == ([True, True], number)
    with torch.device("meta"), private.outside_function_modes():
        assert torch.ones(1).is_cpu


def test_what_the_checks_read_from_a_graph():
    with private.around_node_stacks(lambda _: ["ours"]), torch.autograd.set_detect_anomaly(True, False):
        node = (torch.ones(3, 1, dtype=torch.float64, requires_grad=True) * torch.ones(2)).grad_fn
    assert (private.recorded_stack(node), private.node_shape(node)) == (["ours"], (3, 2))
    assert private.node_dtype(node, 0) is torch.float64


def test_the_parameters_that_ddp_is_told_to_leave_alone():
    layer = nn.Linear(1, 1)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert private.left_out_by_ddp(layer) == {id(layer.bias)}


def test_the_length_of_a_warm_up():
    optimizer, kinds = torch.optim.SGD(nn.Linear(1, 1).parameters(), momentum=0.9), torch.optim.lr_scheduler
    rising, falling = kinds.LinearLR(optimizer, total_iters=9), kinds.StepLR(optimizer, 1)
    others = kinds.SequentialLR(optimizer, [rising, falling], [7]), kinds.OneCycleLR(optimizer, 1, 20)
    assert list(map(private.warm_up_length, (rising, falling, *others))) == [9, None, 7, 5]


def test_gradient_hooks_are_set_aside_and_come_back():
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda gradient: gradient * 10)
    with private.gradient_hooks_set_aside([leaf, torch.ones(())]):
        assert torch.autograd.grad(leaf * 2, leaf)[0] == 2
    assert torch.autograd.grad(leaf * 2, leaf)[0] == 20
