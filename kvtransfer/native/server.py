"""The threads of a source's data port. They answer lease calls, and pack and checksum tiles.

They share one ROUTER socket under a lock. One of them, the leader, waits for the next request, and
hands the wait to another when it has one. None ever waits for a reader, since ZMQ queues replies.
A ChunkRequest is passed on to Python, and so are its replies back.
"""

import numpy as np

from kvtransfer.native import device, leases, slots, status, wire
from kvtransfer.native.machine import (
    Struct,
    blocking,
    compare_and_swap,
    free,
    malloc,
    mutex_lock,
    mutex_unlock,
    native,
    poll,
    read,
    size_of,
    store,
    struct,
    values,
    words,
    zmq_msg_close,
    zmq_msg_data,
    zmq_msg_init,
    zmq_msg_init_data,
    zmq_msg_init_size,
    zmq_msg_more,
    zmq_msg_move,
    zmq_msg_recv,
    zmq_msg_send,
    zmq_msg_size,
)
from kvtransfer.native.pipes import MUTEX_BYTES, POLLIN
from kvtransfer.native.tiles import ROOM, Tile, pack_into
from kvtransfer.native.wire import DONTWAIT, MESSAGE, MORE, PAYLOAD, Reply, Request
from kvtransfer.plan.planner import MAX_PLANES, MAX_RUNS

BUFFERS, BUFFER_BYTES = 24, PAYLOAD + wire.CHUNK_BYTES
"""The send buffers. One is free while its first word is 0, which ZMQ sets once it is sent."""
WATCHERS, WATCHER_BYTES = 4096, 2 * MESSAGE + 16
"""The requests that wait for a watermark: each one's sender and message, its slot and its stamp."""
MARK_BITS = 23
"""A watermark is one word: its tokens and its tokens ahead in this many bits, then its layers."""


@struct
class Port(Struct):
    """What the threads share."""

    socket: int
    python: int
    """The PAIR socket that leads to Python's thread."""
    socket_fd: int
    python_fd: int
    wake: int
    """A pipe that is written to when a lease has changed, or `closing` has."""
    closing: int
    mutexes: int
    """That of the sockets and the watchers, and then the leader's."""
    table: int
    bell: int
    planes: int
    plane_count: int
    blocks: int
    buffers: int
    bzero: int
    staging: int
    """The memory of the staging slots, or 0 if `ucx` is not served."""
    slots: int
    watchers: int
    watching: int


@struct
class Plane(Struct):
    """A plane of the pool, with its group. An opaque page counts as one row of one head."""

    address: int
    likeness: int
    """Equal for planes that differ only in their address and their layer."""
    layer: int
    first_head: int
    heads: int
    channels: int
    itemsize: int
    block_stride: int
    slot_stride: int
    head_stride: int
    channel_stride: int
    group: int
    block_size: int
    interleave: int
    ranks: int
    rank: int
    state: int
    compression: int


_PLANE = size_of(Plane)
_NOTHING, _NEW, _WOKEN = range(3)


@native
def _filled_rows(address: int, mark: int, layer: int) -> int:
    """Return how many of a plane's rows lie below a watermark, in every layer up to `layer`."""
    plane, mask = Plane(address), (1 << MARK_BITS) - 1
    tokens = max(mark & mask, mark >> MARK_BITS & mask if layer < mark >> 2 * MARK_BITS else 0)
    tokens, turn = tokens // plane.compression, plane.interleave * plane.ranks
    mine = min(max(tokens % turn - plane.rank * plane.interleave, 0), plane.interleave)
    return min(tokens, 1) if plane.state else tokens // turn * plane.interleave + mine


@native
def _locate(address: int, data: int, tables: int, length: int, mark: int) -> int:
    """Turn a tile's planes and rows into addresses, in place. Return one of its planes, or 0.

    A tile is refused unless each of its runs lies in one filled block of its own lease.
    """
    port, request = Port(address), Request(data)
    planes, runs = words(data + wire.ARRAYS, request.planes), request.runs
    rows = words(data + wire.ARRAYS + 8 * request.planes, 2 * runs)
    first, layer, total = port.planes + _PLANE * planes[0], 0, 0
    for at in range(len(planes)):
        if not 0 <= planes[at] < port.plane_count:
            return 0
        plane = Plane(port.planes + _PLANE * planes[at])
        skip = request.first_head - plane.first_head
        inside = 0 <= skip < plane.heads and 0 < request.heads <= plane.heads - skip
        if not inside or plane.likeness != Plane(first).likeness:
            return 0
        planes[at], layer = plane.address + skip * plane.head_stride, max(layer, plane.layer)
    like, entries = Plane(first), words(tables, length)
    filled, start = _filled_rows(first, mark, layer), entries[like.group]
    for at in range(runs):
        row, count = rows[at], rows[runs + at]
        page, slot = row // like.block_size, row % like.block_size
        if not (0 <= row < filled and 0 < count <= min(like.block_size - slot, filled - row)):
            return 0
        block = entries[start + page] if 0 <= start < length - page else -1
        if not 0 <= block < port.blocks:
            return 0
        rows[at], total = block * like.block_stride + slot * like.slot_stride, total + count
    limit = wire.CHUNK_BYTES if request.operation == wire.PACK else slots.BYTES
    limit = wire.SUM_BYTES if request.operation == wire.SUM else limit
    fit = limit // (request.heads * like.channels * like.itemsize)
    return first if len(planes) * total <= fit else 0


