"""What is loaded, offered and stored, on a fake engine whose every step checks the KV it reads."""

import time
from functools import partial

import pytest

from kvtransfer import Connector, Prompt, Readers, WorkerClient
from kvtransfer.adapter.policy import Adapter, Load
from kvtransfer.adapter.status import Counters
from tests.adapter.fake_engine import FakeRequest, path
from tests.checkpoints import random_prompt
from tests.store.stores import store as start_store

PROMPT, LONG = random_prompt(100), random_prompt(300)


@pytest.fixture
def store(opened):
    return opened(start_store(memory="4MiB")).address


def save(writer, prompt):
    writer.decode(prompt)
    writer.until(lambda: writer.counts("store_tokens").get("saved"))
    writer.drain()


def churn(engine):
    """Overwrite every block that can be had."""
    for seed in range(1, 4):
        engine.decode(random_prompt(90, seed))


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 1), (2, 1), (1, 2)])
def test_all_but_the_last_token_are_pulled_once(engine, prefill_tp, decode_tp):
    prefill, decode = engine("prefill", tp=prefill_tp), engine("decode", tp=decode_tp)
    request = decode.decode(PROMPT, prefill.prefill(PROMPT))
    assert path(request) == ("disaggregated", "local", 99, 1)
    assert request.handoff.bytes == 99 * 2 * 2 * 4 * 4
    prefill.drain()
    assert (prefill.counts("offers"), decode.counts("pulls")) == ({"released": 1}, {"local": 1})


def test_the_fake_engine_notices_wrong_kv(engine):
    prefill, decode = engine(), engine()
    prefill.weights = 1
    with pytest.raises(AssertionError, match="wrong KV"):
        decode.decode(PROMPT, prefill.prefill(PROMPT))


def test_only_what_the_prefix_cache_lacks_is_pulled(engine):
    prefill, decode = engine(), engine()
    decode.decode(PROMPT[:50])
    assert path(decode.decode(PROMPT, prefill.prefill(PROMPT))) == ("disaggregated", "local", 51, 1)
    cached = decode.decode(PROMPT[:97], prefill.prefill(PROMPT[:97]))
    assert path(cached) == ("disaggregated", None, 0, 1)
    prefill.drain()


def test_a_lease_keeps_its_blocks_after_its_request_has_ended(engine):
    prefill = engine(blocks=14)
    ticket = prefill.prefill(PROMPT)
    churn(prefill)
    assert prefill.blocks.in_use == 7
    assert engine().decode(PROMPT, ticket).handoff.route == "disaggregated"


def test_a_role_decides_who_offers_and_who_pulls(engine):
    assert engine("decode").prefill(PROMPT) is None
    ticket = engine("prefill").prefill(PROMPT)
    assert path(engine("prefill").decode(PROMPT, ticket)) == ("local", None, 0, 100)


def test_a_ticket_for_another_prompt_is_counted_and_given_back(engine, caplog):
    prefill, decode = engine(), engine()
    request = decode.decode(PROMPT, prefill.prefill(PROMPT[:50]))
    assert path(request) == ("recomputed", None, 0, 100)
    assert decode.counts("pull_failures") == {"prompt_mismatch": 1}
    assert f"request {request.request_id!r} got no KV (prompt_mismatch)" in caplog.text
    decode.step()
    prefill.drain()


def test_a_failed_pull_leads_to_the_store_and_then_to_a_recompute(engine, store):
    prefill, decode = engine(), engine(tp=2, store=store)
    save(engine(store=store), LONG)
    tickets = [prefill.prefill(prompt) for prompt in (LONG, PROMPT)]
    prefill.close()
    assert path(decode.decode(LONG, tickets[0])) == ("recomputed", "store", 256, 44)
    decode.blocks.cached.clear()
    assert path(decode.decode(PROMPT, tickets[1])) == ("recomputed", None, 0, 100)
    assert decode.counts("pull_failures") == {"peer_unavailable": 2}


def test_the_samples_of_one_call_share_one_pull(engine):
    prefill, decode = engine(), engine()
    ticket = prefill.prefill(PROMPT)
    first, second = (decode.add(PROMPT, ticket) for _ in range(2))
    decode.finish(first), decode.finish(second)
    assert (decode.counts("pulls"), decode.counts("pull_failures")) == ({"local": 1}, {})
    assert (first.handoff.route, second.handoff.route) == ("disaggregated", "local")


@pytest.mark.parametrize("steps", [0, 1])
def test_an_aborted_request_frees_both_sides(engine, steps):
    prefill, decode = engine(tp=2), engine(tp=2)
    request = decode.add(PROMPT, prefill.prefill(PROMPT))
    for _ in range(steps):
        decode.step()
    decode.abort(request)
    decode.drain()
    prefill.drain()
    assert (prefill.counts("offers"), decode.counts("pull_failures")) == ({"released": 1}, {})


def test_a_ticket_is_renewed_while_there_is_no_room(engine):
    prefill, decode = engine(ttl=2), engine(blocks=7)
    free_the_pool = decode.blocks.pin([[0]])
    request, later = decode.add(PROMPT, prefill.prefill(PROMPT)), time.monotonic() + 3
    decode.until(lambda: time.monotonic() > later)
    assert request.state == "waiting"
    free_the_pool()
    assert decode.finish(request).handoff.route == "disaggregated"


