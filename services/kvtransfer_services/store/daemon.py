"""Puts a store together from its settings, and runs it until the process is told to stop."""

import logging
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from kvtransfer import Connector, PagedCache, host
from kvtransfer.kernels.cpu import CpuKernel
from kvtransfer.rpc.server import Server, Service
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import store_pb2 as pb
from kvtransfer.store.backends import BackendTier, open_backend
from kvtransfer.store.disk import DiskTier
from kvtransfer.store.pools import EntryPools
from kvtransfer.store.store import Store
from kvtransfer.store.tier import Tier
from kvtransfer_services.daemon.metrics import publish
from kvtransfer_services.daemon.monitor import Monitor
from kvtransfer_services.daemon.process import POLL_SECONDS, until_signal
from kvtransfer_services.daemon.startup import check_network, use_threads
from kvtransfer_services.store.service import StoreService
from kvtransfer_services.store.settings import StoreSettings

_DEFAULT_MEMORY = 4 << 30

log = logging.getLogger(__name__)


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
            CpuKernel(1).close()  # It is compiled now, and not for the first request.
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
