"""`gradwatch inspect`, and `find_nonfinite` on a state dict."""

import argparse
import json
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_gradwatch import find_nonfinite
from lightning_gradwatch.cli import main
from lightning_gradwatch.measure.checkpoints import stored
from tests.support.runs import ROOT, Regressor, data, fit

CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int64: "I64"}


def save_safetensors(state, file):
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in state.items():
        values = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        places = [len(body), len(body := body + values)]
        header[name] = {"dtype": CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": places}
    text = json.dumps(header).encode()
    Path(file).write_bytes(len(text).to_bytes(8, "little") + text + body)


def save_shards(state, folder):
    os.mkdir(folder)
    files = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(state)}
    for file in set(files.values()):
        save_safetensors({name: state[name] for name in state if files[name] == file}, Path(folder, file))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


SAVERS = {
    "state_dict": torch.save,
    "old format": lambda state, file: torch.save(state, file, _use_new_zipfile_serialization=False),
    "nested": lambda state, file: torch.save({"model": state, "args": argparse.Namespace(lr=1), "epoch": 3}, file),
    "safetensors": save_safetensors,
    "shards": save_shards,
}


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(5)))


@pytest.fixture
def found(capsys, monkeypatch):
    monkeypatch.setattr(stored, "_PIECE", 100)

    def inspect(*arguments):
        assert main(["inspect", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return inspect


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("saver", SAVERS)
def test_the_suspect_tensors_are_named_in_every_format(found, saver, dtype):
    state = stack().to(dtype).state_dict() | {"count": torch.zeros(3).long()}
    state["mask"] = torch.full((3, 3), -torch.inf, dtype=dtype).triu(1)
    state["1.weight"][-1, -3:] = torch.tensor([torch.nan, torch.nan, -torch.inf])
    state["2.bias"].zero_()
    state["3.weight"] *= 100
    SAVERS[saver](state, "saved")
    result = found("saved")
    assert result["nonfinite"] == [{"name": "1.weight", "nan": 2, "infinite": 1, "size": 256}]
    assert result["zero"] == ["2.bias"]
    (outsized,) = result["outsized"]
    assert outsized["name"] == "3.weight"
    assert outsized["rms"] == pytest.approx(state["3.weight"].double().square().mean().sqrt().item(), rel=1e-5)
    assert find_nonfinite(state) == ["1.weight"]


def test_a_lightning_checkpoint_has_its_optimizer_checked_too(found, capsys):
    fit(Regressor(), data(), enable_checkpointing=True).save_checkpoint("last.ckpt")
    assert [found("last.ckpt")[key] for key in ("nonfinite", "zero", "outsized")] == [[], [], []]
    checkpoint = torch.load("last.ckpt")
    assert find_nonfinite(checkpoint) == []
    checkpoint["optimizer_states"][0]["state"][4]["exp_avg_sq"][0, 0] = torch.inf
    checkpoint["state_dict"]["\x1b[2J"] = torch.zeros(2)
    torch.save(checkpoint, "last.ckpt")
    main(["inspect", "last.ckpt"])
    text = capsys.readouterr().out
    assert "optimizer_states.0.state.4.exp_avg_sq (of net.4.weight): 1 infinite of 24" in text
    assert "\x1b" not in text
    assert find_nonfinite(checkpoint) == ["optimizer_states.0.state.4.exp_avg_sq"]


def test_views_tiny_values_and_a_whole_pickled_model_are_read_rightly(found):
    base = torch.arange(400.0).view(20, 20)
    base[0, 1] = torch.nan
    torch.save({"columns": base[:, ::2], "turned": base.T, "tiny": torch.full((4,), 1e-30), "none": base[:0]}, "a")
    result = found("a")
    assert ([each["name"] for each in result["nonfinite"]], result["zero"]) == (["turned"], [])
    (model := stack())[2].weight.data[0, 0] = torch.nan
    torch.save(model, "b")
    assert [each["name"] for each in found("b")["nonfinite"]] == ["2.weight"]


def test_it_says_what_moved_across_formats_prefixes_and_memory_layouts(found, capsys):
    before = stack().state_dict()
    before["0.bias"][0] = torch.nan
    save_safetensors(before | {"gone": torch.ones(2)}, "before")
    after = {f"net.{name}": tensor.clone() for name, tensor in before.items()}
    after["net.1.weight"] = after["net.1.weight"].T.contiguous().T
    after["net.4.weight"] *= 1.25
    after["net.3.bias"][7] += 1e-6
    torch.save({"state_dict": after | {"new": torch.ones(2)}}, "after")
    result = found("after", "--against", "before")
    assert [each["name"] for each in result["moved"]] == ["net.4.weight", "net.3.bias"]
    assert result["moved"][0]["change"] == pytest.approx(0.25)
    assert (len(result["unmoved"]), result["added"], result["removed"]) == (8, ["new"], ["net.gone"])
    main(["inspect", "after", "--against", "before"])
    assert "2 of 10 tensors moved" in capsys.readouterr().out


@pytest.mark.parametrize(("new", "old"), [("model.", "module."), ("student.net.", ""), ("", "module.model.")])
def test_either_checkpoint_may_have_a_prefix_and_a_parameter_outside_it(found, new, old):
    for file, prefix in (("new", new), ("old", old)):
        torch.save({f"{file}_scale": torch.ones(())} | stack().state_dict(prefix=prefix), file)
    result = found("new", "--against", "old")
    assert (len(result["unmoved"]), result["added"], len(result["removed"])) == (10, ["new_scale"], 1)


def test_two_models_are_not_taken_for_one_because_a_layer_has_the_same_shape(capsys):
    for file, names in (("new", "abc"), ("old", "xyz")):
        torch.save(nn.ModuleDict({name: nn.LayerNorm(4) for name in names}).state_dict(), file)
    assert main(["inspect", "new", "--against", "old"]) == 1
    assert "no weights in common" in capsys.readouterr().err


def test_a_single_value_beside_the_model_counts_and_a_best_score_of_infinity_does_not(found):
    values = {"log_alpha": torch.nan, "temperature": torch.inf, "best_loss": torch.inf}
    torch.save({"model": stack().state_dict()} | {name: torch.tensor(value) for name, value in values.items()}, "a")
    assert [each["name"] for each in found("a")["nonfinite"]] == ["log_alpha", "temperature"]


def spoiled_adam(parameters):
    optimizer = torch.optim.Adam(parameters)
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    optimizer.state[parameters[0]]["exp_avg"][0] = torch.nan
    return optimizer.state_dict()


def test_a_folder_of_accelerate_has_each_of_its_optimizers_checked(found):
    os.mkdir("state")
    save_safetensors((model := stack()).state_dict(), "state/model.safetensors")
    for name in ("optimizer", "optimizer_1"):
        torch.save(spoiled_adam(list(model.parameters())), f"state/{name}.bin")
    assert [each["name"] for each in found("state")["nonfinite"]] == ["state.0.exp_avg", "optimizer_1.state.0.exp_avg"]


def test_parameters_of_one_shape_are_not_named_for_sure(found):
    model = stack()
    torch.save({"model": model.state_dict(), "optimizer": spoiled_adam(list(model[::-1].parameters()))}, "a")
    (spoiled,) = found("a")["nonfinite"]
    assert spoiled["name"] == "optimizer.state.0.exp_avg (of 0.weight, if the optimizer has the model's order)"


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_of_the_file_runs(found):
    torch.save({"state_dict": stack().state_dict(), "hyper_parameters": Payload()}, "a")
    assert found("a")["tensors"] == 10
    assert not os.path.exists("ran")


def cut(saver, share):
    def make(file):
        SAVERS[saver](stack().state_dict(), file)
        os.truncate(file, int(share * os.path.getsize(file)))

    return make


def without_a_shard(folder):
    save_shards(stack().state_dict(), folder)
    next(Path(folder).glob("*2-of*")).unlink()


def archive(file):
    with zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr("a/b.txt", "text")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda file: None, "no such file or folder"),
        (os.mkdir, "holds no checkpoint"),
        (lambda file: Path(file).touch(), "is empty"),
        (cut("state_dict", 0.5), "cut short"),
        (cut("old format", 0.98), "cut short"),
        (cut("safetensors", 0.9), "cut short"),
        (cut("safetensors", 0.02), "header cannot be read"),
        (without_a_shard, "which is missing"),
        (archive, "not one that torch.save wrote"),
        (lambda file: Path(file).write_bytes(pickle.dumps(Payload())), "not one that torch.save wrote"),
        (lambda file: Path(file).write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda file: Path(file).write_bytes((ROOT / "tests/samples/history-1.db").read_bytes()), "gradwatch show"),
        (lambda file: torch.save({"epoch": 1}, file), "no floating-point tensor"),
    ],
)
def test_a_damaged_or_foreign_file_gets_its_cause(make, words, capsys):
    make("file")
    assert main(["inspect", "file"]) == 1
    assert words in capsys.readouterr().err
    assert not os.path.exists("ran")


def test_the_old_format_is_cut_short_wherever_it_ends_among_its_tensors(capsys):
    SAVERS["old format"]({name: torch.ones(2) for name in "abc"}, "file")
    size = os.path.getsize("file")
    for missing in range(1, 3 * 16):  # each tensor has 8 bytes of length and 8 of values
        os.truncate("file", size - missing)
        assert main(["inspect", "file"]) == 1
        assert "cut short" in capsys.readouterr().err
