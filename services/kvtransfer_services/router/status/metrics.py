"""The record of each request, which holds no text, and the Prometheus metrics taken from it."""

import logging
import secrets
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from time import monotonic
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvtransfer import Handoff, PeerUnavailableError
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.daemon.metrics import gauge
from kvtransfer_services.router.fleet.fleet import ROLES, Fleet
from kvtransfer_services.router.scheduling.admission import Admission

log = logging.getLogger(__name__)

PHASES = ("queue", "prefill", "handoff", "decode")
RECENT_REQUESTS = 100
CLIENT_LEFT = 499
"""nginx's status for a client that left before its answer."""
_ID_PREFIXES = {"/v1/completions": "cmpl", "/v1/chat/completions": "chatcmpl"}
_SECONDS = [round(step * 10**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]


@dataclass(eq=False)
class RequestRecord:
    """The times and workers of a request's first prompt: of its latest attempt, until a token."""

    id: str = ""
    status: int | None = None
    prompt_tokens: int | None = None
    prefill: str | None = None
    decode: str | None = None
    handoff: Handoff | None = None
    failovers: int = 0
    began: float = field(default_factory=monotonic)
    admitted: float | None = None
    prefilled: float | None = None
    decode_called: float | None = None
    kv_arrived: float | None = None
    first_token: float | None = None
    ended: float | None = None
    last_tokens: dict[int, float] = field(default_factory=dict)

    def on_decode_chosen(self, decode: str) -> None:
        self.decode = decode
        if self.first_token is None:
            self.admitted = monotonic()
            self.prefill = self.prefilled = self.decode_called = None

    def on_prefill_called(self, prefill: str) -> None:
        if self.first_token is None:
            self.prefill = prefill

    def on_prefill_done(self) -> None:
        if self.first_token is None:
            self.prefilled = monotonic()

    def on_decode_called(self, *, alone: bool) -> None:
        if self.first_token is None:
            self.decode_called, self.prefill = monotonic(), None if alone else self.prefill

    def on_handoff(
        self, handoff: Handoff, kv_seconds: float, first_token_seconds: float = 0
    ) -> None:
        """Note that the KV has arrived. The decode worker counts the seconds from its call."""
        called, now = self.decode_called or self.began, monotonic()
        told = min(called + first_token_seconds, now) if first_token_seconds else now
        self.handoff, self.first_token = handoff, self.first_token or told
        self.kv_arrived = min(called + kv_seconds, self.first_token)
        if self.prefill is None:  # Then computing the prompt is all that decode did until now.
            self.prefilled = self.kv_arrived = self.first_token
        else:
            # The end of a short prefill is not listened for.
            estimate = max(self.kv_arrived - handoff.seconds, called)
            self.prefilled = min(self.prefilled or estimate, self.kv_arrived)

    @property
    def phases(self) -> dict[str, float]:
        """The seconds that add up to the time to first token. They need the handoff."""
        times = (self.began, self.admitted, self.prefilled, self.kv_arrived, self.first_token)
        known = [time for time in times if time is not None]
        return {name: b - a for name, (a, b) in zip(PHASES, pairwise(known), strict=True)}

    def to_json(self) -> dict[str, Any]:
        """Describe it for /requests. Spans count seconds from its start, and may overlap."""
        now = monotonic()
        end, had_kv = self.ended or now, self.kv_arrived or self.first_token
        spans = {
            "queue": (self.began, self.admitted),
            "prefill": (self.admitted, self.prefilled or had_kv),
            "transfer": (self.prefill and self.decode_called, had_kv),
            "decode": (had_kv, end),
        }
        return {
            "id": self.id,
            "status": self.ended and self.status,
            "age": now - self.began,
            "prompt_tokens": self.prompt_tokens,
            "prefill": self.prefill,
            "decode": self.decode,
            "failovers": self.failovers,
            "kv_transfer": self.handoff and vars(self.handoff),
            "first_token": self.first_token and self.first_token - self.began,
            "spans": {
                name: [start - self.began, (stop or end) - self.began]
                for name, (start, stop) in spans.items()
                if isinstance(start, float)
            },
        }


RECORD = ContextVar[RequestRecord]("record")


def total_handoff(handoffs: Sequence[Handoff]) -> Handoff:
    """Add handoffs up to a response's `kv_transfer`. A recompute among them is never hidden."""
    routes = {handoff.route for handoff in handoffs}
    transports = {name for each in handoffs if each.transport for name in each.transport.split("+")}
    return Handoff(
        route=next((r for r in ("recomputed", "disaggregated") if r in routes), "local"),
        transport="+".join(sorted(transports)) or None,
        tokens=sum(handoff.tokens for handoff in handoffs),
        bytes=sum(handoff.bytes for handoff in handoffs),
        seconds=sum(handoff.seconds for handoff in handoffs),
    )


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


@dataclass(frozen=True)
class RecordMiddleware:
    """Gives each request to generate its id and its record, and counts how it ends."""

    app: ASGIApp
    metrics: RouterMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (prefix := _ID_PREFIXES.get(scope["path"])) is None:
            return await self.app(scope, receive, send)
        record, status = RequestRecord(f"{prefix}-{secrets.token_hex(16)}"), 0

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
            if log.isEnabledFor(logging.DEBUG):
                log.debug("ended: %s", record.to_json())
            REQUEST_ID.reset(named)
            RECORD.reset(recorded)
