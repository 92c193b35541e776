"""Three unlike instances of one small model, compared with transformers.

Prompts of 256 tokens or more also reach their store, so those that must be computed are shorter.
"""

import base64
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvtransfer import Ticket
from tests.checkpoints import random_prompt, reference_tokens
from tests.store.stores import start
from tests.vllm.instances import Instance, handoff_of, started, tokens_of, with_sources
from tests.vllm.models import write_llama
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

TOKEN_BYTES = 3 * 2 * 2 * 32 * 4
LEASE_SECONDS, SILENCE_SECONDS = 8, 4
BLOCKS = 12


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """By block size. The one with blocks of 64 has two ranks, and that of 256 few blocks."""
    model = write_llama(tmp_path_factory.mktemp("llama"))
    with ExitStack() as stack:
        store, address = start(stack.enter_context, "--memory", "64MiB")

        def instance(*options, **extra):
            extra |= {"store": address, "store_timeout": 60}
            return Instance(model, "kv_both", "--dtype", "float32", *options, **extra)

        few = "--num-gpu-blocks-override", BLOCKS + 1
        # Over `local`, a frozen prefill would not be noticed, since its KV can still be read.
        impatient = {
            "lease_ttl": LEASE_SECONDS,
            "peer_timeout": SILENCE_SECONDS,
            "transport": "zmq",
        }
        instances = started(
            instance("--block-size", 128, "--max-num-batched-tokens", 200),
            instance("--block-size", 256, *few, **impatient),
            instance("--block-size", 64, "--tensor-parallel-size", 2),
        )
        b128, b256, b64 = stack.enter_context(instances)
        yield SimpleNamespace(b128=b128, b256=b256, b64=b64, store=store)


@pytest.fixture(autouse=True)
def nothing_is_left(fleet):
    yield
    for instance in (fleet.b128, fleet.b256, fleet.b64):
        if instance.process.returncode is None:
            instance.wait_idle()


def decoded(decode, prompt, params, **fields):
    """How its KV came, once its tokens have proved right."""
    reply = decode.complete(prompt, kv_transfer_params=params, **fields)
    assert tokens_of(reply) == reference_tokens(decode.model, prompt, 12)
    return handoff_of(reply)


def recomputed(decode, prompt, params, reason, **fields):
    before = decode.metric("kvtransfer_pull_failures_total", reason=reason)
    assert decoded(decode, prompt, params, **fields)["route"] == "recomputed"
    wait_until(lambda: decode.metric("kvtransfer_pull_failures_total", reason=reason) == before + 1)


@pytest.mark.parametrize("length", [2, 256, 257, 258, 700])
@pytest.mark.parametrize("pair", ["b128 b256", "b256 b128", "b128 b64", "b64 b128", "b64 b256"])
def test_between_block_sizes_and_from_tp_1_to_2_and_back(fleet, pair, length):
    prefill, decode = (getattr(fleet, name) for name in pair.split())
    prompt = random_prompt(length, pair)
    moved = decoded(decode, prompt, prefill.prefill(prompt))
    transport = "zmq" if decode is fleet.b256 else "local"
    assert (moved["route"], moved["transport"]) == ("disaggregated", transport)
    assert (moved["tokens"], moved["bytes"]) == (length - 1, (length - 1) * TOKEN_BYTES)


@pytest.mark.parametrize("held", [0, 1, 2, 3])
def test_decode_already_holds_some_or_all_of_the_blocks(fleet, held):
    prompt = random_prompt(3 * 64 + 1, held)
    fleet.b64.complete(prompt[: held * 64 + 1], max_tokens=1)
    moved = decoded(fleet.b64, prompt, fleet.b128.prefill(prompt))
    assert (moved["route"], moved["tokens"]) == ("disaggregated", (3 - held) * 64)


