"""Follows a missing gradient to the line at which it dies, or at which its graph is cut."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_gradwatch.diagnosis.setup.check import FIRST_BATCHES, Baseline, Batch, SetupCheck
from lightning_gradwatch.diagnosis.setup.dead_ends import DeadEnds
from lightning_gradwatch.diagnosis.setup.graph_cuts import GraphCuts
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph, upstream
from lightning_gradwatch.diagnosis.setup.node_sites import NodeSite, NodeSites, site_of
from lightning_gradwatch.diagnosis.symptoms.no_gradient import CERTAIN_AT_ONCE, CERTAIN_SOON, ORIGINS
from lightning_gradwatch.measure.gradients import GradNormResult
from lightning_gradwatch.origin.sites import keeping_fused_kernels
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.layout import is_sharded

# A layer behind one that starts at zero has no gradient in the first step, and behind two in the second.
_STARVED_STEPS = 3
_MOST_TRACES, _MOST_ORIGINS = 3, 4
# A run that ends sooner may just have met a few empty batches.
_FEWEST_STEPS = 8


class OriginCheck(SetupCheck):
    """Sleeps until the guard's norms show a trainable layer without a gradient, and then traces the next step.

    That step is the run's own, and is not run again. It only notes origins: the rule says whether the lack is a fault.
    """

    kinds = ("no_gradient",)
    needs_batches, needs_sites = False, True

    def begin(self) -> None:
        self.is_done = not self.adapter.is_dev_run
        self._streaks = Counter[int]()
        """For each layer, in how many looks in a row it has had no gradient."""
        self._traced: set[int] = set()
        self._looks = self._traces = 0
        self._first_step, self._was_fed = self.step, False
        self._origins: list[dict[str, Any]] = []
        self._trace: _Trace | None = None
        self._weights: Baseline | None = None
        self._has_had_zeros = False

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        if self._trace is None:
            self._trace = _Trace(self)
        if not (batch.is_compiled or self._trace.has_stand_ins):
            batch.around_step.enter_context(keeping_fused_kernels())
            batch.around_step.enter_context(self._trace.cuts)

    def on_loss(self, graph: LossGraph) -> None:
        if self._trace is not None:
            self._trace.follow(graph)

    def on_step_end(self) -> None:
        """It is given the step's norms next."""
        self.is_done = True

    def on_norms(self, readings: Sequence[GradNormResult]) -> None:
        starved, fed = self._starved_and_fed(readings)
        has_stopped = self._was_fed and not fed and bool(starved)
        self._looks, self._was_fed = self._looks + 1, self._was_fed or bool(fed)
        self._streaks = Counter({at: n for at, n in (self._streaks + Counter(starved)).items() if at not in fed})
        if self._trace is not None:
            trace, self._trace = self._trace, None
            if origins := trace.origins(starved, _without_gradients(readings)):
                self._origins = origins
                self.note(ORIGINS, origins=origins)
        if not self._was_fed:
            self._has_had_zeros |= any(reading.has_gradients for reading in readings)
            self._weights = self._weights or Baseline([p for parameters in self._held() for p in parameters])
        if self._looks == 1 and self._is_all_frozen():
            self.note(self.kinds[0], frozen=sum(map(len, self._held())))
        if self._looks == FIRST_BATCHES or any(origin["why"] in CERTAIN_AT_ONCE for origin in self._origins):
            self._judge_a_run_without_gradients()
        lasting = {at for at, count in self._streaks.items() if count >= _STARVED_STEPS}
        suspects = starved if has_stopped else lasting
        if self._traces < _MOST_TRACES and not suspects <= self._traced:
            self.is_done, self._traces, self._traced = False, self._traces + 1, self._traced | suspects

    def on_last_look(self) -> None:
        if _FEWEST_STEPS <= self._looks < FIRST_BATCHES:
            self._judge_a_run_without_gradients()

    def _judge_a_run_without_gradients(self) -> None:
        """No layer has had any, which need not wait for the measured steps."""
        is_clear = self._origins and self._origins[0]["why"] in CERTAIN_SOON
        if is_clear and not self._was_fed and self.kinds[0] not in self._noted and not self._is_trained_otherwise():
            layers = [self.layers.entries[at].name for at in sorted(self._streaks)]
            self.note(self.kinds[0], self._first_step, layers=layers, steps=self._looks)

    def _is_trained_otherwise(self) -> bool:
        """Weight decay moves parameters whose gradient is zero, but nothing of torch's moves those that have none."""
        return not self._has_had_zeros and self._weights is not None and self._weights.has_moved()

    def _starved_and_fed(self, readings: Sequence[GradNormResult]) -> tuple[set[int], set[int]]:
        """The slots of the trainable layers whose optimizers came to their step."""
        fed = {at for reading in readings for at in (reading.norms != 0).nonzero()[0].tolist()}
        if fed.issuperset(self.layers.owners.values()):
            return set(), fed
        asked = [p for reading in readings for p in reading.reduced[0].parameters if p.requires_grad]
        return set(self.layers.slots_of(asked).tolist()) - fed - {self.layers.outside}, fed

    def _held(self) -> list[list[Tensor]]:
        return [self.adapter.layout.parameters(optimizer) for optimizer in self.adapter.optimizers()]

    def _is_all_frozen(self) -> bool:
        held = [parameter for parameters in self._held() for parameter in parameters]
        return bool(held) and not self._was_fed and not any(p.requires_grad for p in (*held, *self.layers.parameters))


