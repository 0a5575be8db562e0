"""Tiny Lightning runs that go non-finite in ways that are hard to trace, each modelled on a public report.

The labels are model-labelled, and were confirmed by probing each run without the callback.
kind='crash': another exception ends the run before a loss exists. kind='validation': only validation fails.
`step` is the step at which the first non-finite value that matters is born.
`phase` is 'setup' when the value exists before training begins, and 'transfer' when a batch hook makes it.
Three are answered by a finding: fast_path_in_eval, clipped_kl_drains_scaler, and schedule_goes_negative well before
its NaN. In running_variance_of_one it is enough to name the attribute that carried the value over.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

from tests.support.cases import BATCH, Base, Case, batches, digits, fp16_mixed, mlp

CASES: dict[str, Callable[[], Case]] = {}


def case(builder):
    CASES[builder.__name__] = builder
    return builder


# --- case: normal_rejects_observation
class GaussianActor(Base):
    def __init__(self):
        super().__init__()
        self.body = mlp(6, 16, 2, act=nn.Tanh)
        self.log_std = nn.Parameter(torch.zeros(2))

    def training_step(self, batch, batch_idx):
        observation, action = batch
        return -Normal(self.body(observation), self.log_std.exp()).log_prob(action).mean()


@case
def normal_rejects_observation():
    """One observation holds NaN, and Normal's argument check raises ValueError before a loss exists."""
    torch.manual_seed(0)
    observation = torch.randn(10 * BATCH, 6)
    action = observation[:, :2].clone()
    observation[6 * BATCH + 5, 3] = float("nan")  # culprit
    return Case(
        GaussianActor(), batches(observation, action), {"max_steps": 10}, "crash", step=6, phase="input", layer=""
    )


# --- case: matcher_cost_overflows
class MaskMatcher(nn.Module):
    @torch.no_grad()
    def forward(self, logits, masks):
        from scipy.optimize import linear_sum_assignment

        cost = torch.einsum("qp,tp->qt", F.softplus(-logits), masks) / masks.shape[1]  # culprit
        return linear_sum_assignment(cost.float().numpy())


class MaskPredictor(Base):
    lr = 1e-4

    def __init__(self):
        super().__init__()
        self.queries = nn.Linear(4, 3)
        self.matcher = MaskMatcher()
        nn.init.constant_(self.queries.bias, -5.0)

    def training_step(self, batch, batch_idx):
        pixels, masks = batch[0][0], batch[1][0]
        logits = self.queries(pixels).T
        rows, columns = self.matcher(logits, masks)
        return F.binary_cross_entropy_with_logits(logits[rows], masks[columns])


@case
def matcher_cost_overflows():
    """A large object's summed cost does not fit float16, and scipy's assignment raises ValueError."""
    torch.manual_seed(0)
    masks = (torch.rand(8, 2, 16384) < 0.1).float()
    masks[5, 1] = 1
    return Case(
        MaskPredictor(),
        batches(torch.randn(8, 16384, 4), masks, size=1),
        {"max_steps": 8, "plugins": fp16_mixed()},
        "crash",
        step=5,
        phase="forward",
        ops={"einsum", "bmm"},
        layer="matcher",
    )


# --- case: box_assert_after_overflow
class BoxHead(Base):
    def __init__(self):
        super().__init__()
        self.expand = nn.Linear(8, 32)
        self.norm = nn.LayerNorm(32)
        self.boxes = nn.Linear(32, 4)
        nn.init.normal_(self.expand.weight, std=2.0)

    def training_step(self, batch, batch_idx):
        x, target = batch
        hidden = self.expand(x)  # culprit
        centre, size = self.boxes(self.norm(hidden)).sigmoid().chunk(2, dim=1)
        low, high = centre - size / 2, centre + size / 2
        assert (high >= low).all(), "a box is inside out"
        return F.l1_loss(torch.cat([low, high], dim=1), target)


@case
def box_assert_after_overflow():
    """A float16 overflow turns one box into NaN, and the user's own AssertionError blames the geometry."""
    torch.manual_seed(0)
    x = torch.randn(10 * BATCH, 8)
    x[7 * BATCH + 2] = 2e4
    return Case(
        BoxHead(),
        batches(x, torch.rand(10 * BATCH, 4)),
        {"max_steps": 10, "plugins": fp16_mixed()},
        "crash",
        step=7,
        phase="forward",
        ops={"linear", "addmm"},
        layer="expand",
    )


