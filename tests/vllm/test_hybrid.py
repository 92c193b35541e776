"""A model whose every second layer has a sliding window, compared with transformers."""

import pytest

from tests.checkpoints import random_prompt, reference_tokens
from tests.vllm.instances import Instance, handoff_of, started, tokens_of
from tests.vllm.models import WINDOW, write_hybrid

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

PAIR_BYTES = 2 * 2 * 2 * 32 * 4
"""For each token, in two of the four layers."""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model, dtype = write_hybrid(tmp_path_factory.mktemp("hybrid")), ("--dtype", "float32")
    prefill = Instance(
        model, "kv_producer", *dtype, "--block-size", 64, "--max-num-batched-tokens", 100
    )
    decode = Instance(model, "kv_consumer", *dtype, "--block-size", 32)
    with started(prefill, decode):
        yield prefill, decode
        prefill.wait_idle()
        decode.wait_idle()


def decoded(decode, prompt, params):
    reply = decode.complete(prompt, kv_transfer_params=params)
    assert tokens_of(reply) == reference_tokens(decode.model, prompt, 12)
    return reply


# At 64 + WINDOW - 1, prefill's window leaves a block just as its request ends.
@pytest.mark.parametrize("length", [20, WINDOW + 1, 64 + WINDOW - 1, 64 + WINDOW, 301, 700])
def test_only_the_windows_tokens_move(pair, length):
    prefill, decode = pair
    prompt = random_prompt(length)
    moved = handoff_of(decoded(decode, prompt, prefill.prefill(prompt)))
    assert moved["route"] == "disaggregated"
    assert moved["bytes"] == (length - 1 + min(length - 1, WINDOW - 1)) * PAIR_BYTES


def test_a_shorter_prompt_never_reads_before_the_window_that_was_pulled(pair):
    """The pull starts at token 63 of the block of 32 to 63. A hit at 96 would read from 49 on."""
    prefill, decode = pair
    prompt = random_prompt(111, 1)
    decoded(decode, prompt, prefill.prefill(prompt))
    for length in (97, 111):
        decoded(decode, prompt[:length], None)


def test_a_failed_pull_leaves_an_engine_with_several_groups_alive(pair):
    prefill, decode = pair
    prompt = random_prompt(150)
    params = prefill.prefill(prompt)
    decoded(decode, prompt, params)
    assert handoff_of(decoded(decode, prompt, params))["route"] == "recomputed"
