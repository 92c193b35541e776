"""Pulls on a host that is slow or out of threads, and pulls that race."""

import threading
from itertools import chain, repeat
from queue import SimpleQueue
from unittest import mock

import numpy as np
import pytest
from kvtransfer.kernels.cpu import CpuKernel
from kvtransfer.transport.chunks.credit import Credit

from kvtransfer import Ticket, Trust, errors
from kvtransfer.connector.reader.connections import SourceConnection, SourceConnections
from kvtransfer.connector.reader.manager import PullTask
from kvtransfer.plan import Copy, End, Row
from kvtransfer.transport.manager import TransportManager
from tests.connector.conftest import TABLES, TOKENS
from tests.ranks import holds
from tests.waiting import wait_until


def no_thread_starts(patch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    patch.setattr(threading.Thread, "start", refuse)


def test_a_copy_whose_helper_cannot_start_is_whole_and_never_runs_again(monkeypatch):
    kernel, row, counts = CpuKernel(2), Row(1, 1 << 20, 1), np.ones(8, np.int64)
    src, dst, other = (np.full(8 << 20, value, np.uint8) for value in (7, 0, 0))

    def copy(to):
        ends = (End.packed(array.ctypes.data, 1, counts, row) for array in (src, to))
        kernel.run([Copy(*ends, counts, row)])

    with monkeypatch.context() as patch:
        no_thread_starts(patch)
        copy(dst)
    assert (dst == 7).all()
    dst[:] = 0
    copy(other)
    kernel.close()
    assert other.all() and not dst.any()


def test_a_pull_whose_thread_cannot_start_never_writes(make_source, make_reader, monkeypatch):
    source, reader = make_source(), make_reader()
    failed = source.offer(TOKENS, TABLES)
    with monkeypatch.context() as patch:
        no_thread_starts(patch)
        with pytest.raises(errors.TransferError, match="start new thread"):
            reader.pull(failed.ticket, TOKENS, TABLES).result()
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
    claim, first_is_claimed = PullTask._claim, threading.Event()

    def in_order(reading, share):
        assert share.rank == 0 or first_is_claimed.wait(10)
        claim(reading, share)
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
    credit = Credit(1, peer_timeout=0.1)
    assert credit.take(None)
    with pytest.raises(errors.DeadlineExceededError):
        credit.take(lambda: None)
    credit.give()
    assert credit.take(None) and not credit.take(None)


def test_a_pulls_callback_can_read_its_result(make_source, make_reader):
    offer, results = make_source().offer(range(40), [3, 1, 2], filled=0), SimpleQueue()
    pull = make_reader().pull(offer.ticket, range(40), [3, 1, 2])
    pull.add_done_callback(lambda done: results.put(done.result(60).tokens))
    offer.advance(40)
    assert results.get(timeout=30) == 40


def test_a_source_that_was_replaced_at_its_address_is_forgotten(make_source, make_reader):
    reader, address = make_reader(transport="zmq"), "127.0.0.1:0"
    for _ in range(3):
        with make_source(listen=address) as source:
            reader.pull(source.offer(range(40), [3, 1, 2]).ticket, range(40), [3, 1, 2]).result()
            address = source.address
    wait_until(lambda: len(reader._pull_manager._connections._known) == 1)


def test_a_peer_that_connects_during_a_sweep_is_kept(make_source, monkeypatch):
    peers, sources = (
        SourceConnections(Trust(), 8),
        make_source().offer(TOKENS, TABLES).ticket.sources,
    )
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