# --- case: fast_path_in_eval
class BiasedEncoder(Base):
    def __init__(self, held_out):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 10)
        self.register_buffer("bias", -0.1 - (torch.arange(8.0) - torch.arange(8.0)[:, None]).abs())
        self.held_out = held_out

    def forward(self, x):
        return self.head(self.layer(x.view(-1, 8, 8), src_mask=self.bias).mean(1))  # culprit

    def validation_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("val_loss", loss)
        return loss

    def val_dataloader(self):
        return self.held_out


@case
def fast_path_in_eval():
    """Only validation is NaN: the encoder's inference kernel reads an additive bias as a mask that shuts every key."""
    torch.manual_seed(0)
    x, y = digits()
    return Case(
        BiasedEncoder(batches(x[-32:], y[-32:])),
        batches(x[:96], y[:96]),
        {"max_epochs": 3},
        "validation",
        phase="forward",
        ops={"_transformer_encoder_layer_fwd"},
        layer="layer",
    )


# --- case: gamma_after_transfer
class AugmentedOnDevice(Base):
    def __init__(self):
        super().__init__()
        self.net = mlp(64, 16, 10)

    def forward(self, x):
        return self.net(x)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        if torch.rand(()) < 0.5:
            x = x + 0.05 * torch.randn_like(x)
        if torch.rand(()) < 0.3:
            x = x ** (0.7 + 0.6 * torch.rand(()))  # culprit
        return x, y


@case
def gamma_after_transfer():
    """The dataset is clean; on the device, a random gamma follows noise that made some pixels negative."""
    torch.manual_seed(0)
    return Case(
        AugmentedOnDevice(),
        batches(*digits()),
        {"max_steps": 40},
        "nonfinite",
        step=13,
        phase="transfer",
        ops={"pow"},
        layer="",
    )


# --- case: schedule_goes_negative
class OverrunSchedule(Base):
    def __init__(self):
        super().__init__()
        self.net = mlp(64, 32, 10)

    def forward(self, x):
        return self.net(x)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20)  # culprit
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


@case
def schedule_goes_negative():
    """A linear decay that is shorter than the run takes the learning rate below 0, and the loss climbs to NaN."""
    torch.manual_seed(0)
    return Case(
        OverrunSchedule(),
        batches(*digits()),
        {"max_steps": 200},
        "nonfinite",
        step=96,
        phase="optimizer",
        ops={"sgd"},
        layer="",
    )


# --- case: running_variance_of_one
class RunningScale:
    def __init__(self):
        self.variance = torch.ones(())

    def update(self, values):
        self.variance = 0.9 * self.variance + 0.1 * values.var()  # culprit


class ScaledReturns(Base):
    def __init__(self):
        super().__init__()
        self.net = mlp(8, 16, 1)
        self.scale = RunningScale()

    def training_step(self, batch, batch_idx):
        x, returns = batch
        loss = F.mse_loss(self.net(x), returns / (self.scale.variance + 1e-8).sqrt())
        self.scale.update(returns)
        return loss


@case
def running_variance_of_one():
    """The epoch's last batch has one row, whose variance spoils a running scale; the next step's loss is NaN."""
    torch.manual_seed(0)
    x = torch.randn(8 * BATCH + 1, 8)
    return Case(
        ScaledReturns(),
        batches(x, x.sum(1, keepdim=True)),
        {"max_epochs": 2},
        "nonfinite",
        step=8,
        phase="forward",
        ops={"var"},
        layer="",
    )


# --- case: codebook_empty_cluster
class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.zeros(4, 3))
        self.seeded = False

    @torch.no_grad()
    def seed(self, z):
        nearest = torch.cdist(z, z[:4]).argmin(1)
        self.codes.copy_(torch.stack([z[nearest == code].mean(0) for code in range(4)]))  # culprit
        self.seeded = True

    def forward(self, z):
        if not self.seeded:
            self.seed(z)
        return self.codes[(z[:, None] - self.codes).square().sum(2).argmin(1)]


class QuantisedEncoder(Base):
    def __init__(self):
        super().__init__()
        self.encoder = mlp(8, 16, 3)
        self.quantiser = Quantiser()

    def training_step(self, batch, batch_idx):
        z = self.encoder(batch[0])
        return F.mse_loss(self.quantiser(z), z)


