"""Between any hosts: the source packs chunks and sends them, and the reader scatters them.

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
from kvtransfer.plan import Move
from kvtransfer.transport.base import Link, SourceInfo, Transport, TransportContext
from kvtransfer.transport.chunks.client import ChunkLink
from kvtransfer.transport.chunks.server import Chunk, ChunkSender, ChunkServer
from kvtransfer.transport.chunks.wire import Claim
from kvtransfer.transport.sink import Sink, staging

_CHUNK_BYTES = 4 << 20
_STAGING_BYTES = 64 << 20


class ZmqTransport(Transport):
    name = "zmq"

    def prepare(self, named: bool) -> None:
        # ZMQ allocates each message, and glibc would hand each back to the kernel, whose page
        # faults cost more than the network. It keeps up to twice the largest block ever freed.
        np.empty(30 << 20, np.uint8)

    def serve(self, chunks: ChunkServer) -> bytes:
        chunks.senders[self.name] = ZmqSender(self.context)
        return b""

    def connect(self, remote: SourceInfo, endpoint: bytes, named: bool) -> Link:
        chunks = remote.chunks(self.context, self.name)
        return Link(partial(_read, chunks), chunks.close, chunks.ping)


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

    def __init__(self, context: TransportContext) -> None:
        self._context = context
        self._buffers: list[_SendBuffer] = []

    def deliver(self, chunk: Chunk) -> zmq.Frame:
        slot = self._free_buffer(max(chunk.nbytes, _CHUNK_BYTES))
        self._context.kernel.run([chunk.into(slot.buffer.data_ptr())])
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
        self._buffers.append(_SendBuffer(staging(size, self._context.cache.device)))
        return self._buffers[-1]


def _read(link: ChunkLink, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
    """Ask for the chunks, and scatter each as it arrives."""

    def land(chunk: Move, payload: memoryview) -> None:
        if len(payload) != chunk.nbytes:
            raise CorruptDataError(f"a chunk has {len(payload)} bytes, not {chunk.nbytes}")
        address = np.frombuffer(payload, np.uint8).ctypes.data
        if sink.cache.device.type == "cuda":
            pinned = staging(len(payload), sink.cache.device)
            address = ctypes.memmove(pinned.data_ptr(), address, len(payload))
        sink.unpack(chunk, address)

    chunks = (chunk for move in moves for chunk in move.chunks(_CHUNK_BYTES))
    link.fetch(chunks, claim, sink.check, land)
