"""Small Hugging Face models of many families, built from their configs: healthy, and with a mistake planted."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from tests.support.cases import digits
from tests.support.mistakes import Stepper, found_at_once, kinds, watch_of

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings(r"ignore:.*from step \d+")]
STEPS, SIZE, LENGTH, VOCAB = 56, 8, 16, 64
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
TEXT = SMALL | {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
TWO_STACKS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
TWO_STACKS |= {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
VISION = SMALL | {"image_size": 8, "patch_size": 2, "num_channels": 1, "num_labels": 10}


def text():
    """Tokens that count upwards, with padding on the right."""
    strides = 1 + (torch.rand(SIZE, LENGTH) < 0.2).long()
    tokens = 4 + (torch.randint(VOCAB, (SIZE, 1)) + strides.cumsum(1)) % (VOCAB - 4)
    mask = torch.arange(LENGTH) < torch.randint(LENGTH - 5, LENGTH + 1, (SIZE, 1))
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def own_text():
    batch = text()
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def masked_text():
    batch, hidden = own_text(), torch.rand(SIZE, LENGTH) < 0.25
    tokens = batch["input_ids"].masked_fill(hidden & (torch.rand(SIZE, LENGTH) < 0.8), 3)
    return batch | {"input_ids": tokens, "labels": batch["labels"].masked_fill(~hidden, -100)}


def labelled_text(label):
    batch = text()
    return batch | {"labels": label(batch["input_ids"])}


def spans():
    batch = text()
    start = batch["input_ids"][:, :8].argmax(1)
    return batch | {"start_positions": start, "end_positions": start + 2}


def images(side=8):
    x, y = digits()
    rows = torch.randint(len(x), (SIZE,))
    return {"pixel_values": F.interpolate(x[rows].view(-1, 1, 8, 8) * 2 - 1, side), "labels": y[rows]}


def captioned():
    batch = text()
    pixels, labels = images().values()
    batch["input_ids"][:, 0], batch["input_ids"][:, 8] = 4 + labels, VOCAB - 1
    return batch | {"pixel_values": pixels, "return_loss": True}


def tones():
    notes = torch.randint(1, 8, (SIZE, 3))
    wave = (notes.repeat_interleave(80, 1) * torch.arange(240) / 4).sin()
    return {"input_values": wave + 0.1 * torch.randn_like(wave), "labels": notes}


def spectra():
    notes = torch.randint(4, 12, (SIZE, 4))
    features = F.one_hot(notes - 4, 8).repeat_interleave(8, 1).mT
    return {"input_features": features + 0.1 * torch.randn(features.shape), "labels": notes}


def series():
    values = (torch.rand(SIZE, 1, 2) * 6 + torch.arange(24)[:, None] / 2).sin()
    return {"past_values": values[:, :16], "future_values": values[:, 16:]}


by_first_token = partial(labelled_text, lambda tokens: tokens[:, 0] % 2)
# For each family: the class, its config, and what makes a batch.
FAMILIES = {
    "gpt2": ("AutoModelForCausalLM", TEXT, own_text),
    "llama": ("AutoModelForCausalLM", DECODER, own_text),
    "mixtral": ("AutoModelForCausalLM", DECODER | {"num_local_experts": 4, "output_router_logits": True}, own_text),
    "gemma2": ("AutoModelForCausalLM", DECODER | {"head_dim": 16, "sliding_window": 4}, own_text),
    "mamba": ("AutoModelForCausalLM", TEXT | {"state_size": 4, "num_hidden_layers": 1}, own_text),
    "bert": ("AutoModelForMaskedLM", TEXT, masked_text),
    "distilbert": ("AutoModelForSequenceClassification", TEXT | {"hidden_dim": 64}, by_first_token),
    "roberta": (
        "AutoModelForSequenceClassification",
        TEXT | {"num_labels": 1},
        partial(labelled_text, lambda tokens: tokens[:, 0] / VOCAB),
    ),
    "electra": ("AutoModelForTokenClassification", TEXT, partial(labelled_text, lambda tokens: tokens % 2)),
    "albert": ("AutoModelForQuestionAnswering", TEXT, spans),
    "xlnet": (
        "AutoModelForSequenceClassification",
        {"d_model": 32, "n_head": 2, "n_layer": 2, "d_inner": 64, "vocab_size": VOCAB},
        by_first_token,
    ),
    "t5": (
        "AutoModelForSeq2SeqLM",
        TEXT | {"d_kv": 16, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 0},
        own_text,
    ),
    "bart": ("AutoModelForSeq2SeqLM", TWO_STACKS, own_text),
    "vit": ("AutoModelForImageClassification", VISION, images),
    "swin": (
        "AutoModelForImageClassification",
        {"image_size": 16, "patch_size": 2, "num_channels": 1, "num_labels": 10, "embed_dim": 16}
        | {"depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        partial(images, 16),
    ),
    "resnet": (
        "AutoModelForImageClassification",
        {"num_channels": 1, "num_labels": 10, "embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        partial(images, 16),
    ),
    "convnext": (
        "AutoModelForImageClassification",
        {"num_channels": 1, "num_labels": 10, "num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
        partial(images, 16),
    ),
    "vit_mae": (
        "AutoModelForPreTraining",
        VISION | {f"decoder_{name}": size for name, size in SMALL.items()},
        lambda: {"pixel_values": images()["pixel_values"]},
    ),
    "clip": (
        "AutoModel",
        {"text_config": TEXT, "vision_config": VISION, "projection_dim": 16},
        captioned,
    ),
    "wav2vec2": (
        "AutoModelForCTC",
        TEXT
        | {"conv_dim": [16, 16], "conv_kernel": [8, 4], "conv_stride": [4, 2], "num_conv_pos_embeddings": 8}
        | {"num_conv_pos_embedding_groups": 2, "mask_time_length": 2, "ctc_loss_reduction": "mean"},
        tones,
    ),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 16},
        spectra,
    ),
    "patchtst": (
        "PatchTSTForPrediction",
        {"num_input_channels": 2, "context_length": 16, "prediction_length": 8, "patch_length": 4, "patch_stride": 4}
        | {"d_model": 16, "num_hidden_layers": 1, "ffn_dim": 32},
        series,
    ),
}


def own_loss(module, batch):
    return module.net(**batch).loss


def set_up(family, step=own_loss, steps=STEPS, warm_up=10, interval="step", **changes):
    import transformers

    def configure(module):
        optimizer = torch.optim.AdamW(module.parameters(), 3e-3)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, warm_up, steps)
        return [optimizer], [{"scheduler": schedule, "interval": interval}]

    torch.manual_seed(0)
    name, sizes, draw = FAMILIES[family]
    cls, config = getattr(transformers, name), transformers.AutoConfig.for_model(family, **sizes | changes)
    model = cls.from_config(config) if name.startswith("Auto") else cls(config)
    return Stepper(step, configure, net=model), DataLoader([(draw(),) for _ in range(steps)], batch_size=None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_healthy_model_gets_no_finding(family):
    assert found_at_once(*set_up(family, steps=1)) == []
    module, loader = set_up(family)
    module.validation_step = lambda batch: own_loss(module, *batch)
    watch = watch_of(module, loader, {"every_n_steps": 8, "extra_pass": True}, validate_on=loader, limit_val_batches=1)
    assert watch.findings == []
    unchecked = watch.history.unchecked
    assert not {"squashed_twice", "loss_broadcasts"} & unchecked.keys()
    assert ("target_leak" in unchecked) == (family == "wav2vec2")  # it sets requires_grad on what it is given


def logits_of(module, batch):
    return module.net(**{key: value for key, value in batch.items() if key != "labels"}).logits


def shifted_by_hand(module, batch):
    tokens, mask, labels = batch.values()
    return module.net(tokens[:, :-1], attention_mask=mask[:, :-1], labels=labels[:, 1:].contiguous()).loss


def next_token(module, batch):
    return F.cross_entropy(logits_of(module, batch)[:, :-1].mT, batch["input_ids"][:, 1:], ignore_index=0)


def same_token(module, batch):
    return F.cross_entropy(logits_of(module, batch).flatten(0, 1), batch["labels"].flatten())


def fed_its_labels(module, batch):
    return module.net(**batch, decoder_input_ids=batch["labels"].clamp_min(0)).loss


def from_the_top(module, batch):
    hidden = module.net.distilbert(batch["input_ids"]).last_hidden_state
    pooled = (hidden * hidden[..., :1].softmax(0)).sum(1)
    return F.cross_entropy(module.net.classifier(module.net.pre_classifier(pooled)), batch["labels"])


MISTAKES = {
    "labels that are shifted twice": ("llama", shifted_by_hand, "target_leak"),
    "labels that are not shifted": ("gpt2", same_token, "target_leak"),
    "an encoder that predicts the next token": ("bert", next_token, "target_leak"),
    "a decoder that is fed its labels": ("bart", fed_its_labels, "target_leak"),
    "a softmax": ("vit", lambda m, b: F.cross_entropy(logits_of(m, b).softmax(-1), b["labels"]), "squashed_twice"),
    "a column of scores": ("roberta", lambda m, b: F.mse_loss(logits_of(m, b), b["labels"]), "loss_broadcasts"),
    "pooling over the samples": ("distilbert", from_the_top, "samples_mixed"),
    "eval mode": ("resnet", lambda m, b: own_loss(m.eval(), b), "wrong_mode"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_found_in_one_step(name):
    family, step, kind = MISTAKES[name]
    assert kinds(found_at_once(*set_up(family, step, steps=1))) == [kind]


def test_a_warm_up_of_steps_that_moves_once_an_epoch():
    assert kinds(watch_of(*set_up("vit", interval="epoch")).findings)[:1] == ["schedule_misfit"]


def without_the_pooler(module, batch):
    hidden = module.net.bert(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    return F.cross_entropy(module.net.classifier(hidden[:, 0]), batch["labels"])


def without_the_body(module, batch):
    return F.cross_entropy(module.net.classifier(module.net.bert(batch["input_ids"])[1].detach()), batch["labels"])


@pytest.mark.parametrize(("step", "expected"), [(without_the_pooler, []), (without_the_body, ["no_gradient"])])
def test_a_spare_layer_of_a_library_is_no_finding_and_a_body_that_is_cut_off_is(step, expected, monkeypatch):
    monkeypatch.setitem(FAMILIES, "bert", ("AutoModelForSequenceClassification", TEXT, by_first_token))
    assert kinds(found_at_once(*set_up("bert", step, steps=1))) == expected
    assert kinds(watch_of(*set_up("bert", step), {"every_n_steps": 8}).findings) == expected
