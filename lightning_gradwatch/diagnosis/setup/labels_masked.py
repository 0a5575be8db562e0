"""Labels whose mask leaves out the token that ends each text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import FIRST_BATCHES, Batch, SetupCheck
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.runtime.graph import Unreadable, operator_of, saved
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.nested import attributes_of

_IGNORED = -100
_ENOUGH_TEXTS, _FEWEST_TEXTS, _MOST_TENSORS = 32, 4, 6
# The share of the texts that must go on past their last label. The others may have been truncated.
_UNFINISHED = 0.25
# The share of those that must go on with the same token. If as many have the same last label, that is the end token.
_ALIKE = 0.9


class _Tokens(NamedTuple):
    """Copies of what may be one batch's ids and attention mask, and of what may be its labels."""

    tables: list[Tensor]
    targets: list[tuple[Tensor, int]]
    """Each with the value that its loss ignores."""


class _Text(NamedTuple):
    """How one row ends. ``following`` is the token that is attended to after its last label, if there is one."""

    labels: set[int]
    last_label: int
    following: int | None
    padding: int | None


class EndTokenCheck(SetupCheck):
    """Looks at batches of a causal model that come with an attention mask, since only that shows where a text ends."""

    kinds = ("labels_masked",)

    def begin(self) -> None:
        self._batches: list[_Tokens] = []
        self._first_step = 0

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        tables = [t for t in batch.tensors if t.ndim == 2 and not (t.is_floating_point() or t.is_complex())]
        has_enough = sum(len(each.tables[0]) for each in self._batches) >= _ENOUGH_TEXTS
        if len(tables) < 2 or has_enough or batch.number >= FIRST_BATCHES:
            return self.on_run_end()
        self._first_step = self._first_step if self._batches else self.step
        self._batches.append(_Tokens([table.to(torch.long, copy=True) for table in tables[:_MOST_TENSORS]], []))

    def on_loss(self, graph: LossGraph) -> None:
        for node in graph.head if self._batches else ():
            if operator_of(node) in ("NllLoss", "NllLoss2D"):
                with suppress(Unreadable):
                    self._batches[-1].targets.append((saved(node, "target").clone(), saved(node, "ignore_index")))

    def on_run_end(self) -> None:
        self.is_done, batches, self._batches = True, self._batches, []
        texts = [text for batch in batches for text in _texts_in(batch)]
        if 0 < len(texts) < _FEWEST_TEXTS:
            return self.cannot_judge(self.kinds[0], f"too few texts: it needs {_FEWEST_TEXTS}")
        self.note(self.kinds[0], self._first_step, **_unlabelled_end(texts, _stop_tokens(self.layers.modules)))


def _texts_in(batch: _Tokens) -> Iterator[_Text]:
    tables = [table.cpu().numpy() for table in batch.tables]
    targets = [(target.cpu().numpy(), ignored) for target, ignored in batch.targets]
    for (target, ignored), ids in product(targets or [(table, _IGNORED) for table in tables], tables):
        if ids.min() < 0 or (is_label := _labelled_positions(ids, target, ignored)) is None:
            continue
        masks = [t for t in tables if t.shape == ids.shape and np.isin(t, (0, 1)).all() and t[is_label].all()]
        if masks:
            yield from map(_text, *(table[is_label.any(1)] for table in (ids, is_label, max(masks, key=np.sum))))
            return


def _labelled_positions(ids: np.ndarray, target: np.ndarray, ignored: int) -> np.ndarray | None:
    """Which of the tokens are labels. ``None`` unless the labels are those tokens, as they stand or shifted by one."""
    rows, length = ids.shape
    if target.size not in (rows * length, rows * (length - 1)) or ids.max() <= 1:
        return None
    for shift in (1, 0):
        labels = np.full((rows, length + 1), ignored)
        labels[:, shift : shift + target.size // rows] = target.reshape(rows, -1)
        is_label = labels[:, :length] != ignored
        if is_label.any() and (labels[:, :length] == ids)[is_label].all():
            return is_label
    return None


def _text(ids: np.ndarray, is_label: np.ndarray, mask: np.ndarray) -> _Text:
    last, padding = np.flatnonzero(is_label)[-1], ids[mask == 0]
    following = ids[last + 1 : last + 2][mask[last + 1 : last + 2] == 1]
    return _Text(
        set(ids[is_label].tolist()), int(ids[last]), *(int(t[0]) if len(t) else None for t in (following, padding))
    )


def _stop_tokens(modules: Sequence[nn.Module]) -> set[int]:
    """Those at which a model of ``transformers`` is set to end its generation."""
    configs = [vars(module)["generation_config"] for module in modules if "generation_config" in vars(module)]
    tokens = [attributes_of(config).get("eos_token_id") for config in configs]
    return {token for each in tokens for token in (each if type(each) is list else [each]) if type(token) is int}


def _unlabelled_end(texts: list[_Text], stop_tokens: set[int]) -> dict[str, Any]:
    unfinished = [text for text in texts if text.following is not None]
    if len(unfinished) < max(_FEWEST_TEXTS, _UNFINISHED * len(texts)):
        return {}
    ((token, count),) = Counter(text.following for text in unfinished).most_common(1)
    if count < _ALIKE * len(unfinished) or any(token in text.labels for text in texts):
        return {}
    is_padding = any(text.padding == token for text in texts)
    ((last_label, ending_so),) = Counter(text.last_label for text in unfinished).most_common(1)
    end_alike = ending_so >= _ALIKE * len(unfinished)  # with an end token of their own, or only with a full stop
    if end_alike and (last_label in stop_tokens or not is_padding):
        return {}
    return {"token": token, "count": count, "texts": len(texts), "is_padding": is_padding, "end_alike": end_alike}


class LabelsMasked(NoteRule):
    kind = "labels_masked"
    setup_check = EndTokenCheck
    title = "Labels that are masked out"
    remedy = "keep the end token among the labels, and mask only the positions where the attention mask is 0."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        unless = ", unless generation ends at the last label, which is nearly always the same"
        proviso = unless if facts.get("end_alike") else ""
        evidence = (
            f"The end token, id {facts['token']}, follows the last label in {facts['count']} of {facts['texts']} "
            f"texts, and is never a target. So the model does not learn to stop{proviso}."
        )
        if not facts["is_padding"]:
            return detected(step, facts, evidence)
        remedy = "mask the labels where the attention mask is 0, and not where they equal the pad token."
        return detected(step, facts, f"{evidence} It also serves as the pad token.", remedy)
