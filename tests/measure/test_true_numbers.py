"""Whole runs, against a float64 reference."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_gradwatch import GradWatch, GradWatchWarning
from lightning_gradwatch.runtime.devices import wide_dtype
from tests.support import runs, stand_in
from tests.support.reference import MEASURES, Reference, assert_matches, statistics, total_norm
from tests.support.runs import Manual, Memory, Regressor, States, TwoOptimizers, data, fit, scaler, small_net, watched

SGD = partial(torch.optim.SGD, lr=0.01)
EXACT = MEASURES[:5]


def compare(make, loader=None, settings=dict, reference=None, options=None, **check):
    reference = reference or Reference()
    for callback in (reference, watch := GradWatch(every_n_steps=1, **options or {})):
        torch.manual_seed(0)
        fit(make(), loader or data(4), callback, **settings())
    reference.check(watch.history, **check)
    return watch


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true", "16-true"])
def test_each_precision(precision):
    compare(lambda: Regressor(optimizer=SGD), settings=lambda: {"precision": precision})


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_under_a_scaler(fused, accumulate):
    if not fused and wide_dtype(runs.place) is not torch.float64:
        pytest.skip("torch's scaler unscales in float64")
    compare(
        lambda: Regressor(optimizer=partial(torch.optim.Adam, fused=fused)),
        settings=lambda: {"plugins": scaler(), "accumulate_grad_batches": accumulate},
        reference=Reference(scale=256, gradients_scaled=fused),
    )


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradients_are_read_after_accumulation_and_before_clipping(algorithm):
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm}
    reference, logger = Reference(), Memory()
    compare(Regressor, data(7), lambda: settings | {"logger": logger}, reference)
    totals = {step: total_norm(layers) for step, layers in reference.seen["grad"].items()}
    assert logger.series("gradwatch/grad_l2") == pytest.approx(totals, rel=1e-6)
    clipped = [t.clamp(-0.01, 0.01) for tensors in reference.seen["grad"][0].values() for t in tensors]
    expected = 0.01 if algorithm == "norm" else statistics(clipped)["l2"]
    assert logger.series("gradwatch/grad_l2_clipped")[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("size", [1e22, 1e-26])
def test_huge_and_tiny_gradients(size):
    compare(lambda: Regressor(optimizer=partial(SGD, lr=0), loss=lambda a, b: F.mse_loss(a, b) * size))


@pytest.mark.parametrize("settings", [{"clip": "norm"}, {"clip": "value"}, {"raw": True}])
def test_manual_optimization_is_read_before_the_users_clipping(settings):
    reference = Reference()
    fit(Regressor(optimizer=partial(SGD, lr=0)), data(3), reference)
    reference.check(watched(Manual(optimizer=partial(SGD, lr=0), **settings), data(3)).history)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = nn.Embedding(20, 6, sparse=True)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.first, self.tied = nn.Linear(6, 6), nn.Linear(6, 6)
        self.tied.weight = self.first.weight
        self.lazy = nn.LazyLinear(3)
        self.unused = nn.Linear(2, 2)
        self.empty = nn.Parameter(torch.zeros(0))
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))

    def forward(self, x):
        hidden = self.frozen(x + self.sparse(x.argmax(1)))
        return self.lazy(self.tied(self.first(self.first(hidden)))) * (self.phase * 1j).real + self.empty.sum()


@pytest.mark.usefixtures("either_backend")
def test_sparse_complex_tied_lazy_frozen_empty_and_unused_parameters():
    if runs.place.type == stand_in.NAME:
        pytest.skip("a lazy module does not survive the move to the stand-in")
    compare(lambda: Regressor(Odd(), SGD))


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.relu, self.flatten = nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Flatten()
        self.attention, self.gru = nn.MultiheadAttention(8, 2, batch_first=True), nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(40, 3)

    def forward(self, x):
        x = self.relu(self.embed(x))
        x = self.gru(self.attention(x, x, x)[0].mul_(2))[0] * 1
        return self.head(self.flatten(x)) + x.sum()


def test_tuples_and_views_that_are_changed_in_place():
    if runs.place.type == stand_in.NAME:
        pytest.skip("the stand-in has no GRU")
    watch = compare(lambda: Regressor(Sequences(), SGD), data(3, shape=(8, 5, 6)))
    assert watch.history["grad_l2"].layers == [
        "net.embed",
        "net.attention",
        "net.attention.out_proj",
        "net.gru",
        "net.head",
    ]


def test_one_in_place_module_after_another():
    def make():
        layers = nn.Linear(6, 8), nn.Dropout(0.2, inplace=True), nn.LeakyReLU(inplace=True), nn.Linear(8, 3)
        return Regressor(nn.Sequential(*layers), SGD)

    compare(make, data(2, shape=(8, 5, 6), out=(8, 5, 3)))


@dataclass
class Output:
    values: dict
    label: str


def test_dicts_dataclasses_and_outputs_that_are_no_tensors():
    class Wrap(nn.Module):
        def forward(self, x):
            return Output({"a": x * 2, "rest": [x * 3, None, x.long(), object()]}, "text")

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.wrap = nn.Parameter(torch.ones(())), Wrap()

        def forward(self, x):
            output = self.wrap(x * self.scale).values
            return output["a"].sum() + 5 * output["rest"][0].sum()

    ((x, _),) = loader = data(1)
    history = watched(Regressor(Net(), loss=lambda a, b: a), loader, include="wrap").history
    assert_matches(history, "act", {0: {"net.wrap": [x * 2, x * 3]}})
    assert_matches(history, "act_grad", {0: {"net.wrap": [torch.ones(48), torch.full((48,), 5.0)]}})


@pytest.mark.parametrize("how", ["reentrant", "plain", "selective"])
def test_activation_checkpointing_counts_each_value_once(how):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    settings = {"use_reentrant": how == "reentrant"} | ({"context_fn": contexts} if how == "selective" else {})

    class Checkpointed(Regressor):
        def forward(self, x):
            return checkpoint(self.net[1:], self.net[0](x), **settings)

    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))

    fit(Regressor(net()), data(3), reference := Reference())
    reference.check(watched(Checkpointed(net()), data(3)).history)


@pytest.mark.usefixtures("either_backend")
def test_large_tensors_are_exact_where_promised_and_close_elsewhere():
    def make():
        return Regressor(nn.Sequential(nn.Linear(300, 1500), nn.ReLU(), nn.Linear(1500, 3)), SGD)

    reference = Reference()
    history = compare(make, data(2, shape=(400, 300), out=(400, 3)), reference=reference, measures=EXACT).history
    relu = statistics(reference.seen["act"][0]["net.1"])
    assert history["act_abs_mean"].values[0, 1] == pytest.approx(relu["abs_mean"], rel=0.03)
    assert history["act_near_zero"].values[0, 1] == pytest.approx(relu["near_zero"], abs=0.02)
    ratio = 0.01 * history["grad_l2"].values / history["weight_l2"].values
    assert history["weight_update_ratio"].values == pytest.approx(ratio, rel=0.03)


@pytest.mark.usefixtures("either_backend")
def test_large_activations_under_autocast():
    def make():
        return Regressor(nn.Sequential(nn.Linear(6, 1500), nn.Tanh(), nn.LayerNorm(1500), nn.Linear(1500, 3)), SGD)

    compare(make, data(2, shape=(65, 6), out=(65, 3)), lambda: {"precision": "bf16-mixed"}, measures=EXACT)


@pytest.mark.usefixtures("either_backend")
def test_more_small_tensors_than_are_held_at_once(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.measure.accumulator._MOST_WAITING", 50)
    monkeypatch.setattr("lightning_gradwatch.measure.probes.updates._BUNDLE", 50)
    compare(Regressor)
    whole, narrowed = (watched(Regressor(), data(2), include=include).history for include in (None, "net.4"))
    for stat in ("grad_abs_mean", "grad_near_zero", "weight_abs_mean", "weight_update_ratio"):
        assert narrowed[stat].layers == ["net.4"]
        assert narrowed[stat].values[:, 0] == pytest.approx(whole[stat].values[:, -1], rel=1e-6)


@pytest.mark.usefixtures("either_backend")
def test_more_alike_layers_than_one_stack_holds(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.measure.kernels.reference._STACK", 100)
    history = compare(
        lambda: Regressor(nn.Sequential(*(nn.Linear(6, 6) for _ in range(7))), SGD), data(2, out=(8, 6))
    ).history
    ratio = 0.01 * history["grad_l2"].values / history["weight_l2"].values
    assert history["weight_update_ratio"].values == pytest.approx(ratio, rel=1e-3)


@pytest.mark.parametrize("rows", [8, 20_000])
def test_a_gradient_of_zeros_that_has_no_memory(rows):
    """The derivative of `sgn` is such a tensor."""
    module = Regressor(nn.Linear(6, 3), loss=lambda output, _: output.sgn().sum())
    history = watched(module, data(1, shape=(rows, 6))).history
    assert history["act_grad_inf"].values.tolist() == [[0]]
    assert history["act_grad_near_zero"].values.tolist() == [[1]]


def test_modules_in_eval_mode_are_measured_and_validation_is_not():
    class Validated(Regressor):
        def validation_step(self, batch, batch_idx):
            self(batch[0] * float("nan"))

    fit(Regressor(small_net().eval()), data(4), reference := Reference(), accumulate_grad_batches=2)
    watch = GradWatch(every_n_steps=1, diagnose=False)  # an untrained BatchNorm in eval mode is a finding
    fit(
        Validated(small_net().eval()),
        data(4),
        watch,
        validate_on=data(1),
        val_check_interval=1,
        accumulate_grad_batches=2,
    )
    reference.check(watch.history)


def test_a_gradient_penalty_is_not_an_activation_gradient():
    class Penalised(Regressor):
        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            torch.autograd.grad(output.sum() * 100, self.net.weight, create_graph=True)
            return output.sum()

    history = watched(Penalised(nn.Linear(6, 3)), data(1)).history
    assert_matches(history, "act_grad", {0: {"net": [torch.ones(8, 3)]}})


def test_layers_that_are_unfrozen_or_added_in_mid_run():
    class Growing(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].requires_grad_(batch_idx >= 2)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                self.net.append(nn.Linear(3, 3, device=self.device))
                self.optimizers().add_param_group({"params": self.net[-1].parameters()})

    series = watched(Growing(), data(5)).history["grad_l2"]
    assert series.layers == ["net.0", "net.1", "net.4", "net.5"]
    assert series.present.T.astype(int).tolist() == [[0, 0, 1, 1, 1], [1] * 5, [1] * 5, [0, 0, 0, 1, 1]]


@pytest.mark.parametrize("toggle", [False, True])
def test_each_optimizer_has_its_own_gradients_and_totals(toggle):
    class Seen(L.Callback):
        def __init__(self):
            self.norms = []

        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.norms.append(statistics([p.grad for p in optimizer.param_groups[0]["params"]])["l2"])

    seen, logger = Seen(), Memory()
    fit(TwoOptimizers(toggle=toggle), data(3), seen, GradWatch(every_n_steps=1), logger=logger)
    for index, layer in enumerate(["first", "second"]):
        expected = pytest.approx(dict(enumerate(seen.norms[index::2])), rel=1e-6)
        assert logger.series(f"grad_l2/{layer}") == expected
        assert logger.series(f"gradwatch/grad_l2/opt{index}") == expected


def test_an_optimizer_that_misses_a_measured_batch_is_measured_at_its_next_step():
    logger = Memory()
    fit(TwoOptimizers(second_every=3), data(9), GradWatch(every_n_steps=4), logger=logger)
    assert list(logger.series("grad_l2/first")) == [0, 3, 7]
    assert list(logger.series("grad_l2/second")) == [2, 5, 8]


def test_the_peak_keeps_a_spike_between_measured_steps():
    loader, logger = data(8), Memory()
    loader.dataset[2][1].mul_(1000)
    fit(
        Regressor(),
        loader,
        reference := Reference(),
        GradWatch(every_n_steps=4, log_stats="grad_l2_peak"),
        logger=logger,
    )
    norms = [statistics(reference.seen["grad"][step]["net.4"])["l2"] for step in range(8)]
    assert logger.series("grad_l2_peak/net.4") == pytest.approx({0: norms[0], 3: norms[2], 7: max(norms[4:])}, rel=1e-6)
    assert logger.series("gradwatch/grad_l2_peak")[3] == pytest.approx(total_norm(reference.seen["grad"][2]), rel=1e-6)


def test_the_update_ratio_is_the_change_that_was_really_made():
    net = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 3))
    nn.init.zeros_(net[1].weight), nn.init.zeros_(net[1].bias)
    states, watch = States(), GradWatch(every_n_steps=1)
    fit(Regressor(net, partial(torch.optim.AdamW, weight_decay=5)), data(3), states, watch)
    before, after = ([state["model"][f"net.0.{name}"] for name in ("weight", "bias")] for state in states.after[:2])
    change = statistics([a - b for a, b in zip(after, before, strict=True)])["l2"]
    series = watch.history["weight_update_ratio"]
    assert series.values[1, 0] == pytest.approx(change / statistics(before)["l2"], rel=1e-5)
    assert series.present[:, 1].tolist() == [False, True, True]


class Functional(nn.Module):
    def __init__(self, layer, activation):
        super().__init__()
        self.layer, self.activation = layer, activation

    def forward(self, x):
        return self.activation(self.layer(x))


@pytest.mark.parametrize(("activation", "name"), [(nn.ReLU(), "net.activation"), (F.relu, "net.layer")])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(6, 8), (5, 7, 6)),
        (lambda: nn.Conv1d(2, 8, 3), (5, 2, 9)),
        (lambda: nn.Conv2d(2, 8, 3), (5, 2, 9, 9)),
    ],
)
def test_dead_units_are_channels_or_the_last_dimension(activation, name, make, shape):
    layer = make()
    layer.bias.data = torch.tensor([-100.0] * 3 + [100.0] * 5)
    series = watched(
        Regressor(Functional(layer, activation), loss=lambda a, b: a.mean()), data(2, shape=shape)
    ).history["act_dead"]
    assert series.layers == [name]
    assert series.values.tolist() == [[3 / 8]] * 2


@pytest.mark.parametrize("activation", [nn.Tanh(), nn.Sigmoid(), nn.Hardtanh(), torch.tanh, torch.sigmoid])
def test_saturated_values(activation):
    layer = nn.Linear(6, 4)
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor([-20.0, 20.0, 20.0, 0.1])
    history = watched(Regressor(Functional(layer, activation), loss=lambda a, b: a.mean()), data(1)).history
    assert history["act_saturated"].values.tolist() == [[0.75]]


def test_include_and_exclude_narrow_the_layers_but_not_the_totals():
    logger = Memory()
    fit(
        Regressor(),
        data(1),
        reference := Reference(),
        watch := GradWatch(include="net", exclude=[r"\.0$", "3"]),
        logger=logger,
    )
    assert watch.history["act_l2"].layers == ["net.1", "net.2", "net.4"]
    assert logger.series("gradwatch/grad_l2")[0] == pytest.approx(total_norm(reference.seen["grad"][0]), rel=1e-6)


class Block(nn.Sequential):
    pass


@pytest.mark.parametrize("blocks", [Block, "Block", [r"net\.[01]$"], r"net\.[01]"])
def test_a_block_is_one_layer(blocks):
    def make():
        torch.manual_seed(0)
        return Regressor(
            nn.Sequential(*(Block(nn.Linear(6, 6), Block(nn.Linear(6, 6))) for _ in "ab"), nn.Linear(6, 3))
        )

    fit(make(), data(1), reference := Reference(layers=["net.0", "net.1", "net.2"]))
    history = watched(make(), data(1), blocks=blocks).history
    reference.check(history, ["act", "act_grad"])
    inside = {
        block: [t for name, tensors in reference.seen["grad"][0].items() if name.startswith(block) for t in tensors]
        for block in ("net.0", "net.1", "net.2")
    }
    assert_matches(history, "grad", {0: inside})


@pytest.mark.parametrize("argument", ["include", "blocks"])
def test_a_choice_that_matches_nothing_warns_and_lists_names(argument):
    with pytest.warns(GradWatchWarning, match=rf"`{argument}` has 'nope'.*'net\.0'"):
        watched(Regressor(), data(1), **{argument: "nope"})


@pytest.mark.parametrize("sources", ["grad", "weight", "act", "act_grad"])
def test_only_the_chosen_source_is_recorded(sources):
    history = watched(Regressor(), data(2), sources=sources).history
    assert {stat for stat in history.stats if stat.endswith("_l2")} == {f"{sources}_l2"}


@pytest.mark.parametrize("sources", ["grad", ("grad", "act")])
def test_layers_stand_in_the_order_of_their_first_call(sources):
    class Backwards(Regressor):
        def __init__(self):
            super().__init__(nn.Linear(6, 3))
            self.idle, self.early = nn.Linear(6, 6), nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
            self.gain = nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.net(self.early(x)) * self.gain + 0 * self.idle.weight.sum()

    logger = Memory()
    watch = watched(Backwards(), data(2), {"logger": logger}, sources=sources)
    assert watch.history["grad_l2"].layers == ["", "early", "net", "idle"]
    assert len(logger.series("grad_l2/_root")) == 2


def test_histograms_count_every_value_and_the_non_finite_ones():
    from lightning_gradwatch.history import bins
    from lightning_gradwatch.history.reader import read_rows

    class Masked(nn.Module):
        def forward(self, x):
            return x.masked_fill(x < -1, -torch.inf)

    ((x, _),) = loader = data(1)
    module = Regressor(nn.Sequential(Masked(), nn.Softmax(1), nn.Linear(6, 3)))
    (row,) = read_rows(watched(module, loader, histograms=True).history, histograms=["act"])
    counts = row.histograms["act"][0]
    assert counts[: bins.NONFINITE_BIN].tolist() == np.histogram(x[x >= -1].numpy(), bins.EDGES)[0].tolist()
    assert counts[bins.NONFINITE_BIN] == (x < -1).sum() > 0


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_near_zero_over_batches_of_different_scale(factor):
    loader = data(2, shape=(1024, 48), out=(1024, 3))
    loader.dataset[1][0].mul_(factor)

    def make():
        return Regressor(nn.Sequential(*(nn.Identity() for _ in range(30)), nn.Linear(48, 3)), SGD)

    compare(make, loader, lambda: {"accumulate_grad_batches": 2}, sources=["act"], measures=["near_zero"])


@pytest.mark.usefixtures("either_backend")
def test_hooks_that_fire_on_several_threads_at_once():
    class Threaded(Regressor):
        def forward(self, x):
            with ThreadPoolExecutor(4) as pool:
                return torch.cat(list(pool.map(self.net, x.split(50))))

    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 500), nn.ReLU(), nn.Linear(500, 3))

    loader = data(2, shape=(4000, 6), out=(4000, 3))
    fit(Threaded(net(), SGD), loader, reference := Reference())
    reference.check(watched(Threaded(net(), SGD), loader).history, ["act", "act_grad"])


def test_a_parameter_that_two_optimizers_share_counts_once():
    class Sharing(TwoOptimizers):
        def configure_optimizers(self):
            return SGD(self.first.parameters(), lr=0), SGD([self.first.bias, *self.second.parameters()], lr=0)

    module = Sharing()
    history, ((x, _),) = watched(module, data(1)).history, data(1)
    gradients = torch.autograd.grad(module.second(module.first(x)).square().mean(), list(module.first.parameters()))
    assert history["grad_rms"].values[0, 0] == pytest.approx(statistics(gradients)["rms"])
    assert history["weight_l2"].values[0, 0] == pytest.approx(statistics(module.first.parameters())["l2"])


def test_the_updates_samples_are_thinned_where_they_would_copy_a_whole_large_model(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.measure.probes.updates._MOST_HELD", 20_000)
    net = nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 200), nn.Linear(200, 3))
    history = watched(Regressor(net, SGD), data(1)).history
    ratio = 0.01 * history["grad_l2"].values / history["weight_l2"].values
    assert history["weight_update_ratio"].values == pytest.approx(ratio, rel=0.1)
    assert history["weight_update_ratio"].values != pytest.approx(ratio, rel=1e-4)


@pytest.mark.parametrize("swaps", [False, True])
def test_the_update_of_a_weight_in_another_layout_or_a_new_storage(swaps):
    class Halving(torch.optim.SGD):
        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                parameter.data = parameter.data / 2 if swaps else parameter.data.div_(2)

    net = nn.Sequential(nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), nn.Flatten(), nn.Linear(4, 3))
    history = watched(Regressor(net, Halving), data(1, shape=(8, 3, 2, 2))).history
    assert history["weight_update_ratio"].values == pytest.approx(np.full((1, 2), 0.5))


def test_saturation_before_a_functional_activation_is_estimated_once_and_then_counted():
    def make():
        return Regressor(Functional(nn.Linear(6, 3), torch.tanh), partial(SGD, lr=0))

    loader = data(2, shape=(2000, 6), out=(2000, 3))
    for x, _ in loader:
        x.mul_(6)
    reference = Reference()
    shares = compare(make, loader, reference=reference).history["act_saturated"].values[:, 0]
    expected = [
        (seen["net.layer"][0].tanh().abs() >= 0.99).float().mean().item() for seen in reference.seen["act"].values()
    ]
    assert shares[0] == pytest.approx(expected[0], abs=0.005)
    assert shares[1] == pytest.approx(expected[1])
