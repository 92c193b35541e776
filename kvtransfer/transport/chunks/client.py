"""The two ways to read from a data port.

*Tiles* are asked for, packed, checked and scattered by native threads, on several connections.
*Chunks* go through both sides' Python. They serve the sources of the first release, conversions,
and rows that no tile can hold.
"""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import nullcontext, suppress

import zmq
from google.protobuf.message import DecodeError

from kvtransfer.errors import CorruptDataError, OverloadedError, PeerUnavailableError
from kvtransfer.kernels.convert import Encoding
from kvtransfer.native import jobs, status, wire
from kvtransfer.native.tiles import flatten
from kvtransfer.plan import End, Move
from kvtransfer.rpc.codec import ints_to_bytes
from kvtransfer.rpc.status import from_reason
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.chunks.connection import DataConnection, DataSocket
from kvtransfer.transport.chunks.wire import checksum
from kvtransfer.transport.progress import Signal
from kvtransfer.transport.sink import Sink
from kvtransfer.transport.table import Claim
from kvtransfer.transport.workers import Job

_TILES_PER_TURN = 96
"""After this many tiles for each connection, a read gives them up to any that waits."""
_CHUNKS_AHEAD, _CHUNKS_PER_TURN = 4, 32
_CHECK_SECONDS = 0.05

Land = Callable[[Move, memoryview], Awaitable[None]]


def tiles_of(moves: Sequence[Move], limit: int, claim: Claim, sink: Sink) -> tuple[bytes, int]:
    """Flatten moves that do not convert, with their sources as a data port names them."""
    copies = []
    for move in moves:
        move.src.slots(move.runs, claim.tables)  # It says why, if some tokens have no block.
        rows = move.src.group.row(move.runs.starts)
        copies.append(sink.toward(move, End(move.src.planes, rows, 0, move.src.heads.start, 0)))
    return flatten(copies, limit)


