"""The program that the distributed tests launch. Each rank leaves its results in `<scenario>.<rank>.pt`."""

import atexit
import copy
import math
import os
import sys
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_gradwatch import GradNorms, GradWatch, GradWatchWarning, NonFiniteError, Rollback, grad_norms, watch_loop
from lightning_gradwatch.runtime.nested import tensors_in
from lightning_gradwatch.runtime.readable import local_part
from tests.support.counting import added_per_step
from tests.support.devices import ZeroCopies
from tests.support.ranks import TWO_RANKS, share_one_gpu
from tests.support.runs import Manual, Regressor, States, data, place, trainer_for


class CpuFSDP(strategies.FSDPStrategy):
    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)

    def setup_environment(self):
        strategies.ParallelStrategy.setup_environment(self)
        self.set_world_ranks()
        dist.is_initialized() or dist.init_process_group("gloo")


class CpuDeepSpeed(strategies.DeepSpeedStrategy):
    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        import deepspeed

        return deepspeed.initialize(config=self.config, model=model, optimizer=optimizer, lr_scheduler=lr_scheduler)[:2]

    def setup_environment(self):
        import deepspeed

        self.set_world_ranks()
        self._init_config_if_needed()
        deepspeed.init_distributed("gloo")


FSDP, DeepSpeed = (
    (CpuFSDP, CpuDeepSpeed) if place.type == "cpu" else (strategies.FSDPStrategy, strategies.DeepSpeedStrategy)
)


def deepspeed(stage, **zero):
    config = {"zero_optimization": {"stage": stage, **zero}, "zero_allow_untested_optimizer": True}
    return DeepSpeed(config=config | {"train_micro_batch_size_per_gpu": 4, "zero_force_ds_cpu_optimizer": False})


STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp": lambda: FSDP(auto_wrap_policy={nn.Linear}),
    "fsdp-no-shard": lambda: FSDP(auto_wrap_policy={nn.Linear}, sharding_strategy="NO_SHARD"),
    "fsdp2": lambda: strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    "tensor-parallel": lambda: strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2),
    "sequence-parallel": lambda: strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2),
    **{f"zero-{stage}": partial(deepspeed, stage) for stage in range(4)},
    **{f"zero-{stage}-offload": partial(deepspeed, stage, offload_optimizer={"device": "cpu"}) for stage in (2, 3)},
}


class Net(Regressor):
    def __init__(self, plan="", depth=0):
        torch.manual_seed(0)
        layers = nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 5), nn.LayerNorm(5), nn.Linear(5, 3)
        net = nn.Sequential(*layers, *(nn.Linear(3, 3) for _ in range(depth)))
        super().__init__(net, partial(torch.optim.SGD, lr=0.1, momentum=0.9))
        self.plan = plan

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Replicate, Shard, parallel

        if self.plan == "fsdp2":
            for module in (self.net[0], self.net[2], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])
        elif self.plan.endswith("-parallel"):
            styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            if self.plan == "sequence-parallel":
                styles["2"] = parallel.RowwiseParallel(output_layouts=Shard(0))
                styles["3"] = parallel.SequenceParallel(sequence_dim=0, use_local_output=True)
                styles["4"] = parallel.ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate())
            parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], styles)

    def validation_step(self, batch, batch_idx):
        self(batch[0])


def share_of(loader, name, rank):
    """Under tensor parallelism both ranks get the whole batch. Otherwise row 2, the bad one, goes to rank 1."""
    rows = slice(None) if name.endswith("-parallel") else slice(1 - rank, None, 2)
    return torch.utils.data.DataLoader([(x[rows], y[rows]) for x, y in loader], batch_size=None)


class LocalStates(L.Callback):
    def __init__(self):
        self.after = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.norms = None if module.plan.startswith("zero") else grad_norms(module)

    def on_train_batch_end(self, trainer, module, *_):
        weights = [getattr(p, "ds_tensor", p) for p in module.parameters()]
        state = tensors_in(list(trainer.optimizers[0].state.values()))
        self.after.append([local_part(tensor).clone() for tensor in (*weights, *state)])


@contextmanager
def reporting(scenario, rank):
    found = {}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            yield found
        except NonFiniteError as error:
            found["error"] = error.incident
    found["warnings"] = [str(w.message) for w in warned if w.category is GradWatchWarning]
    torch.save(found, f"{scenario}.{rank}.pt")


def run(name, rank, module, loader, *callbacks, **settings):
    strategy = settings.pop("strategy", None) or STRATEGIES[name]()
    trainer = trainer_for(*callbacks, strategy=strategy, use_distributed_sampler=False, **TWO_RANKS | settings)
    trainer.fit(module, share_of(loader, name, rank), share_of(data(1), name, rank))
    return trainer


