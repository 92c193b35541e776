"""A prompt is in no log, and nothing that a client wrote becomes a line of one, or a header."""

import json
import logging

import pytest
from aiohttp import web

from kvtransfer import errors
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from tests.cluster import reserved_port
from tests.waiting import wait_until

MARK = "xyzzy"
TEXT = f"{MARK}\r\nSet-Cookie: {MARK}\n12:00:00 ERROR \x1b[31m<script>%s{{0}}"


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.DEBUG)
    # The test's own clients and fakes, and an access log that is on only as pytest listens to it.
    for name in ("httpx", "httpcore", "aiohttp.access", "uvicorn.access"):
        caplog.set_level(logging.ERROR, name)
    caplog.handler.setLevel(logging.DEBUG)
    return caplog


def send_text_everywhere(router):
    """Returns the statuses."""
    chat = {"messages": [{"role": "user", "content": TEXT, "name": TEXT}], "stop": TEXT}
    bodies = [chat | more for more in ({}, {"stream": True}, {"model": TEXT}, {TEXT: TEXT})]
    headers = {"Content-Type": "application/json", "X-Request-Id": MARK, "Host": MARK}
    responses = [
        router.http.post(f"/v1/chat/completions?{MARK}", content=content, headers=headers)
        for content in (*map(json.dumps, bodies), TEXT)
    ]
    for path in (f"/v1/models/{MARK}%0d%0a<script>", f"/{MARK}", "/health/"):
        responses.append(router.http.get(path, headers=headers))
    for response in responses:
        assert MARK not in str(response.headers)
        if MARK in response.text:
            kind = response.headers["Content-Type"].partition(";")[0]
            assert kind in ("application/json", "text/event-stream")
    return {response.status_code for response in responses}


def test_with_embedded_workers(router, prefill, decode, logged, monkeypatch):
    assert send_text_everywhere(router) == {200, 400, 404}
    prefill.error = decode.error = errors.PeerUnavailableError("gone")
    assert 503 in send_text_everywhere(router)

    def fail(self, messages, most):
        raise KeyError(messages)

    monkeypatch.setattr(Tokenizer, "encode_chat", fail)
    assert 500 in send_text_everywhere(router)
    assert all(cause in logged.text for cause in ("gone", "KeyError", "in fail"))
    assert MARK not in logged.text


@pytest.mark.parametrize("status", [400, 500])
def test_with_vllm_workers_that_quote_the_request(stage, logged, status):
    workers = stage.vllm("prefill"), stage.vllm("decode")
    router = stage.router(*workers)
    for worker in workers:
        worker.instead = lambda body: web.json_response({"error": body}, status=status)
        assert (200 if worker.role == "prefill" else status) in send_text_everywhere(router)
    assert f"status {status}" in logged.text
    assert MARK not in logged.text


@pytest.mark.parametrize("challenge", ["Bearer", "Bearer realm=你好", "Bearer\trealm"])
def test_a_workers_header_is_passed_on_only_if_it_is_printable_ascii(stage, challenge):
    worker = stage.vllm("decode")
    headers = {"WWW-Authenticate": challenge}
    worker.instead = lambda body: web.Response(status=401, text="no", headers=headers)
    response = stage.router(worker).http.post("/v1/completions", json={"prompt": "a"})
    assert (response.status_code, response.text) == (401, "no")
    assert response.headers.get("WWW-Authenticate") == ("Bearer" if challenge == "Bearer" else None)


def test_a_router_says_what_it_waits_for(stage, records, logged):
    worker, store = (stage.enter_context(reserved_port()) for _ in range(2))
    stage.router(
        prefill=["workers.test:1"], decode=[f"127.0.0.1:{worker}"], store=f"127.0.0.1:{store}"
    )
    awaited = [
        "waiting for prefill workers at workers.test:1: the name does not resolve",
        f"waiting for decode worker 127.0.0.1:{worker}: ",
        f"waiting for the store at 127.0.0.1:{store}",
    ]
    wait_until(lambda: all(line in logged.text for line in awaited))
    stage.worker("decode", port=store)
    stage.worker("decode", port=worker, token="another")
    wait_until(lambda: "is up" in logged.text and "KVTRANSFER_TOKEN" in logged.text)
    assert [logged.text.count(awaited[each]) for each in (0, 2)] == [1, 1]
