"""Whatever the bytes, a parser gives what was written, or a typed error."""

import itertools
import shutil
import socket
from contextlib import closing
from types import SimpleNamespace

import zmq

from kvtransfer import Connector, KVLayout, PagedCache, Ticket, Trust
from kvtransfer.rpc import shortcut
from kvtransfer.rpc.codec import layout_from_proto, layout_to_proto
from kvtransfer.rpc.server import Service
from kvtransfer.rpc.ticket import Source
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import connector_pb2, transport_pb2
from kvtransfer.store.disk import DiskTier
from kvtransfer.store.pools import EntryPools
from kvtransfer.store.tier import ROOT
from kvtransfer.transport.chunks.client import ChunkClient, ChunkLink, _DataSocket
from kvtransfer.transport.chunks.wire import checksum
from tests.cells import gqa, random_parts, random_ranks
from tests.fuzz import mutate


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
        assert cache.layout.extent(0, cache.blocks) <= len(pools.bytes)
        return SimpleNamespace(leases=0, close=lambda: None)

    def case(rng):
        with pools.use(mutate.wire(rng, some_layout(rng))):
            return "opened"

    pools = EntryPools(1 << 20, open_connector)
    pools._free_number = lambda: pools._pools.clear() or 0
    assert fuzz(case, 300) >= {"opened", "layout", "invalid_request"}


def test_replies_from_a_data_port(fuzz, opened):
    request, payload = b"request", bytes(range(64))
    reply = transport_pb2.ChunkReply(id=1, checksum=checksum(request, payload))
    client = opened(closing(ChunkClient(peer_timeout=1)))
    link = ChunkLink(client, "127.0.0.1", transport_pb2.DataPort(port=1), "zmq")

    def case(rng):
        frames = [reply.SerializeToString(), payload]
        at = rng.randrange(2)
        frames[at] = mutate.raw(rng, payload) if at else mutate.wire(rng, reply)
        frames = rng.choice([frames, frames, frames[:1], frames[1:], frames * 2])
        wire = SimpleNamespace(poll=bool, recv_multipart=lambda copy: [*map(zmq.Frame, frames)])
        assert link._receive(_DataSocket(wire), request, lambda: None) == payload
        return "landed"

    assert fuzz(case, 2000) == {"landed", "corrupt_data"}


def test_calls_over_the_shortcut(fuzz, opened):
    cache = PagedCache.allocate(KVLayout.from_parts("m", gqa()), 4)
    source = opened(Connector(cache, listen="127.0.0.1:0", lease_ttl=600))
    lease_service, service = (
        source._lease_service,
        connector_pb2.DESCRIPTOR.services_by_name["Connector"],
    )
    server = opened(closing(shortcut.ShortcutServer(Service(service, lease_service))))

    def case(rng):
        offer = source.offer(range(40), [3, 1, 2])
        reader = offer.ticket.sources[0].reader(b"pull")
        claim = {"readers": 1, "model": "m", "prompt_digest": offer.ticket.prompt_digest}
        calls = {"Claim": connector_pb2.ClaimRequest(reader=reader, **claim), "Confirm": reader}
        calls |= {"Renew": connector_pb2.RenewRequest(reader=reader), "Release": reader}
        answered = 0
        for method in ["Claim", *rng.choices(list(calls), k=2)]:
            call = transport_pb2.ShortcutCall(key=server.endpoint.key, method=method)
            call.request = mutate.wire(rng, calls[method])
            data = call.SerializeToString()
            data = len(data).to_bytes(4, "little") + data
            ours, theirs = socket.socketpair()
            with ours:
                ours.sendall(mutate.raw(rng, data) if rng.random() < 0.2 else data)
                ours.shutdown(socket.SHUT_WR)
                server._serve(theirs)
                answered += bool(ours.recv(1 << 16))
        offer.revoke()
        assert source.leases == 0
        return answered

    assert fuzz(case, 300) >= {1, 2, 3}


def test_disk_entries(fuzz, tmp_path):
    keys, clean, used = (
        [ROOT, *(bytes([n]) * 32 for n in (1, 2, 3))],
        tmp_path / "a",
        tmp_path / "b",
    )
    with closing(DiskTier(clean, 1 << 20)) as disk:
        for parent, key in itertools.pairwise(keys):
            assert disk.write(key, parent, memoryview(key))

    def case(rng):
        shutil.rmtree(used, ignore_errors=True)
        shutil.copytree(clean, used)
        for path in rng.sample(sorted(used.glob("entries/*")), rng.choice([1, 1, 2])):
            other = rng.choice(sorted(clean.glob("entries/*"))) if rng.random() < 0.2 else path
            path.write_bytes(mutate.raw(rng, other.read_bytes()))
        with closing(DiskTier(used, 1 << 20)) as disk:
            for read, (parent, key) in enumerate(itertools.pairwise(keys)):
                if not disk.read(key, parent, payload := memoryview(bytearray(32))):
                    return read
                assert payload == key
        return 3

    assert fuzz(case, 200) >= {0, 1, 2}
