"""A reader's connections to one data port: one for lease calls, and a pool of them for KV."""

import errno
import ipaddress
import itertools
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from ctypes import string_at
from dataclasses import dataclass
from typing import Any

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from kvtransfer.errors import PeerUnavailableError, TransferError, TransportUnavailableError
from kvtransfer.native import pipes, status, wire
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.chunks.wire import FULL, MAX_REPLY_BYTES, open_socket, present_key
from kvtransfer.transport.progress import Credit, Loop, Signal

_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_DISCONNECTED
_TURNS = 2
"""How many reads at once may use one source's Python or its staging slots."""

Answer = Signal[tuple[int, bytes]]
"""A lease call's watermark or status, and its payload."""


class DataClient:
    """What all of a reader's data connections share."""

    def __init__(self, loop: Loop, threads: int, peer_timeout: float) -> None:
        self.context: zmq.Context[Any] = zmq.Context(io_threads=threads)
        self.context.set(zmq.MAX_SOCKETS, int(self.context.get(zmq.SOCKET_LIMIT)))
        self.loop, self.threads, self.peer_timeout = loop, threads, peer_timeout
        self.ports: set[int] = set()
        """Every data port that it has dialled."""
        # ZMQ allocates each message, and glibc would hand each back to the kernel, whose page
        # faults cost more than the network. It keeps up to twice the largest block ever freed.
        np.empty(30 << 20, np.uint8)

    def close(self) -> None:
        self.context.destroy()


@dataclass
class DataSocket:
    """A connection for KV, which one read uses at a time."""

    socket: "zmq.Socket[bytes]"
    fd: int
    sent: int = 0
    landed: int = 0


