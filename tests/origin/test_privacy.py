"""The user's data goes only into a reproduction, which holds what its message lists and only its owner can read."""

from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradwatch import GradWatch, NonFiniteError, reproduce, watch_loop, write_report
from tests.origin.test_samples import rows
from tests.support.runs import Regressor, data, fit, watched

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")
SECRET = "MADE_UP_SECRET"


def files_holding(text):
    return [file.name for file in Path().rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


class Client:
    def __init__(self):
        self.key, self.retries = SECRET, 3


def test_a_reproduction_holds_no_strings_of_the_module_and_names_the_rest():
    module = Regressor()
    module.token, module.pairs, module.client, module.config = SECRET, [(1, SECRET)], Client(), {"key": SECRET}
    module.net[0].url, module.net[0].mask, module.gain = SECRET, torch.ones(3), 0.5
    (incident,) = watched(module, data(bad=[1]), on_nonfinite="skip").incidents
    assert files_holding(SECRET) == []
    assert "the attributes 'net.0.mask', 'gain' and 'client.retries'." in incident.message
    assert reproduce(incident.repro, Regressor()) == incident.origin


def test_nor_strings_among_a_calls_other_arguments():
    module = Regressor()
    with suppress(NonFiniteError), watch_loop(module, optimizer := module.configure_optimizers()) as watch:
        batch, others = next(iter(data(bad=[0]))), ({"key": SECRET}, SECRET, {"gain": 2.0})
        watch.call(lambda batch, *_: module.training_step(batch, 0), batch, *others).backward()
        optimizer.step()
    assert files_holding(SECRET) == []
    assert "and the call's argument 3." in watch.incidents[0].message


def test_only_its_owner_can_read_it():
    (incident,) = watched(Regressor(), data(bad=[1]), on_nonfinite="skip").incidents
    assert [path.stat().st_mode & 0o777 for path in (incident.repro, *incident.repro.iterdir())] == [0o700] + [
        0o600
    ] * 3


@pytest.mark.parametrize("options", [{}, {"explain": False}])
@pytest.mark.parametrize("hook", [False, True])
def test_it_holds_no_more_of_a_storage_than_is_used(hook, options):
    x, y = torch.randn(100_000, 6), torch.randn(100_000, 3)
    x[20] = torch.nan
    module = Regressor()
    module.register_buffer("corner", x[:2, 0])
    module.first, module.net[0].weight = [y[0]], nn.Parameter(x[-8:])
    if hook:
        module.on_after_batch_transfer = lambda batch, _: (batch[0] * 2, batch[1])
    batches = [(x[at : at + 8], y[at : at + 8]) for at in range(0, 40, 8)]
    (incident,) = watched(module, DataLoader(batches, None), on_nonfinite="stop", **options).incidents
    assert sum(file.stat().st_size for file in incident.repro.iterdir()) < 100_000


class OnDicts(Regressor):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch["x"], batch["y"]), batch_idx)


@pytest.mark.parametrize(
    ("key", "value", "is_quoted"),
    [
        ("note", "The patient has diabetes", False),
        ("note", "diabetes", False),
        ("note", "病人有糖尿病", False),
        ("note", "He has diabetes, see scan.png", False),
        ("author", "jane.doe", False),
        ("name", "Jane", False),
        ("user_id", "jane@example.org", False),
        ("id", "What is the patient ill with?", False),
        ("file", "Dear doctor, I am ill", False),
        ("profile", "diabetic", False),
        ("url", "https://example.org/a.jpg?token=abc", False),
        ("id", "utt-0042", True),
        ("imageId", "a81f", True),
        ("image", "train/n01/3.JPEG", True),
        ("audio_path", "My Music/take 3.aiff", True),
    ],
)
def test_a_message_quotes_ids_and_paths_and_no_free_text(key, value, is_quoted):
    items = [{"x": x, "y": y, key: value} for x, y in rows([13])][:16]
    (incident,) = watched(OnDicts(), DataLoader(items, 8), on_nonfinite="skip").incidents
    assert (incident.samples, value in incident.message) == ((13,), is_quoted)


@pytest.mark.parametrize("key", ["label_id", "label_ids", "class_idx", "tokenId"])
def test_a_label_is_no_id(key):
    items = [{"x": x, "y": y, key: 717171} for x, y in rows([13])][:16]
    (incident,) = watched(OnDicts(), DataLoader(items, 8), on_nonfinite="skip").incidents
    assert (incident.samples, "717171" in incident.message) == ((13,), False)


@pytest.mark.parametrize("key", ["MARK has flu", "MARK@example.org", ("MARK", 1), "MARK" * 20])
@pytest.mark.parametrize("value", [torch.nan, -1.0])
def test_a_key_that_may_be_data_is_not_shown(key, value):
    class OnValues(Regressor):
        def training_step(self, batch, batch_idx):
            return self.net(torch.stack([x for item in batch for x in item.values()]).log()).mean()

    items = [{key: torch.full((6,), value if at == 13 else 2.0)} for at in range(16)]
    (incident,) = watched(OnValues(), DataLoader(items, 8, collate_fn=list), on_nonfinite="skip").incidents
    assert "][...]" in incident.message
    assert "MARK" not in repr(incident)


@pytest.mark.parametrize("fails", ["at first", "in the replay"])
def test_the_words_of_an_exception_reach_the_user_and_no_logger(fails):
    class Checking(OnDicts):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            calls.append(batch_idx)
            assert loss.isfinite() or (fails != "at first" and calls.count(1) == 1), batch["note"][5]
            return loss

    calls, items = [], [{"x": x, "y": y, "note": f"The secret is {SECRET}"} for x, y in rows([13])][:16]
    fit(Checking(), DataLoader(items, 8), watch := GradWatch(on_nonfinite="skip"), logger=TensorBoardLogger("logs"))
    write_report(watch.history, "report.html")
    assert files_holding(SECRET) == ["batches.pt"]
    assert "AssertionError" in watch.history.incidents[0].message
    assert SECRET in watch.incidents[0].message


def test_a_batch_that_cannot_be_saved_leaves_no_file():
    class OnObjects(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch.x, batch.y), batch_idx)

    watched(OnObjects(), iter([SimpleNamespace(x=x, y=y, note=SECRET) for x, y in data(bad=[1])]), on_nonfinite="skip")
    assert files_holding(SECRET) == []
