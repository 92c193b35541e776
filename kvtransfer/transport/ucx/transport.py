"""Between hosts with RDMA: one-sided reads, which cost the source nothing.

Each descriptor has a price, so only large fragments are read where they lie. The source packs
small ones into a staging slot, which is read whole and scattered.
"""

import logging
import threading
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from kvtransfer.errors import CorruptDataError, PeerUnavailableError, TransportUnavailableError
from kvtransfer.layout import Ints
from kvtransfer.plan import Copy, Joiner, Move, batches
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.base import Link, SourceInfo, Transport, TransportContext
from kvtransfer.transport.chunks.client import ChunkLink
from kvtransfer.transport.chunks.credit import Credit
from kvtransfer.transport.chunks.server import ChunkServer
from kvtransfer.transport.chunks.wire import Claim
from kvtransfer.transport.sink import Sink
from kvtransfer.transport.ucx import rdma
from kvtransfer.transport.ucx.nixl import HOST, Agent, Regions
from kvtransfer.transport.ucx.staging import SLOT_BYTES, SLOTS, StagingSender

DIRECT_BYTES = 16 << 10
"""Fragments of this mean size are read directly. docs/performance.md has the measurement."""
_STEP_BYTES = 128 << 20
"""The most bytes posted at once, and so the most that a cancelled pull has to drain."""
_GPU_STEP_BYTES = 512 << 20
"""The same into a GPU, unless over TCP. Between two steps the link waits for Python."""
_LANDINGS = 8
_PROBE_BYTES = 256 << 10

log = logging.getLogger(__name__)


