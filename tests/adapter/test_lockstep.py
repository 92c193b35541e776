"""Ranks that each have a scheduler, with the real adapter, rooms and connector in each."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from kvtransfer import PagedCache, Prompt, Sharding, Trust, errors
from kvtransfer.adapter.base import AdapterConfig
from kvtransfer.adapter.lockstep import LockstepAdapter, Progress, Receiver, Sender
from kvtransfer.adapter.store import StoreCache
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1.rooms_pb2 import FirstToken, RoomEvent
from kvtransfer.rpc.v1.rooms_pb2_grpc import RoomsStub
from kvtransfer.settings import TransferSettings
from kvtransfer_services.store.daemon import StoreDaemon
from kvtransfer_services.store.settings import StoreSettings
from tests.adapter.fake_engine import FakeRequest
from tests.cells import gqa, rank_layouts
from tests.cluster import reserved_port
from tests.ranks import holds, shuffled_tables, write
from tests.waiting import wait_until

TOKENS, CHUNK = 260, 96
PROMPT, TOKEN = Prompt(range(TOKENS)), "a secret of the cluster"
_rooms = count(1)


class Engine:
    """Its ranks take turns in one thread, as they would make the same calls in their own."""

    def __init__(self, opened, role, tp, page, trust, **options):
        self.address = f"127.0.0.1:{opened(reserved_port())}"
        settings, barrier, given = TransferSettings(**options), threading.Barrier(tp), {}
        layouts = rank_layouts(gqa(heads=4), Sharding(tp=tp), block_size=page)
        blocks, self.tables = shuffled_tables(layouts[0], TOKENS, role)
        pool = SimpleNamespace(usage=lambda: (0, blocks), pin=lambda tables: lambda: None)

        def start(rank):
            def gather(value):
                given[rank] = value
                barrier.wait(60)
                values = [given[each] for each in range(tp)]
                barrier.wait(60)
                return values

            cache = PagedCache.allocate(layouts[rank], blocks, "cpu")
            more = settings.connector_options() | {"trust": trust}
            connector = HostedConnector(cache, listen="127.0.0.1:0", **more)
            config, listen = AdapterConfig(settings, trust, role, 1024, 16), self.address
            return LockstepAdapter(config, connector, pool, rank, gather, Address.parse(listen))

        with ThreadPoolExecutor(tp) as threads:
            self.ranks = [opened(closing(each)) for each in threads.map(start, range(tp))]
        self.caches, self.page = [rank.connector.cache for rank in self.ranks], page

    def _add(self, prompt):
        request = FakeRequest(prompt.tokens)
        for rank in self.ranks:
            rank.add(request, "")
        return request

    def send(self, room, prompt=PROMPT):
        request = self._add(prompt)
        legs = [Sender(rank, request, prompt, room) for rank in self.ranks]
        for leg in legs:
            leg.open(0)
        return legs

    def compute(self, legs, start, stop):
        """Only now does the lease learn the chunk's blocks."""
        [table] = self.tables
        for cache, leg in zip(self.caches, legs, strict=True):
            write(cache, self.tables, range(start, stop))
            leg.fill(stop, np.array(table[start // self.page : -(-stop // self.page)]))
            if stop == TOKENS:
                leg.finish([], FirstToken(token=7))

    def receive(self, address, room, prompt=PROMPT, patience=60):
        request = self._add(prompt)
        return [Receiver(rank, request, prompt, (address, room), patience) for rank in self.ranks]

    def start(self, legs, cached=0):
        reach(legs, Progress.READY)
        for leg in legs:
            leg.start(cached, self.tables)

    def holds(self, tokens):
        return all(holds(cache, self.tables, tokens) for cache in self.caches)


def reach(legs, progress):
    wait_until(lambda: {leg.poll() for leg in legs} == {progress})


def errors_of(legs):
    reach(legs, Progress.FAILED)
    return {type(leg.load.error) for leg in legs}


@pytest.fixture
def engine(opened):
    def make(role, tp=1, page=16, token=None, **options):
        return Engine(opened, role, tp, page, Trust(token), **options)

    return make


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 2), (4, 2)])
def test_each_chunk_moves_before_the_next_has_blocks(engine, transport, prefill_tp, decode_tp):
    prefill = engine("prefill", prefill_tp, page=1, transport=transport)
    decode, room = engine("decode", decode_tp, transport=transport), next(_rooms)
    receivers = decode.receive(prefill.address, room)
    assert {leg.poll() for leg in receivers} == {Progress.WAITING}
    senders = prefill.send(room)
    decode.start(receivers)
    for start in range(0, TOKENS, CHUNK):
        assert {leg.poll() for leg in receivers} == {Progress.MOVING}
        prefill.compute(senders, start, stop := min(start + CHUNK, TOKENS))
        wait_until(lambda stop=stop: decode.holds(range(stop)))
    reach(receivers + senders, Progress.DONE)
    assert {leg.first_token.token for leg in receivers} == {7}
    assert decode.ranks[0].counters["pull_tokens"] == {transport: TOKENS}
    assert not any(rank.connector.leases for rank in prefill.ranks)


@pytest.mark.parametrize("cached", [48, TOKENS])
def test_a_late_decode_pulls_only_what_it_lacks(engine, cached):
    prefill, decode, room = engine("prefill", 2), engine("decode", 2), next(_rooms)
    prefill.compute(senders := prefill.send(room), 0, TOKENS)
    decode.start(receivers := decode.receive(prefill.address, room), cached)
    reach(receivers + senders, Progress.DONE)
    assert decode.holds(range(cached, TOKENS)) and not decode.holds(range(1))
    assert decode.ranks[0].counters["pull_tokens"].total() == TOKENS - cached