def test_blocks_before_a_pulled_window_are_not_cached(engine):
    prefill, decode = engine(window=40), engine(window=40)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)).handoff.bytes == 39 * 2 * 2 * 4 * 4
    assert decode.decode(PROMPT[:70]).computed_here == 70


def test_the_store_gets_whole_entries_once(engine, store):
    writer, reader = engine(tp=2, store=store), engine(store=store)
    save(writer, LONG)
    assert writer.counts("store_tokens") == {"saved": 256}
    assert path(reader.decode(LONG)) == ("local", "store", 256, 44)
    assert (reader.adapter.connector.leases, reader.counts("offers")) == (0, {})


def test_a_dead_store_is_a_miss_and_is_then_skipped(engine):
    with start_store() as dead:
        address = dead.address
    decode = engine(store=address)
    for seed in (1, 2):
        assert path(decode.decode(random_prompt(300, seed))) == ("local", None, 0, 300)
    assert decode.counts("store_events") == {"failure": 1, "miss": 2, "dropped_write": 2}
    assert decode.blocks.in_use == 0


def test_converted_kv_and_what_is_computed_from_it_stay_here(engine, store):
    prefill, both = engine(dtype="bfloat16"), engine(store=store)
    assert both.decode(LONG, prefill.prefill(LONG)).handoff.tokens == 299
    assert both.prefill([*LONG, 1, 2]) is None
    assert (both.adapter.connector.leases, both.counts("offers")) == (0, {})
    assert both.prefill(random_prompt(100, 1)) is not None


def test_kv_of_a_lora_adapter_that_has_changed_is_not_offered(engine):
    assert engine().prefill(PROMPT, is_current=lambda: False) is None


def test_new_weights_share_nothing_until_they_are_named(engine, store):
    prefill, decode = engine(store=store), engine(store=store)
    save(prefill, LONG)
    prefill.update(1)
    assert prefill.prefill(LONG) is None
    prefill.adapter.on_weights_name("second")
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)).handoff.route == "recomputed"
    assert decode.counts("pull_failures") == {"model_mismatch": 1}
    decode.update(1, "second")
    assert path(decode.decode(PROMPT, prefill.prefill(PROMPT)))[:3] == (
        "disaggregated",
        "local",
        99,
    )


def test_a_router_sees_every_rank_and_the_counts(engine):
    prefill, decode = engine(), engine("decode", tp=2)
    decode.decode(PROMPT, prefill.prefill(PROMPT))
    with WorkerClient(f"127.0.0.1:{decode.adapter.status.port}") as client:
        info = client.describe()
    assert list(info.layouts) == [cache.layout for cache in decode.caches]
    counts = info.role, info.requests_total, info.tokens_pulled, info.prompt_tokens_computed
    assert counts == ("decode", 1, 99, 1)


def test_ranks_with_a_scheduler_each_poll_one_pull_of_every_token(engine, opened):
    """As in an engine whose decode is given the first token, and the ticket only after it came."""
    prefill, decode, readers, loads = engine(), engine(tp=2), Readers.new(2), []
    for cache in decode.caches:
        connector, config = opened(Connector(cache, threads=1)), decode.adapter.config
        adapter = Adapter(config, [cache.layout], decode.blocks, connector, Counters())
        loads.append(Load(adapter, Prompt(PROMPT), "no KV", last_tokens=0))
    assert [load.match(0) for load in loads] == [range(0)] * 2
    ticket = prefill.prefill(PROMPT)
    for rank, load in enumerate(loads):
        load.accept(lambda: ticket)
        assert load.match(0) == range(100)
        pull = load.adapter.connector.pull
        load.start(partial(pull, blocks=range(7), readers=readers, rank=rank))
    prefill.until(lambda: all(load.pull.done() for load in loads))
    assert [load.finish().tokens for load in loads] == [100, 100]
    for rank, cache in enumerate(decode.caches):
        ours, theirs = cache.view(0, "k")[6, 3, 0], prefill.caches[0].view(0, "k")[6, 3, rank]
        assert ours.equal(theirs) and ours.all()
    prefill.drain()


def test_a_clients_request_id_is_escaped_in_the_log(engine, caplog):
    request = FakeRequest(PROMPT, "\x1b[2J\nERROR forged")
    engine().adapter.add(request, Prompt(PROMPT), lambda: engine().prefill(PROMPT[:50]))
    assert [message.isprintable() for message in caplog.messages if "forged" in message] == [True]


def test_a_slow_lookup_leaves_a_scheduled_load_its_whole_timeout(engine, store, monkeypatch):
    save(engine(store=store), LONG)
    reader, timeouts = engine(store=store), []
    get, pull = reader.adapter.store._get, reader.adapter.connector.pull
    monkeypatch.setattr(reader.adapter.store, "_get", lambda *a: get(*a)._replace(seconds=59.999))
    reader.adapter.connector.pull = lambda *a, **k: timeouts.append(k["timeout"]) or pull(*a, **k)
    assert (reader.decode(LONG).handoff.tokens, timeouts) == (256, [60])
