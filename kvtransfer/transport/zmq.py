"""Between any hosts: the source packs chunks, and the reader scatters them.

A frame for each page would be several times slower than packing. The reader keeps a few requests
ahead, so that gathering, sending and scattering overlap in a bounded amount of memory.
"""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import zmq
from google.protobuf.message import DecodeError
from torch import Tensor

from kvtransfer.cache import PagedCache
from kvtransfer.errors import CorruptDataError, PeerUnavailableError, from_reason
from kvtransfer.kernels import Kernel
from kvtransfer.plan import Move
from kvtransfer.rpc.codec import ints_to_bytes
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.base import Authorize, Claim, Link, Remote, Transport
from kvtransfer.transport.sink import Sink
from kvtransfer.transport.zmq_source import ZmqSource
from kvtransfer.transport.zmq_wire import CHUNK_BYTES, checksum, open_socket, staging

_CREDIT_BYTES = 4 * CHUNK_BYTES
"""How far one read asks ahead."""
_READS, _READS_PER_LINK = 12, 3
"""Reads at once. The second bound keeps one silent peer from holding up reads from the others."""
_POLL_SECONDS = 0.05


class ZmqTransport(Transport):
    name = "zmq"

    def __init__(self, cache: PagedCache, kernel: Kernel, peer_timeout: float) -> None:
        super().__init__(cache, kernel, peer_timeout)
        self.context: zmq.Context[Any] = zmq.Context()
        self.reads = threading.Semaphore(_READS)
        self._source: ZmqSource | None = None

    def serve(self, listen: Address, authorize: Authorize) -> bytes:
        self._source = ZmqSource(self, listen, authorize)
        return pb.ZmqEndpoint(port=self._source.port).SerializeToString()

    def connect(self, remote: Remote, endpoint: bytes) -> Link:
        port = pb.ZmqEndpoint.FromString(endpoint).port
        return _ZmqLink(self, Address(remote.address.host, port))

    def close(self) -> None:
        if self._source is not None:
            self._source.close()
        self.context.destroy()


@dataclass
class _Lane:
    """A connection, which one read uses at a time."""

    socket: "zmq.Socket[bytes]"
    requests: int = 0


class _ZmqLink(Link):
    def __init__(self, transport: ZmqTransport, address: Address) -> None:
        self._transport, self._address = transport, address
        self._reads = threading.Semaphore(_READS_PER_LINK)
        self._idle: list[_Lane] = []
        self._lock = threading.Lock()

    def read(self, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
        asked, credit = deque[tuple[Move, int, bytes]](), _CREDIT_BYTES
        with _turn(self._reads, sink), _turn(self._transport.reads, sink), self._lane() as lane:
            for chunk in (chunk for move in moves for chunk in move.chunks(CHUNK_BYTES)):
                while asked and chunk.nbytes > credit:
                    credit += self._land(lane, sink, *asked.popleft())
                lane.requests += 1
                request = _request(lane.requests, chunk, claim)
                lane.socket.send(request)
                asked.append((chunk, lane.requests, request))
                credit -= chunk.nbytes
            while asked:
                self._land(lane, sink, *asked.popleft())

    def _land(self, lane: _Lane, sink: Sink, chunk: Move, number: int, request: bytes) -> int:
        deadline = time.monotonic() + self._transport.peer_timeout
        while not lane.socket.poll(int(_POLL_SECONDS * 1000)):
            sink.check()
            if time.monotonic() > deadline:
                raise PeerUnavailableError(f"the data port {self._address} did not answer in time")
        frames = lane.socket.recv_multipart(copy=False)
        data = np.frombuffer(frames[-1].buffer, np.uint8)
        try:
            reply = pb.ChunkReply.FromString(frames[0].bytes)
        except DecodeError:
            reply = pb.ChunkReply()
        if reply.reason:
            raise from_reason(reply.reason, reply.message)
        if (reply.id, len(data), reply.checksum) != (number, chunk.nbytes, checksum(request, data)):
            raise CorruptDataError(f"a chunk from {self._address} failed its checksum")
        address = data.ctypes.data
        if sink.cache.device.type == "cuda":
            pinned: Tensor = staging(len(data), sink.cache.device)  # torch reuses these.
            address = ctypes.memmove(pinned.data_ptr(), address, len(data))
        sink.unpack(chunk, address)
        return chunk.nbytes

    @contextmanager
    def _lane(self) -> Iterator[_Lane]:
        with self._lock:
            lane = self._idle.pop() if self._idle else self._connect()
        try:
            yield lane
        except BaseException:
            lane.socket.close()  # Replies are still on their way, and must reach no other read.
            raise
        with self._lock:
            self._idle.append(lane)

    def _connect(self) -> _Lane:
        socket = open_socket(self._transport.context, zmq.DEALER, self._address.host)
        socket.sndhwm = 0  # Credit is the bound, and a send must never block.
        socket.connect(f"tcp://{self._address}")
        return _Lane(socket)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().socket.close()


@contextmanager
def _turn(reads: threading.Semaphore, sink: Sink) -> Iterator[None]:
    while not reads.acquire(timeout=_POLL_SECONDS):
        sink.check()
    try:
        yield
    finally:
        reads.release()


def _request(number: int, chunk: Move, claim: Claim) -> bytes:
    return pb.ChunkRequest(
        id=number,
        lease=claim.lease,
        pull=claim.pull,
        planes=ints_to_bytes(chunk.src.planes),
        head_start=chunk.src.heads.start,
        head_stop=chunk.src.heads.stop,
        starts=ints_to_bytes(chunk.runs.starts),
        counts=ints_to_bytes(chunk.runs.counts),
    ).SerializeToString()
