"""No input from a peer makes a kernel touch memory outside a pool, or outside its own lease."""

from array import array
from copy import copy as duplicate
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvtransfer import Connector, KVLayout, PagedCache, Part
from kvtransfer.connector.reader.connections import SourceChannel
from kvtransfer.connector.reader.leases import MappedLeases
from kvtransfer.errors import TransportUnavailableError
from kvtransfer.kernels import Kernel
from kvtransfer.native import leases, status, wire
from kvtransfer.rpc.codec import ints_to_bytes
from kvtransfer.rpc.v1 import connector_pb2, transport_pb2
from kvtransfer.transport import Sink, local
from kvtransfer.transport.table import pack_reader
from tests.cells import gqa
from tests.fuzz import mutate
from tests.stranger import Stranger, described

TOKENS, POOL = 20, 9
LAYOUTS = {
    "gqa": KVLayout.from_parts("m", gqa(), block_size=8, order="hnd", transpose_k=True),
    "window": KVLayout.from_parts("m", gqa(window=6), block_size=8),
    "state": KVLayout.from_parts("m", [Part(0, "ssm", 2, 8, "float32", state=True)]),
    "compressed": KVLayout.from_parts(
        "m", [Part(0, "k", 2, 8, "float32", compression=4)], block_size=8
    ),
}
TABLE = [7, 2, 4]


def blocks_of(cache, table):
    """The spans of memory that those blocks take."""
    return [
        (tensor[block].data_ptr(), tensor[block].data_ptr() + tensor[block].nbytes)
        for tensor in cache.tensors
        for block in table
    ]


def spans(copy, end):
    """The first and last address of each run, by Python's own integers, which never wrap."""
    heads, channels, size = copy.row
    for plane in end.planes.tolist():
        for run, count in zip(end.runs.tolist(), copy.counts.tolist(), strict=True):
            reach = (count - 1) * end.token_stride + (heads - 1) * end.head_stride
            assert count > 0 and min(end.token_stride, end.head_stride, end.channel_stride) >= 0
            yield plane + run, plane + run + reach + (channels - 1) * end.channel_stride + size


