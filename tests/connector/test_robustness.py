"""Pulls on a host that is slow or out of threads, and pulls that race."""

import signal
import threading
from contextlib import closing
from itertools import chain, repeat
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import pytest

from kvtransfer import Ticket, errors
from kvtransfer.connector.reader.connections import SourceConnection, SourceConnections
from kvtransfer.connector.reader.task import PullTask
from kvtransfer.native import server
from kvtransfer.transport.manager import TransportManager
from kvtransfer.transport.progress import Credit, Loop, Signal
from kvtransfer.transport.workers import Workers
from tests.connector.conftest import TABLES, TOKENS
from tests.ranks import holds
from tests.waiting import wait_until


def no_thread_starts(patch):
    """Only the reader is short of threads. The source's server shares this process."""
    start = threading.Thread.start

    def refuse(thread):
        if not thread.name.startswith("kvtransfer-rpc"):
            raise RuntimeError("can't start new thread")
        start(thread)

    patch.setattr(threading.Thread, "start", refuse)


def test_a_pull_that_can_start_no_thread_to_connect_never_writes(
    make_source, make_reader, monkeypatch
):
    source, reader = make_source(), make_reader()
    failed = source.offer(TOKENS, TABLES)
    with monkeypatch.context() as patch:
        no_thread_starts(patch)
        with pytest.raises(errors.TransferError, match="start new thread"):
            reader.pull(failed.ticket, TOKENS, TABLES).result()
        # Its release finds no thread either.
        wait_until(lambda: not (reader._loop._tasks or reader._loop._posted))
    reader.pull(source.offer(TOKENS[:9], TABLES).ticket, TOKENS[:9], [0]).result()
    reader.close()
    assert not any(tensor[1:].any() for tensor in reader.cache.tensors)


def test_a_lease_outlasts_a_slow_first_connection(make_source, make_reader, monkeypatch):
    source, reader, connect = make_source(lease_ttl=1.5), make_reader(), TransportManager.connect

    def slow(*arguments):
        assert source.offer(TOKENS, TABLES).wait(10) == "expired"  # So a whole ttl has passed.
        return connect(*arguments)

    monkeypatch.setattr(TransportManager, "connect", slow)
    reader.pull(source.offer(TOKENS, TABLES).ticket, TOKENS, TABLES).result()
    assert holds(reader.cache, TABLES, range(40))


def test_a_pull_that_wins_only_some_ranks_gives_them_back(make_source, make_reader, monkeypatch):
    offers = [make_source(lease_ttl=600).offer(TOKENS, TABLES) for _ in range(2)]
    make_reader().pull(offers[1].ticket, TOKENS, TABLES).result()
    claim, first_is_claimed = PullTask._claim, Signal()

    async def in_order(task, rank):
        if rank.number:
            await first_is_claimed
        await claim(task, rank)
        first_is_claimed.set()

    monkeypatch.setattr(PullTask, "_claim", in_order)
    with pytest.raises(errors.TicketReplayedError):
        make_reader().pull(Ticket.merge(each.ticket for each in offers), TOKENS, TABLES).result()
    assert offers[0].wait(10) == "released"


def test_the_last_layer_completes_an_offer(make_source, make_reader):
    offer = make_source().offer(TOKENS, TABLES, filled=0)
    pull = make_reader().pull(offer.ticket, TOKENS, TABLES)
    for tokens, layers in [(20, 1), (20, 2), (40, 1), (40, 2)]:
        offer.advance(tokens, layers=layers)
    assert pull.result(10).tokens == 40


def test_credit_that_never_comes_back_is_not_waited_for_without_end():
    async def take_twice():
        async with credit, credit:
            pass

    with closing(Loop(lambda: None)) as loop:
        credit = Credit(loop, 1, patience=0.1)
        with pytest.raises(errors.DeadlineExceededError):
            loop.run(take_twice())
    assert credit.free == 1


def test_a_pulls_callback_can_read_its_result(make_source, make_reader):
    offer, results = make_source().offer(range(40), [3, 1, 2], filled=0), SimpleQueue()
    pull = make_reader().pull(offer.ticket, range(40), [3, 1, 2])
    pull.add_done_callback(lambda done: results.put(done.result(60).tokens))
    offer.advance(40)
    assert results.get(timeout=30) == 40


