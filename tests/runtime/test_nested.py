from collections import UserDict, namedtuple
from types import SimpleNamespace

import torch

from lightning_gradwatch.runtime.nested import find_tensors, map_tensors, spell_path


def test_a_copy_keeps_its_types_and_shares_no_container():
    batch = namedtuple("Batch", "inputs label")(UserDict(ids=[torch.ones(1)]), "text")
    copy = map_tensors(torch.neg, batch)
    assert (type(copy), type(copy.inputs), copy.label) == (type(batch), UserDict, "text")
    assert (copy.inputs["ids"], batch.inputs["ids"]) == ([-1], [1])
    assert [spell_path("batch", path) for path, _ in find_tensors(batch)] == ["batch.inputs['ids'][0]"]


def test_each_object_of_a_graph_is_visited_once():
    shared, visits = torch.ones(1), []
    nodes = [SimpleNamespace(features=shared) for _ in range(200)]
    for node in nodes:
        node.neighbours = nodes
    copy = map_tensors(lambda tensor: visits.append(tensor) or -tensor, nodes, objects=True)
    assert len(visits) == 1
    assert [node.features for node in copy] == [-1] * 200
    assert len(list(find_tensors(nodes, objects=True))) == 200
