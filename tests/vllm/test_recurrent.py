"""Hybrid models between real servers that differ in TP and in the convolution's order.

None drafts, since the CPU build then answers wrongly by itself. Each model's last test kills its
prefill.
"""

from types import SimpleNamespace

import pytest

from tests.checkpoints import random_prompt
from tests.vllm import answers, gated
from tests.vllm.instances import Instance, started
from tests.vllm.models import write_recurrent

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

CHUNK, TWO_RANKS = 256, ("--tensor-parallel-size", 2)
ORDER = "VLLM_SSM_CONV_STATE_LAYOUT"
UNCACHED = "--no-enable-prefix-caching"  # With it on, the CPU's Mamba2 fails on a long prompt.
NARROW = "--mamba-ssm-cache-dtype=bfloat16"  # Or a CPU with AVX-512 BF16 widens it to float32.
PAIRS = {
    "qwen3_next": ([NARROW, *TWO_RANKS], [NARROW]),
    "nemotron_h": ([UNCACHED], [UNCACHED, *TWO_RANKS]),
}
"""The options of each model's prefill, and of its decode."""


@pytest.fixture(scope="module", params=PAIRS)
def pair(request, tmp_path_factory):
    folder, (ours, theirs) = tmp_path_factory.mktemp(request.param), PAIRS[request.param]
    model, gate = write_recurrent(request.param, folder / "model"), folder / "gate"
    held = {"env": {"GATE": str(gate), ORDER: "DS"}, "connector": gated.CONNECTOR}
    dtype, chunked = ("--dtype", "bfloat16"), ("--max-num-batched-tokens", CHUNK)
    prefill = Instance(model, "kv_producer", *dtype, *chunked, *ours, **held)
    decode = Instance(model, "kv_consumer", *dtype, *theirs, env={ORDER: "SD"})
    with started(prefill, decode):
        yield SimpleNamespace(both=(prefill, decode), gate=gate, size=answers.planned_bytes(model))


def test_the_state_moves_and_the_answers_are_transformers(pair):
    lengths = 3, 40, CHUNK, CHUNK + 1, CHUNK + 2, 2 * CHUNK + 1, 900
    answers.check_pair(*pair.both, "local", pair.size, 0, lengths)


def test_another_prompts_state_fails_the_same_comparison(pair):
    answers.check_state_matters(*pair.both, pair.gate)


def test_what_prefill_cannot_shorten_is_computed_at_decode(pair):
    prompt = random_prompt(50, "scored")
    with answers.routed(*pair.both) as router:
        reply = router.complete(prompt, **answers.SCORED, prompt_logprobs=0)
        assert len(reply["choices"][0]["prompt_logprobs"]) == len(prompt)
        answers.check_answers(pair.both[1], [prompt], [reply])
        assert router.complete([5])["kv_transfer"]["tokens"] == 0


def test_a_prefill_that_is_killed_between_chunks_leaves_the_right_answer(pair):
    answers.check_killed_between_chunks(*pair.both, pair.gate, 900)
