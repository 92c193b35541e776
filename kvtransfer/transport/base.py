"""The contract of a transport. Transports move bytes, and know no model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from kvtransfer.cache import PagedCache
from kvtransfer.kernels import Kernel
from kvtransfer.layout import Ints, KVLayout
from kvtransfer.plan import Move, Watermark
from kvtransfer.rpc.trust import Address
from kvtransfer.transport.sink import Sink

Authorize = Callable[[bytes, bytes], tuple[Sequence[Ints], Watermark]]
"""From a lease id and a pull id to the lease's block tables and its watermark, or an error."""


@dataclass(frozen=True, eq=False)
class Remote:
    """A source rank, as it describes itself."""

    address: Address
    layout: KVLayout
    blocks: int


@dataclass(frozen=True)
class Claim:
    """What lets one pull read one source rank. The tables are checked against its pool."""

    lease: bytes
    pull: bytes
    tables: Sequence[Ints]


class Link(ABC):
    """A lasting connection to one source rank. Several pulls may read through it at once."""

    @abstractmethod
    def read(self, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
        """Land every byte through the sink, or raise. Call `sink.check` often while waiting."""

    def alive(self) -> bool:
        """False once the source is known to be gone. It must not block."""
        return True

    @abstractmethod
    def close(self) -> None:
        """Called once no read is in progress."""


class Transport(ABC):
    """One way in and out of one cache."""

    name: ClassVar[str]

    def __init__(self, cache: PagedCache, kernel: Kernel, peer_timeout: float) -> None:
        self.cache, self.kernel, self.peer_timeout = cache, kernel, peer_timeout

    @abstractmethod
    def serve(self, listen: Address, authorize: Authorize) -> bytes:
        """Become a source, and return the endpoint that readers pass to `connect`."""

    @abstractmethod
    def connect(self, remote: Remote, endpoint: bytes) -> Link:
        """Raises TransportUnavailableError, with the reason, if this pair cannot use it."""

    @abstractmethod
    def close(self) -> None: ...
