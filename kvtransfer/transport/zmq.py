"""Between any hosts: the source packs tiles and sends them over TCP, and the reader scatters them.

A message for each page would be several times slower than packing.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import zmq
from torch import Tensor

from kvtransfer.errors import CorruptDataError, OverloadedError
from kvtransfer.kernels import Kernel
from kvtransfer.native import jobs, wire
from kvtransfer.plan import Move
from kvtransfer.transport.base import Link, SourceInfo, Transport
from kvtransfer.transport.chunks.client import fetch_chunks, fetch_tiles, tiles_of
from kvtransfer.transport.chunks.connection import DataConnection
from kvtransfer.transport.chunks.port import DataPort
from kvtransfer.transport.chunks.server import Chunk, ChunkSender
from kvtransfer.transport.sink import Sink
from kvtransfer.transport.table import Claim

_SMALLEST_TILE, _HOST_TILE = 256 << 10, 1 << 20
"""In host memory a tile should stay in the cache. On a GPU each costs a launch, so it is larger."""
_TILES_PER_THREAD = 4
"""A small read has smaller tiles, so that its packing, sending and scattering still overlap."""
_CHUNK_BYTES = 4 << 20
_STAGING_BYTES = 64 << 20


class ZmqTransport(Transport):
    name = "zmq"

    def serve(self, port: DataPort) -> bytes:
        port.chunks.senders[self.name] = ZmqSender(self.context.kernel)
        return b""

    def connect(self, remote: SourceInfo, endpoint: bytes, named: bool) -> Link:
        remote.port.open()
        return Link(partial(_read, remote.port))


async def _read(port: DataConnection, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
    async def land(chunk: Move, payload: memoryview) -> None:
        if len(payload) != (size := sink.sent(chunk).nbytes(chunk.runs)):
            raise CorruptDataError(f"a chunk has {len(payload)} bytes, not {size}")
        address = np.frombuffer(payload, np.uint8).ctypes.data
        if sink.to.kernel.device.type == "cuda":
            pinned = sink.to.kernel.staging(size)
            address = ctypes.memmove(pinned.data_ptr(), address, size)
        await sink.unpack(chunk, address)

    tiled, chunks = list[Move](), list[Move]()
    for move in moves:
        if move.converts or not port.native or move.src.row.nbytes > wire.CHUNK_BYTES:
            chunks += move.chunks(_CHUNK_BYTES)
        elif move.src.row.nbytes * move.src.group.block_size > wire.CHUNK_BYTES:
            tiled += move.chunks(wire.CHUNK_BYTES)  # A tile never cuts a run.
        else:
            tiled.append(move)
    even = sum(move.nbytes for move in tiled) // (_TILES_PER_THREAD * port.client.threads)
    most = wire.CHUNK_BYTES if sink.to.kernel.device.type == "cuda" else _HOST_TILE
    limit = min(max(even, _SMALLEST_TILE), most)
    await fetch_tiles(port, jobs.FETCH, *tiles_of(tiled, limit, claim, sink), claim, sink)
    await fetch_chunks(port, ZmqTransport.name, chunks, claim, sink, land)


@dataclass(eq=False)
class _SendBuffer:
    """A staging buffer, which ZMQ owns until `sent` is done."""

    buffer: Tensor
    sent: zmq.MessageTracker | None = None

    @property
    def free(self) -> bool:
        return self.sent is None or self.sent.done


class ZmqSender(ChunkSender):
    """Packs a chunk into a reused buffer, which ZMQ sends without a copy."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._buffers: list[_SendBuffer] = []

    def deliver(self, chunk: Chunk) -> zmq.Frame:
        slot = self._free_buffer(max(chunk.nbytes, _CHUNK_BYTES))
        chunk.pack(slot.buffer.data_ptr())
        frame = zmq.Frame(slot.buffer.numpy()[: chunk.nbytes], track=True)
        slot.sent = frame.tracker
        return frame

    def _free_buffer(self, size: int) -> _SendBuffer:
        """Return the first free buffer, which is the likeliest to be in the processor's cache."""
        for slot in self._buffers:
            if slot.free and len(slot.buffer) >= size:
                return slot
        self._buffers = [slot for slot in self._buffers if not slot.free]
        if size + sum(len(slot.buffer) for slot in self._buffers) > _STAGING_BYTES:
            raise OverloadedError("every staging buffer is in use")
        self._buffers.append(_SendBuffer(self._kernel.staging(size)))
        return self._buffers[-1]
