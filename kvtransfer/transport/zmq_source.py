"""The source's end of `zmq`: gather each requested chunk and send it.

It keeps nothing between chunks. Readers set the pace, and ZMQ takes their requests in turn.
"""

import logging
import socket as sockets
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import zmq
from google.protobuf.message import DecodeError
from torch import Tensor

from kvtransfer.errors import (
    ConfigError,
    CorruptDataError,
    InvalidRequestError,
    KVTransferError,
    PeerUnavailableError,
)
from kvtransfer.plan import Runs, Selection
from kvtransfer.rpc.codec import ints_from_bytes
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.base import Authorize, Transport
from kvtransfer.transport.sink import pack
from kvtransfer.transport.zmq_wire import (
    CHUNK_BYTES,
    MAX_CHUNK_BYTES,
    checksum,
    open_socket,
    staging,
)

_STAGING_BYTES = 96 << 20

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Slot:
    """A staging buffer, which ZMQ owns until `sent` is done."""

    buffer: Tensor
    sent: zmq.MessageTracker | None = None

    @property
    def free(self) -> bool:
        return self.sent is None or self.sent.done


class ZmqSource:
    def __init__(self, transport: Transport, listen: Address, authorize: Authorize) -> None:
        self._cache, self._kernel, self._authorize = transport.cache, transport.kernel, authorize
        self._slots: list[_Slot] = []
        self._context: zmq.Context[Any] = zmq.Context()
        self._socket = open_socket(self._context, zmq.ROUTER, listen.host)
        self._socket.sndhwm = 0  # At its mark a ROUTER drops. The slots are our bound.
        self._socket.rcvhwm = 8
        # Heartbeats drop a frozen reader, and so free the slots that wait for it.
        self._socket.heartbeat_ivl = max(int(transport.peer_timeout * 250), 1)
        self._socket.heartbeat_timeout = max(int(transport.peer_timeout * 750), 1)
        try:
            host = listen.host if ":" in listen.host else sockets.gethostbyname(listen.host)
            self._socket.bind(f"tcp://{Address(host, listen.port)}")
        except (OSError, zmq.ZMQError) as error:
            self._context.destroy()
            raise ConfigError(
                f"cannot listen on {listen} for data: {error.strerror}; choose another data port"
            ) from error
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="kvtransfer-zmq", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with suppress(zmq.ContextTerminated), self._socket:
            while True:
                frames = self._socket.recv_multipart()
                self._answer(frames[0], frames[-1])

    def _answer(self, reader: bytes, data: bytes) -> None:
        reply, request = pb.ChunkReply(), pb.ChunkRequest()
        try:
            request.ParseFromString(data)
            reply.id = request.id
            slot, size = self._gather(request)
        except Exception as error:  # Whatever one request does, the others are still served.
            if isinstance(error, DecodeError):
                error = CorruptDataError("a request for a chunk was damaged on its way")
            elif not isinstance(error, KVTransferError):
                log.exception("could not gather a chunk")
            reply.reason, reply.message = getattr(error, "reason", "transfer"), str(error)
            self._socket.send_multipart([reader, reply.SerializeToString(), b""])
            return
        chunk = slot.buffer.numpy().data[:size]
        reply.checksum = checksum(data, chunk)
        frames: list[Any] = [reader, reply.SerializeToString(), chunk]
        slot.sent = self._socket.send_multipart(frames, copy=False, track=True)

    def _gather(self, request: pb.ChunkRequest) -> tuple[_Slot, int]:
        tables, filled = self._authorize(request.lease, request.pull)
        planes = ints_from_bytes(request.planes).tolist()
        heads = range(request.head_start, request.head_stop)
        selection = Selection.of(self._cache.layout, planes, heads)
        runs = Runs(ints_from_bytes(request.starts), ints_from_bytes(request.counts))
        selection.check(runs, filled.at(int(selection.layers.max())))
        size = len(selection) * runs.rows * selection.row.nbytes
        if size > MAX_CHUNK_BYTES:
            raise InvalidRequestError(f"a chunk of {size:,} bytes is over {MAX_CHUNK_BYTES:,}")
        slot = self._slot(max(size, CHUNK_BYTES))
        source = selection.locate(runs, self._cache.addresses, tables)
        self._kernel.run([pack(selection, runs, source, slot.buffer.data_ptr())])
        return slot, size

    def _slot(self, size: int) -> _Slot:
        """The first free slot, which is the likeliest to be in the processor's cache still."""
        while True:
            for slot in self._slots:
                if slot.free and len(slot.buffer) >= size:
                    return slot
            self._slots = [slot for slot in self._slots if not slot.free]
            if size + sum(len(slot.buffer) for slot in self._slots) <= _STAGING_BYTES:
                self._slots.append(_Slot(staging(size, self._cache.device)))
            elif self._closing.wait(0.001):
                raise PeerUnavailableError("the source is closing")

    def close(self) -> None:
        self._closing.set()
        self._context.term()
        self._thread.join()
