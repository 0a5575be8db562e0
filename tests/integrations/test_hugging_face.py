"""`watch_trainer`, against the Trainer's own log and an unwatched run."""

import gc
import linecache
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_gradwatch import NonFiniteError, reproduce, watch_trainer
from tests.support.runs import assert_identical, python, random_state, trainer_for

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:Non-finite")]


@pytest.fixture
def hf():
    from tests.integrations import hugging_face_run

    return hugging_face_run


def end_of(trainer):
    return trainer.model.state_dict(), trainer.optimizer.state_dict()["state"], random_state()


def hooks_in(model):
    return [(len(part._forward_hooks), len(part._forward_pre_hooks)) for part in model.modules()]


def line_of(origin):
    return linecache.getline(origin.file, origin.line)


def with_a_scaler(trainer):
    """accelerate makes one only for an accelerator."""
    trainer.accelerator.scaler, trainer.accelerator.native_amp = torch.amp.GradScaler("cpu", 2.0**126), True
    trainer.accelerator.state._mixed_precision = "fp16"
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 3, "max_grad_norm": 0},
        {"bf16": True, "gradient_checkpointing": True},
        {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4},
        {"dataloader_num_workers": 1},
    ],
    ids=str,
)
def test_its_steps_losses_and_norms_are_the_trainers_and_the_run_is_the_same(hf, settings):
    (plain := hf.trainer_for(folder="plain", **settings)).train()
    expected = end_of(plain)
    watch = watch_trainer(trainer := hf.trainer_for(**settings))
    trainer.train()
    assert_identical(end_of(trainer), expected)
    assert hooks_in(trainer.model) == hooks_in(plain.model)
    assert hf.logged(trainer) == hf.logged(plain)
    curves = watch.history.curves
    assert curves["loss"].steps.tolist() == list(range(12))
    np.testing.assert_allclose(curves["loss"].values, hf.logged(trainer), rtol=1e-6)
    np.testing.assert_allclose(curves["lr"].values, hf.logged(trainer, "learning_rate"))
    if settings.get("max_grad_norm") != 0:
        np.testing.assert_allclose(curves["grad_l2"].values, hf.logged(trainer, "grad_norm"), rtol=1e-5)
    assert "transformer.h.1.mlp.c_fc" in watch.history["act_grad_l2"].layers
    assert (watch.incidents, watch.findings, watch.dirpath) == ([], [], Path("out/_gradwatch").absolute())


def test_a_scalers_overflows_are_no_incidents_and_its_scale_is_taken_out(hf):
    from accelerate.state import AcceleratorState

    try:
        (plain := with_a_scaler(hf.trainer_for(max_steps=130, per_device_train_batch_size=1))).train()
        trainer = with_a_scaler(hf.trainer_for(max_steps=130, per_device_train_batch_size=1))
        watch = watch_trainer(trainer, diagnose=False)
        trainer.train()
    finally:
        AcceleratorState._reset_state(True)
    assert_identical(trainer.model.state_dict(), plain.model.state_dict())
    assert watch.incidents == []
    assert watch.history.curves["loss_scale"].values[-1] < 2.0**126
    np.testing.assert_allclose(
        watch.history.curves["grad_l2"].values[-1], hf.logged(trainer, "grad_norm")[-1], rtol=1e-4
    )


@pytest.mark.parametrize("policy", ["raise", "stop", "skip"])
def test_a_nan_gets_its_line_and_its_sample_and_reaches_neither_weights_nor_checkpoints(hf, policy):
    from safetensors.torch import load_file

    trainer = hf.trainer_for(data=hf.texts([hf.BAD]), max_steps=8, save_strategy="steps", save_steps=1)
    watch = watch_trainer(trainer, on_nonfinite=policy)
    if policy == "raise":
        with pytest.raises(NonFiniteError):
            trainer.train()
    else:
        trainer.train()
    (incident,) = watch.incidents
    assert (incident.origin.op, incident.samples) == ("log", (hf.BAD,))
    assert "# culprit" in line_of(incident.origin)
    assert trainer.state.global_step == {"raise": incident.step, "stop": incident.step + 1, "skip": 8}[policy]
    saved = [load_file(file) for file in Path("out").glob("checkpoint-*/model.safetensors")]
    assert all(tensor.isfinite().all() for state in (*saved, trainer.model.state_dict()) for tensor in state.values())
    assert set(vars(trainer)).isdisjoint({"training_step", "compute_loss"})
    assert reproduce(incident.repro, trainer.model, trainer.compute_loss).op == "log"


