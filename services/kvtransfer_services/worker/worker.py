"""A worker: one engine, one connector over its cache, and the Worker service on their port."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from prometheus_client.core import Metric

from kvtransfer import WorkerInfo
from kvtransfer.adapter.status import Reporter
from kvtransfer.connector.hosted import HostedConnector
from kvtransfer.rpc.server import Service, check_port, server_credentials
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer.transport.manager import check_transport, resolve_nixl_backend, resolve_ucx_devices
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.worker.adapter import WorkerAdapter
from kvtransfer_services.worker.call import ActiveCalls
from kvtransfer_services.worker.metrics import describe
from kvtransfer_services.worker.service import WorkerService
from kvtransfer_services.worker.settings import WorkerSettings

_DRAIN_INTERVAL = 0.05


class Worker(ExitStack):
    """A prefill or decode worker. It listens only once it is warm, so one that answers is ready.

    Closing it ends the calls in progress, revokes the offers and drains the pulls.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__()
        _check(settings)
        self.settings, self.active = settings, ActiveCalls(settings.max_requests)
        self.reporter = Reporter(lambda: [(call.peer, call.backlog) for call in self.active.calls])
        self.service = WorkerService(self)
        with ExitStack() as opened:
            self.engine = opened.enter_context(closing(Engine(settings)))
            self.engine.pool.listener = self.reporter.on_cache_event
            self.connector = HostedConnector(
                self.engine.cache,
                listen=str(Address(settings.host, settings.port)),
                data_port=settings.data_port,
                trust=settings.trust,
                services=[Service(pb.DESCRIPTOR.services_by_name["Worker"], self.service)],
                **settings.connector_options(),
            )
            opened.push(self.connector)
            self.adapter = WorkerAdapter(settings, self.engine, self.connector)
            opened.callback(self.adapter.close)
            self.push(opened.pop_all())
        self.service.opened.set()

    @property
    def address(self) -> str:
        return str(self.connector.address)

    def collect(self) -> Iterator[Metric]:
        """Yield the worker's metrics, for Prometheus."""
        info = self.info()
        yield from describe(info, self.engine, self.active.calls)
        yield from self.adapter.pulls.collect(info.pull_failures)

    def drain(self, seconds: float) -> int:
        """Take no new work, and wait for the calls and leases to end. Returns how many did not."""
        self.active.draining = self.reporter.draining = True
        self.connector.drain()
        self.reporter.wake()
        deadline = time.monotonic() + seconds
        while left := len(self.active.calls) + self.connector.leases:
            if time.monotonic() >= deadline:
                break
            time.sleep(_DRAIN_INTERVAL)
        return left

    def info(self) -> WorkerInfo:
        return self.adapter.describe(self.engine.prompt_tokens_computed)


def _check(settings: WorkerSettings) -> None:
    """Refuse now what the connector would refuse only after the weights had loaded."""
    check_transport(settings.transport)
    host, trust = settings.host, settings.trust
    server_credentials(trust)
    for port in (settings.port, settings.data_port):
        check_port(Address(host, port), trust)
    resolve_ucx_devices(settings.ucx_devices, None, trust)
    resolve_nixl_backend(settings.nixl_backend, trust)
