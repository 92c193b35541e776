"""The store's daemon: the Store service of store.proto, and its set-up from the settings."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import grpc
from prometheus_client.core import Metric

from kvtransfer import (
    Connector,
    InvalidRequestError,
    KVTransferError,
    PagedCache,
    Pull,
    Ticket,
    host,
)
from kvtransfer.adapter.status import Counters
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer.rpc.v1 import store_pb2 as pb
from kvtransfer.store.backends import BackendTier, open_backend
from kvtransfer.store.disk import DiskTier
from kvtransfer.store.pools import EntryPools
from kvtransfer.store.store import Store
from kvtransfer.store.tier import Tier
from kvtransfer_services.daemon.metrics import counter, gauge, publish
from kvtransfer_services.daemon.monitor import Monitor
from kvtransfer_services.daemon.process import POLL_SECONDS, until_signal
from kvtransfer_services.daemon.pulls import count_pull, pull_metrics
from kvtransfer_services.daemon.startup import check_network, use_threads
from kvtransfer_services.store.settings import StoreSettings

_KEY_BYTES = 32
_TIER_METRICS = (
    (gauge, "entries", "Entries that a tier holds."),
    (gauge, "bytes", "Their size."),
    (gauge, "limit_bytes", "The most that a tier may hold, or 0 if it is not known."),
    (counter, "hits", "Entries that gets found in a tier, and in no faster one."),
    (counter, "errors", "Failed reads and writes, and damaged entries."),
)
_DEFAULT_MEMORY = 4 << 30

log = logging.getLogger(__name__)


class StoreService:
    """Answers the store's gRPC calls, and collects its metrics for Prometheus."""

    def __init__(self, store: Store) -> None:
        self._store, self._counters = store, Counters()

    def collect(self) -> Iterator[Metric]:
        for kind, name, meaning in _TIER_METRICS:
            values = {tier: getattr(each, name) for tier, each in self._store.counters.items()}
            yield kind(f"store_{name}", meaning, values, "tier")
        yield counter("store_misses", "Gets that found nothing new.", self._store.misses)
        yield gauge("leases", "Offers that have not ended.", self._store.pools.leases)
        yield from pull_metrics(self._counters)

    def _count(self, pull: Pull) -> None:
        try:
            count_pull(self._counters, pull.result())
        except KVTransferError as error:
            self._counters.add("pull_failures", error.reason)

    def Lookup(self, request: pb.LookupRequest, context: object) -> pb.LookupReply:
        return pb.LookupReply(tokens=self._store.lookup(_keys(request.keys)) * ENTRY_TOKENS)

    def Put(self, request: pb.PutRequest, context: grpc.ServicerContext) -> pb.PutReply:
        prompt, ticket = prompt_from_proto(request.prompt), Ticket.from_proto(request.ticket)

        def on_pull(pull: Pull) -> None:
            pull.add_done_callback(self._count)
            if not context.add_callback(pull.cancel):
                pull.cancel()

        stored = self._store.put(request.form, prompt, ticket, on_pull)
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
        store = self._store
        tiers = {name: pb.TierStats(**vars(tier)) for name, tier in store.counters.items()}
        return pb.StoreStats(tiers=tiers, misses=store.misses, leases=store.pools.leases)


def _keys(data: bytes) -> list[bytes]:
    if len(data) % _KEY_BYTES:
        raise InvalidRequestError(
            f"{len(data)} bytes are no whole number of {_KEY_BYTES}-byte keys"
        )
    return [data[start : start + _KEY_BYTES] for start in range(0, len(data), _KEY_BYTES)]


class StoreDaemon(ExitStack):
    """A store's tiers and its gRPC server. It serves from its creation to its block's end."""

    def __init__(self, settings: StoreSettings) -> None:
        super().__init__()
        check_network(settings)
        trust, listen = settings.trust, Address(settings.host, settings.port)
        with ExitStack() as resources:
            tiers: list[Tier] = []
            if settings.backend:
                remote = BackendTier(open_backend(settings.backend, trust))
                tiers.append(resources.enter_context(closing(remote)))
            if settings.disk:
                disk = DiskTier(Path(settings.disk).expanduser(), settings.disk_size)
                tiers.insert(0, resources.enter_context(closing(disk)))
                log.info("%s holds %d entries", settings.disk, disk.stats.entries)
            pools = EntryPools(settings.memory or _default_memory(), partial(_connector, settings))
            self.service = StoreService(Store(resources.enter_context(closing(pools)), tiers))
            served = Service(pb.DESCRIPTOR.services_by_name["Store"], self.service)
            server = Server(listen, trust, [served])
            server.start()
            resources.callback(server.stop)
            self.address = str(Address(settings.host, server.port))
            self.push(resources.pop_all())


def _default_memory() -> int:
    size = min(_DEFAULT_MEMORY, max(host.free_memory() // 2, 1))
    log.info("the memory tier takes %d MiB", size >> 20)
    return size


def _connector(settings: StoreSettings, cache: PagedCache, number: int) -> Connector:
    port = settings.pool_port and settings.pool_port + 2 * number
    return Connector(
        cache,
        listen=str(Address(settings.host, port)),
        data_port=port and port + 1,
        trust=settings.trust,
        **settings.connector_options(),
    )


def serve(settings: StoreSettings, monitor: Monitor) -> None:
    """Block until SIGINT or SIGTERM. A finished put is on disk, so nothing needs draining."""
    use_threads(settings.threads)
    monitor.wait_for("its tiers")
    with until_signal("store"), StoreDaemon(settings) as daemon:
        publish(monitor, daemon.service)
        monitor.become("ready")
        log.info("store ready on %s", daemon.address)
        try:
            while True:
                time.sleep(POLL_SECONDS)
        finally:
            monitor.become("draining")
