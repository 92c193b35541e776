"""The `Connector`, which checks its caller's arguments and ties a source and a reader together."""

import itertools
import logging
import math
import secrets
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from numbers import Real
from typing import Any, Self

from kvtransfer.cache import PagedCache
from kvtransfer.connector.reader.interrupts import DeferredInterrupt
from kvtransfer.connector.reader.leases import SWEEP_SECONDS
from kvtransfer.connector.reader.manager import PullManager
from kvtransfer.connector.reader.parts import Parts
from kvtransfer.connector.reader.pull import Pull, Readers
from kvtransfer.connector.reader.task import PullSpec
from kvtransfer.connector.source.service import NOT_A_SOURCE, LeaseService, Offer, Stream
from kvtransfer.errors import ConfigError, InvalidRequestError, KVTransferError, OverloadedError
from kvtransfer.host import spare_descriptors
from kvtransfer.kernels import thread_count
from kvtransfer.keys import PromptLike, digest_of
from kvtransfer.layout import Ints, KVLayout
from kvtransfer.native.leases import MAX_READERS
from kvtransfer.plan import Blocks, block_tables
from kvtransfer.plan.selection import absent_tables
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.ticket import Source, Ticket
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import TransportContext
from kvtransfer.transport.chunks import checksums
from kvtransfer.transport.chunks.port import DataPort
from kvtransfer.transport.manager import (
    TransportManager,
    check_transport,
    resolve_nixl_backend,
    resolve_ucx_devices,
)
from kvtransfer.transport.table import OwnTable

_TIMEOUT = 600.0
_STREAM_TIMEOUT = 86_400.0
"""A stream may be of any length, so only its other side's timeout should end it."""

log = logging.getLogger(__name__)