def _without_gradients(readings: Sequence[GradNormResult]) -> set[int]:
    """The slots that had none at all, not even one of zeros."""
    return set(np.flatnonzero(sum(reading.counts for reading in readings) == 0).tolist())


class _Trace:
    """What is seen of one step."""

    def __init__(self, check: SetupCheck) -> None:
        self._layers, self._dead_ends = check.layers, DeadEnds(check.attempt)
        self.cuts = GraphCuts(NodeSites(check.adapter.module), check.attempt)
        self.has_stand_ins = is_sharded(check.adapter.module) or check.adapter.layout.hides_weights
        """Whether the model computes with other tensors than its parameters."""
        self._nodes: set[Any] = set()

    def follow(self, graph: LossGraph) -> None:
        self._dead_ends.follow([node for node in graph.nodes if node not in self._nodes])
        self._nodes.update(graph.nodes)

    def origins(self, starved: set[int], absent: set[int]) -> list[dict[str, Any]]:
        """Each with the layers that it explains. The one that explains most comes first."""
        self._dead_ends.close()
        found, unexplained = list[dict[str, Any]](), set(starved)
        in_graph = self._slots_behind(self._nodes)
        candidates = list(self._candidates(in_graph)) if starved else []
        while candidates and len(found) < _MOST_ORIGINS:
            slots, why, op, site = max(candidates, key=lambda candidate: len(candidate[0] & unexplained))
            if not slots & unexplained:
                break
            unexplained -= slots
            found.append(self._facts(slots & starved, why, op, site))
        if cleared := unexplained & in_graph & absent:
            found.append(self._facts(cleared, "cleared", "", NodeSite()))
        uses = {self._layers.owners.get(key): site for key, site in reversed(self.cuts.first_uses.items())}
        if self._nodes and (unused := sorted((unexplained - in_graph) & uses.keys())):
            found.append(self._facts(unused, "unused", "", uses[unused[-1]]))
        return found

    def _candidates(self, in_graph: set[int]) -> Iterator[tuple[set[int], str, str, NodeSite]]:
        for end in self._dead_ends:
            if end.sources:
                yield self._slots_behind(end.sources), end.why, end.op, end.site
        for cut in self.cuts.feeding(self._nodes):
            yield self._slots_behind(cut.sources) - in_graph, cut.why, cut.op, cut.site

    def _slots_behind(self, sources: Collection[Any]) -> set[int]:
        """The layers whose parameters these nodes depend on, or that hold these leaves."""
        leaves = [source for source in sources if isinstance(source, Tensor)]
        nodes = upstream(*(source for source in sources if not isinstance(source, Tensor)))
        if self.has_stand_ins:
            names = {self._layers.layer_of(site_of(node).layer) for node in nodes}
            return {at for at, entry in enumerate(self._layers.entries) if entry.name in names}
        leaves += [node.variable for node in nodes if hasattr(node, "variable")]
        return set(self._layers.slots_of(leaves).tolist())

    def _facts(self, slots: Iterable[int], why: str, op: str, site: NodeSite) -> dict[str, Any]:
        layers = [self._layers.entries[at].name for at in sorted(slots)]
        return {"why": why, "op": op, "layer": site.layer, "layers": layers} | site.facts()