class DataConnection:
    """The connections to one source's data port. Once one has been lost, every use raises."""

    def __init__(self, client: DataClient, host: str, port: pb.DataPort, encrypts: bool) -> None:
        self.client, self.native, self.address = client, port.native, Address(host, port.port)
        self.turns, self.ids = Credit(client.loop, _TURNS), itertools.count(1)
        self._port, self._encrypts, self._lost = port, encrypts, ""
        # With this many, a small pull still gets one beside several that take half of the rest.
        self._credit, self._idle = Credit(client.loop, 2 * client.threads + 2), list[DataSocket]()
        self._control: list[zmq.Socket[bytes]] = []
        self._answers: dict[int, Answer] = {}
        self._messages = bytearray(2 * wire.MESSAGE)

    @property
    def is_open(self) -> bool:
        return bool(self._control)

    @property
    def alive(self) -> bool:
        return not self._lost

    def open(self, timeout: float | None = None) -> None:
        """Connect and block for the handshake, since ZMQ would show a refusal only as silence."""
        if self._control:
            return
        if not 0 < self.address.port < 1 << 16:
            raise TransportUnavailableError("it names no data port")
        if self._encrypts and not self._port.curve_key:
            raise TransportUnavailableError("its data port does not encrypt")
        timeout = timeout or self.client.peer_timeout
        self.client.ports.add(self.address.port)
        self._resolve(timeout)
        with ExitStack() as unless_open, _descriptors():
            control = unless_open.enter_context(self._socket())
            # The default address is made of the descriptor, which a closed socket may still hold.
            events = control.get_monitor_socket(_EVENTS, f"inproc://{secrets.token_hex(8)}")
            unless_open.callback(_close, control, events)
            self._dial(control)
            if not events.poll(int(timeout * 1000)):
                raise self.silence()
            handshake = recv_monitor_message(events)
            if handshake["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                why = "it has too many" if handshake["value"] == FULL else "it has another key now"
                why = "it hung up" if handshake["event"] == zmq.EVENT_DISCONNECTED else why
                raise PeerUnavailableError(
                    f"the data port {self.address} refused the connection: {why}"
                )
            unless_open.pop_all()
        self._control = [control, events]
        wire.open_message(pipes.address_of(self._messages))
        self.client.loop.post(self._watch)

    def _resolve(self, timeout: float) -> None:
        """Find which of a name's addresses answers. ZMQ would try only the first of one family."""
        with suppress(ValueError):
            ipaddress.ip_address(self.address.host)
            return
        try:
            with socket.create_connection((self.address.host, self.address.port), timeout) as probe:
                self.address = Address(*probe.getpeername()[:2])
        except OSError:
            raise self.silence() from None

    def _socket(self) -> "zmq.Socket[bytes]":
        made = open_socket(self.client.context, zmq.DEALER, self.address.host, MAX_REPLY_BYTES)
        made.sndhwm = made.rcvhwm = 0  # What is asked for is the bound.
        try:
            present_key(made, self._port)
        except TransportUnavailableError:
            made.close()
            raise
        return made

    def _dial(self, made: "zmq.Socket[bytes]") -> None:
        made.connect(f"tcp://{self.address}")

    def silence(self) -> PeerUnavailableError:
        return PeerUnavailableError(
            f"the data port {self.address} did not answer in time; if a firewall is in the way, "
            "give the source a fixed --data-port and open it"
        )

    def check(self) -> None:
        if self._lost:
            raise PeerUnavailableError(self._lost)

    def lose(self, error: TransferError) -> TransferError:
        """Fail every call that waits and every later use, and return the error."""
        self._lost = self._lost or str(error)
        self._fail_calls(error)
        return error

    def _fail_calls(self, error: TransferError) -> None:
        while self._answers:
            self._answers.popitem()[1].set(error=type(error)(*error.args))

    # Calls with small replies, which share one connection.

    def _watch(self) -> None:
        if self._control:
            for each, handler in zip(self._control, (self._receive, self._on_event), strict=True):
                self.client.loop.watch(each.fileno(), handler)
                handler()  # ZMQ signals only a change.

    def _on_event(self) -> None:
        while self._control[1].poll(0):
            if recv_monitor_message(self._control[1])["event"] == zmq.EVENT_DISCONNECTED:
                self._receive()
                self.lose(PeerUnavailableError(f"the data port {self.address} has hung up"))

    def _send(self, operation: int, body: bytes, *fields: int) -> int:
        """Send a request, and return its id. `fields` are a `wire.Request`'s from `seen` on."""
        self.check()
        numbers = next(self.ids), operation, *fields
        request = bytearray(
            struct.pack(f"16x{len(numbers)}q", *numbers).ljust(wire.READER, b"\0") + body
        )
        message, data = pipes.address_of(self._messages) + wire.MESSAGE, pipes.address_of(request)
        if wire.send(self._control[0].underlying, message, data, len(request)):
            raise self.lose(status.error_of(status.BROKEN, f"the data port {self.address}"))
        return numbers[0]

    def tell(self, operation: int, body: bytes, *fields: int) -> None:
        """Send a request whose reply does not matter."""
        self._send(operation, body, *fields)
        self._receive()  # The send may have used up ZMQ's signal.

    async def call(
        self, operation: int, body: bytes, *fields: int, wait: float = 0
    ) -> tuple[int, bytes]:
        """Make a call. With `wait`, silence for that long means that nothing has changed."""
        number, answer = self._send(operation, body, *fields), Answer()
        self._answers[number] = answer
        self._receive()
        if await self.client.loop.wait(answer, wait or self.client.peer_timeout):
            return await answer
        del self._answers[number]
        if wait:
            return fields[0], b""
        raise self.lose(self.silence())

    def _receive(self) -> None:
        socket, message = self._control[0].underlying, pipes.address_of(self._messages)
        while True:
            data, size = wire.receive(socket, message)
            if not size:
                return
            if not (data and wire.Reply(data).id):  # Nothing says which call it was.
                self._fail_calls(status.error_of(status.DAMAGED, f"the data port {self.address}"))
            elif answer := self._answers.pop((reply := wire.Reply(data)).id, None):
                payload = string_at(data + wire.PAYLOAD, size - wire.PAYLOAD)
                answer.set((reply.result, payload))

    # Connections for KV.

    @asynccontextmanager
    async def sockets(self, wanted: int) -> AsyncIterator[list[DataSocket]]:
        """Take one connection, and up to `wanted` if that leaves others their share."""
        async with self._credit:
            self.check()
            more, taken = min(wanted - 1, self._credit.free // 2), list[DataSocket]()
            self._credit.free -= more
            try:
                while len(taken) <= more:
                    taken.append(self._idle.pop() if self._idle else self._connect())
                yield taken
                self._idle += reversed(taken)
            except BaseException:
                for each in taken:  # Replies are still on their way, and must reach no other read.
                    each.socket.close()
                raise
            finally:
                for _ in range(more):
                    self._credit.give()

    def _connect(self) -> DataSocket:
        with _descriptors():
            self._dial(made := self._socket())
        return DataSocket(made, made.fileno())

    def close(self) -> None:
        """Close it on the loop, or after that has ended, once nothing uses it."""
        while self._idle:
            self._idle.pop().socket.close()
        if self._control:
            for each in self._control:
                self.client.loop.watch(each.fileno(), None)
            _close(*self._control)
            wire.close_message(pipes.address_of(self._messages))
            self._control = []


@contextmanager
def _descriptors() -> Iterator[None]:
    try:
        yield
    except zmq.ZMQError as error:
        if error.errno != errno.EMFILE:
            raise
        raise TransferError(
            "no file descriptor is left for a connection; raise ulimit -n"
        ) from None


def _close(control: "zmq.Socket[bytes]", events: "zmq.Socket[bytes]") -> None:
    control.disable_monitor()
    events.close(linger=0)
    control.close()
