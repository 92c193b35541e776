"""The metrics, the records of the latest requests, and `kvtransfer status`."""

import json
import logging
import os
import pty
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvtransfer import Handoff, Trust, errors
from kvtransfer_services.router.status import record
from tests.cluster import Program, environment, reserved_port
from tests.router.requests import begin, chunks
from tests.waiting import wait_until

MOVED = Handoff("disaggregated", "zmq", 7, 700, 0.5)


def latest(router):
    return router.http.get("/requests").json()["requests"]


@pytest.mark.parametrize(
    ("prefilled", "alone", "phases", "transfer"),
    [
        (6, False, [1, 5, 1, 3], [2, 7]),
        (None, False, [1, 5.5, 0.5, 3], [2, 7]),
        (9, False, [1, 6, 0, 3], [2, 7]),
        (None, True, [1, 9, 0, 0], None),
    ],
    ids=["overlapping", "end not heard", "end heard late", "decode alone"],
)
def test_the_phases_split_the_time_to_the_first_token(
    monkeypatch, prefilled, alone, phases, transfer
):
    def at(seconds):
        monkeypatch.setattr(record, "monotonic", lambda: 100.0 + seconds)
        return noted

    noted, pick = record.RequestRecord("id", began=100.0), MagicMock()
    at(1).on_decode_chosen(pick, "policy", 101.0)
    at(1).on_prefill_called(pick, "policy")
    at(2).on_decode_called(alone=alone)
    if prefilled:
        at(prefilled).on_prefill_done()
    at(10).on_handoff(MOVED, 5)
    at(11).on_decode_chosen(pick, "policy", 111.0)  # A move in mid-stream changes none of it.
    assert list(noted.phases.values()) == phases
    assert at(12).to_json()["spans"].get("transfer") == transfer
    assert noted.to_json()["spans"]["decode"] == [10 if alone else 7, 12]


def test_an_idle_router_shows_every_family(stage):
    router = stage.router(decode=[f"127.0.0.1:{stage.enter_context(reserved_port())}"])
    text = router.http.get("/metrics").text
    families = {family.name for family in text_string_to_metric_families(text)}
    ours = "first_token_seconds first_token_phase_seconds inter_token_seconds responses handoffs"
    ours += " handoff_bytes handoff_seconds failovers queued_prompts workers"
    ours += " load_requests load_tokens"
    assert families >= {f"kvtransfer_{name}" for name in ours.split()} | {"process_open_fds"}
    assert 'kvtransfer_workers{role="decode",state="ready"} 0' in text
    assert 'kvtransfer_load_tokens{role="prefill"} 0' in text


@pytest.mark.parametrize("engine", ["worker", "vllm"])
def test_requests_are_counted_timed_and_listed(stage, engine, caplog):
    caplog.set_level(logging.DEBUG, "kvtransfer_services.router.status.metrics")
    prefill, decode = map(getattr(stage, engine), ["prefill", "decode"])
    router = stage.router(prefill, decode)
    with begin(router, stream=True, max_tokens=3) as pending:
        *_, last = chunks(pending)
    router.complete("one two three", max_tokens=1)
    router.http.post("/v1/completions", json={"prompt": "a", "n": 999})
    wait_until(lambda: router.metric("load_requests", role="decode") == 0)
    decode.hang_after = 1
    with begin(router, stream=True) as pending:
        next(chunks(pending))
        assert router.metric("load_requests", role="decode") == 1
        assert router.metric("load_tokens", role="decode") > 0
        wait_until(lambda: latest(router)[-1]["kv_transfer"])
        assert latest(router)[-1]["status"] is None
    wait_until(lambda: router.metric("responses_total") == 4)

    statuses = [router.metric("responses_total", status=each) for each in ("200", "400", "499")]
    assert statuses == [2, 1, 1]
    assert router.metric("handoffs_total", route="disaggregated") == 3
    assert router.metric("handoff_bytes_total", transport="zmq") == 3 * last["kv_transfer"]["bytes"]
    assert router.metric("handoff_seconds_total", transport="zmq") == 1.5
    assert router.metric("inter_token_seconds_count") == 2
    assert router.metric("first_token_phase_seconds_count") == 4 * 3
    waited = pytest.approx(sum(each["first_token"] for each in latest(router)))
    assert router.metric("first_token_seconds_sum") == waited
    assert router.metric("first_token_phase_seconds_sum") == waited

    first = latest(router)[0]
    assert (first["prefill"], first["decode"]) == (prefill.address, decode.address)
    assert list(first["spans"]) == ["queue", "prefill", "transfer", "decode"]
    assert first["id"] == last.get("id", None) or decode.headers[0]["X-Request-Id"] in first["id"]
    assert first["id"] in caplog.text
    assert "one two" not in caplog.text + str(latest(router))


def test_a_stream_that_fails_counts_under_its_error(router, decode):
    def counts():
        failovers = router.metric("failovers_total", role="decode", reason="overloaded")
        return router.metric("responses_total", status="429"), failovers

    before, decode.hang_after = counts(), 1
    with begin(router, stream=True) as pending:
        next(stream := chunks(pending))
        decode.error = errors.OverloadedError("full")
        decode.break_calls()
        assert next(stream)["error"]["code"] == "overloaded"
    wait_until(lambda: counts() == (before[0] + 1, before[1] + 3))


def test_status_prints_once_as_text_or_json_and_is_live_on_a_terminal(stage):
    workers = [stage.worker(role, token="token") for role in ("prefill", "decode")]
    router = stage.router(*workers, trust=Trust("token"))
    router.complete("one two three")

    def status(*options, token="token"):
        with Program("status", router.url, *options, env={"KVTRANSFER_TOKEN": token}) as program:
            return program.finish(), program.output

    code, text = status()
    assert (code, text.count("ready"), "1 disaggregated" in text) == (0, 2, True)
    assert json.loads(status("--json")[1])["workers"][1]["address"] == workers[1].address
    code, text = status(token="wrong")
    assert (code, "KVTRANSFER_TOKEN" in text, "Traceback" in text) == (2, True, False)

    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "kvtransfer_services", "status", router.url]
    env = environment(KVTRANSFER_TOKEN="token", TERM="xterm", COLUMNS="120")
    with (
        subprocess.Popen(command, env=env, stdout=terminal) as live,
        open(screen, "rb", 0) as shown,
    ):
        os.close(terminal)
        try:
            wait_until(lambda: b"ready" in shown.read(1 << 16))
            workers[0].server.stop()
            wait_until(lambda: b"unreachable" in shown.read(1 << 16))
        finally:
            live.kill()
