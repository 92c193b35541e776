"""What vLLM workers are sent, and what a client is shown of their replies."""

import json

import pytest
from aiohttp import web

from kvtransfer.client.values import CALL_FIELD, EARLY_FIELD, ticket_params
from tests.router.conftest import Stage
from tests.router.fake_vllm import MAX_MODEL_LEN, MOVED, WORDS, events, ticket_of
from tests.router.requests import begin, chunks
from tests.waiting import wait_until

LOCAL = {"route": "local", "transport": None, "tokens": 0, "bytes": 0, "seconds": 0}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CHAT = {
    "model": "served",
    "messages": [{"role": "user", "content": [{"type": "text", "text": "é \ud800"}, IMAGE]}],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"z": 1, "a": 2}}}],
    "response_format": {"type": "json_object"},
    "a_field_of_next_year": [1.5, None],
}


@pytest.fixture(scope="module")
def _pair(model):
    with Stage(model) as stage:
        prefill, decode = stage.vllm("prefill"), stage.vllm("decode")
        yield prefill, decode, stage.router(prefill, decode, min_remote_tokens=4)


@pytest.fixture
def router(_pair):
    *workers, router = _pair
    for worker in workers:
        worker.reset()
    yield router
    router.wait_until_idle()


@pytest.fixture
def prefill(_pair, router):
    return _pair[0]


@pytest.fixture
def decode(_pair, router):
    return _pair[1]


def post(router, route, body, **headers):
    headers["Content-Type"] = "application/json"
    return router.http.post(f"/v1/{route}", content=json.dumps(body), headers=headers)


def params(body):
    return {k: v for k, v in body.pop("kv_transfer_params").items() if k != CALL_FIELD}


def test_a_request_passes_whole_and_prefill_is_asked_for_one_token(router, prefill, decode):
    answer = {"stream": True, "stream_options": {}, "n": 2, "min_tokens": 3}
    answer |= {"max_completion_tokens": 9}
    sent = post(router, "chat/completions", CHAT | answer, Authorization="Bearer k", Cookie="c")
    assert sent.status_code == 200
    [first], [second] = prefill.bodies, decode.bodies
    assert params(first) == {"do_remote_decode": True, EARLY_FIELD: 32 << 20}
    assert first == CHAT | {"stream": False, "max_tokens": 1, "n": 1}
    ticket = ticket_of(told := params(second))
    assert told == ticket_params(ticket) | {"remote_prefill_cached_tokens": 5}
    assert ticket.sources[0].address.port == prefill.status.port
    assert json.dumps(second) == json.dumps(CHAT | answer)
    for [headers] in (prefill.headers, decode.headers):
        assert (headers["Authorization"], headers.get("Cookie")) == ("Bearer k", None)
    [tokenized] = decode.tokenized
    assert (tokenized["tools"], "image_url" in str(tokenized)) == (CHAT["tools"], False)


@pytest.mark.parametrize("prompt", ["a", "long enough"])
def test_a_client_neither_sets_nor_sees_a_ticket(router, prefill, decode, prompt):
    forged = {"do_remote_decode": True, "ticket": "forged"}
    answer = router.complete(prompt, kv_transfer_params=forged, ec_transfer_params=forged)
    assert "forged" not in str(prefill.bodies + decode.bodies)
    assert answer == {
        "choices": [{"index": 0, "text": "".join(WORDS), "finish_reason": "length"}],
        "kv_transfer": LOCAL if prompt == "a" else vars(MOVED),
    }


@pytest.mark.parametrize("fields", [{}, {"n": 2}, {"stream_options": {"include_usage": True}}])
def test_a_stream_comes_as_it_was_and_its_last_chunk_says_what_moved(router, fields):
    with begin(router, stream=True, **fields) as pending:
        *before, last = chunks(pending)
    assert last.pop("kv_transfer") == vars(MOVED)
    assert [*before, last] == list(events(fields))


def test_a_chunk_is_not_kept_waiting_for_the_next(router, decode):
    decode.instead = lambda body: [{"choices": [{"text": "a" * (1 << 20)}]}, *events(body)]
    decode.hang_after = 1
    with begin(router, stream=True) as pending:
        assert len(next(chunks(pending))["choices"][0]["text"]) == 1 << 20


