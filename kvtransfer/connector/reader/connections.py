"""A reader's connections to source ranks: a gRPC channel, a layout, a link and leases for each."""

import ctypes
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from google.protobuf.message import Message

from kvtransfer.connector.reader.leases import Leases, MappedLeases, PortLeases, RpcLeases
from kvtransfer.errors import CorruptDataError, LeaseLostError, PeerUnavailableError
from kvtransfer.rpc.channel import dial
from kvtransfer.rpc.codec import layout_from_proto
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.ticket import Source
from kvtransfer.rpc.tracing import metadata
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.rpc.v1.connector_pb2_grpc import ConnectorStub
from kvtransfer.transport import Link, SourceInfo, TransportManager
from kvtransfer.transport.chunks.connection import DataConnection
from kvtransfer.transport.progress import Credit, Loop, Task

_IDLE_SECONDS = 600
_CALLS = 512
"""The most gRPC calls at once to one source, which takes 1,024 in all."""


class SourceChannel:
    """The gRPC channel to one source rank."""

    def __init__(self, address: Address, trust: Trust, timeout: float) -> None:
        self.address, self.timeout, self.lost, self._trust = address, timeout, False, trust
        self._channel = dial(address, trust, timeout)
        self._stub, self._stuck = ConnectorStub(self._channel), False

    def begin(self, method: str, request: Message, patient: bool = True) -> Any:
        """Start a call of connector.proto, and return gRPC's future."""
        timeout = self.timeout if patient else self.timeout / 4
        invoke = getattr(self._stub, method).future
        try:
            return invoke(request, timeout=timeout, metadata=metadata(self._trust))
        except RuntimeError as error:
            # gRPC could not start the channel's thread. No later call would end, and neither would
            # its `close` or its destructor, so the channel is never freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._channel))
            self.lost = self._stuck = True
            raise PeerUnavailableError(f"cannot call {self.address}: {error}") from None

    def reply(self, call: Any) -> Any:
        try:
            with typed_errors(self.address):
                return call.result()
        except PeerUnavailableError:
            self.lost = True
            raise

    def call(self, method: str, request: Message) -> Any:
        return self.reply(self.begin(method, request))

    def close(self) -> None:
        if not self._stuck:
            self._channel.close()


class SourceConnection:
    """A connection to one incarnation of one source rank. `connect` sets the attributes below."""

    remote: SourceInfo
    transport: str
    link: Link
    leases: Leases

    def __init__(self, source: Source, transports: TransportManager) -> None:
        context = transports.context
        self.address, self.incarnation = source.address, source.incarnation
        self.channel = SourceChannel(self.address, context.trust, context.peer_timeout)
        self.connected, self.users, self.last_used = False, 0, time.monotonic()
        self.connecting: Task[None] | None = None
        self.ask = partial(_ask, context.loop, Credit(context.loop, _CALLS), self.channel)
        self._transports = transports
        self._port: DataConnection | None = None
        self._open = ExitStack()
        self._open.callback(self.channel.close)

    @property
    def lost(self) -> bool:
        return self.channel.lost or not (self._port is None or self._port.alive)

    def connect(self, needs_port: bool) -> None:
        """Learn the geometry, and take the first transport that works. It blocks."""
        context = self._transports.context
        described = self.channel.call("Describe", pb.DescribeRequest())
        if described.incarnation != self.incarnation:
            raise LeaseLostError(f"{self.address} has restarted since it issued the ticket")
        layout = layout_from_proto(described.layout)
        pools = tuple(described.pools) or (described.blocks,) * len(layout.groups)
        if len(pools) != len(layout.groups):
            raise CorruptDataError(f"{self.address} describes pools that are not its layout's")
        port = DataConnection(context.client, self.address.host, described.data, context.encrypts)
        self.remote, self._port = SourceInfo(self.address, layout, pools, port), port
        self.transport, self.link = self._transports.connect(self.remote, self._endpoint)
        self._open.callback(self.link.close)
        if needs_port:
            port.open()
        self.leases = rpc = RpcLeases(self.ask)
        if table := self.link.table:
            self.leases = MappedLeases(
                rpc, table, self.link.alive, context.workers, context.peer_timeout
            )
        elif port.native and port.is_open:
            self.leases = PortLeases(rpc, port)
        self.connected = True

    def _endpoint(self, transport: str, named: bool) -> bytes:
        request = pb.ConnectRequest(transport=transport, named=named)
        return bytes(self.channel.call("Connect", request).endpoint)

    def close_port(self) -> None:
        """Close what belongs to the loop: on its thread, or once it has ended."""
        if self._port is not None:
            self._port.close()

    def close(self) -> None:
        """Close the rest. To unmap a large pool takes long."""
        self._open.close()


async def _ask(
    loop: Loop,
    calls: Credit,
    channel: SourceChannel,
    method: str,
    request: Message,
    patient: bool = True,
) -> Any:
    async with calls:
        if channel.lost:  # Those that waited give up together with the first.
            raise PeerUnavailableError(f"{channel.address} is unavailable")
        await loop.signal_of(call := channel.begin(method, request, patient))
    return channel.reply(call)


class SourceConnections:
    """Keeps connections between pulls. Only the progress loop uses it."""

    def __init__(self, transports: TransportManager, threads: Executor, verifies: bool) -> None:
        self._transports, self._threads, self._verifies = transports, threads, verifies
        self._known: dict[tuple[Address, bytes], SourceConnection] = {}
        self._retired: list[SourceConnection] = []

    @contextmanager
    def use(self, sources: Sequence[Source]) -> Iterator[list[SourceConnection]]:
        peers = [self._find(source) for source in sources]
        for peer in peers:
            peer.users += 1
        try:
            yield peers
        finally:
            for peer in peers:
                peer.users, peer.last_used = peer.users - 1, time.monotonic()

    def _find(self, source: Source) -> SourceConnection:
        key = source.address, source.incarnation
        if (peer := self._known.get(key)) and peer.lost:  # One failure condemns no later pull.
            self._retired.append(peer)
        if peer is None or peer.lost:
            peer = self._known[key] = SourceConnection(source, self._transports)
        return peer

    def connect(self, peer: SourceConnection) -> Task[None]:
        """Connect a peer that is in use. All the pulls that wait for it share one thread."""
        loop = self._transports.context.loop

        async def connect() -> None:
            try:
                await loop.offload(self._threads, partial(peer.connect, self._verifies))
            except Exception:
                peer.channel.lost = True
                raise

        peer.connecting = peer.connecting or loop.spawn(connect())
        return peer.connecting

    def sweep(self, everyone: bool = False) -> None:
        """Retire the connections that are lost, replaced or idle, and close those not in use."""
        idle_since = time.monotonic() - _IDLE_SECONDS
        # Read once, since a peer connects on another thread.
        connected = [peer for peer in self._known.values() if peer.connected]
        replaced = {*connected} - {*{peer.address: peer for peer in connected}.values()}
        for key, peer in list(self._known.items()):
            lasting = peer.connected and peer.link.lasting
            idle = not (peer.users or lasting) and peer.last_used < idle_since
            gone = peer.lost or (peer.connected and not peer.link.alive())
            if everyone or gone or idle or peer in replaced:
                self._retired.append(self._known.pop(key))
        for peer in [peer for peer in self._retired if not peer.users]:
            self._retired.remove(peer)
            peer.close_port()
            with suppress(RuntimeError):  # No thread could start, but the call stays queued.
                self._threads.submit(peer.close)
