"""The store's daemon: the Store service of store.proto, and its set-up from the settings."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import grpc
from prometheus_client.core import Metric

from kvtransfer import (
    InvalidRequestError,
    KVTransferError,
    PagedCache,
    Pull,
    Ticket,
    host,
)
from kvtransfer.adapter.status import Counters
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.rpc.codec import prompt_from_proto
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer.rpc.v1 import store_pb2 as pb
from kvtransfer.store.backends import open_backend
from kvtransfer.store.backends.tier import BackendTier
from kvtransfer.store.disk import DiskTier
from kvtransfer.store.pools import EntryPools, parse_form
from kvtransfer.store.store import Store
from kvtransfer.store.tier import Shares
from kvtransfer.store.tiers import Tiers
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
    (counter, "errors", "Failed reads and writes, and entries that were damaged or lost."),
)
_DEFAULT_MEMORY = 4 << 30

log = logging.getLogger(__name__)


class StoreService:
    """Answers the store's gRPC calls, and collects its metrics for Prometheus."""

    def __init__(self, store: Store) -> None:
        self._store, self._counters = store, Counters()

    def collect(self) -> Iterator[Metric]:
        tiers, counts = self._store.tiers, self._store.counts
        for kind, name, meaning in _TIER_METRICS:
            values = {tier: getattr(each, name) for tier, each in tiers.counters.items()}
            yield kind(f"store_{name}", meaning, values, "tier")
        yield counter("store_misses", "Gets that found nothing new.", counts["misses"])
        yield counter("store_short_puts", "Puts that kept less than all.", counts["short_puts"])
        pinned = sum(entry.size for entry in tiers.pins.entries)
        yield gauge("store_pinned_bytes", "The size of the pinned entries.", pinned)
        yield gauge("leases", "Offers that have not ended.", self._store.pools.leases)
        yield from pull_metrics(self._counters)

    def _count(self, pull: Pull) -> None:
        try:
            count_pull(self._counters, pull.result())
        except KVTransferError as error:
            self._counters.add("pull_failures", error.reason)

    def Lookup(self, request: pb.LookupRequest, context: object) -> pb.LookupReply:
        form = parse_form(request.form) if request.form else None
        return pb.LookupReply(tokens=self._store.lookup(form, _keys(request.keys)))

    def Put(self, request: pb.PutRequest, context: grpc.ServicerContext) -> pb.PutReply:
        prompt, ticket = prompt_from_proto(request.prompt), Ticket.from_proto(request.ticket)

        def on_pull(pull: Pull) -> None:
            pull.add_done_callback(self._count)
            if not context.add_callback(pull.cancel):
                pull.cancel()

        stored = self._store.put(parse_form(request.form), prompt, ticket, on_pull)
        log.debug("put of %d tokens: %d are stored", len(prompt), stored)
        return pb.PutReply(tokens=stored)

    def Get(self, request: pb.GetRequest, context: object) -> pb.GetReply:
        form, prompt = parse_form(request.form), prompt_from_proto(request.prompt)
        ticket, shared = self._store.get(form, prompt, request.start, request.streams)
        log.debug("get of %d tokens: %d are offered", len(prompt), ticket.tokens if ticket else 0)
        return pb.GetReply(ticket=ticket.to_proto() if ticket else None, shared=shared)

    def Delete(self, request: pb.DeleteRequest, context: object) -> connector_pb2.Ack:
        form = parse_form(request.form) if request.form else None
        self._store.delete(form, _keys(request.kept), _keys(request.keys))
        return connector_pb2.Ack()

    def Stats(self, request: object, context: object) -> pb.StoreStats:
        store, counters = self._store, self._store.tiers.counters
        tiers = {name: pb.TierStats(**vars(tier)) for name, tier in counters.items()}
        return pb.StoreStats(tiers=tiers, misses=store.counts["misses"], leases=store.pools.leases)

    def List(self, request: object, context: object) -> pb.ListReply:
        tiers, models = self._store.tiers, defaultdict[str, pb.StoredModel](pb.StoredModel)
        for tier, held in tiers.usage().items():
            for model, usage in held.items():
                models[model].tiers[tier].CopyFrom(pb.TierUsage(**usage._asdict() if usage else {}))
        for entry in tiers.pins.entries:
            models[entry.model].pinned_bytes += entry.size
        for fingerprint, message in models.items():
            message.fingerprint = fingerprint
        return pb.ListReply(models=[models[fingerprint] for fingerprint in sorted(models)])

    def Clear(self, request: pb.ClearRequest, context: object) -> connector_pb2.Ack:
        model = request.fingerprint if request.HasField("fingerprint") else None
        if model == "":
            raise InvalidRequestError("the fingerprint is empty; leave it out to clear every model")
        self._store.tiers.clear(model)
        log.info("cleared the entries of %s", "every model" if model is None else repr(model))
        return connector_pb2.Ack()

    def Pin(self, request: pb.PinRequest, context: object) -> pb.PinReply:
        used = [f for f in self._store.pools.forms if f.layout.model == request.fingerprint]
        forms = [parse_form(request.form)] if request.form else used
        prompt = prompt_from_proto(request.prompt)
        return pb.PinReply(tokens=self._store.pin(forms, prompt, request.unpin))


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
            shares, backend, disk = (
                Shares(settings.checkpoint_share, settings.pin_share),
                None,
                None,
            )
            if settings.backend:
                backend = BackendTier(open_backend(settings.backend, trust))
                resources.callback(backend.close)
            if settings.disk:
                disk = DiskTier(Path(settings.disk).expanduser(), settings.disk_size, shares)
                resources.callback(disk.close)
                log.info("%s holds %d entries", settings.disk, disk.stats.entries)
            pools = EntryPools(settings.memory or _default_memory(), partial(_connector, settings))
            resources.callback(pools.close)
            tiers = resources.enter_context(closing(Tiers(pools.bytes, disk, backend, shares)))
            self.service = StoreService(Store(pools, tiers))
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


def _connector(settings: StoreSettings, cache: PagedCache, number: int) -> HostedConnector:
    port = settings.pool_port and settings.pool_port + 2 * number
    return HostedConnector(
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
