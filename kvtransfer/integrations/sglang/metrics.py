"""Publishes the adapter's counters on SGLang's own /metrics, from each rank's scheduler."""

from collections.abc import Mapping

from prometheus_client import Counter, Gauge, Histogram

from kvtransfer.adapter.status import COUNTERS, PULL_BUCKETS

_PREFIX = "sglang:kvtransfer_"


class Metrics:
    """Safe to share among threads. SGLang gathers every process's values from their files."""

    def __init__(self, labels: Mapping[str, object]) -> None:
        names, self._values = list(labels), list(labels.values())
        self._counters = {
            name: Counter(_PREFIX + name, text, [*names, by])
            for name, (by, text) in COUNTERS.items()
        }
        seconds = Histogram(f"{_PREFIX}pull_seconds", "A rank's time.", names, buckets=PULL_BUCKETS)
        leases = Gauge(f"{_PREFIX}leases", "Open leases.", names, multiprocess_mode="mostrecent")
        self._seconds, self._gauge = seconds.labels(*self._values), leases.labels(*self._values)
        self._leases = 0

    def add(self, name: str, label: str, amount: float) -> None:
        if name == "pull_seconds":
            self._seconds.observe(amount)
        elif name in self._counters:
            self._counters[name].labels(*self._values, label).inc(amount)

    def set_leases(self, leases: int) -> None:
        if leases != self._leases:
            self._leases = leases
            self._gauge.set(leases)