@case
def codebook_empty_cluster():
    """The first forward seeds a codebook by k-means; a duplicated row leaves one cluster empty, so its code is NaN."""
    torch.manual_seed(0)
    x = torch.randn(6 * BATCH, 8)
    x[2] = x[1]
    return Case(
        QuantisedEncoder(),
        batches(x),
        {"max_steps": 6},
        "nonfinite",
        step=0,
        phase="forward",
        ops={"mean"},
        layer="quantiser",
    )


# --- case: parameter_never_initialised
class PositionedNet(Base):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.empty(64))  # culprit
        self.net = mlp(64, 16, 10)

    def forward(self, x):
        return self.net(x + self.position)


@case
def parameter_never_initialised():
    """A torch.empty parameter is never filled; the leftover memory is imitated, so that the run repeats."""
    torch.manual_seed(0)
    module = PositionedNet()
    module.position.data.zero_()[[5, 41]] = float("nan")
    return Case(module, batches(*digits()), {"max_steps": 6}, "nonfinite", step=0, phase="setup", layer="")


# --- case: forces_through_norm
class ForceField(Base):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(3, 3, bias=False)
        self.radial = mlp(1, 16, 1, act=nn.Tanh)

    def energy(self, offset):
        distance = torch.linalg.norm(self.embed(offset))  # culprit
        return self.radial(distance[None]).sum()

    def training_step(self, batch, batch_idx):
        offset, force = batch
        return F.mse_loss(-torch.func.vmap(torch.func.grad(self.energy))(offset), force)


@case
def forces_through_norm():
    """Forces come from vmap(grad(energy)); at a zero offset the norm's first derivative is 0 and its second is NaN."""
    torch.manual_seed(0)
    offset = torch.randn(10 * BATCH, 3)
    offset[6 * BATCH + 4] = 0
    return Case(
        ForceField(),
        batches(offset, -offset),
        {"max_steps": 10},
        "nonfinite",
        step=6,
        phase="backward",
        ops={"norm", "linalg_norm", "linalg_vector_norm"},
        layer="",
    )


# --- case: clipped_kl_drains_scaler
class PenalisedPolicy(Base):
    lr = 1e-3

    def __init__(self):
        super().__init__()
        self.net = mlp(8, 16, 4)

    def training_step(self, batch, batch_idx):
        x, action, reference = batch
        gap = reference - self.net(x).float().log_softmax(1).gather(1, action[:, None])[:, 0]
        penalty = gap.exp() - 1 - gap  # culprit
        return penalty.clamp(max=10).mean()


@case
def clipped_kl_drains_scaler():
    """Every fifth batch overflows exp before the clamp; the loss is finite, and GradScaler hides the NaN gradients."""
    torch.manual_seed(0)
    x = torch.randn(60 * BATCH, 8)
    action = torch.randint(4, (60 * BATCH,))
    module = PenalisedPolicy()
    rows = torch.arange(10 * BATCH, 60 * BATCH, 5 * BATCH)
    x[rows] *= 2000
    action[rows] = module.net(x[rows]).argmin(1)
    return Case(
        module,
        batches(x, action, torch.full((60 * BATCH,), -1.4)),
        {"max_steps": 60, "plugins": fp16_mixed()},
        "nonfinite",
        step=10,
        phase="backward",
        ops={"exp"},
        layer="",
    )


# --- case: nothing_masked_in_bert
class MaskedWords(Base):
    def __init__(self):
        from transformers import BertConfig, BertForMaskedLM

        super().__init__()
        self.bert = BertForMaskedLM(
            BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
        )

    def training_step(self, batch, batch_idx):
        tokens, hidden = batch
        labels = tokens.masked_fill(~hidden, -100)
        return self.bert(input_ids=tokens.masked_fill(hidden, 1), labels=labels).loss  # culprit


@case
def nothing_masked_in_bert():
    """A small batch has no masked word, so the loss inside transformers averages over nothing."""
    torch.manual_seed(0)
    hidden = torch.zeros(20, 6, dtype=torch.bool)
    hidden[:, 2] = True
    hidden[12:14] = False
    return Case(
        MaskedWords(),
        batches(torch.randint(2, 20, (20, 6)), hidden, size=2),
        {"max_steps": 10},
        "nonfinite",
        step=6,
        phase="forward",
        ops={"cross_entropy", "nll_loss"},
        layer="bert",
    )