class _Resources:
    """A NIXL agent, and the staging memory that it has registered along with the pool."""

    def __init__(self, context: TransportContext) -> None:
        cache = context.cache
        # It holds the slots that readers read, the buffers for our packed reads, and the probe's.
        size = (SLOTS + _LANDINGS) * SLOT_BYTES + _PROBE_BYTES
        self.staging = staging = torch.zeros(size, dtype=torch.uint8, device=cache.device)
        self.landings = [staging.data_ptr() + (SLOTS + i) * SLOT_BYTES for i in range(_LANDINGS)]
        self.tensors, self.credit = cache.addresses, Credit(_LANDINGS, context.peer_timeout)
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

    def serve(self, chunks: ChunkServer) -> bytes:
        assert self._started
        slots = self._started.staging.data_ptr()
        chunks.senders[self.name] = StagingSender(self.context.kernel, slots, chunks.authorize)
        return pb.UcxEndpoint(
            metadata=self._started.agent.metadata,
            device=self._started.device,
            tensors=self.context.cache.addresses.tolist(),
            slots=slots,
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
        chunks = remote.chunks(self.context, self.name)
        reader = None
        try:
            reader = _UcxReader(self._started, source, chunks, self.context.peer_timeout)
            reader.probe(remote.layout.extent(0, remote.blocks))
        except PeerUnavailableError as error:
            if reader is not None:
                reader.close()
            raise TransportUnavailableError(f"{error}; check --ucx-devices on both sides") from None
        # UCX falls back to TCP without a word, so look where the probe's bytes came in.
        received = rdma.tcp_received(unless_from=self.context.chunks.ports)
        if sum(received[inode] for inode in received.keys() - before) >= _PROBE_BYTES:
            reader.notice = (
                "UCX chose TCP, not RDMA; check that both hosts have an active RDMA device on one "
                "fabric, that --ucx-devices names it, and that NIXL's libibverbs has its provider"
            )
            if not named:
                reader.close()
                raise TransportUnavailableError(reader.notice)
            log.warning("reading %s: %s", remote.address, reader.notice)
        return Link(reader.read, reader.close, chunks.ping, notice=reader.notice)

    def close(self) -> None:
        if self._started is not None:
            self._started.agent.close()


def _expects_rdma(devices: str) -> bool:
    listed = devices.split(",")
    return devices == "all" or devices[0] == "^" or any(at in listed for at in rdma.active_ports())


class _UcxReader:
    def __init__(
        self, ours: _Resources, source: pb.UcxEndpoint, chunks: ChunkLink, timeout: float
    ) -> None:
        self._ours, self._source, self._chunks, self._timeout = ours, source, chunks, timeout
        self.notice = ""
        self._joiner = Joiner(np.array(source.tensors, np.int64), ours.tensors)
        self._peer = ours.agent.add_peer(source.metadata)
        self._landings = Credit(_LANDINGS // 2, timeout)  # A frozen peer must not hold them all.

    def probe(self, pool_bytes: int) -> None:
        """Test the link on the pool, if large enough, as UCX may reach it unlike the staging.

        It may give up on a read in flight, since nothing ever uses what that writes to.
        """
        source = self._source.tensors[0] if pool_bytes >= _PROBE_BYTES else self._source.slots
        target = self._ours.staging.data_ptr() + len(self._ours.staging) - _PROBE_BYTES
        self._read(*np.array([[source], [target], [_PROBE_BYTES]]), sink=None)

    def read(self, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
        direct, packed = self._choose_reads(moves, claim, sink)
        packed += [move for move in moves if move.converts]
        slow = self.notice or self._ours.device == HOST
        for batch in batches(direct, _STEP_BYTES if slow else _GPU_STEP_BYTES):
            fragments = np.concatenate([copy.fragments() for copy in batch], axis=1)
            sink.check()
            with sink.writing():
                self._read(*fragments, sink=sink)
        if packed:
            chunks = (chunk for move in packed for chunk in move.chunks(SLOT_BYTES))
            self._chunks.fetch(chunks, claim, sink.check, partial(self._land, sink))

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

    def _land(self, sink: Sink, chunk: Move, payload: memoryview) -> None:
        slot = int.from_bytes(payload, "little")
        if slot >= SLOTS or chunk.nbytes > SLOT_BYTES:
            raise CorruptDataError(f"the source has no staging slot {slot} for that chunk")
        with self._landings.held(sink.check), self._ours.credit.held(sink.check):
            landing, start = self._ours.landings.pop(), self._source.slots + slot * SLOT_BYTES
            try:
                self._read(*np.array([[start], [landing], [chunk.nbytes]]), sink=sink)
                sink.unpack(chunk, landing)
            finally:
                self._ours.landings.append(landing)

    def _read(self, src: Ints, dst: Ints, sizes: Ints, *, sink: Sink | None) -> None:
        """Read and wait. A pull that fails meanwhile is told at once, but the wait goes on."""
        deadline, failed = time.monotonic() + self._timeout, False

        def waiting() -> None:
            nonlocal failed
            try:
                if time.monotonic() > deadline:
                    raise PeerUnavailableError(
                        f"a UCX read of {self._chunks.address} did not end in time"
                    )
                if sink is not None and not failed:
                    sink.check()
            except Exception as error:
                if sink is None:
                    raise
                failed = True
                sink.fail(error)

        theirs = Regions(self._source.device, src, sizes)
        ours = Regions(self._ours.device, dst, sizes)
        try:
            self._ours.agent.read(self._peer, theirs, ours, waiting)
        except PeerUnavailableError as error:
            raise PeerUnavailableError(f"{self._chunks.address} is unavailable: {error}") from None

    def close(self) -> None:
        self._chunks.close()
        self._ours.agent.remove_peer(self._peer)


def _reads_directly(moves: Sequence[Move], copies: Sequence[Copy]) -> bool:
    """Whether the fragments are large enough to beat packing, or a row is too large to pack."""
    size, fragments = sum(c.nbytes for c in copies), sum(c.fragment_count for c in copies)
    return size >= DIRECT_BYTES * fragments or all(m.src.row.nbytes > SLOT_BYTES for m in moves)
