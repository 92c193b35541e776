"""The contract of a transport. Transports move bytes, and know no model."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar

from kvtransfer.cache import PagedCache
from kvtransfer.layout import KVLayout
from kvtransfer.plan import Move
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.transport.chunks.connection import DataClient, DataConnection
from kvtransfer.transport.chunks.port import DataPort
from kvtransfer.transport.sink import Destination, Sink
from kvtransfer.transport.table import Claim, SharedTable


@dataclass(frozen=True)
class TransportContext(Destination):
    """What the transports of one connector share."""

    client: DataClient
    trust: Trust
    peer_timeout: float
    ucx_devices: str
    nixl_backend: str

    @classmethod
    def open(
        cls,
        opened: ExitStack,
        cache: PagedCache,
        threads: int | None,
        trust: Trust,
        peer_timeout: float,
        ucx_devices: str,
        nixl_backend: str,
    ) -> "TransportContext":
        """Start the threads, which end when `opened` closes."""
        to = Destination.start(opened, cache, threads)
        client = DataClient(to.loop, to.kernel.threads, peer_timeout)
        opened.callback(client.close)
        opened.callback(to.loop.close)
        return cls(
            **vars(to),
            client=client,
            trust=trust,
            peer_timeout=peer_timeout,
            ucx_devices=ucx_devices,
            nixl_backend=nixl_backend,
        )

    @property
    def encrypts(self) -> bool:
        """Whether KV must be encrypted on a network."""
        return self.trust.certificates is not None


@dataclass(frozen=True, eq=False)
class SourceInfo:
    """A source rank, as it describes itself."""

    address: Address
    layout: KVLayout
    pools: tuple[int, ...]
    """How many blocks each group has."""
    port: DataConnection
    """Its data port, which whoever needs it opens."""

    def extent(self, tensor: int) -> int:
        """How many bytes from a tensor's start its blocks can touch."""
        blocks = max(self.pools[plane.group] for plane in self.layout.tensors[tensor])
        return self.layout.extent(tensor, blocks)


@dataclass(frozen=True)
class Link:
    """A lasting connection to one source rank. Several pulls may read through it at once."""

    read: Callable[[Sequence[Move], Claim, Sink], Awaitable[None]]
    """Lands every byte through the sink, or raises. It runs on the progress loop."""
    close: Callable[[], None] = lambda: None
    """Is called once no read is in progress."""
    alive: Callable[[], bool] = lambda: True
    """False once the source is known to be gone. It must not block."""
    table: SharedTable | None = None
    """The source's leases, if the link has mapped them."""
    notice: str = ""
    """Why the link works less well than it should, if so. Such a link counts as a fallback."""
    lasting: bool = False
    """Whether it is kept while idle, since it takes seconds to open. `alive` then ends it."""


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
    def serve(self, port: DataPort) -> bytes:
        """Become a source, once, and return the endpoint that readers pass to `connect`."""

    @abstractmethod
    def connect(self, remote: SourceInfo, endpoint: bytes, named: bool) -> Link: ...

    def close(self) -> None:  # noqa: B027
        """Free the transport, and destroy any endpoint with a write in flight, so its pull ends."""
