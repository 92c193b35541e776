import pytest

from kvtransfer import KVLayout
from kvtransfer.errors import ConfigError
from kvtransfer.model.fingerprint import Fingerprint, Side, difference, fields_of
from tests import configs

CONFIG = {"model_type": "llama", "rope_parameters": {"rope_theta": 1e4}, "dtype": "float32"}


def side(where, config=CONFIG, revision="a"):
    return Side(where, str(Fingerprint.of(config, revision)), fields_of(config))


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"revision": "b"}, "the weights differ"),
        ({"revision": "a+drafter-1"}, "the drafter differs"),
        ({"revision": "b+vllm-1"}, "the weights differ and the engine or its settings differ"),
        (
            {"config": CONFIG | {"rope_parameters": {"rope_theta": 5e5}, "dtype": "float16"}},
            "the config differs: rope_parameters.rope_theta is 10000.0 here and 500000.0 there",
        ),
        (
            {"config": CONFIG | {"a\nb": 1}},
            r"the config differs: a\nb is not set here and 1 there",
        ),
    ],
)
def test_a_difference_is_named(other, words):
    assert difference(side("here"), side("there", **other)) == words


def test_many_long_differences_stay_one_short_line():
    other = side("there", CONFIG | {str(number): "x" * 9999 for number in range(50)})
    assert len(said := difference(side("here"), other)) < 700
    assert said.endswith("46 more differ")


@pytest.mark.parametrize("name", ["", " ", "a\nb", "x" * 129, "llama/1@abc", "abc+vllm-1"])
def test_an_id_that_could_not_be_a_revision_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match="weights_id"):
        KVLayout.from_model(configs.saved(tmp_path, configs.PHI3_SMALL), weights_id=name)


def test_a_folders_vision_tower_counts(tmp_path):
    (tmp_path / "model.safetensors").write_text("weights")
    config = {"model_type": "llava", "text_config": configs.PHI3_SMALL}
    first, second = (
        KVLayout.from_model(configs.saved(tmp_path, config, vision_feature_layer=layer)).model
        for layer in (-1, -2)
    )
    assert first != second
