"""Both legs at once, on a fake engine whose every step checks the KV it reads."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest

from kvtransfer import Prompt
from kvtransfer.adapter import steps
from tests.adapter.fake_engine import path
from tests.checkpoints import random_prompt
from tests.waiting import wait_until

PROMPT = random_prompt(100)
PULLED, RECOMPUTED = ("disaggregated", "local", 99, 1), ("recomputed", None, 0, 100)
CHUNKS = {"before the first chunk": 0, "between chunks": 1, "after the last": 3}


def begin(prefill, decode, chunks):
    """Both legs, once decode holds what so many chunks of 40 tokens have filled.

    With none, prefill has planned its first chunk, and its ranks have yet to start on it.
    """
    first = prefill.early(PROMPT)
    if not chunks:
        prefill._admit(first)
        prefill.adapter.on_scheduled(first.request_id, 0, 1)
    for _ in range(chunks):
        prefill.step()
    second = decode.add(PROMPT, prefill.router.ticket())
    decode.step()
    if 0 < chunks < 3:
        decode.until(lambda: decode.holds(second) == chunks * 40 // 16 * 16)
    return first, second


def finish(prefill, decode, request):
    decode.until(lambda: prefill.step() or request.state == "done")
    decode.drain()
    return request


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 1), (2, 1), (1, 2)])
def test_each_chunk_moves_while_prefill_has_yet_to_compute_the_next(engine, prefill_tp, decode_tp):
    prefill, decode = engine("prefill", chunk=40, tp=prefill_tp), engine("decode", tp=decode_tp)
    first, second = begin(prefill, decode, 1)
    prefill.step()
    decode.until(lambda: decode.holds(second) == 80)
    assert (first.state, first.num_computed_tokens, second.state) == ("running", 80, "loading")
    assert path(finish(prefill, decode, second)) == PULLED
    prefill.drain()
    assert prefill.counts("offers") == {"released": 1}


def test_each_layer_moves_while_prefill_has_yet_to_compute_the_next(engine):
    prefill, decode, seen = engine(layers=5), engine(layers=5), []

    def send_the_second_leg(plan):
        prefill.before_step = lambda plan: None
        decode.add(PROMPT, prefill.router.ticket())
        decode.step()

    def look(layer):
        [second] = decode.requests
        decode.until(lambda: all(decode.holds(second, at) == 99 for at in range(layer // 2 * 2)))
        seen.append(sum(decode.holds(second, at) == 99 for at in range(5)))

    prefill.before_step, prefill.before_layer = send_the_second_leg, look
    prefill.early(PROMPT, piece=2 * 100 * 64)  # Two layers.
    prefill.step()
    assert seen == [0, 0, 2, 2, 4]
    assert path(decode.finish(decode.requests[0])) == PULLED


def test_a_ticket_that_arrives_before_its_lease_is_waited_for(engine):
    prefill, decode = engine(chunk=40, tp=2), engine()
    _, second = begin(prefill, decode, 0)
    for _ in range(20):
        decode.step()  # Each waits a millisecond for the pull.
    assert second.state == "loading"
    assert path(finish(prefill, decode, second)) == PULLED


def test_a_lease_that_never_opens_is_given_up(engine):
    prefill, decode = engine(chunk=40), engine(peer_timeout=0.5)
    assert path(decode.finish(begin(prefill, decode, 0)[1])) == RECOMPUTED
    assert decode.counts("pull_failures") == {"lease_lost": 1}


def test_no_ticket_leaves_until_prefill_has_blocks_for_the_whole_prompt(engine):
    prefill = engine(blocks=7, chunk=40)
    free_the_pool = prefill.blocks.pin([[0]])
    first = prefill.early(PROMPT)
    prefill.step()
    assert (first.state, prefill.adapter.connector.leases) == ("waiting", 0)
    free_the_pool()
    prefill.blocks.reserves, leases = False, []  # As where a window's layers do not fit whole.
    prefill.before_step = lambda plan: leases.append(prefill.adapter.connector.leases)
    prefill.finish(first)
    assert leases == [0, 0, 1]
    assert path(engine().decode(PROMPT, prefill.router.ticket())) == PULLED


def test_without_the_routers_word_the_offer_waits_for_the_last_chunk(engine):
    prefill, leases = engine(chunk=40), []
    prefill.before_step = lambda plan: leases.append(prefill.adapter.connector.leases)
    ticket = prefill.prefill(PROMPT, call=prefill.router.new_call())
    assert (leases, ticket.sources[0].opening) == ([0, 0, 1], False)
    prefill.early(other := random_prompt(20))
    prefill.step()
    assert prefill.router.offers.get(timeout=60).tokens == other


def test_only_a_windows_last_blocks_are_leased(engine):
    prefill, decode = engine(window=20, chunk=40), engine(window=20)
    prefill.finish(prefill.early(PROMPT))
    assert prefill.blocks.in_use == 2
    assert decode.decode(PROMPT, prefill.router.ticket()).handoff.bytes == 19 * 64


FAULTS = {
    "aborted": lambda prefill, request: prefill.abort(request),
    "preempted": lambda prefill, request: prefill.preempt(request),
    "given new weights": lambda prefill, request: prefill.adapter.on_weights_update(),
    "abandoned": lambda prefill, request: prefill.router.abandon(),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("when", list(CHUNKS)[:2])
def test_a_prefill_that_ends_early_revokes_its_offer_and_decode_computes(engine, fault, when):
    prefill, decode = engine(chunk=40, tp=2), engine(tp=2)
    first, second = begin(prefill, decode, CHUNKS[when])
    FAULTS[fault](prefill, first)
    assert path(finish(prefill, decode, second)) == RECOMPUTED
    assert decode.counts("pull_failures") == {"lease_revoked": 1}
    prefill.router.abandon()
    prefill.drain()


@pytest.mark.parametrize("fault", ["aborted", "preempted"])
def test_once_its_last_chunk_is_planned_the_lease_outlives_its_request(engine, fault):
    prefill, decode = engine(chunk=40, blocks=14), engine()
    first = prefill.early(PROMPT)
    prefill.ends = False
    prefill.until(lambda: first.num_computed_tokens == 100)
    FAULTS[fault](prefill, first)
    prefill.ends = True
    for seed in range(3):
        prefill.decode(random_prompt(90, seed + 1))
    assert path(decode.decode(PROMPT, prefill.router.ticket())) == PULLED
    prefill.drain()
    assert prefill.counts("offers") == {"released": 1}


@pytest.mark.parametrize("when", CHUNKS)
def test_a_dead_prefill_costs_a_recompute(engine, when):
    prefill, decode = engine(chunk=40), engine()
    if when == "after the last":
        prefill.finish(prefill.early(PROMPT))
        second = decode.add(PROMPT, prefill.router.ticket())
    else:
        _, second = begin(prefill, decode, CHUNKS[when])
    prefill.close()
    assert path(decode.finish(second)) == RECOMPUTED
    decode.drain()


@pytest.mark.parametrize("when", CHUNKS)
@pytest.mark.parametrize("fault", ["lease_expired", "lease_revoked", "ticket_replayed"])
def test_a_fault_of_one_ranks_lease_costs_a_recompute(engine, when, fault):
    prefill, decode, other = engine(chunk=40, tp=2), engine(), engine()
    first = prefill.early(PROMPT)
    for _ in range(CHUNKS[when]):
        prefill.step()
    if not CHUNKS[when]:  # Its leases open, and have no token yet.
        prefill._admit(first)
        prefill.adapter.on_scheduled(first.request_id, 0, 1)
        plan = prefill.adapter.take_plan()
        for rank in prefill.ranks:
            rank.start_step(plan), rank.end_step()
    ticket, [offer] = prefill.router.ticket(), prefill.ranks[1]._offers.values()
    if fault == "ticket_replayed":
        other.add(PROMPT, ticket)
        other.until(lambda: offer._lease.renewals or offer.done())
    elif fault == "lease_revoked":
        offer.revoke()
    else:
        offer._lease.deadline = 0
        offer.wait(60)
    assert path(decode.decode(PROMPT, ticket)) == RECOMPUTED
    assert decode.counts("pull_failures") == {fault: 1}
    prefill.drain()


@pytest.mark.parametrize("when", CHUNKS)
def test_an_abort_at_decode_frees_both_sides(engine, when):
    prefill, decode = engine(chunk=40, tp=2), engine(tp=2)
    _, second = begin(prefill, decode, CHUNKS[when])
    if second.state != "done":
        decode.abort(second)
    decode.drain()
    prefill.drain()
    assert not decode.counts("pull_failures")


@pytest.mark.parametrize("when", CHUNKS)
def test_an_early_ticket_for_another_prompt_is_not_pulled(engine, when):
    prefill, decode = engine(chunk=40), engine()
    prefill.early(random_prompt(100, 1))
    for _ in range(max(CHUNKS[when], 1)):
        prefill.step()
    assert path(decode.decode(PROMPT, prefill.router.ticket())) == RECOMPUTED
    decode.step()
    prefill.drain()


@pytest.mark.parametrize("where", ["before_step", "before_layer"])
@pytest.mark.parametrize("fails", ["its own chunk", "the prompt that it hits"])
def test_nothing_is_offered_after_a_step_that_failed(engine, caplog, where, fails):
    """An engine with several steps in flight runs the next before it stops."""
    prefill, decode = engine(chunk=60), engine()
    first = prefill.early(PROMPT) if fails == "its own chunk" else prefill.add(PROMPT[:50])
    setattr(prefill, where, mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        prefill.step()
    setattr(prefill, where, lambda _: None)
    prefill._forward = lambda *_: None  # It would notice the wrong KV, as no real model does.
    if fails == "its own chunk":
        first.num_computed_tokens = 60
        if where == "before_step":  # No rank heard of the lease, so decode gives up on it.
            decode = engine(peer_timeout=0.5)
    else:
        prefill.blocks.publish(first)
        prefill.abort(first)
        prefill.early(PROMPT)
    prefill.until(lambda: not prefill.requests)
    assert path(decode.decode(PROMPT, prefill.router.ticket())) == RECOMPUTED
    assert "a step of the engine failed" in caplog.text


def test_a_step_waits_for_a_pull_only_when_the_engine_has_nothing_else_to_do(engine):
    prefill, decode, waits = engine(chunk=40), engine(chunk=40), []
    begin(prefill, decode, 1)
    decode.before_step = lambda plan: waits.append(plan.waits)
    decode.step(), decode.add(random_prompt(80, 1))
    for _ in range(5):
        decode.step()
    assert waits == [True, False, False, False, True, True]


def test_small_pools_serve_many_requests_and_leak_nothing(engine):
    prefill, decode = engine(chunk=24, blocks=16), engine(blocks=9)
    lengths = random.Random(0).choices(range(20, 128), k=40)
    for seed, length in enumerate(lengths):
        prefill.early(random_prompt(length, seed))
    seconds, most = [], 0

    def route():
        nonlocal most
        prefill.step()
        while not prefill.router.offers.empty():
            offer = prefill.router.offers.get()
            seconds.append(decode.add(offer.tokens, prefill.router.ticket_of(offer)))
        most = max(most, len(decode.requests))
        return len(seconds) == len(lengths) and not decode.requests

    decode.until(route)
    assert [each.handoff.tokens + 1 for each in seconds] == [len(each.tokens) for each in seconds]
    assert most <= 16 // 2  # Decode heard only of prompts for which prefill had the blocks.
    prefill.drain()
    decode.drain()


def held(stack, decode, prompt):
    """Ask for decode's cache as a router does, while decode steps."""
    offering = decode.router.offer_cached(prompt)
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(stack.enter_context, offering)
        wait_until(lambda: decode.adapter.needs_step)
        decode.until(asked.done)
    return asked.result()


