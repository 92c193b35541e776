"""The source's data port: check each request for a chunk, and have a transport deliver it.

It keeps nothing between requests and takes its readers in turn, so none waits for another's
whole transfer.
"""

import logging
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import zmq
from google.protobuf.message import DecodeError

from kvtransfer.cache import PagedCache
from kvtransfer.errors import ConfigError, CorruptDataError, InvalidRequestError, KVTransferError
from kvtransfer.kernels import Kernel
from kvtransfer.layout import Ints
from kvtransfer.plan import Copy, End, Runs, Selection, Watermark
from kvtransfer.rpc.codec import ints_from_bytes
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.chunks.wire import (
    MAX_CHUNK_BYTES,
    MAX_REQUEST_BYTES,
    Authenticator,
    checksum,
    open_socket,
)
from kvtransfer.transport.sink import pack

Authorize = Callable[[bytes, bytes], tuple[Sequence[Ints], Watermark]]
"""From a lease id and a pull id to the lease's block tables and its watermark, or an error."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chunk:
    """A request for a chunk that has passed the checks."""

    connection: bytes
    request: pb.ChunkRequest
    selection: Selection
    runs: Runs
    source: End

    @property
    def nbytes(self) -> int:
        return self.selection.nbytes(self.runs)

    def into(self, address: int) -> Copy:
        return pack(self.selection, self.runs, self.source, address)


class ChunkSender(ABC):
    """Packs and delivers one transport's chunks. It is called on the data port's one thread."""

    @abstractmethod
    def deliver(self, chunk: Chunk) -> "bytes | zmq.Frame":
        """Pack the chunk and return the reply's payload. Raise OverloadedError if out of room."""

    def acknowledge(self, connection: bytes, landed: int) -> None:  # noqa: B027
        """Free whatever is held for that connection's requests up to the id `landed`."""


class ChunkServer:
    def __init__(
        self,
        cache: PagedCache,
        kernel: Kernel,
        listen: Address,
        authorize: Authorize,
        peer_timeout: float,
        encrypt: bool,
    ) -> None:
        self._cache, self._kernel, self.authorize = cache, kernel, authorize
        self._select = lru_cache(maxsize=256)(
            lambda planes, heads: Selection.of(
                cache.layout, ints_from_bytes(planes).tolist(), heads
            )
        )
        self.senders: dict[str, ChunkSender] = {}
        self._context: zmq.Context[Any] = zmq.Context()
        self._socket = open_socket(self._context, zmq.ROUTER, listen.host, MAX_REQUEST_BYTES)
        # Replies beyond the mark are dropped. Only a reader that ignores its credit reaches it.
        self._socket.rcvhwm, self._socket.sndhwm = 8, 64
        # Heartbeats drop a frozen reader, and so free the buffers that wait for it.
        self._socket.heartbeat_ivl = max(int(peer_timeout * 250), 1)
        self._socket.heartbeat_timeout = max(int(peer_timeout * 750), 1)
        self._socket.handshake_ivl = max(int(peer_timeout * 1000), 1)
        self.port = Authenticator(self._socket, encrypt).keys
        try:
            host = listen.host if ":" in listen.host else socket.gethostbyname(listen.host)
            self._socket.bind(f"tcp://{Address(host, listen.port)}")
        except (OSError, zmq.ZMQError) as error:
            self._socket.close()
            self._context.term()
            raise ConfigError(
                f"cannot listen on {listen} for data: {error.strerror}; choose another data port"
            ) from error
        self.port.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._thread = threading.Thread(target=self._serve, name="kvtransfer-data", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self._kernel.attach_thread()
        with suppress(zmq.ContextTerminated), self._socket:
            while True:
                frames = self._socket.recv_multipart()
                self._answer(frames[0], frames[-1])

    def _answer(self, connection: bytes, data: bytes) -> None:
        reply, request = pb.ChunkReply(), pb.ChunkRequest()
        try:
            request.ParseFromString(data)
            reply.id, sender = request.id, self.senders.get(request.transport)
            if sender is None:
                raise InvalidRequestError("that transport is not served here")
            sender.acknowledge(connection, request.landed)
            if not request.id:
                return
            payload: Any = sender.deliver(self._check(connection, request))
        except Exception as error:  # Whatever one request does, the others are still served.
            if isinstance(error, DecodeError):
                error = CorruptDataError("a request for a chunk was damaged on its way")
            elif not isinstance(error, KVTransferError):
                log.exception("could not pack a chunk")
            reply.reason, payload = getattr(error, "reason", "transfer"), str(error).encode()
        reply.checksum = checksum(data + reply.reason.encode(), payload)
        self._socket.send_multipart([connection, reply.SerializeToString(), payload])

    def _check(self, connection: bytes, request: pb.ChunkRequest) -> Chunk:
        tables, filled = self.authorize(request.lease, request.pull)
        selection = self._select(request.planes, range(request.head_start, request.head_stop))
        runs = Runs(ints_from_bytes(request.starts), ints_from_bytes(request.counts))
        selection.check(runs, filled.at(int(selection.layers.max())))
        source = selection.locate(runs, self._cache.addresses, tables)
        chunk = Chunk(connection, request, selection, runs, source)
        if chunk.nbytes > MAX_CHUNK_BYTES:
            raise InvalidRequestError(f"a chunk of {chunk.nbytes:,} bytes is too large")
        return chunk

    def close(self) -> None:
        self._context.term()
        self._thread.join()
