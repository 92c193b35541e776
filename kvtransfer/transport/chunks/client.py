"""The reader's end of a data port.

It keeps a few requests ahead, so that the source's packing, the network and our unpacking overlap
in a bounded amount of memory.
"""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import zmq
from google.protobuf.message import DecodeError
from zmq.utils.monitor import recv_monitor_message

from kvtransfer.errors import (
    CorruptDataError,
    LeaseLostError,
    OverloadedError,
    PeerUnavailableError,
    TransportUnavailableError,
)
from kvtransfer.plan import Move
from kvtransfer.rpc.codec import ints_to_bytes
from kvtransfer.rpc.status import from_reason
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.chunks.credit import POLL_SECONDS, Credit
from kvtransfer.transport.chunks.wire import (
    FULL,
    MAX_CHUNK_BYTES,
    Claim,
    checksum,
    open_socket,
    present_key,
)

# Chunks asked for and not yet landed. The middle bound keeps a silent peer from taking them all.
_PER_READ, _PER_SOURCE, _IN_ALL = 4, 8, 32
_IDLE_CONNECTIONS = 16
_HANDSHAKE_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH

Land = Callable[[Move, memoryview], None]


class ChunkClient:
    """What all of a reader's data connections share: a ZMQ context and the credit for chunks."""

    def __init__(self, peer_timeout: float) -> None:
        self.context: zmq.Context[Any] = zmq.Context()
        # Each read in progress has a socket, and the default allows only 1,023.
        self.context.set(zmq.MAX_SOCKETS, int(self.context.get(zmq.SOCKET_LIMIT)))
        self.peer_timeout, self.credit = peer_timeout, Credit(_IN_ALL, peer_timeout)
        self.ports: set[int] = set()
        """Every data port that it has dialled."""

    def close(self) -> None:
        self.context.destroy()


@dataclass
class _DataSocket:
    """A connection to a data port, which one read uses at a time."""

    socket: "zmq.Socket[bytes]"
    sent: int = 0
    landed: int = 0