@pytest.fixture
def fence(monkeypatch):
    """What a kernel may read and write. Staging buffers are sized by the copy itself."""
    allowed = SimpleNamespace(src=[], dst=[], on=False)

    def checked(run):
        def check(runner, copies, pid=0):
            for copy in copies if allowed.on else ():
                # Linux checks the addresses in another process's private memory.
                for end, regions in ((copy.src, allowed.src), (copy.dst, allowed.dst))[bool(pid) :]:
                    for first, last in () if end.staging else spans(copy, end):
                        assert any(a <= first and last <= b for a, b in regions), "out of bounds"
            return run(runner, copies, pid)

        return check

    monkeypatch.setattr(Kernel, "run", checked(Kernel.run))
    monkeypatch.setattr(Sink, "copy", checked(Sink.copy))
    return allowed


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_reader_that_asks_for_any_tile(fuzz, opened, name):
    """Only the filled rows of its lease hold the byte 1, so a reply may have no other."""
    cache = PagedCache.allocate(LAYOUTS[name], POOL)
    group = cache.layout.groups[0]
    for tensor in cache.tensors:
        tensor.fill_(2)
    for plane, row in product(cache.layout.planes, range(group.rows(TOKENS - 2))):
        kind = {2: torch.int16, 4: torch.int32}[plane.itemsize]
        ones = int.from_bytes(b"\1" * plane.itemsize)
        cache.view(*plane.key).view(kind)[
            TABLE[row // group.block_size], row % group.block_size
        ] = ones
    source = opened(Connector(cache, listen="127.0.0.1:0", lease_ttl=600))
    ticket, port = (
        source.offer(range(TOKENS), TABLE, filled=TOKENS - 2).ticket,
        described(source).data,
    )
    length, binding = 1 + group.blocks(TOKENS), ("m", ticket.prompt_digest)
    reader = pack_reader(ticket.sources[0].lease, b"pull", 0, 1, binding, length)
    socket = opened(Stranger(port.port, port.key)).socket

    def ask(body):
        socket.send(mutate.sealed(body))
        assert socket.poll(60_000)
        return int.from_bytes((reply := socket.recv())[24:32], "little", signed=True), reply[64:]

    def case(rng):
        arrays = [0, 0, 1] if group.state else [0, 14, 16, 2, 2]
        arrays = [0, 1, 2, 1, 2] if group.compression > 1 else arrays
        numbers = [
            1,
            rng.choice([wire.PACK, wire.PACK, wire.SUM, wire.STAGE, wire.UNSTAGE]),
            0,
            0,
            2,
            1,
            len(arrays) // 2,
            *arrays,
        ]
        for _ in range(rng.randrange(3)):
            at = rng.randrange(2, len(numbers))
            numbers[at] = rng.choice([numbers[at] + rng.randint(-9, 9), -1, 1 << rng.randrange(63)])
        body = array("q", numbers[:7]).tobytes() + reader + array("q", numbers[7:]).tobytes()
        result, kv = ask(body[:16] + mutate.raw(rng, body[16:]) if rng.random() < 0.2 else body)
        assert set(kv) <= {1}
        status.check(result, "the source")
        return "packed" if kv else "summed"

    assert ask(array("q", [1, leases.CLAIM, *[0] * 5]).tobytes() + reader)[0] == TOKENS - 2
    assert fuzz(case, 1000) >= {"packed", "summed", "transfer", "lease_lost"}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_reader_that_asks_for_any_chunk(fuzz, fence, opened, name):
    layout = LAYOUTS[name]
    source = opened(
        Connector(PagedCache.allocate(layout, POOL), listen="127.0.0.1:0", lease_ttl=600)
    )
    port, offer = source._transports._port.chunks, source.offer(range(TOKENS), TABLE)
    reader = offer.ticket.sources[0].reader(b"pull")
    claim = {"readers": 1, "model": "m", "prompt_digest": offer.ticket.prompt_digest}
    source._lease_service.Claim(connector_pb2.ClaimRequest(reader=reader, **claim), None)
    state, short = layout.groups[0].state, layout.groups[0].compression > 1
    valid = transport_pb2.ChunkRequest(
        id=1,
        lease=reader.lease,
        pull=reader.pull,
        planes=ints_to_bytes(np.array([0])),
        head_stop=2,
        starts=ints_to_bytes(np.array([0] if state else [4, 8] if short else [14, 16])),
        counts=ints_to_bytes(np.array([1] if state else [1, 2] if short else [2, 4])),
    )
    fence.src, fence.on = blocks_of(source.cache, TABLE[:1] if state else TABLE), True
    sent, asker = [], duplicate(port)
    asker._socket = SimpleNamespace(send_multipart=lambda frames: sent.append(frames[1]))

    def case(rng):
        valid.transport = rng.choice(["zmq", "checksums", "sums"])
        valid.ClearField("encoding")
        if rng.random() < 0.3:
            channels = layout.planes[0].channels
            valid.encoding.CopyFrom(
                transport_pb2.Encoding(dtype="fp8", channels=channels, scales=[1])
            )
        asker._answer(b"connection", mutate.wire(rng, valid))
        reply = transport_pb2.ChunkReply.FromString(sent.pop()) if sent else None
        return reply and (reply.reason or "packed")

    assert fuzz(case, 1000) >= {"packed", "invalid_request", "lease_lost"}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_source_that_says_anything(fuzz, fence, opened, monkeypatch, name):
    """Over `local`, where the reader's kernel goes by the source's word for every address."""
    source = opened(Connector(PagedCache.allocate(LAYOUTS[name], POOL), listen="127.0.0.1:0"))
    reader = opened(Connector(PagedCache.allocate(LAYOUTS[name], POOL), transport="local"))
    lies, map_remote = SimpleNamespace(), local.memfd.map_remote

    def mapped(*where):
        memory = map_remote(*where)
        start = np.frombuffer(memory, np.uint8).ctypes.data
        fence.src.append((start, start + len(memory)))
        return memory

    async def claim(table, share):
        """Its table in shared memory may hold anything too."""
        lease = source._lease_service._table._live[share.source.lease]
        if "Claim" in lies.methods:
            words, rng = source._lease_service._shared.words, lies.rng
            entry = lease.room[1].start + 8 * rng.randrange(4)
            at = rng.choice(
                [
                    entry,
                    entry,
                    lease.slot + rng.choice([leases.SHARES, leases.TABLES, leases.LENGTH]),
                ]
            )
            words[at // 8] = rng.choice([rng.randint(-3, 2 * POOL), 1 << rng.randrange(63)])
        await real_claim(table, share)

    def call(peer, method, request):
        reply = getattr(source._lease_service, method)(request, None)
        if method not in lies.methods:
            return reply
        kind = type(reply)
        if method == "Connect":
            endpoint = transport_pb2.LocalEndpoint.FromString(reply.endpoint)
            endpoint.pid, pid = 0, endpoint.pid  # No other process is to be looked at.
            changed = mutate.message(lies.rng, endpoint)
            changed.pid = pid
            return kind(endpoint=changed.SerializeToString() + lies.rng.choice([b"", b"", b"\xff"]))
        if method == "Describe" and lies.rng.random() < 0.7:
            changed = kind.FromString(reply.SerializeToString())
            changed.layout.CopyFrom(mutate.message(lies.rng, reply.layout))
            return changed
        return mutate.message(lies.rng, reply)

    async def forget():
        reader._pull_manager._connections.sweep(everyone=True)

    def case(rng):
        lies.rng, lies.methods = (
            rng,
            rng.sample(["Describe", "Connect", "Claim"], rng.choice([1, 2])),
        )
        reader._loop.run(forget())
        local._served.clear()
        local._served.update(rng.choice([served, {}]))
        fence.src = [
            (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
            for tensor in source.cache.tensors
        ]
        offer = source.offer(range(TOKENS), TABLE)
        try:
            return reader.pull(offer.ticket, range(TOKENS), TABLE).result(60).transport
        finally:
            offer.revoke()

    served, real_claim = dict(local._served), MappedLeases.claim
    monkeypatch.setattr(MappedLeases, "claim", claim)
    monkeypatch.setattr(local, "_served", {})
    monkeypatch.setattr(local.memfd, "map_remote", mapped)
    monkeypatch.setattr(SourceChannel, "call", call)
    fence.dst, fence.on = blocks_of(reader.cache, TABLE), True
    assert fuzz(case, 150) >= {"local", "transport_unavailable", "corrupt_data"}


def overstating(method, reply):
    """A larger pool, so that a table could reach into the part that does not exist."""
    if method == "Describe":
        reply.blocks += 1000


def overstating_a_group(method, reply):
    if method == "Describe":
        reply.pools.append(reply.blocks + 1000)


def garbling(method, reply):
    if method == "Connect":
        reply.endpoint += b"\xff"


@pytest.mark.parametrize("lie", [overstating, overstating_a_group, garbling])
def test_a_source_whose_pool_cannot_be_as_it_says_is_not_mapped(fence, opened, monkeypatch, lie):
    source = opened(Connector(PagedCache.allocate(LAYOUTS["gqa"], POOL), listen="127.0.0.1:0"))
    reader = opened(Connector(PagedCache.allocate(LAYOUTS["gqa"], POOL), transport="local"))
    call, fence.on = SourceChannel.call, True

    def lying(peer, method, *rest, **named):
        lie(method, reply := call(peer, method, *rest, **named))
        return reply

    monkeypatch.setattr(SourceChannel, "call", lying)
    with pytest.raises(TransportUnavailableError, match="over local"):
        reader.pull(source.offer(range(TOKENS), TABLE).ticket, range(TOKENS), TABLE).result(60)
