"""The source's Python side of a data port: check each request for a chunk, and have it delivered.

It keeps nothing between requests and takes them as they come, so no reader waits for another's
whole transfer.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import zmq
from google.protobuf.message import DecodeError
from torch import Tensor

from kvtransfer.cache import PagedCache
from kvtransfer.errors import CorruptDataError, InvalidRequestError, KVTransferError
from kvtransfer.kernels import Kernel
from kvtransfer.kernels.convert import Encoding, convert
from kvtransfer.layout import Ints
from kvtransfer.model.dtypes import ITEMSIZE
from kvtransfer.plan import Copy, End, Row, Runs, Selection, Watermark
from kvtransfer.plan.planner import needs_conversion
from kvtransfer.rpc.codec import ints_from_bytes
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.chunks.wire import MAX_CHUNK_BYTES, checksum
from kvtransfer.transport.sink import gather, pack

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
    kernel: Kernel
    encoding: Encoding | None
    """What it is converted to before it is sent, if anything."""

    @property
    def row(self) -> Row:
        if self.encoding is None:
            return self.selection.row
        return Row(len(self.selection.heads), self.encoding.channels, ITEMSIZE[self.encoding.dtype])

    @property
    def nbytes(self) -> int:
        """The bytes that are sent."""
        return len(self.selection) * self.runs.rows * self.row.nbytes

    def gathered(self) -> Tensor:
        """Return it in a new tensor on the device. Call it inside `kernel.stream()`."""
        packed = gather(self.kernel, self.selection, self.runs, self.source)
        if self.encoding is None:
            return packed
        return convert(packed, Encoding.of(self.selection), self.encoding)

    def pack(self, address: int) -> None:
        if self.encoding is None:
            self.kernel.run([pack(self.selection, self.runs, self.source, address)])
            return
        with self.kernel.stream():
            converted, shape = self.gathered(), (len(self.selection), self.runs.counts, self.row)
            src, dst = End.packed(converted.data_ptr(), *shape), End.packed(address, *shape)
            self.kernel.run([Copy(src, dst, self.runs.counts, self.row)])


class ChunkSender(ABC):
    """Packs and delivers one transport's chunks. It is called on the data port's one thread."""

    @abstractmethod
    def deliver(self, chunk: Chunk) -> "bytes | zmq.Frame":
        """Pack the chunk and return the reply's payload. Raise OverloadedError if out of room."""

    def acknowledge(self, connection: bytes, landed: int) -> None:  # noqa: B027
        """Free whatever is held for that connection's requests up to the id `landed`."""


class ChunkServer:
    """Answers the requests that the data port passes to `socket`, until its context ends."""

    def __init__(
        self, cache: PagedCache, kernel: Kernel, socket: "zmq.Socket[bytes]", authorize: Authorize
    ) -> None:
        self._cache, self._kernel, self._socket, self._authorize = cache, kernel, socket, authorize
        self._select = lru_cache(maxsize=256)(
            lambda planes, heads: Selection.of(
                cache.layout, ints_from_bytes(planes).tolist(), heads
            )
        )
        self.senders: dict[str, ChunkSender] = {}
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
        tables, filled = self._authorize(request.lease, request.pull)
        selection = self._select(request.planes, range(request.head_start, request.head_stop))
        runs = Runs(ints_from_bytes(request.starts), ints_from_bytes(request.counts))
        selection.check(runs, filled.at(int(selection.layers.max())))
        source = selection.locate(runs, self._cache.addresses, tables)
        if (size := selection.nbytes(runs)) > MAX_CHUNK_BYTES:
            raise InvalidRequestError(f"a chunk of {size:,} bytes is too large")
        encoding = _encoding(selection, request.encoding) if request.HasField("encoding") else None
        return Chunk(connection, request, selection, runs, source, self._kernel, encoding)

    def join(self) -> None:
        self._thread.join()


def _encoding(selection: Selection, asked: pb.Encoding) -> Encoding:
    """Check a reader's encoding as a plan would. Any loss is the reader's choice."""
    planes = [
        replace(selection.like, dtype=asked.dtype, channels=asked.channels, scale=scale)
        for scale in {*asked.scales}
    ]
    if len(asked.scales) != len(selection) or planes[0].row_bytes >= selection.like.row_bytes:
        raise InvalidRequestError("an encoding needs a scale for each plane, and narrower rows")
    needs_conversion(selection.like, planes[0], allow_lossy=True)
    return Encoding(planes[0].dtype, asked.channels, tuple(asked.scales))
