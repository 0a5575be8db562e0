"""Real architectures from random weights, as they are trained on a GPU: in 16 bits, compiled, and quantized."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, Rollback
from tests.support.reference import Reference
from tests.support.runs import Regressor, States, assert_identical, data, fit, state_of

pytestmark = pytest.mark.filterwarnings("ignore:.*inside (a )?compiled", "ignore:Non-finite")
FUSED = partial(torch.optim.AdamW, lr=1e-4, fused=True)


class Labelled(Regressor):
    def training_step(self, batch, batch_idx):
        return self.net(**batch).loss


def language_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 256, "vocab_size": 2000}
    config = transformers.AutoConfig.for_model(family, intermediate_size=512, use_cache=False, **sizes)
    tokens, mask = torch.randint(2000, (6, 4, 100)), torch.arange(100) < torch.tensor([[100], [90], [51], [100]])
    batches = [{"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)} for ids in tokens]
    return Labelled(transformers.AutoModelForCausalLM.from_config(config), FUSED), iter(batches)


def resnet():
    transformers = pytest.importorskip("transformers")
    net = transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[1] * 4, num_labels=10))
    images = (torch.randn(8, 3, 64, 64).to(memory_format=torch.channels_last) for _ in range(6))
    batches = [{"pixel_values": x, "labels": torch.randint(10, (8,))} for x in images]
    return Labelled(net.to(memory_format=torch.channels_last), FUSED), iter(batches)


MODELS = {"gpt2": partial(language_model, "gpt2"), "llama": partial(language_model, "llama"), "resnet": resnet}


def made(name):
    torch.manual_seed(0)
    return MODELS[name]()


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_run_is_unchanged_and_gets_no_warning(name, precision):
    def run(*callbacks):
        trainer = fit(*made(name), *callbacks, precision=precision, deterministic=True)
        return state_of(trainer), torch.cuda.get_rng_state()

    assert_identical(run(watch := GradWatch(every_n_steps=2, histograms=True)), run())
    assert (watch.findings, watch.incidents) == ([], [])


@pytest.mark.parametrize("name", MODELS)
def test_true_numbers(name):
    for callback in (reference := Reference(), watch := GradWatch(every_n_steps=1)):
        fit(*made(name), callback, precision="bf16-mixed", deterministic=True, max_steps=2)
    reference.check(watch.history, ("grad", "weight", "act"), measures=("l2", "inf", "mean", "std", "abs_mean"))


class Root(nn.Module):
    def forward(self, x):
        return x + (x - x.detach()).square().sum(-1, keepdim=True).sqrt()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("gpt2", "net.transformer.h.1.mlp.act"),
        ("llama", "net.model.layers.1.mlp.act_fn"),
        ("resnet", "net.resnet.encoder.stages.2.layers.0.activation"),
    ],
)
def test_a_derivative_is_traced_past_masks_and_fused_kernels(name, layer, precision):
    module, batches = made(name)
    module.set_submodule(layer, Root())
    with pytest.raises(NonFiniteError) as caught:
        fit(module, batches, GradWatch(), precision=precision)
    origin = caught.value.incident.origin
    assert (origin.phase, origin.op, origin.layer) == ("backward", "sqrt", layer)


@pytest.mark.parametrize("extra_pass", [False, True])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_with_and_without_cuda_graphs(mode, extra_pass):
    def run(*callbacks, bad=()):
        torch.compiler.reset()
        (module := Regressor(optimizer=FUSED)).net.compile(mode=mode)
        fit(module, data(8, bad=bad), states := States(), *callbacks, precision="bf16-mixed")
        return states.after

    assert_identical(run(watch := GradWatch(every_n_steps=2, extra_pass=extra_pass)), plain := run())
    assert watch.history["grad_l2"].present.all()
    states = run(watch := GradWatch(every_n_steps=2, extra_pass=extra_pass, on_nonfinite="skip"), bad=[5])
    assert [(incident.step, incident.origin.phase) for incident in watch.incidents] == [(5, "input")]
    assert_identical(states[5], plain[4])
    assert all(tensor.isfinite().all() for tensor in states[7]["model"].values())


@pytest.mark.parametrize("settings", [{"fused": True}, {"foreach": True}, {"capturable": True}], ids=str)
def test_a_rollback_brings_the_state_back_from_the_host(settings):
    watch = GradWatch(on_nonfinite="skip", max_skips=0, rollback=Rollback(2))
    fit(Regressor(optimizer=partial(torch.optim.AdamW, **settings)), data(7, bad=[5]), watch, states := States())
    assert "to the start of step 2" in watch.incidents[0].message
    assert_identical(states.after[5], states.after[1])


def wide(middle=nn.Linear, optimizer=torch.optim.AdamW):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 128), middle(128, 128), nn.Tanh(), nn.Linear(128, 3))
    return Regressor(net, lambda parameters: optimizer([p for p in parameters if p.requires_grad]))


def four_bits(storage):
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit
    return wide(partial(layer, quant_type="nf4", compute_dtype=torch.bfloat16, quant_storage=storage))


QUANTIZED = {
    "4-bit weights": partial(four_bits, torch.uint8),
    "4-bit weights in bfloat16": partial(four_bits, torch.bfloat16),
    "bitsandbytes' 8-bit Adam": lambda: wide(optimizer=pytest.importorskip("bitsandbytes").optim.AdamW8bit),
    "torchao's 8-bit Adam": lambda: wide(optimizer=pytest.importorskip("torchao.optim").AdamW8bit),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_weights_and_state(name):
    def trained(loader, *callbacks):
        fit(module := QUANTIZED[name](), loader, *callbacks)
        return [parameter for parameter in module.parameters() if parameter.requires_grad]

    loader, watch = data(5, bad=[4]), GradWatch(every_n_steps=1, on_nonfinite="skip")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_identical(trained(loader, watch), trained(data(4)))
    *others, told = (str(warning.message) for warning in caught if warning.category is GradWatchWarning)
    assert [text for text in others if not text.startswith("GradWatch cannot read")] == []
    assert [(each.step, each.origin.phase, each.message) for each in watch.incidents] == [(4, "input", told)]
    assert watch.history["weight_update_ratio"].values[0, 0] > 0
