"""A reader's worker threads, and their jobs. A job is a whole step of a pull.

A job runs as one *lane* on each of several workers, and its lanes take its tiles from one counter.
A worker gives each of its lanes one tile in turn, so a small job does not wait for a large one. No
lane blocks on the network: it says what it waits for, and the worker polls for all of them.
"""

from kvtransfer.native import device, host, leases, status, wire
from kvtransfer.native.machine import (
    Struct,
    blocking,
    compare_and_swap,
    fetch_add,
    free,
    load,
    malloc,
    memcpy,
    native,
    offset_of,
    poll,
    read,
    sched_yield,
    size_of,
    struct,
    words,
    write,
    zmq_msg_close,
    zmq_msg_data,
    zmq_msg_init,
    zmq_msg_init_size,
    zmq_msg_recv,
    zmq_msg_size,
)
from kvtransfer.native.pipes import POLLIN
from kvtransfer.native.tiles import ROOM, STREAMING, Tile, cut, pack_into, reverse
from kvtransfer.native.wire import DONTWAIT, MESSAGE, PAYLOAD, Reply, Request

COPY, SUM, FETCH, FETCH_SUM, WATCH = range(5)
"""The kinds of job: copy tiles, or take the checksum of their destination; fetch them from a data
port, or its checksum of them; or wait for a lease in a mapped table to change."""
MAX_LANES = 7680
"""The most lanes of one worker."""
STOP = -1
"""Ends a worker, in place of a lane."""


@struct
class Job(Struct):
    """A job, which must stay in memory until its address is written to the workers' outbox."""

    kind: int
    copies: int
    """Flattened copies. For a data port, a source is planes, rows, and as `head` its first head."""
    tiles: int
    ended: int
    """The address of a word that is set once the pull has ended. No tile starts after that."""
    pid: int
    """The process whose private memory a copy reads, if any."""
    table: int
    reader: int
    seen: int
    """A watch's watermark, or the id of the request for tile 0."""
    lanes: int
    taken: int
    finished: int
    total: int
    """The sum of its tiles' checksums, each weighted by its place."""
    replies: int
    status: int


@struct
class Lane(Struct):
    """One worker's part in a job."""

    job: int
    socket: int
    fd: int
    tile_0: int
    tile_1: int
    """The tiles that it has asked for, plus one, or 0. One that must be asked again is negative."""


LANES, TAKEN, FINISHED, TOTAL, STATUS = (
    offset_of(Job, name) for name in ("lanes", "taken", "finished", "total", "status")
)
_TILES, _READER = offset_of(Lane, "tile_0"), size_of(leases.Reader)
_TILE = size_of(Tile)
_DONE, _READY, _SOON = -1, -2, -3
"""What a lane waits for, if not a descriptor: nothing ever again, its next turn, or a moment."""
_SOON_MS, _CANCEL_MS = 1, 20
_SPINS = 1000


@native
def _fail(job: int, failure: int) -> int:
    compare_and_swap(job + STATUS, 0, failure)
    return _DONE


@native
def _finish(job: int, index: int, result: int) -> int:
    if result < 0:
        return _fail(job, result)
    fetch_add(job + TOTAL, result * (2 * index + 1))
    fetch_add(job + FINISHED, 1)
    return _READY


@native
def _copy(address: int, stream: int, tile: int) -> int:
    job = Job(address)
    index = fetch_add(address + TAKEN, 1)
    if index >= job.tiles:
        return _DONE
    cut(job.copies, index, tile)
    if job.kind == SUM:
        reverse(tile)
        return _finish(address, index, device.checksum(stream, tile))
    return _finish(address, index, device.run(stream, job.pid, tile))


@native
def _ask(address: int, socket: int, message: int, index: int) -> int:
    job, tile = Job(address), Tile(message + MESSAGE)
    cut(job.copies, index, message + MESSAGE)
    planes, runs = tile.planes, tile.runs
    zmq_msg_init_size(message, wire.ARRAYS + 8 * (planes + 2 * runs))
    data = zmq_msg_data(message)
    request, arrays = Request(data), data + wire.ARRAYS
    request.id, request.operation = job.seen + index, wire.PACK if job.kind == FETCH else wire.SUM
    request.seen, request.first_head, request.heads = 0, tile.src_head, tile.heads
    request.planes, request.runs = planes, runs
    memcpy(data + wire.READER, job.reader, _READER)
    memcpy(arrays, tile.src_planes, 8 * planes)
    memcpy(arrays + 8 * planes, tile.src_runs, 8 * runs)
    memcpy(arrays + 8 * (planes + runs), tile.counts, 8 * runs)
    return wire.send_message(socket, message)


@native
def _scatter(tile: int, stream: int, payload: int, size: int) -> int:
    staging = device.Stream(stream).staging if stream else payload
    reverse(tile)
    if size != pack_into(tile, staging) or size > wire.CHUNK_BYTES:
        return status.DAMAGED
    reverse(tile)
    Tile(tile).mode = STREAMING
    if stream:
        memcpy(staging, payload, size)
    return device.run(stream, 0, tile)