@pytest.mark.parametrize("every", [1, 2, 3, 8, 500])
@pytest.mark.parametrize("nan_filter", [False, True])
def test_the_trainer_logs_the_mean_loss_of_the_good_steps(hf, every, nan_filter):
    settings = {"max_steps": 16, "logging_steps": every, "logging_nan_inf_filter": nan_filter}
    watch = watch_trainer(trainer := hf.trainer_for(data=hf.texts([hf.BAD, 40]), **settings), on_nonfinite="skip")
    result = trainer.train()
    losses = watch.history.curves["loss"].values
    assert np.isnan(losses).sum() == len(watch.incidents) > 1
    ends = [entry["step"] for entry in trainer.state.log_history if "loss" in entry]
    assert ends == [end for end in range(every, 17, every) if np.isfinite(losses[end - every : end]).any()]
    windows = [window for window in np.split(losses, ends) if len(window)]
    means = [np.nanmean(window) if np.isfinite(window).any() else 0 for window in windows]
    np.testing.assert_allclose(hf.logged(trainer), means[: len(ends)], rtol=1e-5)
    assert result.training_loss == pytest.approx(np.average(means, weights=list(map(len, windows))), rel=1e-5)


def test_so_does_trl_with_its_own_metrics(hf):
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    def entropies(logging_steps):
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
        trainer = trl.SFTTrainer(
            hf.tiny_gpt2(),
            trl.SFTConfig("out", max_steps=4, learning_rate=0.1, logging_steps=logging_steps, **quiet),
            train_dataset=Dataset.from_list([{"input_ids": text["input_ids"].tolist()} for text in hf.texts()]),
            processing_class=AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="!", eos_token="!"),
        )
        embedding = trainer.model.transformer.wte
        embedding.register_forward_hook(lambda *call: call[2] / (trainer.state.global_step != 2))
        watch_trainer(trainer, on_nonfinite="skip")
        trainer.train()
        return hf.logged(trainer, "entropy")

    each, (mean,) = entropies(1), entropies(4)
    assert (len(each), mean) == (3, pytest.approx(np.mean(each)))


def test_the_numbers_go_where_report_to_sends_the_trainers_at_its_steps(hf, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    watch = watch_trainer(trainer := hf.trainer_for(report_to="tensorboard", logging_steps=4))
    trainer.train()
    (file,) = Path().rglob("events.*")
    events = EventAccumulator(str(file)).Reload()
    theirs = {event.step: event.value for event in events.Scalars("train/grad_norm")}
    ours = {event.step: event.value for event in events.Scalars("train/gradwatch/grad_l2")}
    assert {step: ours[step] for step in theirs} == pytest.approx(theirs, rel=1e-5)
    assert "train/grad_l2/transformer.h.0.ln_1" in events.Tags()["scalars"]
    assert "gradwatch/" not in capsys.readouterr().out
    assert pickle.loads(pickle.dumps(watch)).dirpath == watch.dirpath


@pytest.mark.filterwarnings(r"ignore:.*from step \d+")
def test_the_set_up_is_checked_and_a_resume_without_its_optimizer_is_told_so(hf):
    from transformers import Trainer

    ids = torch.randint(3, 32, (64, 8)).masked_fill(torch.arange(8) >= 5, 0)
    mask = (torch.arange(8) <= 5).long()
    data = [{"input_ids": t, "attention_mask": mask, "labels": t.masked_fill(t == 0, -100)} for t in ids]
    settings = {"data": data, "cls": Trainer, "save_strategy": "steps", "save_steps": 12, "save_only_model": True}
    watch = watch_trainer(trainer := hf.trainer_for(**settings))
    trainer.train()
    assert [finding.kind for finding in watch.findings] == ["labels_masked"]
    watch = watch_trainer(trainer := hf.trainer_for(max_steps=14, **settings))
    trainer.train(resume_from_checkpoint=True)
    assert "AdamW has lost its moments" in watch.findings[0].message


@pytest.mark.parametrize("per_step", [1, 3])
def test_a_bad_batch_keeps_its_number_across_a_resume_in_mid_epoch(hf, per_step):
    def places(**resume):
        settings = {"max_steps": -1, "gradient_accumulation_steps": per_step, "save_strategy": "steps", "save_steps": 1}
        watch = watch_trainer(trainer := hf.trainer_for(data=hf.texts([hf.BAD]), **settings), on_nonfinite="skip")
        trainer.train(**resume)
        return [(each.step, each.epoch, each.batch_idx, each.samples) for each in watch.incidents]

    whole = places()
    assert [epoch for _, epoch, *_ in whole] == [0, 1, 2]
    step = next(step for step, _, batch_idx, _ in whole if batch_idx >= per_step)
    assert places(resume_from_checkpoint=f"out/checkpoint-{step}") == whole


def test_a_training_step_of_the_users_own_is_guarded_without_an_origin(hf):
    class Own(hf.Weighted):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := hf.Weighted.compute_loss(self, model.train(), inputs))
            return loss.detach()

    watch = watch_trainer(trainer := hf.trainer_for(data=hf.texts([hf.BAD]), cls=Own, max_steps=8), on_nonfinite="skip")
    trainer.train()
    assert "does not call compute_loss" in watch.incidents[0].message
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_a_watch_keeps_no_trainer_alive_and_what_cannot_be_watched_is_refused(hf):
    watch = watch_trainer(trainer := hf.trainer_for(max_steps=2))
    with pytest.raises(ValueError, match="watched already"):
        watch_trainer(trainer)
    trainer.train()
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert (alive(), len(watch.history.curves["loss"].steps)) == (None, 2)
    with pytest.raises(TypeError, match=r"For Lightning's, use Trainer\(callbacks"):
        watch_trainer(trainer_for())


