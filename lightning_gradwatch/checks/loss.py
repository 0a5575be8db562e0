"""Puts the first batch's losses through the checks of their graphs."""

from lightning_gradwatch.checks.broadcasts import Shape, find_broadcast
from lightning_gradwatch.checks.check import Feed, SetupCheck
from lightning_gradwatch.checks.loss_graph import LossGraph
from lightning_gradwatch.checks.squashing import find_squashing
from lightning_gradwatch.model.hooks import Hooks

_HIDDEN = "the end of the model is compiled, which hides its graph; extra_pass=True shows it"


class LossCheck(SetupCheck):
    """Looks for probabilities that are squashed twice, and for broadcasts."""

    kinds = ("squashed_twice", "loss_broadcasts")
    _shapes: tuple[Shape, ...] = ()
    _has_looked = False

    def on_batch(self, feed: Feed, hooks: Hooks) -> None:
        self.is_done = self._has_looked
        self._shapes = tuple(tuple(tensor.shape) for tensor in feed.tensors)

    def on_loss(self, graph: LossGraph) -> None:
        self._has_looked |= graph.is_first
        found = find_squashing(graph), find_broadcast(graph, self._shapes)
        for kind, facts in zip(self.kinds, found, strict=True):
            if facts:
                self.note(kind, **facts)
            elif kind == "loss_broadcasts" and not self._shapes:
                self.cannot_judge(kind, "the step was given no batch of tensors")
            elif graph.is_compiled and (kind == "squashed_twice" or not graph.calls):
                self.cannot_judge(kind, _HIDDEN)
            else:
                self.note(kind)
