"""Which samples of the data set are guilty."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_gradwatch import GradWatch
from tests.support.runs import Regressor, assert_identical, fit, random_state, state_of

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite", "ignore:.*incidents", "ignore:(?i).*samples? .* failed")
BAD = {7, 33, 70, 101, 158}


def rows(bad=BAD, value=math.nan):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(160, 6, generator=generator), torch.randn(160, 3, generator=generator)
    x[list(bad)] = value
    return TensorDataset(x, y)


def incidents(module, loader, trainer=None, **options):
    fit(module, loader, watch := GradWatch(on_nonfinite="skip", diagnose=False, **options), **trainer or {})
    return watch.incidents


def named(found):
    return sorted(index for incident in found for index in incident.samples)


@pytest.mark.parametrize(
    ("loading", "trainer", "options"),
    [
        ({}, {}, {}),
        ({"num_workers": 2}, {}, {"explain": False}),
        ({"num_workers": 1, "persistent_workers": True}, {}, {"explain": False, "save_repro": False}),
        ({}, {"accumulate_grad_batches": 5}, {}),
    ],
)
def test_every_incident_names_its_samples(loading, trainer, options):
    loader = DataLoader(rows(), 8, shuffle=True, **loading)
    assert named(incidents(Regressor(), loader, trainer | {"max_epochs": 2}, **options)) == sorted([*BAD] * 2)


def test_the_order_the_random_state_and_the_loader_are_left_alone():
    class Planned(Regressor):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 40  # which makes the first iterator
            return super().configure_optimizers()

    def outcome(*callbacks, bad=()):
        trainer = fit(Planned(), loader := DataLoader(rows(bad), 8, shuffle=True), *callbacks, max_epochs=2)
        assert type(pickle.loads(pickle.dumps(loader)).batch_sampler) is torch.utils.data.BatchSampler
        return state_of(trainer), random_state()

    assert_identical(outcome(GradWatch(diagnose=False)), outcome())
    outcome(watch := GradWatch(on_nonfinite="skip", diagnose=False), bad=[9])
    assert named(watch.incidents) == [9, 9]


def test_a_row_that_is_finite_and_fails_in_the_model():
    class Normalised(nn.Linear):
        def forward(self, x):
            return super().forward(x / x.norm(dim=1, keepdim=True))

    assert named(incidents(Regressor(Normalised(6, 3)), DataLoader(rows([41], 0.0), 8, shuffle=True))) == [41]


def test_an_axis_that_only_looks_like_the_batchs_singles_out_nothing():
    class ByFeature(nn.Linear):
        def forward(self, x):
            return super().forward(x * (1 / x.std(0)))

    dataset = rows(())
    dataset.tensors[0][12:18, 4] = 1.0
    (incident,) = incidents(Regressor(ByFeature(6, 3)), DataLoader(dataset, 6), {"max_steps": 5})
    assert incident.samples == ()
    assert "The batch held samples 12 to 17 of the data set." in incident.message


def test_labels_that_are_nan_by_design_are_not_guilty():
    dataset = rows()
    dataset.tensors[1][::3, 0] = math.nan
    module = Regressor(loss=lambda output, target: F.mse_loss(output, target.nan_to_num()))
    assert named(incidents(module, DataLoader(dataset, 8))) == sorted(BAD)


def test_ids_and_paths_are_quoted_as_text():
    class OnDicts(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["x"], batch["y"]), batch_idx)

    items = [{"x": x, "y": y, "path": f"\x1b[2J{n}.png", "image_id": n + 500} for n, (x, y) in enumerate(rows([13]))]
    (incident,) = incidents(OnDicts(), DataLoader(items, 8))
    assert r"13 of the data set: batch['path'][5] is '\x1b[2J13.png'; batch['image_id'][5] is 513." in incident.message


def test_a_dict_for_each_sample_is_named_once():
    class Detector(Regressor):
        def training_step(self, batch, batch_idx):
            sizes = torch.cat([target["boxes"] for target in batch[1]]).log()
            return (self.net(torch.stack(batch[0])).mean() - sizes).square().mean()

    targets = [{"boxes": torch.full((1 + n % 3, 2), 2.0 * (n != 13))} for n in range(32)]
    items = [(torch.randn(6), target) for target in targets]
    (incident,) = incidents(Detector(), DataLoader(items, 32, collate_fn=lambda rows: tuple(zip(*rows, strict=True))))
    assert "from batch[1][i]['boxes'], through no weight" in incident.message
    assert incident.samples == (13,)


class Packed:
    """A library's own batch class."""

    def __init__(self, items):
        self.x, self.y = default_collate(items)

    def __getitem__(self, at):
        return (self.x, self.y)[at]

    def __iter__(self):
        return iter((self.x, self.y))


class InFileOrder(TensorDataset):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


def by_label(batch, *_):
    return [part[batch[1][:, 1].argsort()] for part in batch]


def sort_in_place(batch, *_):
    for part, ordered in zip(batch, by_label(batch), strict=True):
        part.copy_(ordered)


def mixup(batch, *_):
    return [0.7 * batch[0] + 0.3 * batch[0].roll(1, 0), batch[1]]


WAYS = {
    "a collate function": ({"collate_fn": lambda items: default_collate(items)}, {}),
    "a batch class": ({"collate_fn": Packed}, {}),
    "a batch class and a worker": ({"collate_fn": Packed, "num_workers": 1}, {}),
    "a collate function that sorts": ({"collate_fn": lambda items: by_label(default_collate(items))}, {}),
    "a data set that sorts": ({}, {}),
    "a hook": ({}, {"on_after_batch_transfer": lambda batch, _: [batch[0] * 2, batch[1]]}),
    "a hook that sorts": ({}, {"on_before_batch_transfer": by_label}),
    "a hook that shuffles": ({}, {"on_after_batch_transfer": lambda b, _: [b[0][torch.randperm(8)], b[1]]}),
    "a hook that mixes": ({}, {"on_after_batch_transfer": mixup}),
    "a batch hook that looks": ({}, {"on_train_batch_start": lambda *_: None}),
    "a batch hook that sorts": ({}, {"on_train_batch_start": sort_in_place}),
}