def test_no_rank_of_prefill_is_done_until_every_rank_of_decode_has_read(engine):
    prefill, decode, room = engine("prefill"), engine("decode", 2), next(_rooms)
    prefill.compute(senders := prefill.send(room), 0, TOKENS)
    first, second = decode.receive(prefill.address, room)
    decode.start([first])
    reach([first], Progress.DONE)
    assert senders[0].poll() is Progress.MOVING
    decode.start([second])
    reach([second, *senders], Progress.DONE)


def test_another_prompts_room_gives_no_kv(engine):
    prefill, decode, room = engine("prefill"), engine("decode", 2), next(_rooms)
    prefill.compute(prefill.send(room), 0, TOKENS)
    receivers = decode.receive(prefill.address, room, Prompt([1, *range(1, TOKENS)]))
    assert errors_of(receivers) == {errors.PromptMismatchError}
    assert not any(cache.tensors[0].any() for cache in decode.caches)


@pytest.mark.parametrize("ending", ["an abort", "new weights"])
def test_a_prefill_that_ends_between_chunks_fails_every_rank_and_they_drain(engine, ending):
    prefill, decode, room = engine("prefill", 2), engine("decode", 2), next(_rooms)
    prefill.compute(senders := prefill.send(room), 0, CHUNK)
    decode.start(receivers := decode.receive(prefill.address, room))
    wait_until(lambda: decode.holds(range(CHUNK)))
    for rank, leg in zip(prefill.ranks, senders, strict=True):
        leg.close() if ending == "an abort" else rank.on_weights_update()
    assert not any(rank.connector.leases for rank in prefill.ranks)
    assert errors_of(receivers) == {errors.LeaseRevokedError}
    wait_until(lambda: all(leg.is_drained for leg in receivers))
    assert errors_of(decode.receive(prefill.address, room)) == {errors.LeaseRevokedError}


def test_a_lease_that_nobody_claims_expires(engine):
    prefill, decode, room = engine("prefill", lease_ttl=0.2), engine("decode"), next(_rooms)
    prefill.compute(senders := prefill.send(room), 0, TOKENS)
    reach(senders, Progress.FAILED)
    assert isinstance(senders[0].error, errors.LeaseExpiredError)
    assert errors_of(decode.receive(prefill.address, room)) == {errors.LeaseRevokedError}


def test_a_room_that_stays_empty_or_whose_server_stops_fails_its_members(engine):
    prefill, decode = engine("prefill"), engine("decode")
    impatient = decode.receive(prefill.address, next(_rooms), patience=0.1)
    assert errors_of(impatient) == {errors.DeadlineExceededError}
    waiting = decode.receive(prefill.address, next(_rooms))
    prefill.ranks[0].status.close()
    assert errors_of(waiting) == {errors.PeerUnavailableError}


def test_a_room_in_use_refuses_a_second_request_and_still_serves_the_first(engine):
    prefill, decode, room = engine("prefill"), engine("decode"), next(_rooms)
    senders, [second] = prefill.send(room), prefill.send(room)
    assert "another request is using" in str(second.error)
    second.close()
    prefill.compute(senders, 0, TOKENS)
    decode.start(receivers := decode.receive(prefill.address, room))
    reach(receivers, Progress.DONE)


@pytest.mark.parametrize(
    ("address", "room", "reason"),
    [
        ("prefill.invalid:8998", 1, "not loopback"),
        ("None:None", 1, "bootstrap address is wrong"),
        ("127.0.0.1:1", 0, "bootstrap_room is 0"),
    ],
)
def test_a_bad_room_is_refused_without_a_call(engine, address, room, reason):
    [leg] = engine("decode").receive(address, room)
    assert leg.poll() is Progress.FAILED and reason in str(leg.load.error)


def test_ranks_save_under_a_ticket_that_a_released_store_can_check(engine, opened, monkeypatch):
    store, tickets, put = (
        opened(StoreDaemon(StoreSettings(port=0, memory="16MiB"))),
        [],
        StoreCache.put,
    )
    monkeypatch.setattr(StoreCache, "put", lambda *given: tickets.append(given[2]) or put(*given))
    both, prompt = engine("both", 2, store=store.address), Prompt(range(256))
    with ThreadPoolExecutor(2) as threads:
        offers = list(threads.map(lambda rank: rank.save(prompt, both.tables), both.ranks))
    assert [offer.wait(30) for offer in offers] == ["released"] * 2
    wait_until(lambda: both.ranks[0].counters["store_tokens"]["saved"] == 256)
    assert [(each.opening, each.grows) for each in tickets[0].sources] == [(False, False)] * 2


def test_rooms_need_the_token_and_a_listener_learns_none_that_can_post(engine, monkeypatch):
    prefill, room = engine("prefill", token=TOKEN), next(_rooms)
    prefill.compute(prefill.send(room), 0, TOKENS)
    for token in None, "that of another cluster":
        receivers = engine("decode", token=token).receive(prefill.address, room)
        assert errors_of(receivers) == {errors.UnauthenticatedError}
    decode, learnt, accepts = engine("decode", token=TOKEN), set(), Trust.accepts
    with monkeypatch.context() as spy:
        spy.setattr(Trust, "accepts", lambda *given: learnt.add(given[1]) or accepts(*given))
        reach(receivers := decode.receive(prefill.address, room), Progress.READY)
    assert learnt
    for bearer in learnt:
        with grpc.insecure_channel(prefill.address) as channel:
            call = RoomsStub(channel).Post.future(
                RoomEvent(), metadata=[("authorization", f"Bearer {bearer}")]
            )
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED
    decode.start(receivers)
    reach(receivers, Progress.DONE)