def test_samples_share_one_pull(fleet):
    prompt, failures = random_prompt(200), fleet.b64.metric("kvtransfer_pull_failures_total")
    pulls, params = fleet.b64.metric("kvtransfer_pulls_total"), fleet.b128.prefill(prompt)
    reply = fleet.b64.complete(prompt, kv_transfer_params=params, n=3, temperature=1, top_k=1)
    expected = reference_tokens(fleet.b64.model, prompt, 12)
    assert [choice["token_ids"] for choice in reply["choices"]] == [expected] * 3
    wait_until(lambda: fleet.b64.metric("kvtransfer_pulls_total") == pulls + 1)
    assert fleet.b64.metric("kvtransfer_pull_failures_total") == failures


def test_prompt_logprobs_are_computed_and_the_ticket_given_back(fleet):
    prompt = random_prompt(90)
    params = fleet.b128.prefill(prompt)
    replies = [
        fleet.b64.complete(prompt, prompt_logprobs=0, kv_transfer_params=each)
        for each in (params, None)
    ]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert handoff_of(replies[0])["route"] == "local"


def test_decode_arrives_after_the_lease_and_the_blocks_were_reused(fleet):
    prompt, expired = (
        random_prompt(201),
        fleet.b256.metric("kvtransfer_offers_total", outcome="expired"),
    )
    params = fleet.b256.prefill(prompt)
    wait_until(lambda: fleet.b256.metric("kvtransfer_offers_total", outcome="expired") > expired)
    fleet.b256.complete([random_prompt(250, seed) for seed in range(BLOCKS)], max_tokens=1)
    recomputed(fleet.b64, prompt, params, "lease_expired")
    assert decoded(fleet.b64, prompt, None)["route"] == "local"  # Its prefix cache is sound too.


@pytest.mark.parametrize("differs", ["tokens", "salt"])
def test_a_ticket_with_another_prompt(fleet, differs):
    prompt = random_prompt(202, differs)
    other = random_prompt(202) if differs == "tokens" else prompt
    params = fleet.b128.prefill(other, cache_salt="a" if differs == "salt" else None)
    recomputed(fleet.b64, prompt, params, "prompt_mismatch")
    assert decoded(fleet.b64, prompt, None)["route"] == "local"


def test_a_ticket_rewritten_for_another_prompt(fleet):
    """Without a cluster token nothing signs it, so it is the source that must refuse."""
    prompt, other = random_prompt(203), random_prompt(203, 1)
    lease = (
        Ticket.from_bytes(base64.b64decode(fleet.b128.prefill(other)["ticket"])).sources[0].lease
    )
    params = fleet.b128.prefill(prompt)
    recomputed(fleet.b256, prompt, with_sources(params, lease=lease), "prompt_mismatch")
    assert decoded(fleet.b64, prompt, params)["route"] == "disaggregated"


def test_a_used_ticket_is_replayed(fleet):
    prompt = random_prompt(204)
    params = fleet.b128.prefill(prompt)
    assert decoded(fleet.b256, prompt, params)["route"] == "disaggregated"
    recomputed(fleet.b64, prompt, params, "ticket_replayed")


@pytest.mark.parametrize(
    "params",
    [
        {"do_remote_prefill": True, "remote_block_ids": [[10**9]], "remote_port": 1},
        {"ticket": "not base64!"},
        {"ticket": "é"},
        {"ticket": base64.b64encode(b"\xff" * 40).decode()},
        {"ticket": ""},
        {"ticket": {"a": [1]}},
    ],
    ids=str,
)
def test_forged_parameters(fleet, params):
    recomputed(fleet.b64, random_prompt(30, str(params)), params, "invalid_ticket")


def test_decode_refuses_a_request_after_prefill_ran(fleet):
    """The check that nothing is left gives up long before the lease would expire."""
    prompt = random_prompt(205)
    params = fleet.b128.prefill(prompt)
    assert fleet.b64.post(prompt, kv_transfer_params=params, max_tokens=5000).status_code == 400


def test_requests_fit_on_arrival_and_outgrow_the_pool_together(fleet):
    prompts, decode = [random_prompt(250, seed) for seed in range(100, 100 + BLOCKS)], fleet.b256
    tickets, before = map(fleet.b128.prefill, prompts), decode.metric("num_preemptions_total")

    def generate(prompt, params):
        return decode.complete(prompt, kv_transfer_params=params, max_tokens=40)

    with ThreadPoolExecutor(BLOCKS) as threads:
        replies = list(threads.map(generate, prompts, list(tickets)))
    assert decode.metric("num_preemptions_total") > before
    for prompt, reply in zip(prompts, replies, strict=True):
        assert tokens_of(reply) == reference_tokens(decode.model, prompt, 40)
        assert handoff_of(reply)["route"] == "disaggregated"


