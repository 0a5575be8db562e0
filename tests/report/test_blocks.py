import pytest

from lightning_gradwatch.history.row import Layer
from lightning_gradwatch.report.blocks import find_stacks


def grids(names):
    layers = [Layer(*f"{name}:Linear".split(":")[:2], "matrix") for name in names.split()]
    return [
        [" ".join(layers[at].name if at >= 0 else "-" for at in block) for block in stack.cells]
        for stack in find_stacks(layers)
    ]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("embed h.0.fc1 h.0.fc2 h.1.fc1 h.1.fc2 head", [["h.0.fc1 h.0.fc2", "h.1.fc1 h.1.fc2"]]),
        ("enc.0.a enc.1.a dec.0.a dec.1.a", [["enc.0.a", "enc.1.a"], ["dec.0.a", "dec.1.a"]]),
        ("layer1.0.conv layer2.0.conv layer2.0.down.0", [["layer1.0.conv -", "layer2.0.conv layer2.0.down.0"]]),
        ("net.0 net.1:ReLU net.2 net.3:ReLU net.4", [["net.0 net.1", "net.2 net.3", "net.4 -"]]),
        ("net.0.h.0.a net.0.h.1.a", [["net.0.h.0.a", "net.0.h.1.a"]]),
        ("block_1.a block_2.a", [["block_1.a", "block_2.a"]]),
        ("h.0.e.0 h.0.e.1 h.0.e.2 h.1.e.0", [["h.0.e.0 h.0.e.1 h.0.e.2", "h.1.e.0 - -"]]),
        ("first second net.0 net.1:ReLU", []),
    ],
)
def test_blocks_and_roles(names, expected):
    assert grids(names) == expected
