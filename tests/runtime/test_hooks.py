"""Our hooks show nowhere: not in copies, scripts or traces, and not in which kernel torch picks."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from lightning_gradwatch import track, watch_loop
from tests.support.runs import Regressor, assert_no_hooks, data, needs_torchscript, small_net, watched


def double(module, args, output):
    return output * 2


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    assert b"lightning_gradwatch" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copier", [copy.deepcopy, saved_and_loaded, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_made_in_a_measured_step_has_the_users_hooks_and_not_ours(copier):
    class Copying(Regressor):
        def forward(self, x):
            with track(self.net):
                copies.append(copier(self.net))
            copies.append(copier(self.net))
            return self.net(x)

    copies, module = [], Copying(nn.Sequential(small_net(), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))))
    if copier is not copy.deepcopy:
        del module.net[1]  # torch refuses to pickle a parametrization
    module.net[0][0].register_forward_hook(double)
    assert watched(module, data(2)).history["act_l2"].present.all()
    for net in (*copies, module.net):
        assert list(net[0][0]._forward_hooks.values()) == [double]
        net[0][0]._forward_hooks.clear()
        assert_no_hooks(net)
        assert not any(vars(part._forward_hooks) or part._forward_hooks_with_kwargs for part in net.modules())


@needs_torchscript
@pytest.mark.parametrize("export", [lambda net, x: torch.jit.script(net), lambda net, x: torch.jit.trace(net, x)])
def test_a_model_can_be_scripted_or_traced_in_a_measured_step(export):
    class Exporting(Regressor):
        def forward(self, x):
            exported.append(export(self.net, x))
            return self.net(x)

    exported, original = [], torch.jit._recursive.create_script_module
    history = watched(Exporting(nn.Sequential(nn.Linear(6, 3), nn.Tanh())), data(2)).history
    assert history["act_l2"].present.tolist() == [[True, True]] * 2
    assert exported[0](torch.ones(1, 6)).shape == (1, 3)
    assert torch.jit._recursive.create_script_module is original


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_between_steps_takes_the_fused_kernel_and_loses_no_layer(mode):
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 3)),
        torch.randn(2, 4, 8),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with mode():
        unwatched = model.eval()(x)
    with watch_loop(model, optimizer, every_n_steps=1) as watch:
        for _ in range(3):
            with mode():
                assert all(torch.equal(model.eval()(x), unwatched) for _ in range(2))
            model.train()(x).square().mean().backward()
            optimizer.step()
    assert watch.history["act_l2"].present.tolist() == [[True] * 9] * 3
    assert_no_hooks(model)
    assert not nn.modules.module._global_forward_hooks
