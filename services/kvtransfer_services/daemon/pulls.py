"""Counts a worker's or a store's pulls."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from kvtransfer import Receipt
from kvtransfer.adapter.status import Counters
from kvtransfer.errors import QuarantinedError, TransferError
from kvtransfer.rpc.status import kinds
from kvtransfer.transport import TRANSPORTS
from kvtransfer_services.daemon.metrics import counter

_REASONS = [kind.reason for kind in kinds(TransferError) + kinds(QuarantinedError)]


def count_pull(counters: Counters, receipt: Receipt) -> None:
    transport = receipt.transport.rpartition("+")[2]  # Of several, the slowest sets the pace.
    counters.add("link_bytes", transport, receipt.bytes)
    counters.add("link_nanoseconds", transport, round(receipt.seconds * 1e9))


def pull_metrics(counters: Counters) -> Iterator[Metric]:
    """Yield every label from 0, or Prometheus would not see its first count as an increase."""
    size = {name: counters["link_bytes"][name] for name in TRANSPORTS}
    seconds = {name: counters["link_nanoseconds"][name] / 1e9 for name in TRANSPORTS}
    failures = dict.fromkeys(_REASONS, 0) | counters["pull_failures"]
    yield counter("pull_bytes", "KV that was pulled and confirmed.", size, "transport")
    yield counter("pull_seconds", "The time that those pulls took.", seconds, "transport")
    yield counter("pull_failures", "Pulls that gave no KV.", failures, "reason")
