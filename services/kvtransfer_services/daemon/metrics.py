"""What the metrics of all daemons have in common. docs/monitoring.md lists them all.

No label's value comes from a request, so the number of series is bounded.
"""

from collections.abc import Mapping
from functools import partial

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvtransfer_services.daemon.monitor import Monitor, Page

_Kind = type[GaugeMetricFamily | CounterMetricFamily]
_Values = float | Mapping[str, float] | Mapping[tuple[str, ...], float]
"""A metric has one value, or one for each value of its labels."""


def _family(kind: _Kind, name: str, meaning: str, values: _Values, *labels: str) -> Metric:
    if not isinstance(values, Mapping):
        return kind(f"kvtransfer_{name}", meaning, values)
    family = kind(f"kvtransfer_{name}", meaning, labels=labels)
    for key, value in sorted(values.items()):
        family.add_metric([key] if isinstance(key, str) else key, value)
    return family


gauge = partial(_family, GaugeMetricFamily)
counter = partial(_family, CounterMetricFamily)


def publish(monitor: Monitor, collector: Collector) -> None:
    """Serve the collector's metrics, and the process's, at /metrics."""
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    monitor.pages["/metrics"] = lambda: Page(200, generate_latest(registry), CONTENT_TYPE_LATEST)
