"""The `Connector`, which checks its caller's arguments and ties a source and a reader together."""

import logging
import math
import secrets
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from numbers import Real
from typing import Self

from kvtransfer.cache import PagedCache
from kvtransfer.connector.reader.manager import PullManager, PullSpec
from kvtransfer.connector.reader.pull import Pull, Readers
from kvtransfer.connector.source.service import LeaseService, Offer
from kvtransfer.errors import ConfigError, InvalidRequestError
from kvtransfer.kernels import kernel_for
from kvtransfer.keys import PromptLike, digest_of
from kvtransfer.plan import Blocks, block_tables
from kvtransfer.rpc import shortcut
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import TransportContext
from kvtransfer.transport.chunks.checksums import CHECKSUMS, ChecksumSender
from kvtransfer.transport.chunks.client import ChunkClient
from kvtransfer.transport.chunks.server import ChunkServer
from kvtransfer.transport.manager import (
    TransportManager,
    check_transport,
    resolve_nixl_backend,
    resolve_ucx_devices,
)

_SWEEP_SECONDS = 0.2
_TIMEOUT = 600.0

log = logging.getLogger(__name__)


class Connector:
    """Offers a cache's blocks to others, and pulls KV into it. Safe to share among threads.

    Args:
        listen: `host:port` for the control plane. Only a source needs it. Port 0 picks a free one.
        advertise_host: The host that tickets name, if not that of `listen`.
        data_port: The port for packed chunks. 0 picks a free one.
        transport: What pulls use. "auto" takes the fastest that works; a name never falls back.
        ucx_devices: Such as "mlx5_0:1,mlx5_1:1". Beyond loopback, the default is UCX's own.
        nixl_backend: What carries the `ucx` transport: "UCX", or "LIBFABRIC" for AWS's EFA.
        allow_lossy: Accept KV whose conversion to this cache's dtype loses precision.
        verify_checksums: Compare what each pull landed with the source's blocks, by checksum.
        trust: The cluster token and TLS. Defaults to `Trust.from_environment()`.
        threads: For copies in host memory. Defaults to the cores, up to 8.
        peer_timeout: Seconds of silence after which a peer is given up.
        lease_ttl: Seconds for which a lease outlives its last renewal.
    """

    _services: Sequence[Service] = ()
    _fence_pulls = True

    def __init__(
        self,
        cache: PagedCache,
        *,
        listen: str | None = None,
        advertise_host: str | None = None,
        data_port: int = 0,
        transport: str = "auto",
        ucx_devices: str | None = None,
        nixl_backend: str = "UCX",
        allow_lossy: bool = False,
        verify_checksums: bool = False,
        trust: Trust | None = None,
        threads: int | None = None,
        peer_timeout: float = PEER_TIMEOUT,
        lease_ttl: float = PEER_TIMEOUT,
    ) -> None:
        check_transport(transport)
        if not (0 < peer_timeout < 1e6 and 0 < lease_ttl < 1e6):
            raise ConfigError("peer_timeout and lease_ttl must be between 0 and a million seconds")
        trust = trust or Trust.from_environment()
        bind = None if listen is None else Address.parse(listen)
        devices = resolve_ucx_devices(ucx_devices, bind, trust)
        backend = resolve_nixl_backend(nixl_backend, trust)
        self.cache, self._closed = cache, threading.Event()
        self._address: Address | None = None
        self._server: Server | None = None
        with ExitStack() as opened:
            kernel = opened.enter_context(closing(kernel_for(cache.device, threads)))
            client = opened.enter_context(closing(ChunkClient(peer_timeout)))
            context = TransportContext(cache, kernel, client, trust, peer_timeout, devices, backend)
            self._transports = TransportManager(context, transport)
            self._lease_service = LeaseService(self._transports, lease_ttl)
            self._pull_manager = PullManager(self._transports, allow_lossy, verify_checksums)
            opened.callback(self._pull_manager.close)
            if bind is None:
                self._transports.start(None)
            else:
                self._listen(opened, bind, advertise_host, data_port)
            opened.callback(self._lease_service.close)
            sweeper = threading.Thread(target=self._sweep, name="kvtransfer-sweep", daemon=True)
            sweeper.start()
            opened.callback(sweeper.join)
            self._opened = opened.pop_all()

    def _listen(self, opened: ExitStack, bind: Address, host: str | None, data_port: int) -> None:
        """Become a source: open the gRPC port, the data port and the Unix socket."""
        context, leases = self._transports.context, self._lease_service
        service = Service(pb.DESCRIPTOR.services_by_name["Connector"], leases)
        self._server = Server(bind, context.trust, [service, *self._services])
        opened.callback(self._server.stop)
        data, timeout = Address(bind.host, data_port), context.peer_timeout
        chunks = ChunkServer(
            self.cache, context.kernel, data, leases.authorize, timeout, context.encrypts
        )
        chunks.senders[CHECKSUMS] = ChecksumSender(context.kernel)
        leases.description.data.CopyFrom(chunks.port)
        self._transports.start(opened.enter_context(closing(chunks)))
        if shortcut.SUPPORTED:
            nearby = opened.enter_context(closing(shortcut.ShortcutServer(service)))
            leases.description.shortcut.CopyFrom(nearby.endpoint)
        self._address = _advertised(bind, host, self._server.port)
        self._server.start()

    def _sweep(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            try:
                self._lease_service.expire()
                self._pull_manager.sweep()
            except Exception:  # Without this thread, no abandoned lease would ever expire.
                log.exception("could not sweep the leases and pulls")

    @property
    def address(self) -> str | None:
        """The address that this connector's tickets name, if it listens."""
        return str(self._address) if self._address else None

    @property
    def leases(self) -> int:
        """How many offers are not done yet."""
        return len(self._lease_service)

    @property
    def fallbacks(self) -> Mapping[str, int]:
        """For how many peers "auto" passed over each transport, or `ucx` itself ran on TCP."""
        return dict(self._transports.fallbacks)

    def offer(
        self,
        prompt: PromptLike,
        blocks: Blocks,
        *,
        filled: int | None = None,
        timeout: float = _TIMEOUT,
    ) -> Offer:
        """Lease the blocks that hold a prompt's KV to whoever brings the offer's ticket.

        `filled` says how many tokens are written so far, if not all; see `Offer.advance`.
        However often it is renewed, the lease ends after `timeout` seconds.
        """
        return self._offer(secrets.token_bytes(16), prompt, blocks, filled, timeout)

    def _offer(
        self,
        lease: bytes,
        prompt: PromptLike,
        blocks: Blocks,
        filled: int | None = None,
        timeout: float = _TIMEOUT,
    ) -> Offer:
        if self._address is None or self._closed.is_set():
            raise ConfigError("only an open connector with a `listen` address can offer")
        filled = len(prompt) if filled is None else filled
        if not 0 <= filled <= len(prompt):
            raise InvalidRequestError(f"cannot fill {filled} of {len(prompt)} offered tokens")
        _check_timeout(timeout)
        offer = self._lease_service.offer(self._address, lease, prompt, blocks, timeout)
        offer.advance(filled)
        if self._closed.is_set():  # It closed meanwhile, perhaps before this lease was opened.
            offer.revoke()
        return offer

    def pull(
        self,
        ticket: Ticket,
        prompt: PromptLike,
        blocks: Blocks,
        *,
        start: int = 0,
        stop: int | None = None,
        readers: Readers | None = None,
        rank: int | None = None,
        timeout: float = _TIMEOUT,
    ) -> Pull:
        """Start to copy tokens [start, stop) of the ticket's prompt into `blocks`.

        `blocks` is this cache's table from token 0 on. The ranks of a sharded destination each
        call this with the same `readers` and their own `rank`. Bad arguments raise here and leave
        the ticket alone; otherwise the pull spends it, whatever comes of it.
        """
        readers, layout = readers or Readers.new(1), self.cache.layout
        stop = len(prompt) if stop is None else stop
        if not isinstance(ticket, Ticket):
            raise InvalidRequestError("pull takes a Ticket; read one with Ticket.from_bytes")
        if not 0 <= start <= stop <= len(prompt):
            raise InvalidRequestError(
                f"tokens [{start}, {stop}) are not within the prompt's {len(prompt)}"
            )
        rank = 0 if rank is None and readers.count == 1 else rank
        if rank is None or not 0 <= rank < readers.count:
            raise InvalidRequestError(f"rank {rank} is not among the {readers.count} readers")
        _check_timeout(timeout)
        if stop != len(prompt) and any(group.state for group in layout.groups):
            raise InvalidRequestError(
                f"recurrent state is valid after the {len(prompt)} offered tokens, not after "
                f"{stop}; offer exactly the tokens that will be pulled"
            )
        tokens = range(start, stop)
        tables = block_tables(layout, self.cache.blocks, blocks, tokens, stop, self.cache.sharing)
        spec = PullSpec(ticket, digest_of(prompt), len(prompt), tokens, tables, readers, rank)
        return Pull(self._pull_manager.start(spec, timeout, self._fence_pulls))

    def renew(self, ticket: Ticket) -> None:
        """Keep a ticket alive until its pull starts. Call it every `ticket.ttl / 3` seconds."""
        self._pull_manager.renew(ticket)

    def release(self, ticket: Ticket) -> None:
        """Give back a ticket that will not be pulled, so that its source frees it at once."""
        self._pull_manager.release(ticket)

    def close(self) -> None:
        """Revoke the offers, and cancel and drain the pulls."""
        self._closed.set()
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_timeout(seconds: float) -> None:
    if not (isinstance(seconds, Real) and 0 <= seconds < math.inf):
        raise InvalidRequestError(f"timeout is {seconds}; it must be a number of seconds")


def _advertised(bind: Address, host: str | None, port: int) -> Address:
    if host is None and bind.is_wildcard:
        try:
            host = socket.gethostbyname(socket.gethostname())
        except OSError:
            host = socket.gethostname()
        level = logging.WARNING if Address(host, port).is_loopback else logging.INFO
        log.log(level, "tickets will name host %s; set --advertise-host to name another", host)
    return Address.parse(str(Address(host or bind.host, port)))
