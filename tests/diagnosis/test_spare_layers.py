import pytest

from lightning_gradwatch.diagnosis.symptoms.no_gradient import without_spare_layers

BORDERS = {"text": True, "text.head": False, "image": True}
FED = [f"text.blocks.{at}" for at in range(8)] + [f"own.{at}" for at in range(20)]


@pytest.mark.parametrize(
    ("starved", "is_reported"),
    [
        (["text", "text.pooler.dense"], False),
        (["text.a", "text.b", "text.c"], True),
        (["text.head.0"], True),
        (["image.stem"], True),
        (["own.extra"], True),
        ([""], True),
    ],
)
def test_only_a_small_part_of_a_librarys_model_is_spare(starved, is_reported):
    assert without_spare_layers(starved, FED, {"borders": BORDERS}) == starved * is_reported


def test_what_was_picked_for_training_in_a_frozen_model_is_never_spare():
    libraries = {"borders": BORDERS, "mostly_frozen": {"text": ["text.pooler"]}}
    assert without_spare_layers(["text.pooler.dense", "text.q.lora_A"], FED, libraries) == ["text.q.lora_A"]


def test_the_whole_module_may_be_a_librarys():
    """As GluonTS's TFT is, which weighs a single target by a softmax."""
    fed = [f"model.layer{at}" for at in range(9)]
    assert without_spare_layers(["model.selector"], fed, {"borders": {"": True}}) == []
    assert without_spare_layers(fed, ["model.selector"], {"borders": {"": True}}) == fed