@native
def _take_buffer(buffers: int) -> int:
    """Take the first free send buffer, which is the likeliest to be in the processor's cache."""
    for buffer in range(buffers, buffers + BUFFERS * BUFFER_BYTES, BUFFER_BYTES):
        if compare_and_swap(buffer, 0, wire.MARKER):
            return buffer
    return 0


@native
def _stage(address: int, stream: int, tile: int, reader: int) -> int:
    port = Port(address)
    grant = slots.take(port.slots) if port.staging else status.INVALID
    if grant < 0:
        return grant
    pack_into(tile, port.staging + grant % slots.COUNT * slots.BYTES)
    failed = device.run(stream, 0, tile)
    slots.hand_over(port.slots, grant, port.table, reader)
    return failed or grant


@native
def _serve_tile(address: int, stream: int, data: int, size: int, reply: int) -> int:
    """Do an operation on a tile, and return the reply's result. A tile's room follows `reply`."""
    port, request = Port(address), Request(data)
    planes, runs = request.planes, request.runs
    if not (0 < planes <= MAX_PLANES and 0 < runs <= MAX_RUNS):
        return status.INVALID
    if size != wire.ARRAYS + 8 * (planes + 2 * runs):
        return status.INVALID
    slot, word = leases.find(port.table, data + wire.READER)
    mark = leases.operate(port.table, port.bell, leases.CHECK, data + wire.READER)
    if min(word, mark) < 0:
        return min(word, mark)
    tables, length = leases.tables_of(port.table, slot, word)
    first = _locate(address, data, tables, length, mark) if tables > 0 else 0
    if not first:
        return leases.unless_ended(slot, word, status.INVALID)
    like, at = Plane(first), reply + MESSAGE
    tile = Tile(at)
    tile.planes, tile.runs, tile.src_planes = planes, runs, data + wire.ARRAYS
    tile.src_runs, tile.counts = tile.src_planes + 8 * planes, tile.src_planes + 8 * (planes + runs)
    tile.heads, tile.channels, tile.itemsize = request.heads, like.channels, like.itemsize
    tile.src_token, tile.src_head = like.slot_stride, like.head_stride
    tile.src_channel = like.channel_stride
    if request.operation == wire.SUM:
        return leases.unless_ended(slot, word, device.checksum(stream, at))
    if request.operation == wire.STAGE:
        return leases.unless_ended(slot, word, _stage(address, stream, at, data + wire.READER))
    buffer = _take_buffer(port.buffers)
    if not buffer:
        return status.BUSY
    size = pack_into(at, buffer + PAYLOAD)
    # The word is read after the last byte, so that no byte of a later prompt ever leaves.
    failed = leases.unless_ended(slot, word, device.run(stream, 0, at))
    if failed:
        store(buffer, 0)
    else:
        zmq_msg_init_data(reply, buffer, PAYLOAD + size, port.bzero, 8)
    return failed


@native
def _serve_lease(address: int, data: int, reply: int) -> int:
    """Do a lease's operation. The tables that it gives go into `reply`."""
    port, operation, reader = Port(address), Request(data).operation, data + wire.READER
    if not 0 <= operation <= leases.REREAD:
        return status.INVALID
    mark = leases.operate(port.table, port.bell, operation, reader)
    length = leases.Reader(reader).length
    if mark < 0 or operation not in (leases.CLAIM, leases.REREAD):
        return mark
    if not 0 <= length <= leases.BYTES // 8 or zmq_msg_init_size(reply, PAYLOAD + 8 * length):
        zmq_msg_init(reply)
        return status.INVALID
    failed = leases.copy_tables(port.table, reader, zmq_msg_data(reply) + PAYLOAD)
    if failed:
        zmq_msg_close(reply)
        zmq_msg_init(reply)
    return failed or mark


@native
def _park(address: int, messages: int, slot: int, stamp: int) -> None:
    """Keep a request until its lease changes. With no room, its reader's renewals answer it."""
    port = Port(address)
    mutex_lock(port.mutexes)
    if port.watching < WATCHERS:
        watcher = port.watchers + port.watching * WATCHER_BYTES
        for frame in range(0, 2 * MESSAGE, MESSAGE):
            zmq_msg_init(watcher + frame)
            zmq_msg_move(watcher + frame, messages + frame)
        known = words(watcher + 2 * MESSAGE, 2)
        known[0], known[1], port.watching = slot, stamp, port.watching + 1
    mutex_unlock(port.mutexes)