def test_a_source_that_was_replaced_at_its_address_is_forgotten(make_source, make_reader):
    reader, address = make_reader(transport="zmq"), "127.0.0.1:0"
    for last in (False, False, True):
        source = make_source(listen=address)
        reader.pull(source.offer(range(40), [3, 1, 2]).ticket, range(40), [3, 1, 2]).result()
        address = source.address
        last or source.close()
    wait_until(lambda: len(reader._pull_manager._connections._known) == 1)


def test_a_peer_that_connects_during_a_sweep_is_kept(make_source, monkeypatch):
    source = make_source()
    peers = SourceConnections(source._transports, source._pull_manager._threads, verifies=False)
    sources = source.offer(TOKENS, TABLES).ticket.sources
    with peers.use(sources) as [peer]:
        peer.link, looks = mock.Mock(), chain([False], repeat(True))
        monkeypatch.setattr(
            SourceConnection, "connected", property(lambda _: next(looks)), raising=False
        )
        peers.sweep()
    with peers.use(sources) as [again]:
        assert again is peer
    peers.sweep(everyone=True)


def test_leases_still_expire_after_a_sweep_has_failed(make_source, monkeypatch):
    monkeypatch.setattr(SourceConnections, "sweep", lambda _, everyone=False: 1 / everyone)
    assert make_source(lease_ttl=1).offer(TOKENS, TABLES).wait(60) == "expired"


def test_a_watermark_waits_for_the_device_work_of_earlier_ones(make_source, make_reader):
    source, written = make_source(), threading.Event()
    fences = iter([SimpleNamespace(synchronize=lambda: written.wait(60)), None])
    source._transports.context.kernel.fence = lambda: next(fences)
    offer = source.offer(TOKENS, TABLES, filled=16)
    offer.advance(40)  # As from another stream, which is idle.
    assert offer._lease.filled.tokens == 0
    written.set()
    assert make_reader().pull(offer.ticket, TOKENS, TABLES).result(60).tokens == 40


@pytest.mark.parametrize("step", ["submit", "assist"])
def test_ctrl_c_in_a_step_on_the_callers_thread_leaves_no_write(
    make_source, make_reader, monkeypatch, step
):
    source, reader, real = make_source(), make_reader(), getattr(Workers, step)
    reader.pull(source.offer(TOKENS, TABLES).ticket, TOKENS, TABLES).result()

    def interrupted(*arguments):
        result = real(*arguments)
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(Workers, step, interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            while True:  # Until the caller's thread, and not the loop's, makes that step.
                reader.pull((offer := source.offer(TOKENS, TABLES)).ticket, TOKENS, TABLES).result()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert offer.wait(10) == "released"
    wait_until(lambda: not (reader._pull_manager._deadlines or reader._loop._tasks))


@pytest.mark.parametrize("call", ["renew", "close"])
def test_a_callback_that_would_wait_for_its_own_connector_is_refused(
    make_source, make_reader, call
):
    offer, reader, raised = (
        make_source().offer(TOKENS, TABLES, filled=0),
        make_reader(),
        SimpleQueue(),
    )

    def blocks(_):
        with pytest.raises(errors.InvalidRequestError, match="must not block") as refusal:
            reader.renew(offer.ticket) if call == "renew" else reader.close()
        raised.put(refusal)

    reader.pull(offer.ticket, TOKENS, TABLES).add_done_callback(blocks)
    offer.advance(40)
    assert raised.get(timeout=30)


def test_a_source_whose_send_buffers_are_taken_is_not_silent(make_source, make_reader):
    source, reader = make_source(lease_ttl=1.5), make_reader(transport="zmq", peer_timeout=1)
    taken = source._transports._port._buffers.view(server.BUFFERS, -1)[:, 0]
    taken[:] = 1
    pull = reader.pull(source.offer(TOKENS, TABLES).ticket, TOKENS, TABLES)
    assert source.offer(TOKENS, TABLES).wait(10) == "expired" and not pull.done()
    taken[:] = 0
    assert pull.result(60).tokens == 40