async def fetch_tiles(
    port: DataConnection, kind: int, flat: bytes, tiles: int, claim: Claim, sink: Sink
) -> int:
    """Fetch tiles or their checksums, and return the total of those."""
    done, total, workers = 0, 0, sink.to.workers
    while done < tiles:
        wanted = min(-(-(tiles - done) // 2), port.client.threads)
        async with port.sockets(wanted) as sockets, workers.room:
            stop = min(done + _TILES_PER_TURN * len(sockets), tiles)
            lanes = [(each.socket.underlying, each.fd) for each in sockets]
            steps = {"tiles": stop, "taken": done, "finished": done, "seen": next(port.ids) << 24}
            job = Job(sink.pull.ended, lanes, flat, claim.reader, kind=kind, **steps)
            with sink.pull.writing() if kind == jobs.FETCH else nullcontext():
                await _finish(port, workers.submit(job), sink)
            status.check(job.fields.status, f"the data port {port.address}")
        done, total = stop, total + job.fields.total
    return total


async def _finish(port: DataConnection, job: Job, sink: Sink) -> None:
    """Wait for a job. If no reply comes in time, end the pull, which ends the job."""
    replies, since, timeout = job.fields.replies, time.monotonic(), port.client.peer_timeout
    while not await port.client.loop.wait(job, timeout / 8):
        if job.fields.replies != replies:
            replies, since = job.fields.replies, time.monotonic()
        elif time.monotonic() - since >= timeout:
            sink.pull.fail(port.lose(port.silence()))


async def stage(port: DataConnection, tile: Move, claim: Claim, sink: Sink) -> int:
    """Have a tile packed into one of the source's staging slots, and return the slot's grant."""
    tile.src.slots(tile.runs, claim.tables)  # It says why, if some tokens have no block.
    arrays = tile.src.planes, tile.src.group.row(tile.runs.starts), tile.runs.counts
    body = b"".join([claim.reader, *map(ints_to_bytes, arrays)])
    shape = tile.src.heads.start, tile.src.row.heads, len(tile.src), len(tile.runs)
    while True:
        sink.pull.check()
        grant, _ = await port.call(wire.STAGE, body, 0, *shape)
        if grant != status.BUSY:
            return status.check(grant, f"the data port {port.address}")
        await port.client.loop.sleep(0.001)


async def fetch_chunks(
    port: DataConnection, sender: str, chunks: Iterable[Move], claim: Claim, sink: Sink, land: Land
) -> None:
    """Ask the named sender for every chunk, and call `land` with each reply's payload."""
    wanted = deque(chunks)
    if wanted and not port.is_open:
        raise port.silence()
    while wanted:
        turn = deque(wanted.popleft() for _ in range(min(len(wanted), _CHUNKS_PER_TURN)))
        async with port.turns, port.sockets(1) as [conn]:
            await _ChunkExchange(port, conn, sender, claim, sink).run(turn, land)


class _ChunkExchange:
    """Keeps a few requests ahead on one connection, so that packing and landing overlap."""

    def __init__(
        self, port: DataConnection, conn: DataSocket, sender: str, claim: Claim, sink: Sink
    ) -> None:
        self._port, self._conn, self._sender, self._claim = port, conn, sender, claim
        self._loop, self._sink, self._pull = port.client.loop, sink, sink.pull

    async def run(self, wanted: deque[Move], land: Land) -> None:
        conn, asked = self._conn, deque[tuple[Move, bytes]]()
        while wanted or asked:
            self._pull.check()
            while wanted and len(asked) < _CHUNKS_AHEAD:
                conn.sent += 1
                asked.append((wanted[0], self._request(wanted.popleft())))
                self._send(asked[-1][1])
            chunk, request = asked.popleft()
            try:
                await land(chunk, await self._receive(request))
            except OverloadedError:  # The source's buffers are all taken.
                wanted.appendleft(chunk)
                await self._loop.sleep(0.001)
            conn.landed += 1
        last_ack = pb.ChunkRequest(transport=self._sender, landed=conn.landed)
        with suppress(PeerUnavailableError):  # Every chunk has landed. The next read finds out.
            self._send(last_ack.SerializeToString())

    def _request(self, chunk: Move) -> bytes:
        narrowed = self._sink.converts_at_source(chunk)
        return pb.ChunkRequest(
            id=self._conn.sent,
            landed=self._conn.landed,
            transport=self._sender,
            lease=self._claim.lease,
            pull=self._claim.pull,
            planes=ints_to_bytes(chunk.src.planes),
            head_start=chunk.src.heads.start,
            head_stop=chunk.src.heads.stop,
            starts=ints_to_bytes(chunk.runs.starts),
            counts=ints_to_bytes(chunk.runs.counts),
            encoding=pb.Encoding(**Encoding.of(chunk.dst)._asdict()) if narrowed else None,
        ).SerializeToString()

    def _send(self, request: bytes) -> None:
        try:
            self._conn.socket.send(request, zmq.DONTWAIT)
        except zmq.Again:  # After a damaged frame or a refusal, ZMQ never connects again.
            raise status.error_of(status.BROKEN, f"the data port {self._port.address}") from None

    async def _frames(self) -> list[zmq.Frame]:
        deadline = time.monotonic() + self._port.client.peer_timeout
        while True:
            with suppress(zmq.Again):
                return self._conn.socket.recv_multipart(zmq.DONTWAIT, copy=False)
            self._pull.check()
            self._port.check()
            if time.monotonic() > deadline:
                raise self._port.lose(self._port.silence())
            readable = Signal[None]()
            self._loop.watch(self._conn.fd, readable.set)
            await self._loop.wait(readable, _CHECK_SECONDS)
            self._loop.watch(self._conn.fd, None)

    async def _receive(self, request: bytes) -> memoryview:
        frames = await self._frames()
        try:
            reply = pb.ChunkReply.FromString(frames[0].bytes)
        except DecodeError:
            reply = pb.ChunkReply()
        payload = frames[-1].buffer
        expected = self._conn.landed + 1, checksum(request + reply.reason.encode(), payload)
        if (reply.id, reply.checksum) != expected:
            raise CorruptDataError(f"a chunk from {self._port.address} failed its checksum")
        if reply.reason:
            raise from_reason(reply.reason, str(payload, errors="replace"))
        return payload
