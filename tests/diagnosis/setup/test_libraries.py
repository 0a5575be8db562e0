"""Published libraries that are built on Lightning, used as their own guides do."""

import numpy as np
import pytest
import torch

from tests.support.mistakes import found_at_once, watch_of

pytestmark = pytest.mark.heavy


def forecaster(name, **settings):
    import pytorch_forecasting as library
    from pytorch_forecasting.data.examples import generate_ar_data

    table = generate_ar_data(seasonality=10.0, timesteps=100, n_series=16, seed=0).astype({"series": str})
    data = library.TimeSeriesDataSet(
        table,
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        max_encoder_length=12,
        max_prediction_length=4,
        time_varying_unknown_reals=["value"],
        static_categoricals=[] if name == "NBeats" else ["series"],
    )
    model = getattr(library, name).from_dataset(data, learning_rate=3e-3, **settings)
    return model, *(data.to_dataloader(train=train, batch_size=16) for train in (True, False))


def molecules(classifies):
    from chemprop import data, models, nn

    rng = np.random.default_rng(0)
    chains = ["C" + "".join(rng.choice(["C", "CO", "CN", "C(=O)", "C(F)"], rng.integers(1, 6))) for _ in range(960)]
    targets = [float("N" in chain) if classifies else chain.count("O") - 1.0 for chain in chains]
    points = [data.MoleculeDatapoint.from_smi(chain, np.array([y])) for chain, y in zip(chains, targets, strict=True)]
    head = (nn.BinaryClassificationFFN if classifies else nn.RegressionFFN)(input_dim=32, hidden_dim=32)
    model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.MeanAggregation(), head, batch_norm=classifies)
    return model, *(data.build_dataloader(data.MoleculeDataset(points), 16, shuffle=mixed) for mixed in (True, False))


SET_UPS = {
    "pytorch-forecasting: TFT": lambda: forecaster("TemporalFusionTransformer", hidden_size=8),
    "pytorch-forecasting: DeepAR": lambda: forecaster("DeepAR", hidden_size=16),
    "pytorch-forecasting: N-BEATS": lambda: forecaster("NBeats", widths=[16, 32], backcast_loss_ratio=0.5),
    "chemprop: regression": lambda: molecules(classifies=False),
    "chemprop: classification": lambda: molecules(classifies=True),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_a_healthy_run_gets_no_finding(name):
    torch.manual_seed(0)
    model, loader, held_out = SET_UPS[name]()
    assert found_at_once(model, loader, validate_on=held_out) == []
    model, loader, held_out = SET_UPS[name]()
    settings = {"max_epochs": 3, "limit_train_batches": 20, "limit_val_batches": 1, "validate_on": held_out}
    watch = watch_of(model, loader, {"every_n_steps": 8, "extra_pass": True}, **settings)
    assert watch.findings == []
    assert not {"squashed_twice", "loss_broadcasts", "schedule_misfit", "dead_units"} & watch.history.unchecked.keys()
