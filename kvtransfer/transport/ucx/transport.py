"""Between hosts with RDMA: one-sided reads, which cost the source nothing.

Each descriptor has a price, so only large fragments are read where they lie. The source packs
small ones into a staging slot, which is read whole and scattered.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from kvtransfer.errors import CorruptDataError, PeerUnavailableError, TransportUnavailableError
from kvtransfer.layout import Ints
from kvtransfer.native import slots, wire
from kvtransfer.plan import Copy, Joiner, Move, batches
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.base import Link, SourceInfo, Transport, TransportContext
from kvtransfer.transport.chunks.client import fetch_chunks, stage
from kvtransfer.transport.chunks.connection import DataConnection
from kvtransfer.transport.chunks.port import DataPort
from kvtransfer.transport.progress import Credit
from kvtransfer.transport.sink import Sink
from kvtransfer.transport.table import Claim
from kvtransfer.transport.ucx import rdma
from kvtransfer.transport.ucx.nixl import HOST, Agent, Regions
from kvtransfer.transport.ucx.staging import CHUNK_BYTES, StagingSender

DIRECT_BYTES = 16 << 10
"""Fragments of this mean size are read directly. docs/performance.md has the measurement."""
FEW_FRAGMENTS = 32
"""So many are read directly, however small, since to have them packed takes a round trip."""
_STEP_BYTES = 128 << 20
"""The most bytes posted at once, and so the most that a cancelled pull has to drain."""
_GPU_STEP_BYTES = 512 << 20
"""The same into a GPU, unless over TCP. Between two steps the link waits for Python."""
_LANDINGS = 4
"""The buffers into which slots are read. A frozen source holds two, as it has two turns."""
_SMALLEST_TILE = 2 << 20
_PROBE_BYTES = 256 << 10

log = logging.getLogger(__name__)


class _Resources:
    """A NIXL agent, and the staging memory that it has registered along with the pool."""

    def __init__(self, context: TransportContext) -> None:
        cache = context.cache
        # It holds the slots that readers read, the buffers for our packed reads, and the probe's.
        size = (slots.COUNT + _LANDINGS) * slots.BYTES + _PROBE_BYTES
        self.staging = staging = torch.zeros(size, dtype=torch.uint8, device=cache.device)
        first = staging.data_ptr() + slots.COUNT * slots.BYTES
        self.landings = [first + index * slots.BYTES for index in range(_LANDINGS)]
        # A silent peer's landing comes back after the timeout, unless its read cannot be recalled.
        self.credit = Credit(context.loop, _LANDINGS, patience=1.2 * context.peer_timeout)
        self.tensors = cache.addresses
        self.device = cache.device.index if cache.device.type == "cuda" else HOST
        if self.device != HOST:
            torch.cuda.synchronize(self.device)  # Or the zeros could land after a first chunk.
        storages = [tensor.untyped_storage() for tensor in (*cache.tensors, staging)]
        starts, sizes = np.array(sorted({(each.data_ptr(), each.nbytes()) for each in storages})).T
        memory = Regions(self.device, starts, sizes)
        self.agent = Agent(context.nixl_backend, context.ucx_devices, memory)


class UcxTransport(Transport):
    name = "ucx"
    cleartext = True

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self._started: _Resources | None = None
        self._starting = threading.Lock()

    def prepare(self, named: bool) -> None:
        devices = self.context.ucx_devices
        if not named and not rdma.active_ports():
            raise TransportUnavailableError(
                "there is no active RDMA device, and zmq is faster than UCX on TCP"
            )
        if not named and self.context.nixl_backend == "UCX" and not _expects_rdma(devices):
            raise TransportUnavailableError(
                f"UCX is limited to {devices}; for RDMA, listen beyond loopback with a token, "
                f"and let --ucx-devices include one of {', '.join(rdma.active_ports())}"
            )
        with self._starting:
            self._started = self._started or _Resources(self.context)

    def serve(self, port: DataPort) -> bytes:
        assert self._started
        staging = self._started.staging.data_ptr()
        sender = StagingSender(staging, port.stage_into(staging), port.table.address)
        port.chunks.senders[self.name] = sender
        return pb.UcxEndpoint(
            metadata=self._started.agent.metadata,
            device=self._started.device,
            tensors=self.context.cache.addresses.tolist(),
            slots=staging,
            backend=self.context.nixl_backend,
        ).SerializeToString()

    def connect(self, remote: SourceInfo, endpoint: bytes, named: bool) -> Link:
        assert self._started
        source, before = pb.UcxEndpoint.FromString(endpoint), rdma.tcp_received(())
        if len(source.tensors) != len(remote.layout.tensors):
            raise TransportUnavailableError("its endpoint does not match its layout")
        if (theirs := source.backend or "UCX") != self.context.nixl_backend:
            raise TransportUnavailableError(
                f"its NIXL back end is {theirs}, and ours is {self.context.nixl_backend}; "
                "give both sides one --nixl-backend"
            )
        reader = None
        try:
            reader = _UcxReader(self._started, source, remote.port)
            self.context.loop.run(reader.probe(remote.extent(0)))
        except PeerUnavailableError as error:
            if reader is not None:
                reader.close()
            raise TransportUnavailableError(f"{error}; check --ucx-devices on both sides") from None
        # UCX falls back to TCP without a word, so look where the probe's bytes came in.
        received = rdma.tcp_received(unless_from=self.context.client.ports)
        if sum(received[inode] for inode in received.keys() - before) >= _PROBE_BYTES:
            reader.notice = (
                "UCX chose TCP, not RDMA; check that both hosts have an active RDMA device on one "
                "fabric, that --ucx-devices names it, and that NIXL's libibverbs has its provider"
            )
            if not named:
                reader.close()
                raise TransportUnavailableError(reader.notice)
            log.warning("reading %s: %s", remote.address, reader.notice)
        try:
            remote.port.open(self.context.peer_timeout / 4)
        except PeerUnavailableError as error:
            log.warning("%s; leases go over gRPC, and small fragments cannot be read", error)
        return Link(reader.read, reader.close, notice=reader.notice)

    def close(self) -> None:
        if self._started is not None:
            self._started.agent.close()


def _expects_rdma(devices: str) -> bool:
    listed = devices.split(",")
    return devices == "all" or devices[0] == "^" or any(at in listed for at in rdma.active_ports())


class _UcxReader:
    def __init__(self, ours: _Resources, source: pb.UcxEndpoint, port: DataConnection) -> None:
        self._ours, self._source, self._port, self._loop = ours, source, port, port.client.loop
        self.notice = ""
        self._joiner = Joiner(np.array(source.tensors, np.int64), ours.tensors)
        self._peer = ours.agent.add_peer(source.metadata)

    async def probe(self, pool_bytes: int) -> None:
        """Test the link on the pool, if large enough, as UCX may reach it unlike the staging.

        It may give up on a read in flight, since nothing ever uses what that writes to.
        """
        source = self._source.tensors[0] if pool_bytes >= _PROBE_BYTES else self._source.slots
        target = self._ours.staging.data_ptr() + len(self._ours.staging) - _PROBE_BYTES
        await self._read(*np.array([[source], [target], [_PROBE_BYTES]]), sink=None)

    async def read(self, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
        direct, packed = self._choose_reads(moves, claim, sink)
        slow = self.notice or self._ours.device == HOST
        for batch in batches(direct, _STEP_BYTES if slow else _GPU_STEP_BYTES):
            fragments = np.concatenate([copy.fragments() for copy in batch], axis=1)
            with sink.pull.writing():
                await self._read(*fragments, sink=sink)
        chunked = [move for move in moves if move.converts]
        if self._port.native and self._port.is_open:
            await self._read_staged(packed, claim, sink)
        else:
            chunked += packed
        chunks = (chunk for move in chunked for chunk in move.chunks(CHUNK_BYTES))
        land = partial(self._land_chunk, sink)
        await fetch_chunks(self._port, UcxTransport.name, chunks, claim, sink, land)

    async def _read_staged(self, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
        """Read through the source's slots, two at a time, so that it packs while we read."""

        async def lane() -> None:
            while tiles:
                tile = tiles.popleft()
                async with self._port.turns:
                    grant = await stage(self._port, tile, claim, sink)
                    await self._land(tile, grant % slots.COUNT * slots.BYTES, sink)
                    self._port.tell(wire.UNSTAGE, claim.reader, grant)

        quarter = sum(move.nbytes for move in moves) // 4
        limit = min(max(quarter, _SMALLEST_TILE), slots.BYTES)
        tiles = deque(tile for move in moves for tile in move.chunks(limit))
        await self._loop.gather([lane() for _ in range(min(len(tiles), 2))], sink.pull.fail)

    def _choose_reads(
        self, moves: Sequence[Move], claim: Claim, sink: Sink
    ) -> tuple[list[Copy], list[Move]]:
        """The copies to read directly, and the moves to have packed. None of them converts."""
        direct, packed = list[Copy](), list[Move]()
        for joined, copies in self._joiner.join(moves, claim.tables, sink.tables):
            if _reads_directly(joined, copies):
                direct += copies
            elif len(joined) == 1:
                packed += joined
            else:  # One move's small fragments must not have the others packed too.
                for move in joined:
                    its_direct, its_packed = self._choose_reads([move], claim, sink)
                    direct, packed = direct + its_direct, packed + its_packed
        return direct, packed

    async def _land_chunk(self, sink: Sink, chunk: Move, payload: memoryview) -> None:
        await self._land(chunk, int.from_bytes(payload, "little") * CHUNK_BYTES, sink)

    async def _land(self, move: Move, offset: int, sink: Sink) -> None:
        """Read a move from that place in the source's staging, and scatter it."""
        size = sink.sent(move).nbytes(move.runs)
        if size > slots.BYTES or offset + size > slots.COUNT * slots.BYTES:
            raise CorruptDataError("the source named a staging slot that it does not have")
        async with self._ours.credit:
            landing, start = self._ours.landings.pop(), self._source.slots + offset
            try:
                await self._read(*np.array([[start], [landing], [size]]), sink=sink)
                await sink.unpack(move, landing)
            finally:
                self._ours.landings.append(landing)

    async def _read(self, src: Ints, dst: Ints, sizes: Ints, *, sink: Sink | None) -> None:
        """Read and wait. A pull whose read is late fails at once, but the wait goes on."""
        await self._loop.leave_caller()  # Without a NIC, the post itself makes the copy.
        deadline, peer = time.monotonic() + self._port.client.peer_timeout, self._port.address

        async def waiting(seconds: float) -> None:
            if time.monotonic() > deadline:
                late = PeerUnavailableError(f"a UCX read of {peer} did not end in time")
                if sink is None:
                    raise late
                sink.pull.fail(self._port.lose(late))
            await self._loop.sleep(seconds)

        theirs = Regions(self._source.device, src, sizes)
        ours = Regions(self._ours.device, dst, sizes)
        try:
            await self._ours.agent.read(self._peer, theirs, ours, waiting)
        except PeerUnavailableError as error:
            raise PeerUnavailableError(f"{peer} is unavailable: {error}") from None

    def close(self) -> None:
        self._ours.agent.remove_peer(self._peer)


def _reads_directly(moves: Sequence[Move], copies: Sequence[Copy]) -> bool:
    """Whether so few or such large fragments beat packing, or a row is too large to pack."""
    size, fragments = sum(c.nbytes for c in copies), sum(c.fragment_count for c in copies)
    is_faster = fragments <= FEW_FRAGMENTS or size >= DIRECT_BYTES * fragments
    return is_faster or all(move.src.row.nbytes > CHUNK_BYTES for move in moves)
