"""What the metrics of workers and stores have in common. docs/monitoring.md lists them all.

No label's value comes from a request, so the number of series is bounded.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvtransfer import Receipt
from kvtransfer.errors import KVTransferError, QuarantinedError, TransferError
from kvtransfer.rpc.status import kinds
from kvtransfer.transport import TRANSPORTS
from kvtransfer_services.monitor import Monitor, Page

_Values = float | Mapping[str, float]
_REASONS = [kind.reason for kind in kinds(TransferError) + kinds(QuarantinedError)]


def gauge(name: str, meaning: str, values: _Values, label: str = "") -> Metric:
    return _family(GaugeMetricFamily, name, meaning, values, label)


def counter(name: str, meaning: str, values: _Values, label: str = "") -> Metric:
    return _family(CounterMetricFamily, name, meaning, values, label)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    values: _Values,
    label: str,
) -> Metric:
    if not isinstance(values, Mapping):
        return kind(f"kvtransfer_{name}", meaning, values)
    family = kind(f"kvtransfer_{name}", meaning, labels=[label])
    for key, value in sorted(values.items()):
        family.add_metric([key], value)
    return family


def publish(monitor: Monitor, collector: Collector) -> None:
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    monitor.pages["/metrics"] = lambda: Page(200, generate_latest(registry), CONTENT_TYPE_LATEST)


class Pulls:
    """The pulls of one daemon, however they ended."""

    def __init__(self) -> None:
        self.bytes, self.seconds = (dict.fromkeys(TRANSPORTS, 0.0) for _ in range(2))
        self.failures = Counter[str]()
        self._lock = threading.Lock()

    def count(self, receipt: Receipt) -> None:
        transport = receipt.transport.rpartition("+")[2]  # Of several, the slowest sets the pace.
        with self._lock:
            self.bytes[transport] += receipt.bytes
            self.seconds[transport] += receipt.seconds

    def fail(self, error: KVTransferError) -> None:
        with self._lock:
            self.failures[error.reason] += 1

    def collect(self) -> Iterator[Metric]:
        # From 0, or Prometheus would not see the first of each as an increase.
        failures = dict.fromkeys(_REASONS, 0) | self.failures
        yield counter("pull_bytes", "KV that was pulled and confirmed.", self.bytes, "transport")
        yield counter("pull_seconds", "The time that those pulls took.", self.seconds, "transport")
        yield counter("pull_failures", "Pulls that gave no KV.", failures, "reason")
