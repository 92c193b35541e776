"""The Prometheus metrics, which are taken from each request's record."""

import logging
import secrets
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import prometheus_client as prometheus
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvtransfer import Handoff, PeerUnavailableError
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.daemon.metrics import gauge
from kvtransfer_services.router.fleet.fleet import ROLES, Fleet
from kvtransfer_services.router.http.paths import GENERATING
from kvtransfer_services.router.scheduling.admission import Admission
from kvtransfer_services.router.status.record import PHASES, RECORD, RequestRecord

if TYPE_CHECKING:
    from kvtransfer_services.router.status.tracing import Tracing

log = logging.getLogger(__name__)

RECENT_REQUESTS = 100
CLIENT_LEFT = 499
"""nginx's status for a client that left before its answer."""
_SECONDS = [round(step * 10**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]


class RouterMetrics(Collector):
    def __init__(self, fleet: Fleet, admission: Admission) -> None:
        self._fleet, self._admission = fleet, admission
        self.recent = deque[RequestRecord](maxlen=RECENT_REQUESTS)
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = prometheus.CollectorRegistry()
        counter = partial(prometheus.Counter, namespace="kvtransfer", registry=registry)
        timer = partial(prometheus.Histogram, namespace="kvtransfer", registry=registry)
        seconds = partial(timer, unit="seconds", buckets=_SECONDS)
        self.responses = counter("responses", "Requests to generate that ended.", ["status"])
        self.failovers = counter("failovers", "Calls that were made again.", ["role", "reason"])
        self._handoffs = counter("handoffs", "Prompts that reached decode.", ["route"])
        self._bytes = counter("handoff_bytes", "KV that decode pulled.", ["transport"])
        self._moving = counter("handoff_seconds", "Time spent moving that KV.", ["transport"])
        self._first_token = seconds("first_token", "From a request's start to its first token.")
        self._phases = seconds("first_token_phase", "The parts of that time.", ["phase"])
        self._inter_token = seconds("inter_token", "From one token of a sample to the next.")
        # A series must be there at 0, or its first rise is lost.
        for role in ROLES:
            self.failovers.labels(role, PeerUnavailableError.reason)
        for route in ("disaggregated", "local", "recomputed"):
            self._handoffs.labels(route)
        for status in (200, 429, 500, 503):
            self.responses.labels(status)
        self._by_phase = {phase: self._phases.labels(phase) for phase in PHASES}
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def on_handoff(self, record: RequestRecord, handoff: Handoff, *seconds: float) -> None:
        """Count a prompt's KV. The seconds are those of `RequestRecord.on_handoff`."""
        self._handoffs.labels(handoff.route).inc()
        if handoff.transport:
            self._bytes.labels(handoff.transport).inc(handoff.bytes)
            self._moving.labels(handoff.transport).inc(handoff.seconds)
        if record.id and record.handoff is None:
            record.on_handoff(handoff, *seconds)
            self._first_token.observe(sum((phases := record.phases).values()))
            for phase, spent in phases.items():
                self._by_phase[phase].observe(spent)

    def on_token(self, record: RequestRecord, sample: int) -> None:
        now, last = monotonic(), record.last_tokens.get(sample)
        record.last_tokens[sample], record.first_token = now, record.first_token or now
        if last is not None:
            self._inter_token.observe(now - last)

    def collect(self) -> Iterator[Metric]:
        states = Counter[tuple[str, ...]]({(role, "ready"): 0 for role in self._fleet.roles})
        states.update((worker.role, worker.state) for worker in self._fleet.workers)
        yield gauge("workers", "Workers.", states, "role", "state")
        sizes: dict[tuple[str, ...], float] = {
            (model, role): len(workers)
            for model, group in self._fleet.groups.items()
            for role, workers in group.items()
        }
        meaning = "Workers that are fit, by model."
        yield gauge("group_workers", meaning, sizes, "fingerprint", "role")
        yield gauge("queued_prompts", "Prompts that wait for decode.", self._admission.waiting)
        ready = self._fleet.ready
        requests = {role: sum(worker.requests for worker in ready[role]) for role in ROLES}
        meaning = "In progress on the ready workers, from any router."
        yield gauge("load_requests", meaning, requests, "role")
        tokens = {role: sum(worker.backlog for worker in ready[role]) for role in ROLES}
        meaning = "Those that prefill has yet to compute, or that decode was given."
        yield gauge("load_tokens", meaning, tokens, "role")


@dataclass
class ByProcess(Collector):
    """The metrics of each of a router's processes, told apart by the label `process`."""

    texts: list[str]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for number, text in enumerate(self.texts):
            label = {"process": str(number)}
            for metric in text_string_to_metric_families(text):
                samples = [each._replace(labels=each.labels | label) for each in metric.samples]
                metric.samples = []
                families.setdefault(metric.name, metric).samples += samples
        yield from families.values()


@dataclass(frozen=True)
class RecordMiddleware:
    """Gives each request to generate its id and its record, and counts how it ends."""

    app: ASGIApp
    metrics: RouterMetrics
    tracing: "Tracing | None"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (prefix := GENERATING.get(scope["path"])) is None:
            return await self.app(scope, receive, send)
        record, status = RequestRecord(f"{prefix}-{secrets.token_hex(16)}"), 0
        if self.tracing:
            record.trace = self.tracing.start(scope["path"], Headers(scope=scope))

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if "body" in message and not message.get("more_body"):
                record.status = status
            await send(message)

        named, recorded = REQUEST_ID.set(record.id), RECORD.set(record)
        try:
            await self.app(scope, receive, send_and_note)
        finally:
            record.ended, record.status = monotonic(), record.status or CLIENT_LEFT
            self.metrics.responses.labels(record.status).inc()
            if record.trace:
                record.trace.finish(record)
                record.trace = None
            if log.isEnabledFor(logging.DEBUG):
                log.debug("ended: %s", record.to_json())
            REQUEST_ID.reset(named)
            RECORD.reset(recorded)