@native
def _land(address: int, stream: int, message: int) -> int:
    """Check a reply, and scatter its tile or add up its checksum."""
    lane, asked = Lane(address), words(address + _TILES, 2)
    data, size = zmq_msg_data(message), zmq_msg_size(message)
    if not wire.is_intact(data, size, PAYLOAD):
        return _fail(lane.job, status.DAMAGED)
    job, reply = Job(lane.job), Reply(data)
    index = reply.id - job.seen
    which = 0 if index + 1 == asked[0] else 1
    if index < 0 or index + 1 != asked[which]:
        return _fail(lane.job, status.DAMAGED)
    result, job.replies = reply.result, job.replies + 1  # That count only has to change.
    if result == status.BUSY:
        asked[which] = -asked[which]
        return _SOON
    if result >= 0 and job.kind == FETCH:
        cut(job.copies, index, message + MESSAGE)
        result = _scatter(message + MESSAGE, stream, data + PAYLOAD, size - PAYLOAD)
    asked[which] = 0
    return _finish(lane.job, index, result)


@native
def _fetch(address: int, stream: int, message: int) -> int:
    """Keep two requests ahead, so that the source, the network and this thread all have work."""
    lane, asked = Lane(address), words(address + _TILES, 2)
    job = Job(lane.job)
    for which in range(2):
        if asked[which] > 0:
            continue
        index = -asked[which] - 1 if asked[which] else fetch_add(lane.job + TAKEN, 1)
        if index < job.tiles:
            asked[which] = index + 1
            failure = _ask(lane.job, lane.socket, message, index)
            if failure:
                return _fail(lane.job, failure)
    if not (asked[0] or asked[1]):
        return _DONE
    zmq_msg_init(message)
    waits = lane.fd
    if zmq_msg_recv(message, lane.socket, DONTWAIT) >= 0:
        waits = _land(address, stream, message)
    zmq_msg_close(message)
    return waits


@native
def _step(address: int, stream: int, message: int) -> int:
    """Give a lane its turn, and return what it then waits for. A tile's room follows `message`."""
    at = Lane(address).job
    job = Job(at)
    if load(job.ended):
        return _fail(at, status.CANCELLED)
    if load(at + STATUS):
        return _DONE
    if job.kind <= SUM:
        return _copy(at, stream, message + MESSAGE)
    if job.kind == WATCH:
        mark = leases.operate(job.table, -1, leases.CHECK, job.reader)
        return _SOON if mark == job.seen else _DONE
    return _fetch(address, stream, message)


@native
def _leave(lane: int, outbox: int) -> None:
    if fetch_add(Lane(lane).job + LANES, -1) == 1:
        write(outbox, lane, 8)  # A lane begins with its job's address.


@blocking
def work(inbox: int, outbox: int, stream: int) -> None:
    """Run the lanes whose addresses are written to `inbox`, until STOP is."""
    message = malloc(MESSAGE + ROOM + 16 * (1 + MAX_LANES))
    at_polled = message + MESSAGE + ROOM
    at_lanes = at_polled + 8 * (1 + MAX_LANES)
    polled, lanes = words(at_polled, 1 + MAX_LANES), words(at_lanes, 1 + MAX_LANES)
    count, fds, timeout = 0, 0, -1
    while True:
        polled[0] = inbox | POLLIN
        poll(at_polled, 1 + fds, timeout)
        if polled[0] != inbox | POLLIN:
            count += max(read(inbox, at_lanes + 8 * count, 8 * (1 + MAX_LANES - count)), 0) // 8
        if count and lanes[count - 1] == STOP:
            break
        kept, fds, timeout = 0, 0, _CANCEL_MS
        for index in range(count):
            waits = _step(lanes[index], stream, message)
            if waits == _DONE:
                _leave(lanes[index], outbox)
                continue
            lanes[kept], kept = lanes[index], kept + 1
            if waits >= 0:
                polled[1 + fds], fds = waits | POLLIN, fds + 1
            else:
                timeout = min(timeout, 0 if waits == _READY else _SOON_MS)
        count, timeout = kept, timeout if kept else -1
    free(message)


@blocking
def assist(lane: int, outbox: int, stream: int) -> None:
    """Work on a copy as one more lane, and then wait a moment for the others' last tiles.

    That saves a caller who waits for a short copy the wake-ups of three threads.
    """
    address = Lane(lane).job
    job = Job(address)
    while True:
        lanes = load(address + LANES)
        if not lanes:
            return
        if compare_and_swap(address + LANES, lanes, lanes + 1):
            break
    tile = malloc(ROOM if job.kind == SUM else _TILE)
    while not (load(job.ended) or load(address + STATUS)):
        if _copy(address, stream, tile) == _DONE:
            break
    free(tile)
    for _ in range(_SPINS):
        if load(address + FINISHED) == job.tiles or load(address + LANES) == 1:
            break
        sched_yield()
    _leave(lane, outbox)


@blocking
def run(copies: int, tiles: int, pid: int, stream: int) -> int:
    """Run tiles on the caller's thread. Return the sum of their checksums or 0, or a status."""
    tile, total = malloc(_TILE), 0
    for index in range(tiles):
        cut(copies, index, tile)
        result = device.run(stream, pid, tile)
        total = result if result < 0 else (total + result) & host.SUM_MASK
        if total < 0:
            break
    free(tile)
    return total
