"""A caller may leave at any stage. The `start` fixture checks that nothing stays held."""

import threading

import pytest

from kvtransfer import Prompt
from kvtransfer.connector.reader.pull import Pull
from kvtransfer.errors import QuarantinedError
from kvtransfer.native import jobs
from kvtransfer.rpc.status import typed_errors
from kvtransfer.transport.workers import Workers
from tests.checkpoints import random_prompt, reference_tokens
from tests.engine.driving import Gate, eventually
from tests.store.stores import store

PROMPT = random_prompt(40)


def test_prefill_while_it_waits_for_space(start):
    prefill = start("prefill", max_requests=1)
    occupant = prefill.fill_pool()
    events = prefill.start_prefill(PROMPT)
    prefill.await_requests(1)
    events.cancel()
    # The seat comes free only after the job was closed.
    eventually(lambda: "0 tokens" in prefill.start_prefill([]).details())
    occupant.close()
    prefill.await_idle()
    assert prefill.info.prompt_tokens_computed == prefill.info.max_model_len


def test_prefill_in_mid_step_keeps_its_blocks_until_the_step_ends(start):
    prefill = start("prefill", max_num_batched_tokens=16)
    gate = Gate(prefill.engine.runner, "step")
    events = prefill.start_prefill(PROMPT)
    next(events)
    gate.await_arrival()
    events.cancel()
    eventually(lambda: prefill.info.leases == 0)
    assert prefill.info.blocks_in_use == 3
    gate.open()
    prefill.await_idle()
    assert prefill.info.prompt_tokens_computed == 16


def test_decode_while_it_waits_for_space_gives_the_ticket_back(start):
    prefill, decode = start("prefill"), start("decode")
    occupant = decode.fill_pool()
    steps = decode.start_decode(PROMPT, prefill.prefill(PROMPT))
    decode.await_requests(1)
    assert prefill.info.leases == 1
    steps.cancel()
    prefill.await_idle()
    occupant.close()


def test_decode_while_its_pull_waits_for_prefill(start):
    prefill, decode = start("prefill", max_num_batched_tokens=16), start("decode")
    gate = Gate(prefill.engine.runner, "step")
    gate.let_pass(1)
    events = prefill.start_prefill(PROMPT)
    steps = decode.start_decode(PROMPT, next(events).ticket)
    eventually(lambda: decode.engine.cache.view(0, "k").isfinite().any())
    steps.cancel()
    decode.await_idle()
    assert list(events)[-1].HasField("done")
    gate.open()
    assert (decode.info.prompt_tokens_computed, decode.info.pull_failures) == (0, {})


@pytest.fixture
def stuck_write(monkeypatch):
    """A gate inside every write of a pull."""
    submit = Workers.submit

    class Writes:
        def during(self):
            pass

    def gated(workers, job):
        def later():
            writes.during()
            workers.loop.post(lambda: submit(workers, job))

        if job.fields.kind == jobs.WATCH:
            return submit(workers, job)
        threading.Thread(target=later).start()
        return job

    writes = Writes()
    monkeypatch.setattr(Workers, "submit", gated)
    monkeypatch.setattr(Workers, "assist", lambda *_: None)
    return Gate(writes, "during")


def test_decode_in_mid_write_keeps_its_blocks_until_the_write_ends(start, stuck_write, monkeypatch):
    prefill, decode = start("prefill"), start("decode")
    cancel, cancelled = Pull.cancel, []
    monkeypatch.setattr(Pull, "cancel", lambda pull: cancelled.append(cancel(pull)))
    steps = decode.start_decode(PROMPT, prefill.prefill(PROMPT))
    stuck_write.await_arrival()
    steps.cancel()
    eventually(lambda: cancelled)
    assert len(decode.decode([1, 2, 3]).tokens) == 8
    assert decode.info.blocks_in_use == 3
    stuck_write.open()


def test_a_write_that_never_ends_fails_the_request_and_quarantines_its_blocks(start, stuck_write):
    prefill, decode = start("prefill"), start("decode", peer_timeout=2, stall_timeout=2)
    with pytest.raises(QuarantinedError), typed_errors("decode"):
        decode.decode(PROMPT, prefill.prefill(PROMPT))
    assert len(decode.decode([1, 2, 3]).tokens) == 8
    assert (decode.info.blocks_in_use, decode.info.pull_failures) == (3, {"quarantined": 1})
    stuck_write.open()


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_load_from_the_store_that_never_ends_is_only_a_miss(start, llama, opened, request, role):
    shared, prompt = {"store": opened(store(memory="4MiB")).address}, random_prompt(300)
    (first := start("decode", **shared)).decode(prompt)
    eventually(lambda: first.info.store["saved_tokens"])
    stuck_write = request.getfixturevalue("stuck_write")
    node = start(role, num_blocks=40, store_timeout=2, **shared)
    if role == "decode":
        assert node.decode(prompt).tokens == reference_tokens(llama, prompt, 8)
    else:
        node.connector.release(node.prefill(prompt))
    assert (stuck_write.arrivals, node.info.prompt_tokens_computed) == (1, 300)
    eventually(lambda: node.info.blocks_in_use == 19)
    stuck_write.open()


def test_a_failed_ticket_is_not_pulled_again_when_the_store_then_hangs(
    start, llama, opened, request
):
    shared, prompt = {"store": opened(store(memory="4MiB")).address}, random_prompt(300)
    ticket = (prefill := start("prefill", **shared)).prefill(prompt)
    eventually(lambda: prefill.info.store["saved_tokens"])
    prefill.close()
    stuck_write = request.getfixturevalue("stuck_write")
    decode = start("decode", num_blocks=40, store_timeout=2, **shared)
    answer = decode.decode(prompt, ticket)
    assert (answer.tokens, answer.handoff.route) == (
        reference_tokens(llama, prompt, 8),
        "recomputed",
    )
    assert (stuck_write.arrivals, decode.info.pull_failures) == (1, {"peer_unavailable": 1})
    stuck_write.open()


def test_a_call_that_outlives_its_worker_takes_the_store_for_a_miss(start, opened):
    node = start("decode", store=opened(store()).address)
    node.close()
    assert node.worker.adapter.store.start_get(Prompt(random_prompt(300)), 0, 299) is None
    assert node.worker.adapter.store.lookup(Prompt(random_prompt(300))) is None


def test_decode_in_mid_stream_stops_generating(start):
    prefill, decode = start("prefill"), start("decode", max_requests=1)
    gate = Gate(decode.engine.runner, "step")
    gate.let_pass(1)
    steps = decode.start_decode(PROMPT, prefill.prefill(PROMPT), count=200)
    next(steps)
    steps.cancel()
    eventually(lambda: "0 tokens" in decode.start_decode([]).details())
    gate.open()
    decode.await_idle()
    assert gate.arrivals <= 2
