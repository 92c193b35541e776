"""Real use fits, and what lies past a limit is refused with the cause."""

import threading
from contextlib import ExitStack, closing, suppress

import grpc
import numpy as np
import pytest
import zmq

from kvtransfer import (
    Connector,
    KVLayout,
    PagedCache,
    Part,
    Readers,
    Sharding,
    Ticket,
    Trust,
    errors,
)
from kvtransfer.connector.reader.connections import SourceChannel
from kvtransfer.keys import Prompt
from kvtransfer.rpc import server
from kvtransfer.rpc.codec import MAX_PLANES, layout_from_proto, layout_to_proto, prompt_to_proto
from kvtransfer.rpc.ticket import MAX_SOURCES, MAX_TOKENS
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.rpc.v1.transport_pb2 import DataPort
from kvtransfer.transport.chunks import wire
from kvtransfer.transport.chunks.wire import MAX_REQUEST_BYTES
from tests.connector.conftest import TABLES, TOKENS
from tests.ranks import holds, write
from tests.stranger import Stranger, data_connection, described
from tests.waiting import wait_until

MILLION = 1 << 20


def test_a_million_tokens_move_though_every_run_is_one_token_of_one_byte(opened):
    """The worst case for the size of a request for a chunk."""
    parts, offers = [Part(0, "latent", 1, 1, "uint8")], []
    for rank in range(2):
        layout = KVLayout.from_parts("m", parts, sharding=Sharding(tp=2, dcp=2), rank=rank)
        cache, tables = PagedCache.allocate(layout, MILLION // 32), [range(MILLION // 32)]
        write(cache, tables, range(MILLION))
        source = opened(Connector(cache, listen="127.0.0.1:0", lease_ttl=300))
        offers.append(source.offer(range(MILLION), tables))
    cache = PagedCache.allocate(KVLayout.from_parts("m", parts), MILLION // 16)
    reader, tables = opened(Connector(cache, transport="zmq")), [range(MILLION // 16)]
    ticket = Ticket.from_bytes(bytes(Ticket.merge(offer.ticket for offer in offers)))
    assert reader.pull(ticket, range(MILLION), tables).result().bytes == MILLION
    assert holds(cache, tables, range(MILLION))


def test_the_longest_prompt_fits_a_call():
    longest = prompt_to_proto(Prompt([2_000_000] * MAX_TOKENS))
    assert MAX_TOKENS > MILLION and longest.ByteSize() < server.MAX_REQUEST_BYTES


def test_too_many_tokens_sources_or_planes(make_source):
    source = make_source()
    with pytest.raises(errors.InvalidRequestError, match="needs 1 to 4,194,304"):
        source.offer(np.zeros(MAX_TOKENS + 1, int), TABLES)
    message = source.offer(TOKENS, TABLES).ticket.to_proto()
    message.sources.extend([message.sources[0]] * MAX_SOURCES)
    with pytest.raises(errors.InvalidTicketError, match="1 to 1,024 sources"):
        Ticket.from_proto(message)
    layout = layout_to_proto(source.cache.layout)
    layout.planes.extend([layout.planes[0]] * MAX_PLANES)
    with pytest.raises(errors.LayoutError, match="the most is 16,384"):
        layout_from_proto(layout)


@pytest.fixture
def peer_of(opened):
    def make(source):
        [named] = source.offer(TOKENS, TABLES).ticket.sources
        return opened(closing(SourceChannel(named.address, Trust(), timeout=60)))

    return make


def test_too_large_a_call(make_source, peer_of):
    peer = peer_of(make_source())
    with pytest.raises(errors.InvalidRequestError, match="larger than max"):
        peer.call("Claim", pb.ClaimRequest(prompt_digest=bytes(server.MAX_REQUEST_BYTES)))
    assert peer.call("Describe", pb.DescribeRequest()).blocks == 4


def test_too_many_calls_at_once(make_source, peer_of, monkeypatch):
    monkeypatch.setattr(server, "THREADS", 2)
    arrived, leave = threading.Semaphore(0), threading.Event()

    def linger(*_):
        arrived.release()
        leave.wait(60)
        return pb.Ack()

    monkeypatch.setattr("kvtransfer.connector.source.service.LeaseService.Release", linger)
    source = make_source()
    with grpc.insecure_channel(source.address) as channel:
        call = channel.unary_unary("/kvtransfer.v1.Connector/Release")
        lingering = [call.future(b"") for _ in range(2)]
        assert all(arrived.acquire(timeout=60) for _ in lingering)
        with pytest.raises(errors.OverloadedError, match="limit"):
            peer_of(source).call("Describe", pb.DescribeRequest())
        leave.set()
        assert [each.result() for each in lingering] == [b"", b""]


def test_too_many_control_connections(make_source, peer_of, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)
    source = make_source()
    *first, surplus = (peer_of(source) for _ in range(3))
    assert all(peer.call("Describe", pb.DescribeRequest()) for peer in first)
    with pytest.raises(errors.PeerUnavailableError, match="is unavailable"):
        surplus.call("Describe", pb.DescribeRequest())


def test_too_many_data_connections(make_source, opened, monkeypatch):
    monkeypatch.setattr(wire, "MAX_CONNECTIONS", 2)
    port = described(make_source()).data
    link = opened(data_connection(port))
    with ExitStack() as others:
        for _ in range(2):
            assert not others.enter_context(Stranger(port.port, port.key)).was_refused()
        with pytest.raises(errors.PeerUnavailableError, match="too many"):
            link.open()

    def answers():
        with suppress(errors.PeerUnavailableError):
            return link.open() is None

    wait_until(answers)


def test_too_large_a_frame_ends_its_connection_alone(make_source, make_reader):
    source = make_source()
    port = described(source).data
    with Stranger(port.port, port.key) as peer:
        assert not peer.was_refused()
        peer.socket.send(bytes(MAX_REQUEST_BYTES + 1))
        assert peer.was_refused()
    ticket = source.offer(TOKENS, TABLES).ticket
    assert make_reader(transport="zmq").pull(ticket, TOKENS, TABLES).result().tokens == 40


def test_a_reader_may_have_more_sockets_than_zmq_allows_by_default(opened):
    context = opened(data_connection(DataPort())).client.context
    assert context.get(zmq.MAX_SOCKETS) > 16 * 1024


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"timeout": None}, "timeout is None"),
        ({"readers": Readers.new(2)}, "rank None"),
        ({"readers": Readers.new(1025), "rank": 0}, "the most is 1,024"),
    ],
)
def test_a_bad_argument_leaves_the_ticket_good(make_source, make_reader, options, message):
    offer, reader = make_source().offer(TOKENS, TABLES), make_reader()
    with pytest.raises(errors.InvalidRequestError, match=message):
        reader.pull(offer.ticket, TOKENS, TABLES, **options)
    with pytest.raises(TimeoutError):
        offer.wait(0)
    assert reader.pull(offer.ticket, TOKENS, TABLES).result().tokens == len(TOKENS)
