"""The contract of a transport. Transports move bytes, and know no model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from kvtransfer.cache import PagedCache
from kvtransfer.errors import TransportUnavailableError
from kvtransfer.kernels import Kernel
from kvtransfer.layout import KVLayout
from kvtransfer.plan import Move
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1.transport_pb2 import DataPort
from kvtransfer.transport.chunks.client import ChunkClient, ChunkLink
from kvtransfer.transport.chunks.server import ChunkServer
from kvtransfer.transport.chunks.wire import Claim
from kvtransfer.transport.sink import Sink


@dataclass(frozen=True)
class TransportContext:
    """What the transports of one connector share."""

    cache: PagedCache
    kernel: Kernel
    chunks: ChunkClient
    trust: Trust
    peer_timeout: float
    ucx_devices: str
    nixl_backend: str

    @property
    def encrypts(self) -> bool:
        """Whether KV must be encrypted on a network."""
        return self.trust.certificates is not None


@dataclass(frozen=True, eq=False)
class SourceInfo:
    """A source rank, as it describes itself."""

    address: Address
    layout: KVLayout
    blocks: int
    data: DataPort

    def chunks(self, context: TransportContext, sender: str) -> ChunkLink:
        """Make a new link to its data port, for the chunks of the named sender."""
        if context.encrypts and not self.data.curve_key:
            raise TransportUnavailableError("its data port does not encrypt")
        return ChunkLink(context.chunks, self.address.host, self.data, sender)


@dataclass(frozen=True)
class Link:
    """A lasting connection to one source rank. Several pulls may read through it at once."""

    read: Callable[[Sequence[Move], Claim, Sink], None]
    """Lands every byte through the sink, or raises. It calls `sink.check` often while it waits."""
    close: Callable[[], None]
    """Is called once no read is in progress."""
    ping: Callable[[], None] = lambda: None
    """Raises unless every port that a read would use answers."""
    alive: Callable[[], bool] = lambda: True
    """False once the source is known to be gone. It must not block."""
    notice: str = ""
    """Why the link works less well than it should, if so. Such a link counts as a fallback."""


class Transport(ABC):
    """One way in and out of one cache.

    Whatever cannot work raises TransportUnavailableError, with the reason and the remedy. `named`
    means that the user asked for this transport, so it is used even where another is faster.
    """

    name: ClassVar[str]
    cleartext: ClassVar[bool] = False
    """Whether it crosses a network and cannot encrypt."""

    def __init__(self, context: TransportContext) -> None:
        self.context = context

    def prepare(self, named: bool) -> None:  # noqa: B027
        """Do any slow set-up, once. It comes before `serve` and `connect`."""

    @abstractmethod
    def serve(self, chunks: ChunkServer) -> bytes:
        """Become a source, once, and return the endpoint that readers pass to `connect`."""

    @abstractmethod
    def connect(self, remote: SourceInfo, endpoint: bytes, named: bool) -> Link: ...

    def close(self) -> None:  # noqa: B027
        """Free the transport, and destroy any endpoint with a write in flight, so its pull ends."""
