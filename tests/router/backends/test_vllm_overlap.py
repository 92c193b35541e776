"""When the router sends each of vLLM's legs, and what it tells one of the other."""

import pytest
from aiohttp import web

from kvtransfer.adapter.service import StatusService
from kvtransfer.client import Handoff
from kvtransfer.client.values import EARLY_FIELD
from kvtransfer_services.router.backends.servers import vllm as backend
from tests.router import fake_vllm
from tests.router.fake_vllm import MAX_MODEL_LEN, MOVED, ticket_of, tokens_of
from tests.router.requests import begin, chunks, read
from tests.waiting import wait_until

TURN = "the first turn, and the answer that decode gave to it. " * 4
CHAT = {"messages": [{"role": "user", "content": "hello"}]}


def pair(stage, **settings):
    prefill, decode = stage.vllm("prefill"), stage.vllm("decode")
    return prefill, decode, stage.router(prefill, decode, **settings)


def test_decode_is_called_once_prefill_has_blocks_and_before_it_has_answered(stage):
    prefill, decode, router = pair(stage)
    prefill.queued, prefill.hang_after, decode.hang_after = True, 0, 0
    with begin(router) as pending:
        wait_until(lambda: prefill.running)
        router.http.get("/v1/models")  # A call to decode that began later has come back.
        assert not decode.bodies
        prefill.queued = False
        wait_until(lambda: decode.running)
        assert prefill.running
        prefill.hang_after = decode.hang_after = None
        assert read(pending)["kv_transfer"] == vars(MOVED)


@pytest.mark.parametrize("released", ["prefill", "decode"])
def test_with_a_worker_of_the_release_the_legs_run_one_after_the_other(stage, released):
    prefill, decode = (stage.vllm(r, overlaps=r != released) for r in ("prefill", "decode"))
    router, prefill.hang_after = stage.router(prefill, decode, min_remote_tokens=16), 0
    decode.cache(TURN)
    wait_until(lambda: router.total("decode", "indexed_blocks"))
    with begin(router, prompt=TURN * 2) as pending:
        wait_until(lambda: prefill.leases)
        router.http.get("/v1/models")
        assert not decode.bodies
        prefill.hang_after = None
        assert read(pending)["kv_transfer"] == vars(MOVED)
    assert not {EARLY_FIELD, "ticket"} & set(prefill.bodies[0]["kv_transfer_params"])
    assert decode.bodies[0]["prompt"] == TURN * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_confirmed_pull_needs_no_call_before_the_answer_and_lets_prefill_finish(
    stage, monkeypatch, stream
):
    monkeypatch.setattr(backend, "_REPLY_SECONDS", 600)
    calls, real = [], {name: getattr(StatusService, name) for name in ("GetHandoffs", "Abandon")}
    for name, method in real.items():
        spy = lambda *given, name=name, method=method: calls.append(name) or method(*given)  # noqa: E731
        monkeypatch.setattr(StatusService, name, spy)
    prefill, _, router = pair(stage)
    prefill.hang_after = 0
    with begin(router, stream=stream) as pending:
        last = list(chunks(pending))[-1] if stream else read(pending)
    assert last["kv_transfer"] == vars(MOVED)
    prefill.hang_after = None
    wait_until(lambda: prefill.answered)
    router.wait_until_idle()
    assert calls == ["GetHandoffs"] * stream


def test_a_prefill_that_fails_after_its_ticket_is_counted_and_decode_goes_on(stage):
    prefill, decode, router = pair(stage)
    prefill.hang_after = decode.hang_after = 0
    with begin(router) as pending:
        wait_until(lambda: decode.running)
        prefill.kill()
        wait_until(lambda: router.metric("failovers_total", role="prefill") == 1)
        decode.hang_after = None
        assert read(pending)["choices"]
    assert len(decode.bodies) == 1


def test_a_decode_that_fails_has_prefill_aborted_and_its_offer_freed(stage):
    prefill, decode, router = pair(stage)
    prefill.hang_after, decode.instead = 0, lambda body: web.Response(status=503)
    assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    wait_until(lambda: not (prefill.running or prefill.leases))


def test_prefill_publishes_layers_in_pieces_that_suit_the_link(stage, monkeypatch):
    prefill, _, router = pair(stage)
    prefill.hang_after, gib = 0, 1 << 30
    pulls = [(gib, 0.002), (1000, 0.001), (gib, 0.016), (gib, 1), (0, 0)]
    for size, seconds in pulls:
        monkeypatch.setattr(fake_vllm, "MOVED", Handoff("disaggregated", "ucx", 1, size, seconds))
        router.complete("a")
    pieces = [body["kv_transfer_params"][EARLY_FIELD] / gib for body in prefill.bodies]
    assert pieces == [1 / 32, 2, 2, 1 / 4, 1 / 32]


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}


@pytest.mark.parametrize(
    ("body", "reused"),
    [
        ({"prompt": "hello"}, True),
        ({"prompt": ["hello"]}, True),
        (CHAT, True),
        ({"prompt": "hello", "truncate_prompt_tokens": 3}, False),
        (CHAT | {"max_completion_tokens": MAX_MODEL_LEN}, False),
        ({"messages": [IMAGE]}, False),
        ({"prompt": "hello", "suffix": ""}, False),
        (CHAT | {"return_prompt_text": True}, False),
        ({"prompt": [1, 2, 3]}, False),
    ],
)
def test_decode_is_given_prefills_tokens_where_they_say_it_all(stage, body, reused):
    prefill, decode, router = pair(stage)
    prefill.hang_after = 0  # Or its reply might overtake its ticket.
    route = "completions" if "prompt" in body else "chat/completions"
    assert router.http.post(f"/v1/{route}", json=body).status_code == 200
    [sent] = decode.bodies
    given = sent.pop("kv_transfer_params").get("prompt_token_ids")
    if reused and "prompt" in body:
        assert (given, sent) == (None, {"prompt": tokens_of(body)})
    else:
        assert (given, sent) == (tokens_of(body) if reused else None, body)


@pytest.mark.parametrize("failure", ["", "prompt_mismatch", "peer_unavailable"])
def test_a_next_turn_has_prefill_pull_from_decode_unless_it_cannot_reach_it(stage, caplog, failure):
    prefill, decode, router = pair(stage, min_remote_tokens=16)
    decode.cache(TURN)
    wait_until(lambda: router.total("decode", "indexed_blocks"))
    prefill.queued = True
    with begin(router, prompt=TURN + "a" * 40) as pending:
        wait_until(lambda: prefill.running and decode.leases)
        prefill.queued, prefill.failure = False, failure
        read(pending)
    assert ticket_of(prefill.bodies[0]["kv_transfer_params"]) == decode.ticket(len(TURN) + 40)
    wait_until(lambda: not decode.leases)
    wait_until(lambda: ("could not read" in caplog.text) == (failure == "peer_unavailable"))
    decode.cache(other := TURN.upper())
    wait_until(lambda: router.total("decode", "indexed_blocks") == 2 * (len(TURN) // 16))
    router.complete(other + "b" * 40)
    assert ("ticket" in prefill.bodies[1]["kv_transfer_params"]) == (failure != "peer_unavailable")
