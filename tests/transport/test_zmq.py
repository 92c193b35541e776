"""What `zmq` does with damaged bytes, with requests past their lease, and with a queue."""

from collections import Counter
from dataclasses import replace
from threading import Event, Semaphore, get_ident

import numpy as np
import pytest
import zmq

from kvtransfer import Connector, KVLayout, PagedCache
from kvtransfer.errors import CorruptDataError, PeerUnavailableError, TransferError
from kvtransfer.plan import Runs
from kvtransfer.transport import zmq as transport
from kvtransfer.transport.table import pack_reader
from tests.cells import mla
from tests.ranks import holds, write
from tests.stranger import tap_data_connections
from tests.waiting import wait_until

LAYOUT = KVLayout.from_parts("m", mla())
TABLES = [[3, 1, 2]]


@pytest.fixture
def source(opened):
    cache = PagedCache.allocate(LAYOUT, 4)
    write(cache, TABLES, range(40))
    return opened(Connector(cache, listen="127.0.0.1:0"))


@pytest.fixture
def reader(opened):
    return opened(Connector(PagedCache.allocate(LAYOUT, 4), transport="zmq"))


@pytest.fixture(params=["tiles", "chunks"])
def way(request, source):
    """Chunks are what a reader asks of the first release."""
    source._lease_service.description.data.native = request.param == "tiles"


def pull(source, reader):
    return reader.pull(source.offer(range(40), TABLES).ticket, range(40), TABLES).result(20)


def test_a_flipped_bit_fails_the_pull_and_not_the_next(source, reader, opened, monkeypatch, way):
    def flip(data, offset):
        if 0 <= 50_000 - offset < len(data) and not flipped:
            data[50_000 - offset] ^= 1
            flipped.append(offset)

    flipped = []
    tap_data_connections(monkeypatch, opened, flip)
    offer = source.offer(range(40), TABLES)
    with pytest.raises(CorruptDataError, match="checksum"):
        reader.pull(offer.ticket, range(40), TABLES).result()
    assert offer.wait(10) == "released"
    assert not any(tensor.any() for tensor in reader.cache.tensors)
    pull(source, reader)
    assert holds(reader.cache, TABLES, range(40))


def test_a_frame_that_breaks_a_connection_hangs_no_later_pull(
    source, reader, opened, monkeypatch, way
):
    """ZMQ never dials again after a protocol error, and a send would wait for it to."""

    def garble(data, offset):
        if breaking and offset > 50_000:
            data[:] = b"\x02" + b"\xff" * 8  # In place of a heartbeat, a frame beyond any limit.

    async def is_broken():
        return not tapped[1].poll(0, zmq.POLLOUT)

    breaking, tapped = False, tap_data_connections(monkeypatch, opened, garble)
    breaking = pull(source, reader)
    wait_until(lambda: reader._loop.run(is_broken()))
    breaking = False
    with pytest.raises(PeerUnavailableError, match="broken"):
        pull(source, reader)
    assert pull(source, reader).tokens == 40


@pytest.mark.parametrize(
    ("names", "start", "message"),
    [
        ({"pull": b"another"}, 0, "not claimed by this pull"),
        ({"lease": b"another"}, 0, "no such lease"),
        ({}, 40, "outside the filled blocks"),
    ],
)
def test_a_request_reaches_only_its_own_lease(
    source, reader, monkeypatch, way, names, start, message
):
    read = transport._read

    def changed(port, moves, claim, sink):
        claim = replace(claim, **names)
        claim.reader = pack_reader(claim.lease, claim.pull)
        runs = Runs(np.array([start]), np.array([1]))
        return read(port, [replace(move, runs=runs) for move in moves], claim, sink)

    monkeypatch.setattr(transport, "_read", changed)
    with pytest.raises(TransferError, match=message):
        pull(source, reader)
    assert not any(tensor.any() for tensor in reader.cache.tensors)


def test_a_large_pull_takes_a_connection_for_each_thread(opened, monkeypatch):
    write(cache := PagedCache.allocate(LAYOUT, 256), [range(256)], range(4096))
    source, carried = opened(Connector(cache, listen="127.0.0.1:0")), Counter()
    reader = opened(Connector(PagedCache.allocate(LAYOUT, 256), transport="zmq", threads=4))
    tap_data_connections(
        monkeypatch, opened, lambda data, _: carried.update({get_ident(): len(data)})
    )
    reader.pull(source.offer(range(4096), range(256)).ticket, range(4096), range(256)).result()
    assert holds(reader.cache, [range(256)], range(4096))
    assert sum(size > 200_000 for size in carried.values()) == 4


def test_a_small_pull_passes_large_ones(opened, monkeypatch):
    """The large ones cannot end, since their connections stall after their first megabyte."""
    blocks, stalled, resume = 1024, Semaphore(0), Event()
    source = opened(
        Connector(PagedCache.allocate(LAYOUT, blocks), listen="127.0.0.1:0", peer_timeout=120)
    )
    options = {"transport": "zmq", "threads": 2, "peer_timeout": 120}
    reader = opened(Connector(PagedCache.allocate(LAYOUT, 2 * blocks + 1), **options))

    def stall(data, offset):
        if offset > 1 << 20 and not resume.is_set():
            stalled.release()
            assert resume.wait(60)

    def start(tokens, first):
        offer = source.offer(range(tokens), range(blocks))
        return reader.pull(offer.ticket, range(tokens), range(first, first + blocks))

    tap_data_connections(monkeypatch, opened, stall)
    large = [start(16 * blocks, first) for first in (0, blocks)]
    assert all(stalled.acquire(timeout=60) for _ in range(4))
    assert start(16, 2 * blocks).result(60).tokens == 16
    assert not any(each.done() for each in large)
    resume.set()
    assert [each.result().tokens for each in large] == [16 * blocks] * 2
