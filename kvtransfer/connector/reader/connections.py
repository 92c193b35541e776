"""A reader's connections to source ranks: a gRPC channel, a layout and a link for each."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from google.protobuf.message import Message

from kvtransfer.errors import LeaseLostError, PeerUnavailableError
from kvtransfer.plan import Move
from kvtransfer.rpc import shortcut
from kvtransfer.rpc.channel import dial
from kvtransfer.rpc.codec import layout_from_proto
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.ticket import Source
from kvtransfer.rpc.tracing import metadata
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.rpc.v1.connector_pb2_grpc import ConnectorStub
from kvtransfer.transport import Claim, Link, Sink, SourceInfo
from kvtransfer.transport.chunks.checksums import CHECKSUMS
from kvtransfer.transport.chunks.client import ChunkLink
from kvtransfer.transport.manager import TransportManager

_IDLE_SECONDS = 600
_Reply = TypeVar("_Reply", bound=Message)

log = logging.getLogger(__name__)


class SourceConnection:
    """A connection to one incarnation of one source rank. `connect` sets the attributes below."""

    remote: SourceInfo
    transport: str
    link: Link
    checksums: ChunkLink

    def __init__(self, source: Source, trust: Trust, timeout: float) -> None:
        self.address, self.incarnation = source.address, source.incarnation
        self.timeout, self.connected, self.lost = timeout, False, False
        self.users, self.last_used = 0, time.monotonic()
        self._trust = trust
        self._channel = dial(self.address, trust, timeout)
        self._stub = ConnectorStub(self._channel)
        self._shortcut: shortcut.ShortcutClient | None = None
        self._connecting = threading.Lock()
        self._open = ExitStack()
        self._open.callback(self._channel.close)

    def call(
        self, method: str, request: Message, reply: type[_Reply], patient: bool = True
    ) -> _Reply:
        """Make a call of connector.proto, over the Unix socket if there is one."""
        timeout = self.timeout if patient else self.timeout / 4
        try:
            if self._shortcut is not None:
                return reply.FromString(self._shortcut.call(method, request, timeout))
            with typed_errors(self.address):
                invoke = getattr(self._stub, method)
                answer: _Reply = invoke(request, timeout=timeout, metadata=metadata(self._trust))
                return answer
        except PeerUnavailableError:
            self.lost = True
            raise

    def connect(self, transports: TransportManager) -> None:
        """Learn the geometry, and take the first transport that works."""
        # The call is outside the lock, so that pulls from a silent peer all give up together.
        described = self.call("Describe", pb.DescribeRequest(), pb.Description)
        if described.incarnation != self.incarnation:
            self.lost = True
            raise LeaseLostError(f"{self.address} has restarted since it issued the ticket")
        with self._connecting:
            if not self.connected:
                layout = layout_from_proto(described.layout)
                self.remote = SourceInfo(self.address, layout, described.blocks, described.data)
                self.checksums = self.remote.chunks(transports.context, CHECKSUMS)
                self._open.callback(self.checksums.close)
                self.transport, self.link = transports.connect(self.remote, self._endpoint)
                self._open.callback(self.link.close)
                self._take_shortcut(described)
                self.connected = True

    def _endpoint(self, transport: str, named: bool) -> bytes:
        request = pb.ConnectRequest(transport=transport, named=named)
        return self.call("Connect", request, pb.ConnectReply).endpoint

    def _take_shortcut(self, described: pb.Description) -> None:
        if self.transport == "local" and described.HasField("shortcut"):
            try:
                self._shortcut = shortcut.ShortcutClient(described.shortcut, self.address)
                self._open.callback(self._shortcut.close)
            except OSError as error:
                log.debug("lease calls to %s stay on gRPC: %s", self.address, error)

    def read(self, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
        try:
            self.link.read(moves, claim, sink)
        except PeerUnavailableError:
            self.lost = True
            raise

    def close(self) -> None:
        self._open.close()


class SourceConnections:
    """Keeps connections between pulls. Closing an unused one unmaps its source's pool."""

    def __init__(self, trust: Trust, timeout: float) -> None:
        self._trust, self._timeout = trust, timeout
        self._known: dict[tuple[Address, bytes], SourceConnection] = {}
        self._retired: list[SourceConnection] = []
        self._lock = threading.Lock()

    @contextmanager
    def use(self, sources: Sequence[Source]) -> Iterator[list[SourceConnection]]:
        with self._lock:
            peers = [self._find(source) for source in sources]
            for peer in peers:
                peer.users += 1
        try:
            yield peers
        finally:
            with self._lock:
                for peer in peers:
                    peer.users, peer.last_used = peer.users - 1, time.monotonic()

    def _find(self, source: Source) -> SourceConnection:
        key = source.address, source.incarnation
        if key in self._known and self._known[key].lost:  # One failure condemns no later pull.
            self._retired.append(self._known.pop(key))
        if key not in self._known:
            self._known[key] = SourceConnection(source, self._trust, self._timeout)
        return self._known[key]

    def sweep(self, everyone: bool = False) -> None:
        """Retire the connections that are lost, replaced or idle, and close those not in use."""
        idle_since = time.monotonic() - _IDLE_SECONDS
        with self._lock:
            # Read once, since a peer connects outside this lock.
            connected = [peer for peer in self._known.values() if peer.connected]
            replaced = {*connected} - {*{peer.address: peer for peer in connected}.values()}
            for key, peer in list(self._known.items()):
                idle = not peer.users and peer.last_used < idle_since
                gone = peer.lost or (peer.connected and not peer.link.alive())
                if everyone or gone or idle or peer in replaced:
                    self._retired.append(self._known.pop(key))
            unused = [peer for peer in self._retired if not peer.users]
            self._retired = [peer for peer in self._retired if peer.users]
        for peer in unused:
            peer.close()
