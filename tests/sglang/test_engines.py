"""One engine prefills and the other decodes, behind our router, and both share a store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import random_prompt, reference_logits, reference_tokens
from tests.sglang.instances import CHUNK, GREEDY, PULLED, check_answer, routed
from tests.vllm.instances import address_of, tokens_of
from tests.waiting import wait_until

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]

LENGTHS = [edge + more for edge in (3, 16, 32, CHUNK, 128, 256) for more in (-1, 0, 1)]
"""vLLM's pages have 128 tokens for SmolLM2, and 16 for MLA."""
STORED = "kvtransfer_store_tokens_total"


@pytest.mark.parametrize("names", ["vllm decode", "vllm radix", "prefill vllm"])
def test_each_direction_equals_transformers(fleet, names):
    prefill, decode = (getattr(fleet, name) for name in names.split())
    prompts = [random_prompt(length, names) for length in LENGTHS]
    with routed(prefill, decode) as router, ThreadPoolExecutor(4) as clients:
        before = router.total("decode", "tokens_pulled")
        answers = list(clients.map(lambda prompt: router.complete(prompt, **GREEDY), prompts))
        moved = list(map(check_answer, [fleet.model] * len(prompts), prompts, answers))
        # vLLM computes the last token itself, and SGLang takes prefill's first token.
        assert moved == [length - (decode is fleet.vllm) for length in LENGTHS]
        wait_until(lambda: router.total("decode", "tokens_pulled") == before + sum(moved))
    prefill.wait_idle()
    decode.wait_idle()


def test_vllms_first_token_comes_with_its_logprobs(fleet):
    prompt = random_prompt(20, "scored")
    with routed(fleet.vllm, fleet.decode) as router:
        scores = router.complete(prompt, **GREEDY, logprobs=1)["choices"][0]["logprobs"]
    expected = reference_logits(fleet.model, prompt)[-1].log_softmax(-1).max().item()
    assert scores["token_logprobs"][0] == pytest.approx(expected, abs=1e-3)
    assert list(scores["top_logprobs"][0].values()) == scores["token_logprobs"][:1]


def chat(server, model, **fields):
    body = {"messages": [{"role": "user", "content": "Where is Oslo?"}], "model": model}
    return server.http.post("/v1/chat/completions", json=body | GREEDY | fields)


@pytest.mark.parametrize("names", ["vllm decode", "prefill vllm"])
def test_a_chat_crosses_with_its_logprobs(fleet, names):
    asks = {"logprobs": True, "top_logprobs": 2, "cache_salt": names}
    with routed(*(getattr(fleet, name) for name in names.split())) as router:
        answers = [chat(each, fleet.model, **asks).json() for each in (router, fleet.alone)]
    assert answers[0]["kv_transfer"]["route"] == "disaggregated"
    ours, theirs = (
        [top["logprob"] for each in scores for top in each["top_logprobs"]]
        for scores in (answer["choices"][0]["logprobs"]["content"] for answer in answers)
    )
    assert len(ours) == 24 and ours == pytest.approx(theirs, abs=1e-3)


def test_a_field_of_one_engine_cannot_cross(fleet):
    with routed(fleet.vllm, fleet.decode) as router:
        response = chat(router, fleet.model, add_generation_prompt=False)
    assert response.status_code == 400 and "add_generation_prompt" in response.text


def test_in_a_fleet_of_both_engines_a_field_goes_to_the_one_that_reads_it(fleet):
    more = "--decode", address_of(fleet.vllm)
    with routed(fleet.prefill, fleet.decode, *more, "--policy", "round-robin") as router:
        assert [worker["engine"] for worker in router.workers()] == ["sglang", "sglang", "vllm"]
        for fields, is_vllms in ({"extra_key": "a"}, False), ({"bad_words": ["Rome"]}, True):
            for salt in "ab":
                answer = chat(router, fleet.model, **fields, cache_salt=salt).json()
                assert answer["id"].startswith("chatcmpl-") == is_vllms


def test_what_vllm_stored_is_a_hit_in_sglang(fleet):
    prompt = random_prompt(300, "from vllm")
    with fleet.vllm.saving(256):
        fleet.vllm.complete(prompt)
    before, reply = (
        fleet.alone.metric(PULLED, transport="store"),
        fleet.alone.generate(prompt).json(),
    )
    assert reply["output_ids"] == reference_tokens(fleet.model, prompt, 12)
    assert reply["meta_info"]["cached_tokens"] == 256
    assert fleet.alone.metric(PULLED, transport="store") == before + 256
    fleet.alone.wait_idle()


@pytest.mark.parametrize("salt", [{}, {"cache_salt": "tenant"}], ids=["plain", "salted"])
def test_what_sglang_stored_is_a_hit_in_vllm_under_the_same_salt(fleet, salt):
    prompt = random_prompt(300, f"from sglang {salt}")
    saved, loaded = (
        fleet.alone.metric(STORED, direction="saved"),
        fleet.vllm.metric(STORED, direction="loaded"),
    )
    fleet.alone.complete(prompt, **salt)
    wait_until(lambda: fleet.alone.metric(STORED, direction="saved") == saved + 256)
    for fields, cached in ({"cache_salt": "another"}, 0), (salt, 256):
        reply = fleet.vllm.complete(prompt, **fields)
        assert tokens_of(reply) == reference_tokens(fleet.model, prompt, 12)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
    wait_until(lambda: fleet.vllm.metric(STORED, direction="loaded") == loaded + 256)
    fleet.alone.wait_idle()