@pytest.mark.parametrize(
    "fields",
    [{"prompt": ["one two", "three four"]}, {"prompt_logprobs": 0}, {"echo": True, "logprobs": 1}],
)
def test_what_one_ticket_cannot_serve_goes_to_decode_alone(router, prefill, fields):
    assert router.complete(**{"prompt": "long enough"} | fields)["kv_transfer"] == LOCAL
    assert not prefill.bodies


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_prefill", [False, True])
def test_a_refusal_comes_back_as_it_is_but_never_quotes_a_ticket(
    router, prefill, decode, stream, by_prefill
):
    def refuse(body):
        return web.json_response({"error": {"input": body}}, status=422)

    decode.instead, prefill.instead = refuse, by_prefill and refuse
    failovers = router.metric("failovers_total", role="prefill")
    response = post(router, "completions", {"prompt": "long enough", "stream": stream})
    assert (response.status_code, response.json()) == (422, {"error": {"input": decode.bodies[-1]}})
    assert "ticket" not in response.text
    assert router.metric("failovers_total", role="prefill") == failovers
    wait_until(lambda: not prefill.leases)


def test_prefill_is_let_go_as_soon_as_decode_refuses_its_ticket(router, prefill, decode):
    decode.instead = lambda body: web.Response(status=400) if len(decode.bodies) == 1 else None
    decode.hang_after = 0
    with begin(router):
        wait_until(lambda: len(decode.bodies) == 2 and not prefill.leases)
        assert decode.running


def test_prefills_refusal_is_counted_although_decode_needs_a_second_try(router, prefill, decode):
    prefill.instead = lambda body: web.Response(status=400) if len(prefill.bodies) == 1 else None
    decode.instead = lambda body: web.Response(status=503) if len(decode.bodies) == 1 else None
    failovers = router.metric("failovers_total", role="prefill")
    assert router.complete("long enough")["kv_transfer"] == vars(MOVED)
    assert router.metric("failovers_total", role="prefill") == failovers + 1


def test_a_refusal_in_the_first_event_gets_its_status(router, decode):
    error = {"error": {"message": "no", "code": 400}}
    decode.instead = lambda body: [error]
    response = post(router, "completions", {"prompt": "a", "stream": True})
    assert (response.status_code, response.json()) == (400, error)


def test_what_only_prefill_refuses_is_served_and_counted(router, prefill):
    prefill.instead = lambda body: web.Response(status=404)
    failovers = router.metric("failovers_total", role="prefill")
    assert router.complete("long enough")["kv_transfer"] == LOCAL
    assert router.metric("failovers_total", role="prefill") == failovers + 1


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"prompt": []},
        {"prompt": [[]], "max_tokens": "many", "n": None, "model": 5, "cache_salt": []},
        {"prompt": [1, "a", -1, 1 << 40], "max_tokens": 1e300},
        {"prompt": [5] * (MAX_MODEL_LEN + 1)},
        {"prompt": "a", "max_tokens": MAX_MODEL_LEN + 1, "cache_salt": "\ud800"},
        {"messages": [None, "a", {"content": [None, 5]}, {"content": 5}]},
        {"messages": {"a": 1}},
    ],
)
@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_vllm_is_the_judge_of_a_request(router, decode, route, body):
    decode.instead = lambda body: web.Response(status=400, text="vLLM says no")
    assert post(router, route, body).text == "vLLM says no"


@pytest.mark.parametrize("fields", [{"n": 129}, {"n": "129"}, {"prompt": ["a"] * 4097}])
def test_the_limits_on_choices_hold(router, decode, fields):
    response = post(router, "completions", {"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)
    assert not decode.bodies


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("during", ["the queue", "both legs", "decode"])
def test_a_disconnect_aborts_the_request_and_frees_the_offer(
    router, prefill, decode, stream, during
):
    prefill.queued, decode.hang_after = during == "the queue", 0
    prefill.hang_after = None if during == "decode" else 0
    with begin(router, stream=stream):
        wait_until(lambda: prefill.running if prefill.queued else decode.running and prefill.leases)
    wait_until(lambda: not (prefill.running or decode.running or prefill.leases))
    assert len(decode.bodies) == (not prefill.queued)


def test_the_models_are_those_that_vllm_serves(router):
    assert [card["id"] for card in router.http.get("/v1/models").json()["data"]] == [
        "served",
        "sql",
    ]
    assert router.http.get("/v1/models/served").json() == {"id": "served", "parent": None}
    assert router.http.get("/v1/models/other").json()["error"]["code"] == "model_not_found"
