"""The messages of a data port that native code sends and answers. Each is one ZMQ frame."""

from kvtransfer.native import leases, status
from kvtransfer.native.machine import (
    Struct,
    brief,
    memcpy,
    native,
    size_of,
    struct,
    words,
    xxh3,
    zmq_msg_close,
    zmq_msg_data,
    zmq_msg_init,
    zmq_msg_init_size,
    zmq_msg_recv,
    zmq_msg_send,
    zmq_msg_size,
)

MARKER = 0x01_564B_00
"""A message's first word. Its first byte is 0, with which no ChunkRequest begins."""
CHUNK_BYTES, SUM_BYTES = 4 << 20, 512 << 20
"""The most KV in a reply, and the most under one checksum."""
MESSAGE = 64
"""The size of ZMQ's zmq_msg_t."""
DONTWAIT, MORE = 1, 2

PACK, SUM, STAGE, UNSTAGE = range(16, 20)
"""The operations on a tile: send it, send its checksum, pack it into a staging slot, and give that
back. The others are a lease's, of which CHECK waits for a new watermark."""


@struct
class Request(Struct):
    """A request. A `Reader` follows, and for a tile its planes, first rows and counts of rows."""

    marker: int
    checksum: int
    """XXH3 of all that follows."""
    id: int
    operation: int
    seen: int
    """The watermark that the reader knows, or the grant that it gives back."""
    first_head: int
    heads: int
    planes: int
    runs: int


@struct
class Reply(Struct):
    """A reply. A claim's tables follow, or a tile's KV as [plane][token][head][channel]."""

    marker: int
    checksum: int
    id: int
    """The request's, or 0 if that was damaged."""
    result: int
    """A status, the watermark, a tile's checksum, or a slot's grant."""


READER = size_of(Request)
ARRAYS = READER + size_of(leases.Reader)
PAYLOAD = 64
"""Where a reply's payload begins, so that it is aligned."""


@native
def seal(data: int, size: int) -> None:
    head = words(data, 2)
    head[0], head[1] = MARKER, xxh3(data + 16, size - 16, 0)


@native
def is_intact(data: int, size: int, least: int) -> bool:
    if size < least:
        return False
    head = words(data, 2)
    return bool(head[0] == MARKER and head[1] == xxh3(data + 16, size - 16, 0))


@native
def send_message(socket: int, message: int) -> int:
    """Seal and send a request, and return a status."""
    seal(zmq_msg_data(message), zmq_msg_size(message))
    sent = zmq_msg_send(message, socket, DONTWAIT)
    zmq_msg_close(message)
    return status.BROKEN if sent < 0 else 0


@brief
def open_message(message: int) -> None:
    zmq_msg_init(message)


@brief
def close_message(message: int) -> None:
    zmq_msg_close(message)


@brief
def send(socket: int, message: int, data: int, size: int) -> int:
    """Send a request for Python. `message` is room for a zmq_msg_t."""
    zmq_msg_init_size(message, size)
    memcpy(zmq_msg_data(message), data, size)
    return send_message(socket, message)


@brief
def receive(socket: int, message: int) -> tuple[int, int]:
    """Receive a reply into an open message. Return its address and size, or 0 and a status."""
    if zmq_msg_recv(message, socket, DONTWAIT) < 0:
        return 0, 0
    data, size = zmq_msg_data(message), zmq_msg_size(message)
    return (data, size) if is_intact(data, size, PAYLOAD) else (0, status.DAMAGED)
