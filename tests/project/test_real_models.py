"""Downloaded models, and the examples as a user runs them."""

import linecache
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, reproduce
from tests.support.cases import batches, digits
from tests.support.runs import ROOT, Regressor, fit, python

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


def distilgpt2(**settings):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **settings)


def language_model(model, lr):
    from examples.finetune_gpt2 import LanguageModel, text_loader

    return LanguageModel(model, lr), text_loader()


def with_lora():
    import peft

    return language_model(peft.get_peft_model(distilgpt2(), peft.LoraConfig(r=8, fan_in_fan_out=True)), 1e-3)


def from_scratch(family, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(
        family, vocab_size=512, num_hidden_layers=4, num_attention_heads=4, **sizes
    )
    module, loader = language_model(transformers.AutoModelForCausalLM.from_config(config), 1e-3)

    def configure():
        optimizer = torch.optim.AdamW(module.parameters(), 1e-3)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 100, 300)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    module.configure_optimizers = configure
    return module, torch.utils.data.DataLoader(loader.dataset % 512, 8, shuffle=True)


def t5():
    from transformers import AutoModelForSeq2SeqLM

    module, loader = language_model(AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").train(), 1e-4)
    return module, torch.utils.data.DataLoader((loader.dataset % 32000).contiguous(), 2, shuffle=True)


def resnet50():
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True
    )
    x, y = digits()
    images = F.interpolate(x.view(-1, 1, 8, 8), 48, mode="bilinear").expand(-1, 3, -1, -1) * 2 - 1
    module = Regressor(
        model, lambda p: torch.optim.AdamW(p, 1e-4, fused=True), lambda out, y: F.cross_entropy(out.logits, y)
    )
    return module, batches(images, y, size=8)


HEALTHY = {
    "distilgpt2": (lambda: language_model(distilgpt2(), 5e-5), 60),
    "distilgpt2 with LoRA": (with_lora, 60),
    "t5-small": (t5, 60),
    "resnet-50": (resnet50, 60),
    "gpt2 from scratch": (lambda: from_scratch("gpt2", hidden_size=64), 300),
    "mixtral from scratch": (
        lambda: from_scratch(
            "mixtral", hidden_size=64, intermediate_size=64, num_key_value_heads=4, num_local_experts=16
        ),
        300,
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_real_model_gets_no_finding(name):
    torch.manual_seed(0)
    make, steps = HEALTHY[name]
    fit(*make(), watch := GradWatch(every_n_steps=5, histograms=name == "distilgpt2"), max_steps=steps, max_epochs=None)
    assert (watch.findings, watch.incidents) == ([], [])
    assert len(watch.history["act_l2"].layers) > 20


class Planted(nn.Module):
    def forward(self, x):
        centred = x - x[:, :1]
        return F.gelu(x) + centred.square().sum(-1, keepdim=True).sqrt() * 1e-6  # culprit


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_failure_in_distilgpt2_is_traced_past_its_masks(attention):
    class Padded(Regressor):
        def training_step(self, batch, batch_idx):
            tokens, mask = batch
            return self.net(tokens, attention_mask=mask, labels=tokens.masked_fill(~mask, -100)).loss

    def make():
        model = distilgpt2(attn_implementation=attention).train()
        model.transformer.h[3].mlp.act = Planted()
        return Padded(model)

    loader = batches(torch.randint(999, (2, 16)), torch.arange(16) < torch.tensor([[16], [9]]))
    with pytest.raises(NonFiniteError) as caught:
        fit(make(), loader, GradWatch())
    origin = caught.value.incident.origin
    assert (origin.phase, origin.op, origin.layer) == ("backward", "sqrt", "net.transformer.h.3.mlp.act")
    assert linecache.getline(origin.file, origin.line).endswith("# culprit\n")
    assert reproduce(caught.value.incident.repro, make()) == origin


@pytest.mark.parametrize("name", ["finetune_gpt2", "resnet", "gan", "from_yaml"])
def test_a_healthy_example_prints_no_warning_of_ours(name, tmp_path):
    arguments = ["fit", "--config", ROOT / "examples/from_yaml.yaml"] if name == "from_yaml" else []
    result = python(ROOT / f"examples/{name}.py", *arguments, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "lightning_gradwatch" not in result.stderr  # Lightning prints a warning's file, and drops its class
    assert list(tmp_path.rglob("history.db"))


def test_the_diverging_llama_is_foretold_and_saved():
    with pytest.warns(GradWatchWarning):
        watch = runpy.run_path(str(ROOT / "examples/diverging_llama.py"), run_name="__main__")["watch"]
    (incident,), loss = watch.incidents, watch.history.curves["loss"].values
    assert incident.action == "rolled_back"
    assert min(finding.step for finding in watch.findings) in range(250, incident.step)
    assert loss[-50:].mean() < 1.1 * loss[200:250].mean() < loss.max() / 10


def test_the_example_of_a_hugging_face_trainer_has_the_norms_that_it_reports():
    example = runpy.run_path(str(ROOT / "examples/hugging_face_trainer.py"))
    assert len(example["theirs"]) == 20
    assert max(example["theirs"]) > 1.05  # so it was clipped
    assert example["ours"] == pytest.approx(example["theirs"], rel=1e-5)