def every_strategy(name, rank):
    with reporting(name, rank) as found:
        watch, states = GradWatch(every_n_steps=1, on_nonfinite="skip", dirpath=name), LocalStates()
        module = Net(name)
        trainer = run(name, rank, module, data(5, bad=[3]), watch, states, logger=CSVLogger(f"{name}-logs"))
        metrics = {key: value.item() for key, value in trainer.callback_metrics.items()}
        found |= {"incidents": watch.incidents, "states": states.after, "metrics": metrics, "history": watch.history}
        found["grad_norms"] = states.norms


def accumulating(name, rank):
    with reporting(f"{name}-accumulating", rank) as found:
        watch, states = GradWatch(every_n_steps=1, on_nonfinite="skip"), LocalStates()
        run(name, rank, Net(name), data(6, bad=[2]), watch, states, accumulate_grad_batches=2)
        found |= {"incidents": watch.incidents, "states": states.after, "history": watch.history}


class Scored(Net):
    """Its optimizer overflows on step 9, on rank 1 alone."""

    def __init__(self, plan):
        super().__init__(plan)
        self.error, self.good_losses = torchmetrics.MeanSquaredError(), []

    def training_step(self, batch, batch_idx):
        loss = self.loss(output := self(batch[0]), batch[1])
        self.error(output, batch[1].contiguous())
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.good_losses += [loss.item()] * (batch_idx not in (6, 9))
        return loss

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        super().optimizer_step(epoch, batch_idx, optimizer, closure)
        if batch_idx == 9 and self.global_rank == 1:
            for parameter in optimizer.param_groups[0]["params"]:
                local_part(parameter).fill_(math.nan)


def rolling_back(name, rank):
    with reporting(f"{name}-rollback", rank) as found:
        watch = GradWatch(every_n_steps=1, on_nonfinite="skip", rollback=Rollback(4))
        trainer = run(name, rank, module := Scored(name), data(12, bad=[6]), watch, states := LocalStates())
        metrics = {key: value.item() for key, value in trainer.callback_metrics.items()}
        found |= {
            "incidents": watch.incidents,
            "states": states.after,
            "metrics": metrics,
            "losses": module.good_losses,
        }


class BadDerivative(Net):
    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        self.log("synced", 1.0, sync_dist=True)
        is_bad = batch_idx == 2 and self.global_rank == 1
        return (output.square() * (not is_bad)).sqrt().mean()  # culprit


class Failing(BadDerivative):
    """Rank 1 raises when its bad step is run again, between two of FSDP's collectives."""

    def forward(self, x):
        hidden = self.net(x)
        if self.global_rank == 1 and torch._C._len_torch_dispatch_stack():
            raise MemoryError("no room")
        return hidden


def replaying_together(name, rank):
    for explain, kind in ((True, BadDerivative), (False, BadDerivative), (True, Failing)):
        with reporting(f"{name}-{'failing' if kind is Failing else explain}", rank) as found:
            watch = GradWatch(on_nonfinite="skip", explain=explain)
            found |= {"states": (states := LocalStates()).after}
            run(name, rank, kind(name), data(5), watch, states)
            found["incidents"] = watch.incidents


class Centred(Net):
    """Shares a statistic of the batch between the ranks, as SyncBatchNorm does on a GPU."""

    def forward(self, x):
        hidden = self.net[0](x).add(100).div(x[:, :1] != 7)  # culprit
        return self.net[1:](hidden - differentiable.all_reduce(hidden.mean(0)) / 2)


class Sampling(Net):
    def training_step(self, batch, batch_idx):
        torch.multinomial(self(batch[0]).softmax(1), 1)
        return super().training_step(batch, batch_idx)


def explaining(rank):
    with reporting("centred", rank):
        (loader := data()).dataset[3][0][2, 0] = 7
        run("ddp", rank, Centred(), loader, GradWatch())
    with reporting("shuffled", rank) as found:
        x, y = torch.ones(64, 6), torch.ones(64, 3)
        x[[7, 33, 34]] = math.nan
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 4, shuffle=True)
        watch = GradWatch(on_nonfinite="skip", diagnose=False)
        trainer_for(watch, strategy="ddp", max_epochs=2, **TWO_RANKS).fit(Net(), loader)
        found["incidents"] = watch.incidents
    with reporting("sampling", rank) as found:
        loader, watch = data(bad=[2]), GradWatch(on_nonfinite="skip", every_n_steps=1)
        if rank == 0:  # it fails too, with no NaN, so that neither is left waiting
            loader.dataset[2] = torch.ones(8, 1), torch.ones(8, 3)
        try:
            run("ddp", rank, Sampling(), loader, watch)
        except RuntimeError as error:
            found |= {"notes": getattr(error, "__notes__", []), "incidents": watch.incidents}


