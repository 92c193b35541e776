"""Windowed and recurrent models resume from a store on their host, with no socket either way."""

import pytest

from tests.store.stores import start
from tests.vllm import answers
from tests.vllm.models import GQA, GRAPHS, write_hybrid, write_recurrent
from tests.vllm_gpu.pairs import EAGER, Fleet
from tests.vllm_gpu.test_recurrent import FAMILIES

pytestmark = [pytest.mark.vllm_gpu, pytest.mark.timeout(1200)]

MODELS = FAMILIES | {"window": ()}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    with Fleet() as fleet:
        _, store = start(fleet.enter_context, "--memory=1GiB", "--transport=local")
        named = {"store": store, "store_timeout": 60, "transport": "local"}
        for name, options in MODELS.items():
            if name == "window":
                model = write_hybrid(folder / name, **GQA, sliding_window=300)
            else:
                model = write_recurrent(name, folder / name)
            chunked = EAGER, "--max-num-batched-tokens", 2048
            fleet.add(f"{name} writer", model, "kv_both", *options, *chunked, **named)
            fleet.add(f"{name} reader", model, "kv_both", *options, *GRAPHS, **named)
        fleet.settle()
        yield fleet


@pytest.mark.parametrize("name", MODELS)
def test_the_next_turn_resumes_and_answers_as_a_cold_instance_does(fleet, name):
    answers.check_resumes(fleet[f"{name} writer"], fleet[f"{name} reader"], (257, 530, 1300, 4100))
