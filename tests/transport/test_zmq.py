"""What `zmq` does with damaged bytes, with requests past their lease, and with a queue."""

from dataclasses import replace

import numpy as np
import pytest
import zmq

from kvtransfer import Connector, KVLayout, PagedCache
from kvtransfer.errors import CorruptDataError, PeerUnavailableError, TransferError
from kvtransfer.plan import Runs
from kvtransfer.transport.chunks.client import ChunkLink
from kvtransfer.transport.zmq import ZmqSender
from tests.cells import mla
from tests.ranks import holds, write
from tests.stranger import tap_next_data_connection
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


def test_a_flipped_bit_fails_the_pull_and_not_the_next(source, reader, opened, monkeypatch):
    def flip(data, offset):
        if 0 <= 50_000 - offset < len(data):
            data[50_000 - offset] ^= 1

    tap_next_data_connection(monkeypatch, opened, flip)
    offer = source.offer(range(40), TABLES)
    with pytest.raises(CorruptDataError, match="checksum"):
        reader.pull(offer.ticket, range(40), TABLES).result()
    assert offer.wait(10) == "released"
    assert not any(tensor.any() for tensor in reader.cache.tensors)
    reader.pull(source.offer(range(40), TABLES).ticket, range(40), TABLES).result()
    assert holds(reader.cache, TABLES, range(40))


def test_a_frame_that_breaks_the_connection_hangs_no_later_pull(
    source, reader, opened, monkeypatch
):
    """ZMQ never dials again after a protocol error, and a send would wait for it to."""
    broken, lanes, connect = [], [], ChunkLink._connect

    def garble(data, offset):
        if broken:
            data[:] = b"\x02" + b"\xff" * 8  # In place of a heartbeat, a frame beyond any limit.

    def pull():
        return reader.pull(source.offer(range(40), TABLES).ticket, range(40), TABLES).result(20)

    monkeypatch.setattr(ChunkLink, "_connect", lambda *a: lanes.append(connect(*a)) or lanes[-1])
    tap_next_data_connection(monkeypatch, opened, garble)
    broken.append(pull())
    wait_until(lambda: not lanes[-1].socket.poll(0, zmq.POLLOUT))
    with pytest.raises(PeerUnavailableError, match="broken"):
        pull()
    assert pull().tokens == 40


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda chunk, claim: (chunk, replace(claim, pull=b"another")), "not claimed by this pull"),
        (lambda chunk, claim: (chunk, replace(claim, lease=b"another")), "no such lease"),
        (
            lambda chunk, claim: (replace(chunk, runs=Runs(np.array([48]), np.array([1]))), claim),
            "outside the filled blocks",
        ),
    ],
)
def test_a_request_reaches_only_its_own_lease(source, reader, monkeypatch, change, message):
    request = ChunkLink._request
    monkeypatch.setattr(
        ChunkLink, "_request", lambda *given: request(*given[:2], *change(*given[2:]))
    )
    with pytest.raises(TransferError, match=message):
        reader.pull(source.offer(range(40), TABLES).ticket, range(40), TABLES).result()
    assert not any(tensor.any() for tensor in reader.cache.tensors)


def test_a_small_pull_passes_a_large_one(opened, monkeypatch):
    monkeypatch.setattr("kvtransfer.transport.zmq._CHUNK_BYTES", 16 * 1152)
    source = opened(Connector(PagedCache.allocate(LAYOUT, 1025), listen="127.0.0.1:0"))
    reader = opened(Connector(PagedCache.allocate(LAYOUT, 1025), transport="zmq"))
    deliver, request, served, asked = ZmqSender.deliver, ChunkLink._request, [], set()

    def noted(link, lane, chunk, claim):
        asked.add(claim.lease)
        return request(link, lane, chunk, claim)

    def once_both_have_asked(sender, chunk):
        served.append(chunk.request.lease)
        wait_until(lambda: len(asked) == 2)
        return deliver(sender, chunk)

    def pull(tokens, blocks):
        return reader.pull(source.offer(range(tokens), blocks).ticket, range(tokens), blocks)

    monkeypatch.setattr(ChunkLink, "_request", noted)
    monkeypatch.setattr(ZmqSender, "deliver", once_both_have_asked)
    large = pull(16 * 1024, range(1024))
    wait_until(lambda: served)
    assert (pull(16, [1024]).result(30).tokens, large.result().tokens) == (16, 16 * 1024)
    small = [place for place, lease in enumerate(served) if lease != served[0]]
    assert small and max(small) < len(served) / 2