class Gathering(Net):
    def training_step(self, batch, batch_idx):
        self.all_gather(batch[1])
        return super().training_step(batch, batch_idx)


class Branching(Net):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])

    def forward(self, x):
        return self.branches[self.global_rank](self.net(x))


class WithGain(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.net(x) * self.gain


class Unused(Net):
    def __init__(self):
        super().__init__()
        self.forgotten = nn.Linear(1, 1)


def ddp_only(rank):
    with reporting("derivative", rank):
        run("ddp", rank, BadDerivative(), data(), GradWatch())
    with reporting("root", rank) as found:
        run("ddp", rank, WithGain(), data(2), watch := GradWatch(every_n_steps=1))
        found["history"] = watch.history
    with reporting("gathering", rank):
        run("ddp", rank, Gathering(), data(bad=[2]), GradWatch())
    with reporting("stop", rank) as found:
        found["steps"] = run(
            "ddp", rank, Net(), data(bad=[2]), GradWatch(on_nonfinite="stop"), min_epochs=1
        ).global_step
    with reporting("branching", rank) as found:
        run("ddp", rank, Branching(), data(2), watch := GradWatch(), strategy="ddp_find_unused_parameters_true")
        found["layers"] = watch.history["act_l2"].layers
    with reporting("one-rank-fails", rank) as found, pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr("lightning_gradwatch.measure.measurement.Measurement._tables", lambda *_: 1 / 0)
        run("ddp", rank, Net(), data(bad=[3]), GradWatch(every_n_steps=1))
    with reporting("budget", rank) as found:
        found |= {depth: budget(rank, depth) for depth in (0, 12)}
    with reporting("metric", rank) as found:
        model, metric, idle = nn.ModuleList([nn.Linear(1, 1, bias=False) for _ in range(3)]), GradNorms(), GradNorms()
        model[rank].weight.grad = torch.full((1, 1), 1.0 + rank)
        model[2].weight.grad = torch.full((1, 1), math.nan if rank else 5.0)
        model, metric, idle = (each.to(place) for each in (model, metric, idle))
        metric.update(model)
        rank or idle.update(model)
        found |= {"both": metric.compute(), "one": idle.compute()}
    with reporting("flat", rank) as found:
        strategy = FSDP(auto_wrap_policy={nn.Linear}, use_orig_params=False)
        run(
            "fsdp",
            rank,
            Net(),
            data(5, bad=[3]),
            watch := GradWatch(every_n_steps=1, on_nonfinite="skip"),
            strategy=strategy,
        )
        found["history"] = watch.history
    with reporting("unused", rank) as found:
        try:
            run("ddp", rank, Unused(), data(), GradWatch())
        except RuntimeError as error:
            found["text"] = str(error)


def budget(rank, depth):
    def train(*callbacks):
        run("ddp", rank, Net(depth=depth), data(6), *callbacks)

    return added_per_step(train, GradWatch(every_n_steps=3, histograms=True))


class Widths(Net):
    """One ReLU, which the ranks call at different widths. Of its 3, 4 and 5 units, 1, 2 and 3 are off."""

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()

    def forward(self, x):
        for width in (4, 5) if self.global_rank else (3,):
            self.relu((1.5 - torch.arange(width)).expand(len(x), width))
        return self.net(x)


class SpoiledState(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2 and self.global_rank == 1:
            next(iter(self.trainer.optimizers[0].state.values()))["extra"] = torch.tensor([math.nan])


class Gathers(Manual):
    """In the bad batch, which is not synchronized, rank 0 gets no gradient at all."""

    def training_step(self, batch, batch_idx):
        if batch_idx != 2:
            return super().training_step(batch, batch_idx)
        with self.trainer.strategy.block_backward_sync():
            self.manual_backward(self(batch[0]).sum() * self.global_rank)


def when_ranks_differ(rank):
    with reporting("widths", rank) as found:
        run("ddp", rank, Widths(), data(1), watch := GradWatch(histograms=True))
        found["history"] = watch.history
    with reporting("added-up", rank) as found, pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_gradwatch.measure.totals.MOST_GATHERED", 0)
        run("ddp", rank, Widths(), data(1), watch := GradWatch(histograms=True))
        found["history"] = watch.history
    with reporting("spoiled-state", rank):
        callbacks = GradWatch(every_n_steps=1), OnExceptionCheckpoint("rescued")
        run("ddp", rank, SpoiledState(), data(), *callbacks, enable_checkpointing=True)
    with reporting("gathers", rank) as found:
        module = Gathers(Net().net, every=2)
        run("ddp", rank, module, data(6, bad=[2]), GradWatch(on_nonfinite="skip"), states := States())
        found["states"] = states.after
    with reporting("validated", rank) as found:
        module, watch = Net(), GradWatch(on_nonfinite="skip")
        module.net.append(nn.BatchNorm1d(3))
        run("ddp", rank, module, data(4, bad=[2]), watch, accumulate_grad_batches=2, val_check_interval=1)
        found["incidents"] = watch.incidents


def loop(rank, loader, watching, name="ddp", batches=1, join=False):
    model = Net().to(place)
    if name == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        torch.distributed.fsdp.fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with watching(model, optimizer) as watch, model.join() if join else nullcontext():
        for at, batch in enumerate(share_of(loader, name, rank), 1):
            with model.no_sync() if at % batches else nullcontext():
                call = watch.call if watch else lambda function, *args: function(*args)
                (call(lambda x, y: F.mse_loss(model(x), y), *(t.to(place) for t in batch)) / batches).backward()
            if at % batches == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
    return {
        "weights": [local_part(parameter) for parameter in model.parameters()],
        **({"history": watch.history, "incidents": watch.incidents} if watch else {}),
    }


def loops(rank):
    def on(*ranks, **options):
        return partial(watch_loop, every_n_steps=1, **options) if rank in ranks else lambda *_: nullcontext()

    scenarios = {
        "loop": (data(5, bad=[3]), on(0, 1, on_nonfinite="skip")),
        "loop-unwatched": (data(), on(), "ddp", 2),
        "loop-watched": (data(), on(0, 1), "ddp", 2),
        "loop-lead": (data(), on(0, extra_pass=True), "ddp", 2),
        "loop-joined": (data(2 + rank), on(0, 1), "ddp", 1, True),
        "loop-idle": (data(2 * (1 - rank)), on(0, 1), "ddp", 1, True),
        "loop-lead-skipping": (data(1), on(0, on_nonfinite="skip")),
        "loop-follower": (data(1), on(1)),
    }
    if torch.__version__ >= "2.7":
        scenarios["loop-fsdp2"] = data(5, bad=[3]), on(0, 1, on_nonfinite="skip"), "fsdp2"
    for scenario, arguments in scenarios.items():
        with reporting(scenario, rank) as found:
            try:
                found |= loop(rank, *arguments)
            except RuntimeError as error:
                found["text"] = str(error)


class Tidy(L.Callback):
    """A thread of gloo that is still letting go of a tensor when Python exits aborts the process."""

    def setup(self, *_, **__):
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def spawned():
    for policy in ("skip", "raise"):
        watch = GradWatch(every_n_steps=1, on_nonfinite=policy)
        given = copy.deepcopy(watch) if policy == "raise" else watch  # as some libraries do
        with reporting(f"spawn-{policy}", 0) as found:
            try:
                trainer_for(given, Tidy(), strategy="ddp_spawn", devices=2, use_distributed_sampler=False).fit(
                    Net(), share_of(data(5, bad=[3]), "ddp", 1)
                )
            except torch.multiprocessing.ProcessRaisedException as error:
                found["text"] = str(error)
            found |= {"incidents": watch.incidents, "history": watch.history, "folder": watch.dirpath}


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        spawned()
    else:
        share_one_gpu()
        for strategy_name in sys.argv[1:]:
            every_strategy(strategy_name, int(os.environ["RANK"]))
            accumulating(strategy_name, int(os.environ["RANK"]))
            if strategy_name in ("ddp", "fsdp", "fsdp2", "tensor-parallel"):
                rolling_back(strategy_name, int(os.environ["RANK"]))
            if strategy_name in ("fsdp", "fsdp2"):
                replaying_together(strategy_name, int(os.environ["RANK"]))
        if "zero-3" in sys.argv:
            with reporting("zero-3-copies", own_rank := int(os.environ["RANK"])) as result:
                run("zero-3", own_rank, Net(), data(1), copies := ZeroCopies())
                result["count"] = copies.count
        if "ddp" in sys.argv:
            explaining(int(os.environ["RANK"]))
            ddp_only(int(os.environ["RANK"]))
            when_ranks_differ(int(os.environ["RANK"]))
            loops(int(os.environ["RANK"]))
        dist.barrier()
        dist.destroy_process_group()
