"""An end token that is never a target, beside masks that are meant."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.cases import batches
from tests.support.mistakes import Stepper, found_in

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
PAD, END, NEWLINE, LENGTH = 0, 1, 2, 12


def texts(pad=PAD, tail=(END,), left=False):
    generator = torch.Generator().manual_seed(0)
    ids, mask = torch.full((64, LENGTH), pad), torch.zeros(64, LENGTH, dtype=torch.long)
    for row in range(64):
        text = torch.cat([torch.randint(3, 20, (3 + row % 11,), generator=generator), torch.tensor(tail).long()])[
            :LENGTH
        ]
        place = slice(LENGTH - len(text), None) if left else slice(len(text))
        ids[row, place], mask[row, place] = text, 1
    return ids, mask


def shifted(m, ids, mask):
    return F.cross_entropy(m.net(ids)[:, :-1].transpose(1, 2), m.labels(ids, mask)[:, 1:], ignore_index=m.ignored)


def as_transformers_does(m, ids, mask):
    return F.cross_entropy(m.net(ids).flatten(0, 1), F.pad(m.labels(ids, mask), (0, 1), value=-100)[:, 1:].flatten())


def in_place(m, ids, mask):
    return F.cross_entropy(m.net(ids).flatten(0, 1), m.labels(ids, mask).flatten())


def without(*tokens):
    return lambda ids, mask: ids.masked_fill(torch.isin(ids, torch.tensor(tokens)), -100)


def by_the_mask(ids, mask):
    return ids.masked_fill(mask == 0, -100)


def found(data, labels, step=as_transformers_does, ignored=-100, size=8, stops_at=None, **settings):
    net = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    net.generation_config = SimpleNamespace(eos_token_id=stops_at)
    return found_in(Stepper(step, net=net, labels=labels, ignored=ignored), batches(*data, size=size), **settings)


MASKED = {
    "the pad token is the end token": (texts(END), without(END)),
    "on the left": (texts(END, left=True), without(END), shifted),
    "by ignore_index": (texts(END), lambda ids, mask: ids, shifted, END),
    "one text at a time": (texts(END), without(END), shifted, -100, 1),
    "all special tokens": (texts(), without(PAD, END)),
    "before a newline": (texts(tail=(END, NEWLINE)), without(PAD, END, NEWLINE)),
}
MEANT = {
    "its own pad token": (texts(), without(PAD)),
    "by the attention mask": (texts(END), by_the_mask),
    "a prompt": (texts(END), lambda ids, mask: by_the_mask(ids, mask).index_fill(1, torch.arange(3), -100)),
    "a newline after the end": (texts(tail=(END, NEWLINE)), without(PAD, NEWLINE)),
    "texts without an end": (texts(END, tail=()), without(END)),
    "tags": (texts(), lambda ids, mask: (ids % 5).masked_fill(ids <= END, -100), in_place),
    "some tokens": (texts(), lambda ids, mask: ids.masked_fill((ids <= END) | (ids % 6 > 0), -100), in_place),
}


@pytest.mark.parametrize("name", MASKED)
def test_an_end_token_that_is_never_a_target(name):
    (finding,) = found(*MASKED[name])
    assert finding.kind == "labels_masked"
    assert "The end token, id 1, " in finding.message


@pytest.mark.parametrize("name", MEANT)
def test_a_mask_that_is_meant(name):
    assert found(*MEANT[name]) == []


def test_one_batch_shows_it():
    (finding,) = found(texts(END), without(END), fast_dev_run=True)
    assert "It also serves as the pad token." in finding.message


def test_a_turn_that_ends_before_the_pad_token_is_left_alone_where_generation_is_set_to_end_there():
    turns = texts(tail=(END, PAD)), without(PAD)
    assert found(*turns, stops_at=END) == found(*turns, stops_at=[PAD, END]) == []
    (finding,) = found(*turns, stops_at=PAD)
    assert "does not learn to stop, unless generation ends at the last label" in finding.message
