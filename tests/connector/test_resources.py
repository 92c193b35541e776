"""What a connector takes of its process: threads, memory, descriptors and processor time."""

import gc
import itertools
import os
import random
import resource
import threading
import time
import weakref
from contextlib import contextmanager

import psutil
import pytest

from kvtransfer import Connector, KVLayout, PagedCache, Ticket, errors
from kvtransfer.native import leases
from tests.cells import gqa
from tests.connector.conftest import TABLES, TOKENS
from tests.ranks import RankProcess, holds
from tests.waiting import wait_until

LAYOUT = KVLayout.from_parts("m", gqa())


def test_two_thousand_pulls_at_once_take_no_thread(opened, transport):
    patient = {"lease_ttl": 120, "peer_timeout": 120, "threads": 2, "transport": transport}
    source = opened(RankProcess(LAYOUT, 16, **patient))
    tickets = [Ticket.from_bytes(each) for each in source.call("offer_many", 16, 2000)]
    processes = psutil.Process(), psutil.Process(source.process.pid)
    before = [each.num_threads() for each in processes]
    reader = opened(Connector(PagedCache.allocate(LAYOUT, 2000), **patient))
    pulls = [reader.pull(ticket, range(16), [n]) for n, ticket in enumerate(tickets)]
    wait_until(lambda: source.call("claimed") == 2000, 120)
    assert not any(pull.done() for pull in pulls)
    source.call("fill_many")
    most = before

    def all_done():
        nonlocal most
        most = [max(seen, each.num_threads()) for seen, each in zip(most, processes, strict=True)]
        return all(pull.done() for pull in pulls)

    wait_until(all_done, 120)
    assert {pull.result().transport for pull in pulls} == {transport}
    assert all(holds(reader.cache, [[n]], range(16)) for n in range(0, 2000, 37))
    assert all(seen - first <= 20 for seen, first in zip(most, before, strict=True))
    assert source.call("leases") == 0


@pytest.mark.parametrize("ending", ["a receipt", "an error"])
def test_a_closed_connector_frees_its_pool_without_the_garbage_collector(transport, ending):
    def pools():
        caches = [PagedCache.allocate(LAYOUT, 4) for _ in range(2)]
        with (
            Connector(caches[0], listen="127.0.0.1:0", transport=transport) as source,
            Connector(caches[1], transport=transport, verify_checksums=True) as reader,
        ):
            offer = source.offer(TOKENS, TABLES)
            if ending == "an error":
                offer.revoke()
            pull = reader.pull(offer.ticket, TOKENS, TABLES)
            for handle in (offer, pull):
                handle.add_done_callback(id)
            wait_until(pull.done)
        return [weakref.ref(each) for cache in caches for each in (cache, cache.tensors[0])]

    gc.collect()
    gc.disable()
    try:
        dropped = pools()
        wait_until(lambda: not any(each() is not None for each in dropped), 10)
    finally:
        gc.enable()


def test_connectors_leave_no_descriptor_and_no_thread(transport):
    def use():
        with (
            Connector(PagedCache.allocate(LAYOUT, 4), listen="127.0.0.1:0") as source,
            Connector(PagedCache.allocate(LAYOUT, 4), transport=transport) as reader,
        ):
            reader.pull(source.offer(TOKENS, TABLES).ticket, TOKENS, TABLES).result()

    def held():
        gc.collect()
        return psutil.Process().num_fds(), threading.active_count()

    use()
    fds, threads = held()
    for _ in range(3):
        use()
    wait_until(lambda: (now := held())[0] <= fds and now[1] <= threads, 30)


@contextmanager
def spare_descriptors(count):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 1 + count, hard))
    fillers = []
    try:
        while not fillers or fillers[-1] < highest:
            fillers.append(os.open(os.devnull, os.O_RDONLY))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        for fd in fillers:
            os.close(fd)


def test_with_too_few_descriptors_a_connector_is_refused_and_with_enough_it_works():
    caches = [PagedCache.allocate(LAYOUT, 4) for _ in range(2)]
    with spare_descriptors(5), pytest.raises(errors.OverloadedError, match="ulimit -n") as refusal:
        Connector(caches[0], listen="127.0.0.1:0", threads=8)
    with Connector(caches[1], transport="zmq", threads=1) as reader:
        with spare_descriptors(int(str(refusal.value).split()[3]) + 1):
            source = Connector(caches[0], listen="127.0.0.1:0", threads=8)
        with source:
            assert reader.pull(source.offer(TOKENS, TABLES).ticket, TOKENS, TABLES).result()


def test_an_idle_pair_does_not_spin(opened, transport):
    sides = [opened(RankProcess(LAYOUT, 40, transport=transport)) for _ in range(2)]
    sides[1].call("pull", bytes(sides[0].offer(40)), 40, None, None)
    assert sides[1].call("receipt").transport == transport
    processes = [psutil.Process(side.process.pid) for side in sides]
    before = [sum(each.cpu_times()[:2]) for each in processes]
    time.sleep(1)  # The span to measure over.
    assert all(sum(a.cpu_times()[:2]) - b < 0.2 for a, b in zip(processes, before, strict=True))


@pytest.mark.thorough
def test_an_offer_past_the_limit_is_refused_until_one_ends(make_source):
    source = make_source(lease_ttl=600)
    offers = [source.offer([1], [0]) for _ in range(16_384)]
    with pytest.raises(errors.OverloadedError, match="16,384 offers that have not ended"):
        source.offer([1], [0])
    offers[77].revoke()
    assert not source.offer([1], [0]).done()


def test_the_room_of_ended_leases_serves_one_of_any_size(opened, monkeypatch):
    monkeypatch.setattr(leases, "BYTES", leases.TABLES_AT + 8 * 1000)
    source = opened(Connector(PagedCache.allocate(LAYOUT, 999), listen="127.0.0.1:0"))
    offers = [source.offer(range(16 * 9), range(9)) for _ in range(100)]
    with pytest.raises(errors.OverloadedError, match="block tables"):
        source.offer([1], [0])
    for offer in random.Random(0).sample(offers, len(offers)):
        offer.revoke()
    assert not source.offer(range(16 * 999), range(999)).done()


def test_a_connector_whose_threads_cannot_all_start_leaves_none(monkeypatch):
    start, cache, before = (
        threading.Thread.start,
        PagedCache.allocate(LAYOUT, 1),
        {*threading.enumerate()},
    )

    def limited(thread):
        if next(started) >= most:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    for most in range(7):  # noqa: B007
        started = itertools.count()
        with pytest.raises(RuntimeError, match="start new thread"):
            Connector(cache, listen="127.0.0.1:0", threads=2)
    wait_until(lambda: {*threading.enumerate()} <= before)