class ChunkLink:
    """The connections to one source's data port."""

    def __init__(self, client: ChunkClient, host: str, port: pb.DataPort, transport: str) -> None:
        if not 0 < port.port < 1 << 16:
            raise TransportUnavailableError("it names no data port")
        self._client, self._port, self._transport = client, port, transport
        self.address = Address(host, port.port)
        self._credit = Credit(_PER_SOURCE, client.peer_timeout)
        client.ports.add(port.port)
        self._idle: list[_DataSocket] = []

    def fetch(
        self, chunks: Iterable[Move], claim: Claim, check: Callable[[], None], land: Land
    ) -> None:
        """Ask for every chunk, and call `land` with each reply's payload."""
        conn = None
        with suppress(IndexError):
            conn = self._idle.pop()
        conn = conn or self._connect(check)
        try:
            self._exchange(conn, deque(chunks), claim, check, land)
        except BaseException:
            conn.socket.close()  # Replies are still on their way, and must reach no other read.
            raise
        last_ack = pb.ChunkRequest(transport=self._transport, landed=conn.landed)
        with suppress(PeerUnavailableError):  # Every chunk has landed. The next read finds out.
            self._send(conn, last_ack.SerializeToString())
        if len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(conn)
        else:
            conn.socket.close(linger=100)

    def ping(self) -> None:
        """Ask for a chunk of no lease. The refusal is an answer."""
        conn = self._connect(lambda: None)
        with conn.socket, suppress(LeaseLostError):
            request = pb.ChunkRequest(id=1, transport=self._transport).SerializeToString()
            self._send(conn, request)
            self._receive(conn, request, lambda: None)

    def _connect(self, check: Callable[[], None]) -> _DataSocket:
        """Connect and wait for the handshake, since ZMQ would show a refusal only as silence."""
        socket = open_socket(self._client.context, zmq.DEALER, self.address.host, MAX_CHUNK_BYTES)
        socket.sndhwm = 0  # At its mark a send would block. Credit is our bound.
        try:
            present_key(socket, self._port)
            # The default address is made of the descriptor, which a closed socket may still hold.
            events = socket.get_monitor_socket(
                _HANDSHAKE_EVENTS, f"inproc://{secrets.token_hex(8)}"
            )
            try:
                socket.connect(f"tcp://{self.address}")
                self._await(events, check)
                handshake = recv_monitor_message(events)
            finally:
                socket.disable_monitor()
                events.close(linger=0)
            if handshake["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                why = "it has too many" if handshake["value"] == FULL else "it has another key now"
                raise PeerUnavailableError(
                    f"the data port {self.address} refused the connection: {why}"
                )
        except BaseException:
            socket.close()
            raise
        return _DataSocket(socket)

    def _exchange(
        self,
        conn: _DataSocket,
        wanted: deque[Move],
        claim: Claim,
        check: Callable[[], None],
        land: Land,
    ) -> None:
        """Keep up to `_PER_READ` requests ahead, and land the replies in order."""
        asked = deque[tuple[Move, bytes]]()
        try:
            while wanted or asked:
                # Waiting for credit while holding some could deadlock.
                while wanted and len(asked) < _PER_READ and self._take(None if asked else check):
                    conn.sent += 1
                    asked.append((wanted[0], self._request(conn, wanted.popleft(), claim)))
                    self._send(conn, asked[-1][1])
                chunk, request = asked[0]
                try:
                    land(chunk, self._receive(conn, request, check))
                except OverloadedError:  # The source's buffers are all taken.
                    wanted.appendleft(chunk)
                    time.sleep(0.001)
                    check()
                conn.landed += 1
                asked.popleft()
                self._give()
        finally:
            for _ in asked:
                self._give()

    def _take(self, check: Callable[[], None] | None) -> bool:
        """Take credit for one chunk, first from this source's share and then from the reader's."""
        if not self._credit.take(check):
            return False
        taken = False
        try:
            taken = self._client.credit.take(check)
        finally:
            if not taken:
                self._credit.give()
        return taken

    def _give(self) -> None:
        self._client.credit.give()
        self._credit.give()

    def _request(self, conn: _DataSocket, chunk: Move, claim: Claim) -> bytes:
        return pb.ChunkRequest(
            id=conn.sent,
            landed=conn.landed,
            transport=self._transport,
            lease=claim.lease,
            pull=claim.pull,
            planes=ints_to_bytes(chunk.src.planes),
            head_start=chunk.src.heads.start,
            head_stop=chunk.src.heads.stop,
            starts=ints_to_bytes(chunk.runs.starts),
            counts=ints_to_bytes(chunk.runs.counts),
        ).SerializeToString()

    def _send(self, conn: _DataSocket, request: bytes) -> None:
        try:
            conn.socket.send(request, zmq.DONTWAIT)
        except zmq.Again:  # After a damaged frame or a refusal, ZMQ never connects again.
            raise PeerUnavailableError(
                f"the connection to the data port {self.address} is broken"
            ) from None

    def _await(self, socket: "zmq.Socket[bytes]", check: Callable[[], None]) -> None:
        deadline = time.monotonic() + self._client.peer_timeout
        while not socket.poll(int(POLL_SECONDS * 1000)):
            check()
            if time.monotonic() > deadline:
                raise PeerUnavailableError(
                    f"the data port {self.address} did not answer in time; if a firewall is in "
                    "the way, give the source a fixed --data-port and open it"
                )

    def _receive(self, conn: _DataSocket, request: bytes, check: Callable[[], None]) -> memoryview:
        self._await(conn.socket, check)
        frames = conn.socket.recv_multipart(copy=False)
        try:
            reply = pb.ChunkReply.FromString(frames[0].bytes)
        except DecodeError:
            reply = pb.ChunkReply()
        payload = frames[-1].buffer
        expected = conn.landed + 1, checksum(request + reply.reason.encode(), payload)
        if (reply.id, reply.checksum) != expected:
            raise CorruptDataError(f"a chunk from {self.address} failed its checksum")
        if reply.reason:
            raise from_reason(reply.reason, str(payload, errors="replace"))
        return payload

    def close(self) -> None:
        while self._idle:
            self._idle.pop().socket.close()
