"""MLA between real instances, compared with transformers."""

import pytest

from tests.checkpoints import random_prompt, reference_tokens
from tests.vllm.instances import handoff_of, tokens_of, vllm_router
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

LATENT_BYTES = 3 * 576 * 4


@pytest.mark.parametrize("length", [2, 16, 17, 18, 129])
def test_only_the_latent_moves(mla, length):
    prefill, decode = mla
    prompt = random_prompt(length)
    reply = decode.complete(prompt, kv_transfer_params=prefill.prefill(prompt))
    assert tokens_of(reply) == reference_tokens(decode.model, prompt, 12) == prefill.warm(prompt)
    moved = handoff_of(reply)
    assert (moved["route"], moved["bytes"]) == ("disaggregated", (length - 1) * LATENT_BYTES)
    prefill.wait_idle()
    decode.wait_idle()


def test_behind_vllm_router(mla):
    prefill, decode = mla
    prompt, before = random_prompt(161), decode.metric("kvtransfer_pull_tokens_total")
    with vllm_router(prefill, decode) as router:
        assert tokens_of(router.complete(prompt, model=decode.model)) == prefill.warm(prompt)
    wait_until(lambda: decode.metric("kvtransfer_pull_tokens_total") == before + 160)


@pytest.mark.parametrize("length", [513, 600])
def test_a_prompt_is_handed_over_through_mooncake_store(mla, length):
    """Each instance has a store of its own, and no ticket passes between them."""
    prefill, decode = mla
    prompt = random_prompt(length)
    with prefill.saving(512):
        prefill.complete(prompt, max_tokens=1)
    reply = decode.complete(prompt)
    assert tokens_of(reply) == reference_tokens(decode.model, prompt, 12)
    moved = handoff_of(reply)
    assert (moved["transport"], moved["tokens"], moved["bytes"]) == (
        "store",
        512,
        512 * LATENT_BYTES,
    )
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 512
    prefill.wait_idle()
    decode.wait_idle()
