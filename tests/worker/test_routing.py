"""What a worker does for routers: reports, offers of its cache, samples, and draining."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from kvtransfer import AsyncWorkerClient, Prompt
from kvtransfer.client.values import short_key
from kvtransfer.errors import InvalidRequestError, PeerUnavailableError
from kvtransfer.keys import block_keys, root_key
from kvtransfer_services.worker import prefill as prefill_role
from tests.checkpoints import random_prompt, reference_tokens
from tests.engine.driving import PATIENCE, Gate, eventually, greedy

B = 16
PROMPT = random_prompt(4 * B + 3)


def keys(node, tokens):
    root = root_key(node.info.layout.model, "float32", Prompt(tokens))
    return set(map(short_key, block_keys(root, tokens, B)))


def test_reports_add_up_to_the_cache_however_late_they_are_read(start):
    node = start("prefill", num_blocks=5)
    node.connector.release(node.prefill(PROMPT))
    with closing(node.client.watch()) as reports:
        first = next(reports)
        held = set(first.stored)
        assert (first.info.role, held) == ("prefill", keys(node, PROMPT))
        for seed in range(1, 9):
            with node.client.prefill(last := random_prompt(len(PROMPT), seed)) as call:
                call.wait()
        while held != keys(node, last):
            report = next(reports)
            assert held >= set(report.evicted) and held.isdisjoint(report.stored)
            held = held - set(report.evicted) | set(report.stored)


def test_a_watcher_hears_of_the_load_of_others_and_not_of_its_own(start):
    node = start("decode")
    gate = Gate(node.engine.runner, "step")
    with ThreadPoolExecutor() as pool, closing(node.client.watch()) as reports:
        next(reports)
        own = pool.submit(list, node.client.decode(PROMPT[:9], greedy(2)))
        node.await_requests(1)
        other = pool.submit(node.decode, PROMPT)
        assert ((report := next(reports)).requests, report.backlog) == (1, len(PROMPT))
        gate.open()
        own.result(), other.result()
        assert next(each for each in reports if not each.requests).backlog == 0


def test_an_offer_of_the_cache_holds_its_blocks_until_it_is_left(start):
    node = start("decode")
    with node.client.offer_cached(PROMPT) as nothing:
        assert nothing is None
    node.decode(PROMPT, count=1)
    with node.client.offer_cached(PROMPT) as ticket:
        assert (ticket.tokens, node.info.blocks_in_use, node.info.leases) == (4 * B, 4, 1)
    node.await_idle()


@pytest.mark.parametrize("fate", ["pulled", "revoked", "another prompt's", "no room"])
def test_prefill_computes_what_it_cannot_fetch(start, llama, monkeypatch, fate):
    monkeypatch.setattr(prefill_role, "PREFIX_WAIT", 0.05 if fate == "no room" else PATIENCE)
    holder, prefill, decode = start("decode"), start("prefill"), start("decode")
    holder.decode(PROMPT, count=1)
    prompt = random_prompt(len(PROMPT), 1) if fate == "another prompt's" else PROMPT
    with holder.client.offer_cached(PROMPT) as prefix, ThreadPoolExecutor() as pool:
        if fate == "revoked":
            holder.connector.release(prefix)
            holder.await_idle()
        if fate == "no room":
            filler = prefill.fill_pool()
            pool.submit(lambda: (holder.await_idle(), filler.close()))
        with prefill.client.prefill(prompt, prefix) as call:
            assert call.cached_tokens == (4 * B if fate == "pulled" else 0)
            answer = decode.decode(prompt, call.ticket)
    assert answer.tokens == reference_tokens(llama, prompt, 8)
    assert answer.handoff.route == "disaggregated"
    assert bool(prefill.info.pull_failures) == (fate in ("revoked", "another prompt's"))


def test_a_dropped_sample_ends_and_the_others_go_on(start):
    node = start("decode")
    gate = Gate(node.engine.runner, "step")
    gate.let_pass(1)
    steps = node.client.decode(PROMPT, replace(greedy(9), sample=4), n=2, request_id="a")
    assert [next(steps).sample for _ in range(2)] == [4, 5]
    with pytest.raises(InvalidRequestError, match="request_id"):
        node.client.drop("", 5)
    node.client.drop("a", 4)
    gate.open()
    assert [(step.sample, len(step.tokens)) for step in steps] == [(4, 0), *[(5, 1)] * 8]


def test_a_draining_worker_refuses_new_work_and_serves_its_leases(start, llama):
    prefill, decode = start("prefill"), start("decode")
    ticket = prefill.prefill(PROMPT)
    with ThreadPoolExecutor() as pool, closing(prefill.client.watch()) as reports:
        drained = pool.submit(prefill.worker.drain, PATIENCE)
        eventually(lambda: next(reports).draining)
        with pytest.raises(PeerUnavailableError, match="draining"), prefill.client.prefill(PROMPT):
            pass
        assert not drained.done()
        answer = decode.decode(PROMPT, ticket)
        assert drained.result() == 0
    assert answer.tokens == reference_tokens(llama, PROMPT, 8)
    assert answer.handoff.route == "disaggregated"


def test_a_ticket_that_crosses_its_cancellation_is_given_back(start):
    node = start("prefill")
    filler = node.fill_pool()

    async def main():
        async with AsyncWorkerClient(node.worker.address) as client:
            waiting = asyncio.create_task(client.prefill(PROMPT).__aenter__())
            await asyncio.to_thread(node.await_requests, 1)
            filler.close()
            # The loop is blocked, so the worker finishes the call before its ticket is read.
            eventually(lambda: node.info.leases and not node.worker.active.calls)
            waiting.cancel()
            await asyncio.wait([waiting])

    asyncio.run(main())
    node.await_idle()
