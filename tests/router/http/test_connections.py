"""Clients that are idle, slow, too many or too wordy."""

import http.client
import json
import socket
from contextlib import suppress

import pytest

from kvtransfer_services.router.http import limits
from tests.router.requests import begin, read
from tests.waiting import wait_until

BODY = b'{"prompt": "one two", "stream": true}'
HEAD = b"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\n"
WHOLE = HEAD + b"Content-Length: %d\r\n\r\n" % len(BODY) + BODY


def connect(stage, router, data=b""):
    host, port = router.url.removeprefix("http://").split(":")
    client = stage.enter_context(socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect((host, int(port)))
    client.sendall(data)
    return client


def refusal(client):
    """Its status, once the router has closed the connection."""
    (response := http.client.HTTPResponse(client)).begin()
    assert json.load(response)["error"]["message"]
    with suppress(ConnectionResetError):
        assert client.recv(1) == b""
    return response.status


@pytest.mark.parametrize("sent", [b"", b"\r\n", HEAD, WHOLE[:-1]])
def test_a_request_that_does_not_arrive_is_given_up(stage, router, monkeypatch, sent):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.1)
    assert refusal(connect(stage, router, sent)) == 408
    monkeypatch.undo()


def test_an_answer_may_take_longer_than_a_request(stage, router, decode, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.5)
    decode.hang_after = 0
    client = connect(stage, router, WHOLE)
    wait_until(lambda: decode.calls)
    assert refusal(connect(stage, router)) == 408
    monkeypatch.undo()
    decode.go_on()
    (response := http.client.HTTPResponse(client)).begin()
    assert response.read().endswith(b"[DONE]\n\n")


def test_a_client_that_reads_nothing_loses_its_worker(stage, monkeypatch):
    worker = stage.vllm("decode")
    worker.instead = lambda body: ({"choices": [{"text": "a" * (1 << 20)}]} for _ in range(999))
    router = stage.router(worker)
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.5)
    connect(stage, router, WHOLE)
    wait_until(lambda: worker.bodies and not worker.running)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (HEAD + b"A: " + b"a" * limits.MAX_HEAD_BYTES, 431),
        (HEAD + b"A: " + b"a" * limits.MAX_HEAD_BYTES + b"\r\n\r\n", 431),
        (HEAD + b"A: a\r\n" * limits.MAX_HEADERS + b"\r\n", 431),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n0\r\n" + b"A: a\r\n" * 200, 431),
        (b"\x16\x03\x01 not HTTP", 400),
    ],
    ids=["endless", "long", "many", "trailers", "garbage"],
)
def test_a_head_is_bounded(stage, router, sent, status):
    assert refusal(connect(stage, router, sent)) == status


def test_a_body_is_refused_by_its_length_before_it_is_sent(stage, router):
    client = connect(stage, router, HEAD + b"Content-Length: %d\r\n\r\n" % (1 << 40))
    assert client.recv(12) == b"HTTP/1.1 413"


def test_idle_connections_make_way_and_busy_ones_do_not(stage, monkeypatch):
    worker = stage.worker("decode")
    router, worker.hang_after = stage.router(worker), 0
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)
    idle = [connect(stage, router, HEAD) for _ in range(3)]
    busy = []
    for _ in idle:
        busy.append(stage.enter_context(begin(router)))
        wait_until(lambda: len(worker.calls) == len(busy))
    assert list(map(refusal, idle)) == [503] * 3
    assert refusal(connect(stage, router)) == 503
    worker.go_on()
    assert [read(each)["choices"][0]["text"] for each in busy] == ["one two three"] * 3


def test_pipelined_requests_neither_pile_up_nor_hide_a_disconnect(stage, router, decode):
    (response := http.client.HTTPResponse(client := connect(stage, router, WHOLE * 50))).begin()
    assert response.read().endswith(b"[DONE]\n\n")
    assert (client.recv(1), len(decode.requests)) == (b"", 1)

    decode.hang_after = 1
    with connect(stage, router, WHOLE * 2):
        wait_until(lambda: len(decode.requests) == 2 and decode.calls)
    wait_until(lambda: not decode.calls)
