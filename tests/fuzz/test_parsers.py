"""Whatever the bytes, a parser gives what was written, or a typed error."""

import itertools
import shutil
from contextlib import closing, suppress
from types import SimpleNamespace

import zmq
from google.protobuf.message import DecodeError

from kvtransfer import Connector, KVLayout, PagedCache, Ticket, Trust
from kvtransfer.errors import KVTransferError
from kvtransfer.layout.canonical import ROOT, Entry
from kvtransfer.rpc.codec import layout_from_proto, layout_to_proto
from kvtransfer.rpc.ticket import Source
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import connector_pb2, transport_pb2
from kvtransfer.store.disk import DiskTier
from kvtransfer.store.pools import EntryPools, parse_form
from kvtransfer.store.tier import Shares
from kvtransfer.transport.chunks.client import _ChunkExchange
from kvtransfer.transport.chunks.connection import DataConnection, DataSocket
from kvtransfer.transport.chunks.wire import checksum
from tests.cells import gqa, mla, random_parts, random_ranks
from tests.fuzz import mutate
from tests.stranger import data_connection


def test_tickets(fuzz):
    sources = tuple(Source(Address("10.0.0.1", n), b"i" * 16, bytes([n]) * 16, 8) for n in (1, 2))
    trust = Trust("secret")
    genuine = Ticket("model", b"p" * 32, 40, sources).signed(trust)

    def case(rng):
        ticket = Ticket.from_bytes(mutate.wire(rng, genuine.to_proto()))
        assert Ticket.from_bytes(bytes(ticket)) == ticket
        ticket.check_trusted(trust)
        assert (ticket.model, ticket.prompt_digest, ticket.tokens) == ("model", b"p" * 32, 40)
        assert set(ticket.sources) <= set(genuine.sources)
        return "trusted"

    assert fuzz(case, 2000) == {"trusted", "invalid_ticket"}


def some_layout(rng):
    return layout_to_proto(rng.choice(random_ranks(rng, random_parts(rng))))


def test_layouts(fuzz):
    def case(rng):
        layout = layout_from_proto(mutate.message(rng, some_layout(rng)))
        assert layout_from_proto(layout_to_proto(layout)) == layout
        return "parsed"

    assert fuzz(case, 500) == {"parsed", "layout"}


def test_the_forms_that_a_store_is_sent(fuzz):
    def open_connector(cache, number):
        for number, blocks in enumerate(cache.pools):
            assert cache.layout.extent(number, blocks) <= len(pools.bytes)
        return SimpleNamespace(leases=0, close=lambda: None)

    def case(rng):
        with pools.use(parse_form(mutate.wire(rng, some_layout(rng)))):
            return "opened"

    pools = EntryPools(1 << 20, open_connector)
    pools._free_number = lambda: pools._pools.clear() or 0
    assert fuzz(case, 300) >= {"opened", "layout", "invalid_request"}


def test_replies_with_a_chunk(fuzz, opened):
    request, payload = b"request", bytes(range(64))
    reply = transport_pb2.ChunkReply(id=1, checksum=checksum(request, payload))
    port = opened(data_connection(transport_pb2.DataPort(port=1)))

    def case(rng):
        frames = [reply.SerializeToString(), payload]
        at = rng.randrange(2)
        frames[at] = mutate.raw(rng, payload) if at else mutate.wire(rng, reply)
        frames = rng.choice([frames, frames, frames[:1], frames[1:], frames * 2])
        wire = SimpleNamespace(recv_multipart=lambda *_, copy: [*map(zmq.Frame, frames)])
        exchange = _ChunkExchange(
            port, DataSocket(wire, 0), "zmq", None, SimpleNamespace(pull=None)
        )
        assert port.client.loop.run(exchange._receive(request)) == payload
        return "landed"

    assert fuzz(case, 2000) == {"landed", "corrupt_data"}