@native
def _unpark(address: int, messages: int) -> bool:
    """Take a request whose lease has changed. When the port closes, take any."""
    port = Port(address)
    last = port.watchers + (port.watching - 1) * WATCHER_BYTES
    for watcher in range(port.watchers, last + 1, WATCHER_BYTES):
        known = words(watcher + 2 * MESSAGE, 2)
        if port.closing or leases.stamp(known[0]) != known[1]:
            for frame in range(0, 2 * MESSAGE, MESSAGE):
                zmq_msg_move(messages + frame, watcher + frame)
                if watcher != last:
                    zmq_msg_move(watcher + frame, last + frame)
            moved = words(last + 2 * MESSAGE, 2)
            known[0], known[1], port.watching = moved[0], moved[1], port.watching - 1
            return True
    return False


@native
def _answer(address: int, stream: int, messages: int, woken: bool) -> None:
    """Answer a request. `messages` holds its sender, the request, and room for the reply."""
    port, reply = Port(address), messages + 2 * MESSAGE
    data, size = zmq_msg_data(messages + MESSAGE), zmq_msg_size(messages + MESSAGE)
    number, result = 0, status.DAMAGED
    zmq_msg_init(reply)
    if wire.is_intact(data, size, wire.ARRAYS):
        request = Request(data)
        number, operation = request.id, request.operation
        if wire.PACK <= operation <= wire.STAGE:
            result = _serve_tile(address, stream, data, size, reply)
        elif operation == wire.UNSTAGE:
            result = leases.operate(port.table, port.bell, leases.CHECK, data + wire.READER)
            if result >= 0:
                slots.give_back(port.slots, request.seen)
        else:
            slot = leases.find(port.table, data + wire.READER)[0]
            stamp = leases.stamp(slot) if slot else 0
            result = _serve_lease(address, data, reply)
            if operation == leases.CHECK and slot and 0 <= result == request.seen and not woken:
                _park(address, messages, slot, stamp)
                return
    if not zmq_msg_size(reply):
        zmq_msg_init_size(reply, PAYLOAD)
    head = words(zmq_msg_data(reply), PAYLOAD // 8)
    for at in range(2, len(head)):
        head[at] = 0
    answer = Reply(zmq_msg_data(reply))
    answer.id, answer.result = number, result
    wire.seal(zmq_msg_data(reply), zmq_msg_size(reply))
    mutex_lock(port.mutexes)
    zmq_msg_send(messages, port.socket, DONTWAIT | MORE)
    zmq_msg_send(reply, port.socket, DONTWAIT)
    mutex_unlock(port.mutexes)
    zmq_msg_close(reply)


@native
def _next(address: int, messages: int) -> int:
    """Take the next request for native code, and pass on Python's messages both ways.

    ZMQ signals only a change, and any call may use the signal up. So whoever has touched a socket
    must come here before it sleeps.
    """
    port, request = Port(address), messages + MESSAGE
    mutex_lock(port.mutexes)
    taken = _WOKEN if _unpark(address, messages) else _NOTHING
    while not (taken or port.closing):
        while zmq_msg_recv(request, port.python, DONTWAIT) >= 0:
            zmq_msg_send(request, port.socket, DONTWAIT | MORE * zmq_msg_more(request))
        if zmq_msg_recv(messages, port.socket, DONTWAIT) < 0:
            break
        while zmq_msg_recv(request, port.socket, DONTWAIT) >= 0 and zmq_msg_more(request):
            pass
        if zmq_msg_size(request) and not values(zmq_msg_data(request), 1, np.uint8)[0]:
            taken = _NEW
        elif zmq_msg_send(messages, port.python, DONTWAIT | MORE) >= 0:
            zmq_msg_send(request, port.python, DONTWAIT)
    mutex_unlock(port.mutexes)
    return taken


@blocking
def serve(address: int, stream: int) -> None:
    """Answer requests until the port closes."""
    port, messages = Port(address), malloc(3 * MESSAGE + ROOM)
    polled = words(messages + 3 * MESSAGE, 3)  # It uses a tile's room, between requests.
    zmq_msg_init(messages)
    zmq_msg_init(messages + MESSAGE)
    while True:
        taken = _next(address, messages)
        if not taken:
            mutex_lock(port.mutexes + MUTEX_BYTES)
            while True:
                taken = _next(address, messages)
                if taken or port.closing:
                    break
                polled[0], polled[1] = port.socket_fd | POLLIN, port.python_fd | POLLIN
                polled[2] = port.wake | POLLIN
                poll(messages + 3 * MESSAGE, 3, -1)
                if polled[2] != port.wake | POLLIN:
                    read(port.wake, messages + 3 * MESSAGE + 24, 512)
            mutex_unlock(port.mutexes + MUTEX_BYTES)
        if not taken:
            break
        _answer(address, stream, messages, taken == _WOKEN)
    zmq_msg_close(messages)
    zmq_msg_close(messages + MESSAGE)
    free(messages)
