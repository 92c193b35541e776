"""An SGLang prefill and an SGLang decode, called as SGLang's own router calls them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

import pytest

from kvtransfer import Connector, PagedCache, Ticket, Trust
from kvtransfer.adapter.rooms import RoomClient
from tests.checkpoints import random_prompt
from tests.sglang.instances import CHUNK, GREEDY, PULLED, both_legs, sglang_router, tokens_of
from tests.vllm import gated
from tests.waiting import wait_until

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]

LENGTHS = 1, 15, 16, 17, CHUNK, CHUNK + 1, 3 * CHUNK - 1


@pytest.mark.parametrize("name", ["decode", "radix"])
def test_a_pair_equals_one_instance(fleet, name):
    decode, prompts = getattr(fleet, name), [random_prompt(length, name) for length in LENGTHS]
    before = decode.metric(PULLED, transport="local")
    with ThreadPoolExecutor(len(prompts)) as clients:
        replies = list(clients.map(lambda each: both_legs(fleet.prefill, decode, each), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert tokens_of(reply) == fleet.alone.tokens(prompt)
    assert decode.metric(PULLED, transport="local") == before + sum(LENGTHS)
    fleet.prefill.wait_idle()
    decode.wait_idle()


def test_decode_pulls_only_what_its_radix_cache_lacks(fleet):
    first = random_prompt(66, "turn")
    for prompt, pulled in (first, 66), (first[:64] + random_prompt(30), 30), (first[:64], 0):
        before = fleet.radix.metric(PULLED)
        assert tokens_of(both_legs(fleet.prefill, fleet.radix, prompt)) == fleet.alone.tokens(
            prompt
        )
        assert fleet.radix.metric(PULLED) - before == pulled
    fleet.prefill.wait_idle()
    fleet.radix.wait_idle()


def test_logprobs_and_cached_tokens_come_from_prefill(fleet):
    prompt, asks = random_prompt(40, "scored"), {"return_logprob": True, "top_logprobs_num": 3}
    both_legs(fleet.prefill, fleet.decode, prompt)
    ours = both_legs(fleet.prefill, fleet.decode, prompt, **asks).json()["meta_info"]
    theirs = fleet.alone.generate(prompt, **asks).json()["meta_info"]
    assert ours["cached_tokens"] == 39
    for given, expected in zip(
        *(each["output_top_logprobs"] for each in (ours, theirs)), strict=True
    ):
        assert [token for _, token, _ in given] == [token for _, token, _ in expected]
        assert given[0][0] == pytest.approx(expected[0][0], abs=1e-3)


def test_each_chunk_can_be_pulled_while_prefill_computes_the_next(fleet, opened):
    """A connector stands in for decode, so that the test can see which rows have landed."""
    prompt, room, events = random_prompt(3 * CHUNK, "held"), fleet.prefill.room(), SimpleQueue()
    cache = PagedCache.allocate(fleet.prefill.info().layout, len(prompt))
    reader, rooms = opened(Connector(cache)), opened(closing(RoomClient(Trust(), 8)))
    rooms.join(f"127.0.0.1:{fleet.prefill.kv_port}", room["bootstrap_room"], events.put)
    with ThreadPoolExecutor(1) as client:
        with gated.closed(fleet.gate, f"before {2 * CHUNK}") as reached:
            asked = client.submit(fleet.prefill.generate, prompt, **room)
            reached()
            ticket = Ticket.from_proto(events.get(timeout=60).ticket)
            pull = reader.pull(ticket, prompt, range(len(prompt)))
            wait_until(lambda: cache.tensors[-1].any(1).sum() == 2 * CHUNK)
        assert pull.result(60).tokens == len(prompt) and asked.result().status_code == 200


def test_another_prompts_room_gives_an_error_and_no_token(fleet):
    room, prompt = fleet.prefill.room(), random_prompt(50, "owner")
    with ThreadPoolExecutor(1) as client:
        offered = client.submit(fleet.prefill.generate, prompt, **room)
        response = fleet.decode.generate([prompt[0] ^ 1, *prompt[1:]], **room)
        offered.result()
    assert response.status_code == 500 and "another prompt" in response.text
    assert fleet.decode.metric("kvtransfer_pull_failures_total", reason="prompt_mismatch") == 1
    fleet.prefill.wait_idle()
    fleet.decode.wait_idle()


def test_a_sessions_request_without_a_room_is_refused_and_the_engine_lives(fleet):
    for instance in fleet.prefill, fleet.decode:
        session = {
            "id": instance.http.post("/open_session", json={"capacity_of_str_len": 99}).json()
        }
        response = instance.generate([1, 2], session_params=session, bootstrap_host="127.0.0.1")
        assert response.status_code >= 400 and "bootstrap_room is 0" in response.text
        instance.http.post("/close_session", json={"session_id": session["id"]})
        instance.wait_idle()


def test_a_bootstrap_host_beyond_loopback_needs_a_token(fleet):
    room = fleet.prefill.room() | {"bootstrap_host": "prefill.invalid"}
    response = fleet.decode.generate([1, 2, 3], **room)
    assert response.status_code == 500 and "not loopback" in response.text
    fleet.decode.wait_idle()


def test_sglangs_own_router_drives_the_pair(fleet):
    text, before = (
        "The keeper climbed the stairs and lit the lamp. " * 3,
        fleet.decode.metric(PULLED),
    )
    body = {"model": fleet.model, "prompt": text} | GREEDY
    with sglang_router(fleet.prefill, fleet.decode) as router:
        wait_until(lambda: router.http.get("/readiness").status_code == 200, 120)
        answer = router.http.post("/v1/completions", json=body).json()
    assert answer["choices"][0]["text"] == fleet.alone.complete(text)["choices"][0]["text"]
    assert fleet.decode.metric(PULLED) == before + answer["usage"]["prompt_tokens"]