def test_replies_with_a_tile(fuzz, opened, monkeypatch):
    """The reader's connection for KV leads to a source that answers anything, even well sealed."""
    layout, context = KVLayout.from_parts("m", mla(1)), opened(zmq.Context())
    source = opened(Connector(PagedCache.allocate(layout, 1), listen="127.0.0.1:0"))
    reader = opened(Connector(PagedCache.allocate(layout, 3), transport="zmq"))
    liar, payload = opened(context.socket(zmq.ROUTER)), bytes(range(1, 129)) * 9
    port, liar.linger = liar.bind_to_random_port("tcp://127.0.0.1"), 0

    def connect(connection):
        made = connection.client.context.socket(zmq.DEALER)
        made.connect(f"tcp://127.0.0.1:{port}")
        return DataSocket(made, made.fileno())

    def case(rng):
        (pool := reader.cache.tensors[0]).zero_()
        pull = reader.pull(source.offer([5], [0]).ticket, [5], [1])
        peer, request = liar.recv_multipart()
        honest = request[16:24] + bytes(40) + payload
        body = rng.choice([honest, mutate.raw(rng, honest), honest + bytes(20_000), honest[:60]])
        reply = mutate.sealed(body)
        liar.send_multipart([peer, mutate.raw(rng, reply) if rng.random() < 0.3 else reply])
        try:
            pull.result(60)
        finally:
            assert not (pool[0].any() or pool[2].any() or pool[1, len(payload) :].any())
        assert pool[1, : len(payload)].numpy().tobytes() == body[48:]
        return "landed"

    monkeypatch.setattr(DataConnection, "_connect", connect)
    assert fuzz(case, 300) >= {"landed", "corrupt_data"}


def test_lease_calls(fuzz, opened):
    cache = PagedCache.allocate(KVLayout.from_parts("m", gqa()), 4)
    source = opened(Connector(cache, listen="127.0.0.1:0", lease_ttl=600))

    def case(rng):
        offer = source.offer(range(40), [3, 1, 2])
        reader = offer.ticket.sources[0].reader(b"pull")
        claim = {"readers": 1, "model": "m", "prompt_digest": offer.ticket.prompt_digest}
        calls = {"Claim": connector_pb2.ClaimRequest(reader=reader, **claim), "Confirm": reader}
        calls |= {"Renew": connector_pb2.RenewRequest(reader=reader), "Release": reader}
        calls["Reread"] = reader
        answered = 0
        for method in ["Claim", *rng.choices(list(calls), k=2)]:
            with suppress(DecodeError, KVTransferError):
                request = calls[method].FromString(mutate.wire(rng, calls[method]))
                answered += getattr(source._lease_service, method)(request, None) is not None
        offer.revoke()
        assert source.leases == 0
        return answered

    assert fuzz(case, 300) >= {1, 2}


def test_disk_entries(fuzz, tmp_path):
    keys, clean, used = (
        [ROOT, *(bytes([n]) * 32 for n in (1, 2, 3))],
        tmp_path / "a",
        tmp_path / "b",
    )
    with closing(DiskTier(clean, 1 << 20, Shares(1, 0))) as disk:
        for parent, key in itertools.pairwise(keys):
            assert disk.write(Entry(key, parent, 32), memoryview(key))

    def case(rng):
        shutil.rmtree(used, ignore_errors=True)
        shutil.copytree(clean, used)
        for path in rng.sample(sorted(used.glob("entries/*")), rng.choice([1, 1, 2])):
            other = rng.choice(sorted(clean.glob("entries/*"))) if rng.random() < 0.2 else path
            path.write_bytes(mutate.raw(rng, other.read_bytes()))
        with closing(DiskTier(used, 1 << 20, Shares(1, 0))) as disk:
            for read, (parent, key) in enumerate(itertools.pairwise(keys)):
                if not disk.read(Entry(key, parent, 32), payload := memoryview(bytearray(32))):
                    return read
                assert payload == key
        return 3

    assert fuzz(case, 200) >= {0, 1, 2}
