"""Carries the adapter's counters from the scheduler to vLLM's log and its /metrics."""

import threading
from collections import Counter, defaultdict
from typing import Any

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvtransfer.adapter.status import COUNTERS, PULL_BUCKETS
from kvtransfer.integrations.vllm.startup import Settings


class Stats(KVConnectorStats):
    """Recent counts as (name, label, amount), pulls' seconds, and open leases. Each is a list."""

    data: dict[str, list[Any]]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        names = self.data | other.data
        return Stats({name: self.data.get(name, []) + other.data.get(name, []) for name in names})

    def reduce(self) -> dict[str, int | float]:
        totals = Counter[str]()
        for name, label, amount in self.data.get("counts", ()):
            totals[f"{name}[{label}]"] += amount
        seconds = self.data.get("seconds")
        mean = {"mean_pull_ms": round(1000 * sum(seconds) / len(seconds), 2)} if seconds else {}
        return {**totals, **mean, "leases": self.data.get("leases", [0])[-1]}


class StatsBuffer:
    """Collects the adapter's counts until vLLM takes them. Safe to share among threads."""

    def __init__(self) -> None:
        self._news = defaultdict[str, list[Any]](list)
        self._leases, self._lock = 0, threading.Lock()

    def add(self, name: str, label: str, amount: float) -> None:
        with self._lock:
            if name == "pull_seconds":
                self._news["seconds"].append(amount)
            elif name in COUNTERS:
                self._news["counts"].append((name, label, int(amount)))

    def take(self, leases: int) -> Stats | None:
        """Return what has changed since the last call."""
        if not self._news and leases == self._leases:
            return None
        with self._lock:
            news, self._news, self._leases = self._news, defaultdict(list), leases
        return Stats({**news, "leases": [leases]})


class Metrics(KVConnectorPromMetrics):
    """Publishes the stats on the API server's /metrics."""

    def __init__(
        self, config: Any, kinds: dict[type, Any], labels: list[str], engines: dict[int, list[Any]]
    ) -> None:
        super().__init__(config, kinds, labels, engines)
        self._counters = {
            name: kinds[prometheus_client.Counter](f"vllm:kvtransfer_{name}", text, [*labels, by])
            for name, (by, text) in COUNTERS.items()
        }
        self._seconds = kinds[prometheus_client.Histogram](
            "vllm:kvtransfer_pull_seconds", "The slowest rank's time.", labels, buckets=PULL_BUCKETS
        )
        self._leases = kinds[prometheus_client.Gauge](
            "vllm:kvtransfer_leases", "Open leases.", labels, multiprocess_mode="mostrecent"
        )
        if config.parallel_config.data_parallel_size > 1:
            _publish_ports(config, kinds[prometheus_client.Gauge], labels, engines)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, label, amount in transfer_stats_data.get("counts", ()):
            self._counters[name].labels(*engine, label).inc(amount)
        for seconds in transfer_stats_data.get("seconds", ()):
            self._seconds.labels(*engine).observe(seconds)
        for leases in transfer_stats_data.get("leases", ()):
            self._leases.labels(*engine).set(leases)


def _publish_ports(
    config: Any, kind: Any, labels: list[str], engines: dict[int, list[Any]]
) -> None:
    """Tell routers the data-parallel engines behind this server, and the `kv_port` of each.

    `rank` is what X-data-parallel-rank calls an engine, and `node` is 0 for this server's own.
    """
    parallel, settings = config.parallel_config, Settings.of(config)
    meaning = "Where an engine's connector listens."
    ports = kind(
        "vllm:kvtransfer_kv_port", meaning, [*labels, "rank", "node"], multiprocess_mode="max"
    )
    per_node = parallel.data_parallel_size_local
    for rank, index in enumerate(sorted(engines)):
        # A server without engines of its own has each on a node, for all that it knows.
        node = rank // per_node if per_node else rank + 1
        ports.labels(*engines[index], rank, node).set(settings.first_port(config, index))