@pytest.mark.parametrize("way", WAYS)
def test_samples_are_named_whatever_moves_the_rows(way):
    (loading, hooks), module, bad = WAYS[way], Regressor(), {*BAD, *range(120, 131)}
    vars(module).update(hooks)
    dataset = InFileOrder(*rows(bad).tensors) if way == "a data set that sorts" else rows(bad)
    assert named(incidents(module, DataLoader(dataset, 8, shuffle=True, **loading))) == sorted(bad)


@pytest.mark.parametrize("way", [way for way in WAYS if way not in ("a hook that mixes", "a data set that sorts")])
def test_so_is_a_finite_one_that_fails_in_the_model(way):
    class Normalised(nn.Linear):
        def forward(self, x):
            return super().forward(x / x.norm(dim=1, keepdim=True))

    (loading, hooks), module = WAYS[way], Regressor(Normalised(6, 3))
    vars(module).update(hooks)
    assert named(incidents(module, DataLoader(rows([41], 0.0), 8, shuffle=True, **loading))) == [41]


def test_ids_that_a_hook_left_behind_are_not_quoted():
    class Sorting(Regressor):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"x": batch["x"].flip(0)}

        def training_step(self, batch, batch_idx):
            return super().training_step((batch["x"], batch["y"]), batch_idx)

    items = [{"x": x, "y": y, "id": n} for n, (x, y) in enumerate(rows([13]))]
    (incident,) = incidents(Sorting(), DataLoader(items, 8))
    assert "The guilty sample is 13 of the data set.\n" in incident.message


def test_checking_a_sample_leaves_the_data_set_as_it_was():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.rand((), generator=self.source) + torch.rand(()), y

    def outcome(collate):
        dataset, module = Noisy(*rows([13]).tensors), Regressor()
        dataset.source = torch.Generator().manual_seed(0)
        assert named(incidents(module, DataLoader(dataset, 8, collate_fn=collate))) == [13]
        return module.state_dict()

    assert_identical(outcome(Packed), outcome(default_collate))


def test_a_sample_that_cannot_be_checked_is_not_blamed():
    class InWorkers(TensorDataset):
        def __getitem__(self, index):
            assert torch.utils.data.get_worker_info()
            return super().__getitem__(index)

    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    (incident,) = incidents(Regressor(), DataLoader(InWorkers(*rows([13]).tensors), 8, collate_fn=Packed, **workers))
    assert (incident.samples, "The batch held samples 8 to 15" in incident.message) == ((), True)


def test_an_iterable_data_set_has_no_indices():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows([13]))

    (incident,) = incidents(Regressor(), DataLoader(Stream(), 8))
    assert (incident.samples, "of the data set" in incident.message) == ((), False)


def test_a_long_list_of_samples_says_how_many_it_leaves_out():
    loader = DataLoader(rows(bad=[]), batch_sampler=[[0, 1, 2, *range(4, 100, 2)]])
    (incident,) = incidents(Regressor(loss=lambda output, _: output[:0].mean()), loader)
    assert "The batch held samples 0 to 2, 4, 6, " in incident.message
    assert " 64 and 17 more of the data set." in incident.message


@pytest.mark.parametrize("index", [16, 21, 31])
@pytest.mark.parametrize("loss", [F.mse_loss, lambda output, y: (output - y)[y[:, 1] > 0].square().mean()])
def test_a_row_that_fails_in_a_sum_or_in_a_selection_is_found_by_halving(index, loss):
    dataset = rows(bad=[])
    dataset.tensors[1][index] = 1e30
    (incident,) = incidents(Regressor(loss=loss), DataLoader(dataset, 16))
    assert incident.samples == (index,)


def test_long_names_do_not_fill_the_message():
    net = nn.Sequential()
    net.add_module("a_rather_long_name_of_an_encoder", nn.Sequential(*(nn.Linear(6, 6) for _ in range(5))))
    (incident,) = incidents(Regressor(net.append(nn.Linear(6, 3))), DataLoader(rows(bad=[3]), 80), explain=False)
    assert "for 'net.a_rather_long_name_of_an_encoder.0.weight' and 11 more." in incident.message


@pytest.mark.parametrize("by", ["offsets", "lengths"])
def test_a_packed_batch_is_made_again_and_never_has_its_rows_swapped(by):
    """Offsets that do not fit their tokens would be a device-side assert on CUDA."""

    def packed(samples):
        lengths = torch.tensor([len(tokens) for tokens in samples])
        return torch.cat(samples), lengths if by == "lengths" else lengths.cumsum(0) - lengths

    class Bags(Regressor):
        def training_step(self, batch, batch_idx):
            tokens, numbers = batch
            lengths = numbers if by == "lengths" else numbers.diff(append=numbers.new_tensor([len(tokens)]))
            fits.append(lengths.min().item() > 0 and lengths.sum().item() == len(tokens))
            return self.net(tokens, lengths.cumsum(0) - lengths).norm(dim=1).log().mean()

    fits, texts = [], [torch.full((1 + index % 5,), int(index != 21)) for index in range(32)]
    found = incidents(Bags(nn.EmbeddingBag(2, 4, padding_idx=0)), DataLoader(texts, 8, collate_fn=packed))
    assert all(fits)
    assert named(found) == [21]
