import json

import pytest

from kvtransfer import errors
from kvtransfer.client import Step
from kvtransfer.rpc import channel
from kvtransfer_services.router.http import limits
from tests.router.fakes import MAX_MODEL_LEN

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BODIES = {
    "completions": {"prompt": "a"},
    "chat/completions": {"messages": [{"role": "user", "content": "a"}]},
}


def post(router, route, content):
    headers = {"Content-Type": "application/json"}
    return router.http.post(f"/v1/{route}", content=content, headers=headers)


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        ("completions", "logprobs", 21),
        ("completions", "prompt_logprobs", -1),
        ("completions", "best_of", 2),
        ("completions", "suffix", "end"),
        ("completions", "min_p", 0.1),
        ("completions", "presence_penalty", 2.5),
        ("completions", "logit_bias", {"five": 1}),
        ("completions", "logit_bias", {"49152": 1}),
        ("completions", "stop_token_ids", [49152]),
        ("completions", "prompt", ["a"] * 4097),
        ("completions", "kv_transfer_params", {"remote_host": "127.0.0.1"}),
        ("completions", "prompt", None),
        ("completions", "prompt", ""),
        ("completions", "prompt", []),
        ("completions", "prompt", [[5], []]),
        ("completions", "prompt", [5, "a"]),
        ("completions", "prompt", [-1]),
        ("completions", "prompt", [49152]),
        ("completions", "prompt", "\ud800"),
        ("completions", "cache_salt", "\ud800"),
        ("completions", "max_tokens", -1),
        ("completions", "min_tokens", -1),
        ("completions", "n", 0),
        ("completions", "temperature", float("nan")),
        ("completions", "top_p", 0),
        ("completions", "top_k", 1 << 40),
        ("completions", "seed", 1 << 63),
        ("completions", "stop", ""),
        ("chat/completions", "top_logprobs", 2),
        ("chat/completions", "tool_choice", "required"),
        ("chat/completions", "response_format", {"type": "json_schema", "json_schema": {}}),
        ("chat/completions", "tools", [{"type": "function", "function": {"name": "f"}}]),
        ("chat/completions", "response_format", {"type": "json_object"}),
        ("chat/completions", "messages", []),
        ("chat/completions", "messages", [{"role": "tool", "content": "a"}]),
        ("chat/completions", "messages", [{"role": "user", "content": [IMAGE]}]),
        ("chat/completions", "messages", [{"role": "user", "content": "\ud800"}]),
    ],
)
def test_a_field_that_is_not_honoured_is_named(router, prefill, route, field, value):
    response = post(router, route, json.dumps(BODIES[route] | {field: value}))
    assert response.status_code == 400
    error = response.json()["error"]
    assert field in error["message"]
    assert (error["type"], error["param"].split(".")[0]) == ("invalid_request_error", field)
    assert not prefill.requests


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff", b'{"prompt": "a", "\\ud800": 1}'])
def test_a_malformed_body_gets_an_error_object(router, content):
    response = post(router, "completions", content)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"


def test_too_large_a_body_is_refused(router, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1 << 20)
    response = router.http.post("/v1/completions", json={"prompt": "a" * (1 << 20)})
    assert response.status_code == 413
    assert response.json()["error"]["message"] == "the body is larger than 1 MiB"


def test_an_unknown_route_gets_an_error_object(router):
    response = router.http.get("/v1/assistants")
    assert (response.status_code, response.json()["error"]["message"]) == (404, "Not Found")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("length", "max_tokens"), [(MAX_MODEL_LEN, None), (MAX_MODEL_LEN - 4, 5)])
def test_too_long_a_prompt_is_refused(client, openai, model, prefill, stream, length, max_tokens):
    with pytest.raises(openai.BadRequestError, match=f"{length} tokens.* {MAX_MODEL_LEN}") as no:
        client.completions.create(
            model=model, prompt=[[50], [50] * length], max_tokens=max_tokens, stream=stream
        )
    assert no.value.code == "context_length_exceeded"
    assert not prefill.requests


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("kind", "status"),
    [(errors.OverloadedError, 429), (errors.LeaseExpiredError, 503), (errors.KVTransferError, 500)],
)
def test_a_failure_has_its_status_and_shows_no_address(router, decode, stream, kind, status):
    decode.error = kind(f"{decode.address} failed")
    response = router.http.post("/v1/completions", json={"prompt": "a", "stream": stream})
    assert response.status_code == status
    assert "127.0.0.1" not in response.json()["error"]["message"]
    assert ("Retry-After" in response.headers) == (status == 429)


def test_a_refusal_by_the_worker_is_passed_on(router, decode):
    decode.error = errors.InvalidRequestError("stop_token_ids has token id 99999")
    response = router.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert (response.status_code, response.json()["error"]["message"]) == (400, str(decode.error))


def test_a_failure_in_mid_stream_is_raised_by_the_client(client, openai, model, decode):
    decode.hang_after = 1
    stream = client.completions.create(model=model, prompt="one two three", stream=True)
    assert next(stream).choices[0].text == "one"
    decode.error = errors.KVTransferError(f"{decode.address} failed")
    decode.break_calls()
    with pytest.raises(openai.APIError, match="the request failed"):
        next(stream)


def test_an_answer_too_large_for_a_call_shows_no_address(stage, monkeypatch):
    monkeypatch.setattr(channel, "MAX_MESSAGE_BYTES", 1 << 16)
    worker = stage.worker("decode")
    worker._steps = lambda request: iter([Step((5,) * (1 << 17)).to_proto()])
    response = stage.router(worker).http.post("/v1/completions", json={"prompt": "a"})
    assert (response.status_code, "127.0.0.1" in response.text) == (400, False)