def stored(instance, prompt, tokens, **fields):
    """Have the instance complete the prompt, and wait until it has stored that many tokens."""
    before = instance.saved_tokens()
    reply = instance.complete(prompt, **fields)
    wait_until(lambda: instance.saved_tokens() >= before + tokens)
    return reply


@pytest.mark.parametrize("pair", ["b64 b256", "b128 b64"])
def test_the_store_serves_another_layout_the_prompt_and_the_answer(fleet, pair):
    first, second = (getattr(fleet, name) for name in pair.split())
    prompt = random_prompt(505, pair)
    longer = prompt + tokens_of(stored(first, prompt, 512)) + random_prompt(30)
    moved = decoded(second, longer, None)
    assert (moved["route"], moved["transport"], moved["tokens"]) == ("local", "store", 512)


def test_same_tokens_under_another_salt_miss_the_store(fleet):
    prompt = random_prompt(300)
    stored(fleet.b128, prompt, 256, cache_salt="a")
    assert decoded(fleet.b64, prompt, None, cache_salt="b")["tokens"] == 0
    assert decoded(fleet.b64, prompt, None, cache_salt="a")["tokens"] == 256


def test_a_failed_pull_falls_back_on_the_store(fleet):
    prompt = random_prompt(301)
    stored(fleet.b128, prompt, 256)
    params = fleet.b128.prefill(prompt)
    moved = decoded(fleet.b64, prompt, with_sources(params, lease=b"unknown"))
    assert (moved["route"], moved["transport"], moved["tokens"]) == ("recomputed", "store", 256)
    decoded(fleet.b256, prompt, params)


def test_a_dead_store_is_only_a_miss(fleet):
    fleet.store.kill()
    assert decoded(fleet.b64, random_prompt(302), None)["tokens"] == 0
    wait_until(lambda: fleet.b64.metric("kvtransfer_store_events_total", event="failure"))


def test_prefill_is_frozen_and_blocks_no_other_request(fleet):
    prompt, decode = random_prompt(206), fleet.b256
    params = fleet.b128.prefill(prompt)
    with fleet.b128.frozen(), ThreadPoolExecutor(1) as threads:
        stuck = threads.submit(recomputed, decode, prompt, params, "peer_unavailable")
        wait_until(lambda: decode.metric("kv_cache_usage_perc"))
        decode.complete([1, 2, 3], max_tokens=1)
        assert not stuck.done()
        stuck.result(SILENCE_SECONDS + 20)
    again = random_prompt(207)  # One failure does not condemn the pair.
    assert decoded(decode, again, fleet.b128.prefill(again))["route"] == "disaggregated"
    fleet.b128.wait_idle(60)  # It may have missed the release.


def test_abort_during_a_pull_from_a_frozen_prefill_more_times_than_there_are_blocks(fleet):
    """No pull is counted as failed, so it was each abort that freed its blocks."""
    prompts, decode = [random_prompt(208, seed) for seed in range(BLOCKS + 2)], fleet.b256
    tickets = [fleet.b128.prefill(prompt) for prompt in prompts]
    failures = decode.metric("kvtransfer_pull_failures_total")
    with fleet.b128.frozen():
        for prompt, params in zip(prompts, tickets, strict=True):
            body = {"prompt": prompt, "kv_transfer_params": params, "stream": True}
            with decode.http.stream("POST", "/v1/completions", json=body):
                wait_until(lambda: decode.metric("kv_cache_usage_perc"))
            decode.wait_idle()
    assert decode.metric("kvtransfer_pull_failures_total") == failures
    fleet.b128.wait_idle(60)


def test_prefill_is_killed(fleet):
    prompt = random_prompt(209)
    params = fleet.b128.prefill(prompt)
    fleet.b128.kill()
    recomputed(fleet.b64, prompt, params, "peer_unavailable")
