"""No input from a peer makes a kernel touch memory outside a pool, or outside its own lease."""

from copy import copy as duplicate
from types import SimpleNamespace

import numpy as np
import pytest
from kvtransfer.kernels.cpu import CpuKernel

from kvtransfer import Connector, KVLayout, PagedCache, Part
from kvtransfer.connector.reader.connections import SourceConnection
from kvtransfer.errors import PeerUnavailableError, TransportUnavailableError
from kvtransfer.rpc.codec import ints_to_bytes
from kvtransfer.rpc.v1 import connector_pb2, transport_pb2
from kvtransfer.transport.local import transport as local
from tests.cells import gqa
from tests.fuzz import mutate

TOKENS, POOL = 20, 9
LAYOUTS = {
    "gqa": KVLayout.from_parts("m", gqa(), block_size=8, order="hnd", transpose_k=True),
    "window": KVLayout.from_parts("m", gqa(window=6), block_size=8),
    "state": KVLayout.from_parts("m", [Part(0, "ssm", 2, 8, "float32", state=True)]),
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
    allowed, run = SimpleNamespace(src=[], dst=[], on=False), CpuKernel.run

    def checked(kernel, copies):
        for copy in copies if allowed.on else ():
            for end, regions in ((copy.src, allowed.src), (copy.dst, allowed.dst)):
                for first, last in () if end.staging else spans(copy, end):
                    assert any(a <= first and last <= b for a, b in regions), "out of bounds"
        run(kernel, copies)

    monkeypatch.setattr(CpuKernel, "run", checked)
    return allowed


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_reader_that_asks_for_anything(fuzz, fence, opened, name):
    layout = LAYOUTS[name]
    source = opened(
        Connector(PagedCache.allocate(layout, POOL), listen="127.0.0.1:0", lease_ttl=600)
    )
    port, offer = source._transports._chunks, source.offer(range(TOKENS), TABLE)
    reader = offer.ticket.sources[0].reader(b"pull")
    claim = {"readers": 1, "model": "m", "prompt_digest": offer.ticket.prompt_digest}
    source._lease_service.Claim(connector_pb2.ClaimRequest(reader=reader, **claim), None)
    state = layout.groups[0].state
    valid = transport_pb2.ChunkRequest(
        id=1,
        lease=reader.lease,
        pull=reader.pull,
        planes=ints_to_bytes(np.array([0])),
        head_stop=2,
        starts=ints_to_bytes(np.array([0] if state else [14, 16])),
        counts=ints_to_bytes(np.array([1] if state else [2, 4])),
    )
    fence.src, fence.on = blocks_of(source.cache, TABLE[:1] if state else TABLE), True
    sent, asker = [], duplicate(port)
    asker._socket = SimpleNamespace(send_multipart=lambda frames: sent.append(frames[1]))

    def case(rng):
        valid.transport = rng.choice(["zmq", "checksums"])
        asker._answer(b"connection", mutate.wire(rng, valid))
        reply = transport_pb2.ChunkReply.FromString(sent.pop()) if sent else None
        return reply and (reply.reason or "packed")

    assert fuzz(case, 1000) >= {"packed", "invalid_request", "lease_lost"}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_source_that_says_anything(fuzz, fence, opened, monkeypatch, name):
    """Over `local`, where the reader's kernel goes by the source's word for every address."""
    source = opened(Connector(PagedCache.allocate(LAYOUTS[name], POOL), listen="127.0.0.1:0"))
    reader = opened(Connector(PagedCache.allocate(LAYOUTS[name], POOL), transport="local"))
    source._lease_service.description.ClearField("shortcut")
    lies, map_remote = SimpleNamespace(), local.memfd.map_remote
    stage = local.PrivateMemory._stage

    def mapped(*where):
        memory = map_remote(*where)
        start = np.frombuffer(memory, np.uint8).ctypes.data
        fence.src.append((start, start + len(memory)))
        return memory

    def staged(memory, *what):
        """A source may call its pool private, which is then read into a buffer of the reader's."""
        end, buffer = stage(memory, *what), memory._own.buffer
        fence.src.append((buffer.ctypes.data, buffer.ctypes.data + buffer.nbytes))
        return end

    def call(peer, method, request, kind, patient=True):
        if method == "Renew":  # It is never filled further.
            raise PeerUnavailableError("silent")
        reply = getattr(source._lease_service, method)(request, None)
        if method not in lies.methods:
            return reply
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

    def case(rng):
        lies.rng, lies.methods = (
            rng,
            rng.sample(["Describe", "Connect", "Claim"], rng.choice([1, 2])),
        )
        reader._pull_manager._connections.sweep(everyone=True)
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

    served = dict(local._served)
    monkeypatch.setattr(local, "_served", {})
    monkeypatch.setattr(local.memfd, "map_remote", mapped)
    monkeypatch.setattr(local.PrivateMemory, "_stage", staged)
    monkeypatch.setattr(SourceConnection, "call", call)
    fence.dst, fence.on = blocks_of(reader.cache, TABLE), True
    assert fuzz(case, 150) >= {"local", "transport_unavailable", "corrupt_data"}


def overstating(method, reply):
    """A larger pool, and a table that reaches into the part that does not exist."""
    if method == "Describe":
        reply.blocks += 1000
    if method == "Claim":
        reply.tables[0] = ints_to_bytes(np.array([1000, 1001, 1002]))


def garbling(method, reply):
    if method == "Connect":
        reply.endpoint += b"\xff"


@pytest.mark.parametrize("lie", [overstating, garbling])
def test_a_source_whose_pool_cannot_be_as_it_says_is_not_mapped(fence, opened, monkeypatch, lie):
    source = opened(Connector(PagedCache.allocate(LAYOUTS["gqa"], POOL), listen="127.0.0.1:0"))
    reader = opened(Connector(PagedCache.allocate(LAYOUTS["gqa"], POOL), transport="local"))
    call, fence.on = SourceConnection.call, True

    def lying(peer, method, *rest, **named):
        lie(method, reply := call(peer, method, *rest, **named))
        return reply

    monkeypatch.setattr(SourceConnection, "call", lying)
    with pytest.raises(TransportUnavailableError, match="over local"):
        reader.pull(source.offer(range(TOKENS), TABLE).ticket, range(TOKENS), TABLE).result(60)