def test_a_lora_fine_tune_of_distilgpt2_across_a_resume(hf):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    def trainer_in(folder, bad=()):
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        model = get_peft_model(base, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1))
        settings = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "learning_rate": 1e-3}
        return hf.trainer_for(model, hf.texts(bad, 48), folder=folder, **settings)

    (plain := trainer_in("plain")).train()
    watch_trainer(first := trainer_in("out"))
    first.train()
    watch = watch_trainer(resumed := trainer_in("out"))
    resumed.train(resume_from_checkpoint="out/checkpoint-3")
    assert_identical(first.model.state_dict(), plain.model.state_dict())
    assert_identical(resumed.model.state_dict(), plain.model.state_dict())
    np.testing.assert_allclose(watch.history.curves["loss"].values, hf.logged(resumed), rtol=1e-6)
    assert (len(hf.logged(resumed)), watch.findings) == (6, [])
    watch_trainer(broken := trainer_in("broken", [hf.BAD]))
    with pytest.raises(NonFiniteError) as error:
        broken.train()
    assert "# culprit" in line_of(error.value.incident.origin)


def test_a_preference_fine_tune_with_trl_and_lora(hf):
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    rows = [{"prompt": f"After {n} comes", "chosen": f" {n + 1}", "rejected": f" {n - 1} again"} for n in range(32)]
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}

    def new_trainer():
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_positions=16, n_embd=16, n_layer=2, n_head=2))
        steps = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        arguments = trl.DPOConfig("out", learning_rate=1e-2, logging_steps=1, **steps, **quiet)
        lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        return trl.DPOTrainer(
            model, args=arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, peft_config=lora
        )

    (plain := new_trainer()).train()
    expected = end_of(plain)
    watch = watch_trainer(trainer := new_trainer(), every_n_steps=1)
    trainer.train()
    assert_identical(end_of(trainer), expected)
    np.testing.assert_allclose(watch.history.curves["loss"].values, hf.logged(trainer), rtol=1e-5)
    np.testing.assert_allclose(watch.history.curves["grad_l2"].values, hf.logged(trainer, "grad_norm"), rtol=1e-5)
    assert all("lora_" in layer for layer in watch.history["grad_l2"].layers)


def test_two_ranks(hf):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29617"]
    result = python(*launch, hf.__file__, "ends")
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(f"ends-{rank}.pt", weights_only=False) for rank in range(2))
    assert_identical(first["watched"]["weights"], first["plain"]["weights"])
    np.testing.assert_allclose(first["watched"]["losses"], first["plain"]["logged"], rtol=1e-6)
    assert_identical(first["skipping"]["weights"], second["skipping"]["weights"])
    assert first["skipping"]["incidents"] == second["skipping"]["incidents"]
    (incident,) = first["skipping"]["incidents"]
    assert (incident.action, incident.origin.op, incident.samples) == ("skipped", "log", (hf.BAD,))
