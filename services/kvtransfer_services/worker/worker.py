"""A worker: one engine, one connector over its cache, and the Worker service on their port."""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Self

from prometheus_client.core import Metric

from kvtransfer import WorkerInfo
from kvtransfer.client.reports import Reporter
from kvtransfer.connector.hosted import HostedConnector
from kvtransfer.rpc.server import Service, check_port, server_credentials
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer.transport.manager import check_transport, resolve_nixl_backend, resolve_ucx_devices
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.worker.counters import Counters
from kvtransfer_services.worker.metrics import describe
from kvtransfer_services.worker.roster import Roster
from kvtransfer_services.worker.service import WorkerService
from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.worker.stored import Stored

_DRAIN_INTERVAL = 0.05


class Worker:
    """It listens only once it is loaded and warm, so a worker that answers is ready."""

    def __init__(self, settings: WorkerSettings) -> None:
        listen = _check(settings)
        self.settings, self.counters = settings, Counters()
        self._incarnation, self.roster = secrets.token_hex(8), Roster(settings.max_requests)
        self.reporter = Reporter(self.roster)
        self.service = WorkerService(self)
        with ExitStack() as resources:
            self.engine = Engine(settings)
            resources.callback(self.engine.close)
            self.engine.pool.listener = self.reporter.hear
            self.connector = HostedConnector(
                self.engine.cache,
                listen=str(listen),
                advertise_host=settings.advertise_host,
                data_port=settings.data_port,
                transport=settings.transport,
                ucx_devices=settings.ucx_devices,
                nixl_backend=settings.nixl_backend,
                allow_lossy=settings.allow_lossy,
                verify_checksums=settings.verify_checksums,
                trust=settings.trust,
                threads=settings.threads,
                peer_timeout=settings.peer_timeout,
                lease_ttl=settings.lease_ttl,
                services=[Service(pb.DESCRIPTOR.services_by_name["Worker"], self.service)],
            )
            resources.callback(self.connector.close)
            self.stored = Stored(settings, self.engine, self.connector) if settings.store else None
            if self.stored:
                resources.callback(self.stored.close)
            self._resources = resources.pop_all()
        self.service.opened.set()

    @property
    def address(self) -> str:
        return str(self.connector.address)

    def collect(self) -> Iterator[Metric]:
        """For Prometheus."""
        yield from describe(self.info(), self.engine, self.roster.calls)
        yield from self.counters.pulls.collect()

    def drain(self, seconds: float) -> int:
        """Take no new work, and wait for the calls and leases to end. Returns how many did not."""
        self.roster.draining = True
        self.connector.drain()
        self.reporter.wake()
        deadline = time.monotonic() + seconds
        while left := len(self.roster.calls) + self.connector.leases:
            if time.monotonic() >= deadline:
                break
            time.sleep(_DRAIN_INTERVAL)
        return left

    def close(self) -> None:
        """Ends the calls in progress, revokes the offers and drains the pulls."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def info(self) -> WorkerInfo:
        return WorkerInfo(
            role=self.settings.role,
            layout=self.engine.cache.layout,
            max_model_len=self.engine.limits.max_model_len,
            blocks_total=self.engine.pool.total,
            blocks_in_use=self.engine.pool.in_use,
            leases=self.connector.leases,
            requests_total=self.counters.requests,
            prompt_tokens_computed=self.engine.prompt_tokens_computed,
            tokens_pulled=self.counters.tokens_pulled,
            pull_failures=dict(self.counters.pulls.failures),
            fallbacks=self.connector.fallbacks,
            incarnation=self._incarnation,
            max_requests=self.settings.max_requests,
            allow_lossy=self.settings.allow_lossy,
            store=self.stored.counts if self.stored else {},
        )


def _check(settings: WorkerSettings) -> Address:
    """Refuse now what the connector would refuse only after the weights had loaded."""
    check_transport(settings.transport)
    host, trust = settings.host, settings.trust
    server_credentials(trust)
    for port in (settings.port, settings.data_port):
        check_port(Address(host, port), trust)
    resolve_ucx_devices(settings.ucx_devices, None, trust)
    resolve_nixl_backend(settings.nixl_backend, trust)
    return Address(host, settings.port)
