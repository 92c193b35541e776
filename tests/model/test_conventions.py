import pytest

from kvtransfer.model.conventions import DEFAULT_OPTIONS, departures, options_tag
from kvtransfer.model.fingerprint import Side, difference

STANDARD = {"rope_order": "interleaved", "rotates_indexer": False, "has_state": False}
RELEASED = "deepseek_v3/1@abc+vllm-5547f596"
"""vLLM's tag without options, as the first release has it."""


def fingerprint(model_type="deepseek_v3", **ways):
    tags = departures(model_type, "sglang", **STANDARD | ways)
    return "+".join(["deepseek_v3/1@abc", options_tag(DEFAULT_OPTIONS, {}), *tags])


def test_an_engine_with_the_standard_conventions_has_vllms_released_fingerprint():
    assert fingerprint() == RELEASED


@pytest.mark.parametrize(
    ("ways", "words"),
    [
        ({"rope_order": "halves"}, "rope_order is halves"),
        ({"rotates_indexer": True}, "indexer_rotation is hadamard"),
        ({"has_state": True}, "state_position is after-last-token"),
        ({"model_type": "gemma3_text"}, "model_code is sglang"),
    ],
)
def test_a_departure_is_named(ways, words):
    said = difference(Side("here", fingerprint(**ways), {}), Side("there", RELEASED, {}))
    assert said == f"the convention {words} here and standard there"
