"""Hybrid models between real vLLM instances on one Hopper GPU. The last test kills the prefills."""

import pytest

from tests.vllm import answers
from tests.vllm.models import GRAPHS, NGRAM, TRITON_GDN, write_recurrent
from tests.vllm_gpu.pairs import DECODE, EAGER, PREFILL, Fleet

pytestmark = [pytest.mark.vllm_gpu, pytest.mark.timeout(1200)]

FAMILIES = {"qwen3_5_text": TRITON_GDN, "nemotron_h": (), "kimi_linear": ()}
CHUNK = 2048


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """One decode has vLLM's defaults. The other drafts, in the other order and uncached."""
    folder, other = tmp_path_factory.mktemp("recurrent"), {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    with Fleet() as fleet:
        fleet.gate = folder / "gate"
        for family, options in FAMILIES.items():
            model = write_recurrent(family, folder / family)
            chunked = *options, EAGER, "--max-num-batched-tokens", CHUNK
            fleet.add(f"{family} prefill", model, PREFILL, *chunked, env={"GATE": str(fleet.gate)})
            fleet.add(f"{family} local", model, DECODE, *options, *GRAPHS)
            drafting = *options, EAGER, *NGRAM, "--no-enable-prefix-caching"
            fleet.add(f"{family} ucx", model, DECODE, *drafting, env=other, transport="ucx")
        fleet.settle()
        yield fleet


@pytest.mark.parametrize("transport", ["local", "ucx"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_state_moves_and_the_answers_are_transformers(fleet, family, transport):
    prefill, decode = fleet[f"{family} prefill"], fleet[f"{family} {transport}"]
    answers.check_pair(prefill, decode, transport, answers.planned_bytes(decode.model), transport)


@pytest.mark.parametrize("family", FAMILIES)
def test_another_prompts_state_fails_the_same_comparison(fleet, family):
    answers.check_state_matters(fleet[f"{family} prefill"], fleet[f"{family} local"], fleet.gate)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefill_that_is_killed_between_chunks_leaves_the_right_answer(fleet, family):
    pair = fleet[f"{family} prefill"], fleet[f"{family} local"]
    answers.check_killed_between_chunks(*pair, fleet.gate, 3 * CHUNK)