def test_a_next_turn_pulls_what_decode_holds_and_computes_the_rest(engine):
    prefill, decode, turn = engine("prefill"), engine("decode", tp=2), PROMPT + random_prompt(60, 1)
    decode.decode(PROMPT)
    with ExitStack() as stack:
        first = prefill.finish(prefill.early(turn, held(stack, decode, turn)))
    assert path(first) == ("disaggregated", "local", 96, 64)
    assert path(decode.decode(turn, prefill.router.ticket())) == ("disaggregated", "local", 63, 1)
    decode.drain()


@pytest.mark.parametrize("case", ["another prompt", "converted", "unnamed weights"])
def test_decode_offers_only_exact_kv_of_that_prompt(engine, case):
    decode, turn = engine(), Prompt(PROMPT + random_prompt(60, 1))
    if case == "unnamed weights":
        decode.update(1)
    decode.decode(PROMPT, engine(dtype="bfloat16").prefill(PROMPT) if case == "converted" else None)
    if case == "another prompt":
        turn = replace(turn, tokens=turn.tokens[1:])
    with ExitStack() as stack:
        assert held(stack, decode, turn) is None


def test_a_router_that_leaves_frees_decodes_offer(engine):
    decode = engine()
    decode.decode(PROMPT)
    with ExitStack() as stack:
        assert held(stack, decode, PROMPT).tokens == 96
        assert decode.blocks.in_use == 6
    decode.drain()
    assert decode.counts("offers") == {"revoked": 1}


def test_a_prefill_without_room_gives_decodes_blocks_back(engine, monkeypatch):
    """Its own blocks may be leased to requests that wait for those."""
    monkeypatch.setattr(steps, "PREFIX_WAIT", 0.1)
    prefill, decode = engine(blocks=7), engine()
    decode.decode(PROMPT)
    free_the_pool = prefill.blocks.pin([[0]])
    with ExitStack() as stack:
        first = prefill.early(PROMPT, held(stack, decode, PROMPT))
        decode.until(lambda: prefill.step() or not decode.blocks.in_use)
    free_the_pool()
    assert path(prefill.finish(first)) == ("local", None, 0, 100)
