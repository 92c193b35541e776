"""Real use fits, and what does not is refused before it costs much."""

import gc
import json
import re
import threading
import weakref
from pathlib import Path

import pytest

from kvtransfer_services.router.http import limits
from kvtransfer_services.router.openai.schema import CompletionRequest
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from tests.cluster import Program, Router, reserved_port
from tests.router.conftest import Stage
from tests.router.requests import begin, read
from tests.waiting import wait_until

MILLION = 1_000_000
NEARLY = limits.MAX_BODY_BYTES - 100
CAP_MIB = 256


class Measured(Router):
    """A router in a process of its own, whose decode worker takes a million tokens."""

    def memory(self, kind):
        return int(re.search(rf"Vm{kind}:\s*(\d+)", self.status.read_text())[1]) >> 10

    def post(self, body):
        """The response, and the most MiB that the router has had beyond its first.

        That is since its start, or memory that it kept from one request would hide the next one's.
        """
        headers = {"Content-Type": "application/json"}
        response = self.http.post("/v1/completions", content=body, headers=headers)
        grown = self.memory("HWM") - self.idle
        print(f"idle: {self.idle} MiB; at most {grown} MiB more")  # For the manual.
        return response, grown


@pytest.fixture(scope="module")
def measured(model):
    with Stage(model) as stage:
        listed, spare = [], stage.enter_context(reserved_port())
        for role in ("prefill", "decode"):
            listed += [f"--{role}", stage.worker(role, max_model_len=MILLION + 1).address]
        listed += ["--decode", f"127.0.0.1:{spare}"]
        program = stage.enter_context(Program("router", "--model", model, "--port", 0, *listed))
        router = Measured(program.wait_for(r"serving on (\S+)\n")[1])
        stage.enter_context(router.http)
        router.status, router.spare = Path(f"/proc/{program.process.pid}/status"), spare
        wait_until(lambda: router.states() == ["ready", "ready", "unreachable"])
        router.idle = router.memory("RSS")
        yield router


def filled(before, item, after, count=None):
    return lambda: before + item * (count or NEARLY // len(item)) + after


BOMBS = {
    "numbers": (filled('{"prompt":[', "300,", "1]}"), 413),
    "lists": (filled('{"prompt":[', "[],", "[]]}"), 413),
    "objects": (filled('{"prompt":[', "{},", "{}]}"), 413),
    "strings": (filled('{"prompt":[', '"ab",', '""]}'), 413),
    "lists behind an escape": (filled('{"user":"\\\\","prompt":[', "[],", "[]]}"), 413),
    "lists in UTF-16": (lambda: filled('["∀",', "[],", "[]]", 5 << 20)().encode("utf-16"), 400),
    "nesting": (filled("", "[", "", 100_000), 400),
    "wrong ids": (filled('{"prompt":[', "-1,", "1]}", MILLION), 400),
    "wrong stops": (filled('{"prompt":"a","stop_token_ids":[', "-1,", "1]}", MILLION), 400),
    "unknown fields": (lambda: json.dumps(dict.fromkeys(range(250_000), 1)), 400),
    "stops for each prompt": (
        lambda: json.dumps({"prompt": ["a"] * 512, "stop_token_ids": [1] * 100_000}),
        400,
    ),
    "an echo for each sample": (
        lambda: json.dumps({"prompt": [49151] * MILLION, "echo": True, "n": 128, "max_tokens": 0}),
        400,
    ),
    "bytes without a length": (lambda: iter([b" " * (1 << 20)] * 256), 413),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_body_that_would_swell_is_refused_under_a_cap(measured, name):
    body, status = BOMBS[name]
    response, grown = measured.post(body())
    assert (response.status_code, len(response.text) < 1000) == (status, True)
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert grown < CAP_MIB


def test_a_text_that_cannot_fit_is_not_tokenized_whole(measured, stage):
    short = stage.worker("decode", port=measured.spare)
    wait_until(lambda: measured.states() == ["ready"] * 3)
    stage.callback(wait_until, lambda: measured.states()[-1] == "unreachable")
    stage.callback(short.server.stop)
    response, grown = measured.post(filled('{"prompt":"', "1 ", '"}')())
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert grown < CAP_MIB


@pytest.mark.parametrize("prompt", [lambda: [49151] * MILLION, lambda: " word" * MILLION])
def test_a_million_tokens_fit_as_ids_and_as_text(measured, prompt):
    response, grown = measured.post(json.dumps({"prompt": prompt(), "max_tokens": 1}))
    assert response.json()["usage"]["prompt_tokens"] == MILLION
    assert response.json()["kv_transfer"]["tokens"] == MILLION - 1
    assert grown < 3 * CAP_MIB


def test_punctuation_in_a_text_is_not_counted_as_values(router, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OBJECTS", 16)
    monkeypatch.setattr(limits, "MAX_VALUES", 16)
    assert router.complete("a", user='[{"a\\", ' * 100)["choices"][0]["text"] == "a"


def test_all_the_prompts_of_a_request_have_one_limit_on_tokens(router, prefill, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 100)
    response = router.http.post("/v1/completions", json={"prompt": ["1 " * 20] * 3})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")
    assert not prefill.requests


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(router, decode, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 1 << 20)
    large = {"prompt": "a", "user": "u" * (limits.SMALL_BODY_BYTES + (1 << 20) - 100)}
    decode.hang_after = 0
    with begin(router, **large) as first:
        wait_until(lambda: decode.calls)
        refused = router.http.post("/v1/completions", json=large)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        with begin(router, user="u" * 1000) as small:
            wait_until(lambda: len(decode.calls) == 2)
            decode.go_on()
            assert read(first)["choices"] and read(small)["choices"]
    wait_until(lambda: router.http.post("/v1/completions", json=large).status_code == 200)


def test_texts_that_wait_their_turn_are_let_go_with_their_clients(router, monkeypatch):
    held, release = [], threading.Event()
    monkeypatch.setattr(Tokenizer, "encode", lambda *_: release.wait() and [5])
    characters = CompletionRequest.characters.fget

    def noted(request):
        held.append(weakref.ref(request))
        return characters(request)

    monkeypatch.setattr(CompletionRequest, "characters", property(noted))
    try:
        for count in range(1, 4):
            with begin(router, prompt="a" * (1 << 19)):
                wait_until(lambda: len(held) == count)  # noqa: B023
        wait_until(lambda: gc.collect() >= 0 and not any(each() for each in held[1:]))
    finally:
        release.set()