class Connector:
    """Offers a cache's blocks to others, and pulls KV into it. Safe to share among threads.

    Only a source needs `listen`, the `host:port` of its control plane. Port 0 picks a free one.
    `trust` defaults to `Trust.from_environment()`, and `threads` to the cores, up to 8. Each other
    option means the same as a worker's flag of that name, in docs/configuration.md.
    """

    _services: Sequence[Service] = ()
    _fence_pulls = _expects_readers = True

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
        self.cache, self._closing = cache, threading.Lock()
        self._sweep_seconds = min(max(lease_ttl / 20, 0.01), SWEEP_SECONDS)
        # They make its pulls' ids, since to draw random bytes gives up Python's lock.
        self._id, self._pulls = secrets.token_bytes(16), itertools.count()
        self._server: Server | None = None
        self._lease_service: LeaseService | None = None
        with ExitStack() as opened:
            _check_descriptors(thread_count(threads))
            context = TransportContext.open(
                opened, cache, threads, trust, peer_timeout, devices, backend
            )
            self._loop, self._transports = context.loop, TransportManager(context, transport)
            self._pull_manager = PullManager(self._transports, allow_lossy, verify_checksums)
            table = opened.enter_context(closing(OwnTable())) if bind else None
            opened.callback(self._pull_manager.close)
            if bind and table:
                self._lease_service = leases = LeaseService(self._transports, table, lease_ttl)
                self._listen(opened, leases, table, bind, advertise_host, data_port)
            else:
                self._transports.start(None)
            self._loop.post(self._sweep)
            self._opened = opened.pop_all()

    def _listen(
        self,
        opened: ExitStack,
        leases: LeaseService,
        table: OwnTable,
        bind: Address,
        host: str | None,
        data_port: int,
    ) -> None:
        """Become a source: open the gRPC port and the data port."""
        context = self._transports.context
        service = Service(pb.DESCRIPTOR.services_by_name["Connector"], leases)
        self._server = Server(bind, context.trust, [service, *self._services])
        opened.callback(self._server.stop)
        listening = Address(bind.host, data_port), context.peer_timeout, context.encrypts
        port = DataPort(self.cache, context.kernel, table, leases.authorize, *listening)
        opened.callback(port.close)
        opened.callback(leases.close)
        for native, name in checksums.SENDERS.items():
            port.chunks.senders[name] = checksums.ChecksumSender(context.kernel, native)
        leases.description.data.CopyFrom(port.endpoint)
        leases.on_change = port.wake
        self._loop.post(partial(self._loop.watch, table.ended.reader, leases.reap))
        self._transports.start(port, self._expects_readers)
        leases.advertise(_advertised(bind, host, self._server.port))
        self._server.start()

    def _sweep(self) -> None:
        self._loop.later(self._sweep_seconds, self._sweep)
        if self._lease_service is not None:
            self._lease_service.expire()
        self._pull_manager.sweep()

    @property
    def _source(self) -> LeaseService:
        if self._lease_service is None:
            raise ConfigError(NOT_A_SOURCE)
        return self._lease_service

    @property
    def address(self) -> str | None:
        """The address that this connector's tickets name, if it listens."""
        source = None if self._lease_service is None else self._lease_service.source
        return str(source.address) if source else None

    @property
    def leases(self) -> int:
        """How many offers are not done yet."""
        return len(self._lease_service or ())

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
        _check_timeout(timeout)
        filled = len(prompt) if filled is None else filled
        if blocks is None:
            raise InvalidRequestError("an offer needs the blocks that hold its prompt")
        offer = self._source.offer(secrets.token_bytes(16), prompt, blocks, filled, timeout)
        if timeout < 20 * self._sweep_seconds:  # The next sweep would be late by much of that.
            self._loop.post(partial(self._loop.later, timeout, self._source.expire))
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
        readers = readers or Readers(self._id + next(self._pulls).to_bytes(8), 1)
        layout = self.cache.layout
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
        if readers.count > MAX_READERS:
            raise InvalidRequestError(
                f"a pull has {readers.count:,} readers; the most is {MAX_READERS:,}"
            )
        _check_timeout(timeout)
        if stop != len(prompt) and any(group.state for group in layout.groups):
            raise InvalidRequestError(
                f"recurrent state is valid after the {len(prompt)} offered tokens, not after "
                f"{stop}; offer exactly the tokens that will be pulled"
            )
        tokens = range(start, stop)
        tables = block_tables(layout, self.cache.pools, blocks, tokens, stop, self.cache.sharing)
        spec = PullSpec(ticket, digest_of(prompt), len(prompt), tokens, tables, readers, rank)
        pull = None
        try:
            with DeferredInterrupt():
                return (pull := Pull(self._pull_manager.start(spec, timeout, self._fence_pulls)))
        except KeyboardInterrupt:
            if pull is not None:  # The caller gets no handle, so nothing may still be written.
                pull._abandon()
            raise

    def renew(self, ticket: Ticket) -> None:
        """Keep a ticket alive until its pull starts. Call it every `ticket.ttl / 3` seconds."""
        self._loop.check_outside("renew")
        self._loop.run(self._pull_manager.renew(ticket))

    def release(self, ticket: Ticket) -> None:
        """Give back a ticket that will not be pulled, so that its source frees it at once."""
        self._pull_manager.release(ticket)

    def close(self) -> None:
        """Revoke the offers, and cancel and drain the pulls."""
        self._loop.check_outside("close")
        with self._closing:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class HostedConnector(Connector):
    """A connector inside a daemon or an engine of ours. None of it is public.

    Args:
        services: They share its gRPC port.
        fence_pulls: Whether a pull waits for the device's queued work. Pass False only if the
            engine never gives a pull blocks that such work may still read or write.
        expects_readers: Whether it serves its transports from the start, and warns of those that
            it cannot serve. Otherwise the first reader sets them up.
    """

    def __init__(
        self,
        cache: PagedCache,
        services: Sequence[Service] = (),
        fence_pulls: bool = True,
        expects_readers: bool = True,
        **options: Any,
    ) -> None:
        self._services, self._fence_pulls = services, fence_pulls
        self._expects_readers = expects_readers
        super().__init__(cache, **options)

    @property
    def source(self) -> Source | None:
        """This connector's part of every ticket, less lease and signature, if it listens."""
        return None if self._lease_service is None else self._lease_service.source

    def offer_under(self, lease: bytes, prompt: PromptLike, blocks: Blocks | None) -> Offer:
        """Offer under a lease id of the scheduler's, which writes the ticket before its ranks run.

        The id is 16 random bytes, and is never used again. No token is filled yet. An engine that
        allocates chunk by chunk gives no `blocks`, and calls `extend` before each `advance`.
        """
        return self._source.offer(lease, prompt, blocks, 0, _TIMEOUT)

    def extend(self, offer: Offer, group: int, start: int, blocks: Ints) -> None:
        """Give an offer a group's blocks from entry `start` on, which are not filled yet."""
        self._source.extend(offer, group, start, blocks)

    def offer_tables(self, prompt: PromptLike, tables: Sequence[Ints]) -> Offer:
        """Offer exactly the blocks that the tables name. A pull that needs another one fails."""
        return self._source.open(secrets.token_bytes(16), prompt, tables, len(prompt), _TIMEOUT)

    def offer_stream(self, prompt: PromptLike, stream: Stream) -> Offer:
        """Offer a prompt whose readers get their blocks from the stream, piece by piece."""
        lease, tables = secrets.token_bytes(16), absent_tables(self.cache.layout, len(prompt))
        return self._source.open(lease, prompt, tables, len(prompt), _STREAM_TIMEOUT, stream=stream)

    def pull_parts(self, ticket: Ticket, prompt: PromptLike, stop: int, parts: Parts) -> Pull:
        """Start a pull of the first `stop` tokens that reads only the parts it is given."""
        whole = digest_of(prompt), len(prompt), range(stop)
        spec = PullSpec(ticket, *whole, (), Readers.new(1), 0, parts=parts)
        return Pull(self._pull_manager.start(spec, _STREAM_TIMEOUT, self._fence_pulls))

    def layouts_of(self, ticket: Ticket) -> list[KVLayout]:
        return self._loop.run(self._pull_manager.layouts_of(ticket))

    def rename(self, model: str) -> None:
        """Offer and pull under this fingerprint from now on, as the engine has new weights."""
        self._pull_manager.model = model
        if self._lease_service is not None:
            self._lease_service.rename(model)

    def log_mismatch(self, warning: str, ticket: Ticket) -> None:
        """Log how a ticket's model differs from ours. It may have to ask the ticket's source."""
        try:
            self._loop.run(self._pull_manager.check_model(ticket))
        except KVTransferError as error:
            log.warning("%s (%s): %s", warning, error.reason, error)

    def drain(self) -> None:
        """Fail gRPC health checks from now on. Offers and pulls go on as before."""
        if self._server:
            self._server.drain()


def _check_descriptors(threads: int) -> None:
    """Refuse to start without the descriptors for it, since libzmq would abort the process."""
    if (spare := spare_descriptors(needed := 48 + 8 * threads)) < needed:
        raise OverloadedError(
            f"a connector needs {needed} file descriptors, and this process has {spare} to spare; "
            "raise its limit (ulimit -n)"
        )


def _check_timeout(seconds: float) -> None:
    if not (isinstance(seconds, (float, int, Real)) and 0 <= seconds < math.inf):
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
