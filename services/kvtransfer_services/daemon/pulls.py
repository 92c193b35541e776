"""Counts a worker's or a store's pulls."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from kvtransfer import Receipt
from kvtransfer.errors import KVTransferError, QuarantinedError, TransferError
from kvtransfer.rpc.status import kinds
from kvtransfer.transport import TRANSPORTS
from kvtransfer_services.daemon.metrics import counter

_REASONS = [kind.reason for kind in kinds(TransferError) + kinds(QuarantinedError)]


class Pulls:
    """Counts the bytes, the seconds and the failures of one daemon's pulls."""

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

    def collect(self, failures: Mapping[str, int] | None = None) -> Iterator[Metric]:
        """Yield the metrics. A worker's adapter counts the `failures` itself."""
        # From 0, or Prometheus would not see the first of each as an increase.
        failures = dict.fromkeys(_REASONS, 0) | dict(failures or self.failures)
        yield counter("pull_bytes", "KV that was pulled and confirmed.", self.bytes, "transport")
        yield counter("pull_seconds", "The time that those pulls took.", self.seconds, "transport")
        yield counter("pull_failures", "Pulls that gave no KV.", failures, "reason")
