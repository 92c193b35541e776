"""A router's Prometheus metrics."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvtransfer_services.router.admission import Admission
from kvtransfer_services.router.fleet import ROLES, Fleet


class Metrics(Collector):
    def __init__(self, fleet: Fleet, admission: Admission) -> None:
        self._fleet, self._admission = fleet, admission
        self._registry = registry = CollectorRegistry()
        self.handoffs = Counter(
            "kvtransfer_handoffs", "Prompts that reached decode.", ["route"], registry=registry
        )
        self.failovers = Counter(
            "kvtransfer_failovers", "Calls that were made again.", ["role"], registry=registry
        )
        for role in ROLES:
            self.failovers.labels(role)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        waiting = self._admission.waiting
        yield GaugeMetricFamily("kvtransfer_queued", "Prompts that wait for decode.", waiting)
        workers = GaugeMetricFamily("kvtransfer_workers", "Workers.", labels=["role", "state"])
        for labels, count in Tally((w.role, w.state) for w in self._fleet.workers).items():
            workers.add_metric(labels, count)
        yield workers

    def text(self) -> bytes:
        return generate_latest(self._registry)
