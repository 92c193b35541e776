"""A store behind the Store service of store.proto."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Self

import grpc
from prometheus_client.core import Metric

from kvtransfer import Connector, PagedCache, Pull, Ticket, host
from kvtransfer.connector.routes import check_transport, resolve_ucx_devices
from kvtransfer.errors import InvalidRequestError, KVTransferError
from kvtransfer.kernels.cpu import CpuKernel
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.server import Server, Service, check_port
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer.rpc.v1 import store_pb2 as pb
from kvtransfer.store.backends import open_backend
from kvtransfer.store.disk import Disk
from kvtransfer.store.pools import Pools
from kvtransfer.store.remote import Remote
from kvtransfer.store.sizes import parse_size
from kvtransfer.store.store import Store
from kvtransfer.store.tier import Tier
from kvtransfer_services.metrics import counter, gauge, publish
from kvtransfer_services.monitor import Monitor
from kvtransfer_services.pulls import Pulls
from kvtransfer_services.store.settings import StoreSettings
from kvtransfer_services.threads import use_threads

_KEY_BYTES = 32
_DEFAULT_MEMORY = 4 << 30
_TIER_METRICS = (
    (gauge, "entries", "entries", "Entries that a tier holds."),
    (gauge, "bytes", "bytes", "Their size."),
    (gauge, "limit_bytes", "limit", "The most that a tier may hold, or 0 if it is not known."),
    (counter, "hits", "hits", "Entries that gets found in a tier, and in no faster one."),
    (counter, "errors", "errors", "Failed reads and writes, and damaged entries."),
)

log = logging.getLogger(__name__)


class StoreDaemon:
    def __init__(self, settings: StoreSettings) -> None:
        trust, listen = settings.trust, Address(settings.host, settings.port)
        check_port(listen, trust)
        check_transport(settings.transport)
        resolve_ucx_devices(settings.ucx_devices, listen, trust)
        self._pulls = Pulls()
        with ExitStack() as resources:
            tiers: list[Tier] = []
            if settings.backend:
                remote = Remote(open_backend(settings.backend, trust))
                tiers.append(resources.enter_context(closing(remote)))
            if settings.disk:
                limit = parse_size("--disk-size", settings.disk_size)
                disk = Disk(Path(settings.disk).expanduser(), limit)
                tiers.insert(0, resources.enter_context(closing(disk)))
                log.info("%s holds %d entries", settings.disk, disk.stats.entries)
            pools = Pools(_memory(settings), partial(_connector, settings))
            self._store = Store(resources.enter_context(closing(pools)), tiers)
            CpuKernel(1).close()  # It is compiled now, and not for the first request.
            server = Server(listen, trust, [Service(pb.DESCRIPTOR.services_by_name["Store"], self)])
            server.start()
            resources.callback(server.stop)
            self.address = str(Address(settings.host, server.port))
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def collect(self) -> Iterator[Metric]:
        """For Prometheus."""
        stats = self._store.stats()
        for kind, name, field, meaning in _TIER_METRICS:
            values = {tier: getattr(each, field) for tier, each in stats.tiers.items()}
            yield kind(f"store_{name}", meaning, values, "tier")
        yield counter("store_misses", "Gets that found nothing new.", stats.misses)
        yield gauge("leases", "Offers that have not ended.", stats.leases)
        yield from self._pulls.collect()

    def _count(self, pull: Pull) -> None:
        try:
            self._pulls.count(pull.result())
        except KVTransferError as error:
            self._pulls.fail(error)

    # The Store service of store.proto.

    def Lookup(self, request: pb.LookupRequest, context: object) -> pb.LookupReply:
        return pb.LookupReply(tokens=self._store.lookup(_keys(request.keys)) * ENTRY_TOKENS)

    def Put(self, request: pb.PutRequest, context: grpc.ServicerContext) -> pb.PutReply:
        prompt, ticket = prompt_from_proto(request.prompt), Ticket.from_proto(request.ticket)

        def watch(pull: Pull) -> None:
            pull.add_done_callback(self._count)
            if not context.add_callback(pull.cancel):
                pull.cancel()

        stored = self._store.put(request.form, prompt, ticket, watch)
        log.debug("put of %d tokens: %d are stored", len(prompt), stored)
        return pb.PutReply(tokens=stored)

    def Get(self, request: pb.GetRequest, context: object) -> pb.GetReply:
        prompt = prompt_from_proto(request.prompt)
        ticket = self._store.get(request.form, prompt, request.start)
        log.debug("get of %d tokens: %d are offered", len(prompt), ticket.tokens if ticket else 0)
        return pb.GetReply(ticket=ticket.to_proto() if ticket else None)

    def Delete(self, request: pb.DeleteRequest, context: object) -> connector_pb2.Ack:
        self._store.delete(_keys(request.keys))
        return connector_pb2.Ack()

    def Stats(self, request: object, context: object) -> pb.StoreStats:
        stats = self._store.stats()
        tiers = {name: pb.TierStats(**vars(tier)) for name, tier in stats.tiers.items()}
        return pb.StoreStats(tiers=tiers, misses=stats.misses, leases=stats.leases)


def _keys(data: bytes) -> list[bytes]:
    if len(data) % _KEY_BYTES:
        raise InvalidRequestError(
            f"{len(data)} bytes are no whole number of {_KEY_BYTES}-byte keys"
        )
    return [data[start : start + _KEY_BYTES] for start in range(0, len(data), _KEY_BYTES)]


def _memory(settings: StoreSettings) -> int:
    if settings.memory is not None:
        return parse_size("--memory", settings.memory)
    size = min(_DEFAULT_MEMORY, max(host.free_memory() // 2, 1))
    log.info("the memory tier takes %d MiB", size >> 20)
    return size


def _connector(settings: StoreSettings, cache: PagedCache, number: int) -> Connector:
    port = settings.pool_port and settings.pool_port + 2 * number
    return Connector(
        cache,
        listen=str(Address(settings.host, port)),
        advertise_host=settings.advertise_host,
        data_port=port and port + 1,
        transport=settings.transport,
        ucx_devices=settings.ucx_devices,
        verify_checksums=settings.verify_checksums,
        trust=settings.trust,
        threads=settings.threads,
    )


def serve(settings: StoreSettings, monitor: Monitor) -> None:
    """Block until SIGINT or SIGTERM. A finished put is on disk, so nothing needs draining."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    use_threads(settings.threads)
    monitor.wait_for("its tiers")
    with suppress(KeyboardInterrupt), StoreDaemon(settings) as daemon:
        publish(monitor, daemon)
        monitor.become("ready")
        log.info("store ready on %s", daemon.address)
        try:
            while True:
                time.sleep(0.2)  # A signal that lands on another thread ends no wait.
        finally:
            monitor.become("draining")
    log.info("store stopped")
