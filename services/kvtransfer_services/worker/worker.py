"""A worker: one engine, one connector over its cache, and the Worker service on their port."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing

from prometheus_client.core import Metric

from kvtransfer import WorkerInfo
from kvtransfer.adapter.status import STORE_COUNTS, Reporter
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.rpc.server import Service
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer.transport import TRANSPORTS
from kvtransfer_services.daemon.metrics import counter, gauge
from kvtransfer_services.daemon.pulls import pull_metrics
from kvtransfer_services.daemon.startup import check_network
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.worker.adapter import WorkerAdapter
from kvtransfer_services.worker.call import ActiveCalls
from kvtransfer_services.worker.service import WorkerService
from kvtransfer_services.worker.settings import WorkerSettings

_DRAIN_INTERVAL = 0.05


class Worker(ExitStack):
    """A prefill or decode worker. It listens only once it is warm, so one that answers is ready.

    Closing it ends the calls in progress, revokes the offers and drains the pulls.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__()
        check_network(settings, settings.data_port)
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
        info, engine, calls = self.info(), self.engine, self.active.calls
        tiers = {
            "cache": engine.prompt_tokens_cached,
            "peer": info.tokens_pulled,
            "store": info.store.get("loaded_tokens", 0),
            "computed": info.prompt_tokens_computed,
        }
        fallbacks = dict.fromkeys(TRANSPORTS, 0) | dict(info.fallbacks)
        store = defaultdict[str, dict[str, int]](dict)
        for name, count in info.store.items():
            metric, label = STORE_COUNTS[name]
            store[metric][label] = count
        backlog = sum(call.backlog for call in calls)
        yield gauge("worker_info", "Always 1.", {info.role: 1}, "role")
        yield counter("requests", "Prefill or Decode calls that were let in.", info.requests_total)
        yield gauge("requests_in_progress", "Those that have not ended.", len(calls))
        yield gauge("backlog_tokens", "Their tokens: to compute, or given to decode.", backlog)
        yield counter("busy_seconds", "Time spent in the engine's steps.", engine.busy_seconds)
        yield counter("prompt_tokens", "Prompt tokens, by where their KV came from.", tiers, "tier")
        yield gauge("blocks", "The size of the KV pool.", info.blocks_total)
        yield gauge("blocks_in_use", "Blocks that cannot be evicted.", info.blocks_in_use)
        yield gauge("leases", "Offers that have not ended.", info.leases)
        yield counter(
            "preemptions", "Requests that lost their blocks.", engine.scheduler.preemptions
        )
        yield counter(
            "fallbacks", "Peers read a slower way than by this one.", fallbacks, "transport"
        )
        yield counter(
            "store_tokens", "Loaded from the store, or saved.", store["store_tokens"], "direction"
        )
        yield counter(
            "store_events", "Uses of it that came to nothing.", store["store_events"], "event"
        )
        yield from pull_metrics(self.adapter.counters)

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
