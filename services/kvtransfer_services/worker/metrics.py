"""A worker's Prometheus metrics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from prometheus_client.core import Metric

from kvtransfer import WorkerInfo
from kvtransfer.adapter.status import STORE_COUNTS
from kvtransfer.transport import TRANSPORTS
from kvtransfer_services.daemon.metrics import counter, gauge
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.worker.call import Call


def describe(info: WorkerInfo, engine: Engine, calls: Sequence[Call]) -> Iterator[Metric]:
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
    yield counter("preemptions", "Requests that lost their blocks.", engine.scheduler.preemptions)
    yield counter("fallbacks", "Peers read a slower way than by this one.", fallbacks, "transport")
    yield counter(
        "store_tokens", "Loaded from the store, or saved.", store["store_tokens"], "direction"
    )
    yield counter(
        "store_events", "Uses of it that came to nothing.", store["store_events"], "event"
    )
